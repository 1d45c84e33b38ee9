/* The operations of the intermediate form, on either target's vectors. A flag is an i32 of all ones or all zeros. */
#define STEP (TEAM * LANES)
#define LANEWISE(T, expression) { v##T r; EACH_LANE r[l] = (expression); return r; }

INLINE vi32 counting_from(i32 first) { vi32 r; EACH_LANE r[l] = l; return r + first; }

#define ARITHMETIC(T) \
    INLINE v##T add_##T(v##T a, v##T b) { return a + b; } \
    INLINE v##T sub_##T(v##T a, v##T b) { return a - b; } \
    INLINE v##T mul_##T(v##T a, v##T b) { return a * b; } \
    INLINE v##T neg_##T(v##T a) { return -a; }
ARITHMETIC(i32) ARITHMETIC(f32) ARITHMETIC(f64)

#define BOUNDS(T) \
    INLINE v##T at_least_##T(v##T a, v##T b) { return where_##T(less_##T(a, b), b, a); } \
    INLINE v##T at_most_##T(v##T a, v##T b) { return where_##T(less_##T(b, a), b, a); }
#define INSTRUCTIONS(T, f) \
    BOUNDS(T) \
    INLINE v##T sqrt_##T(v##T a) LANEWISE(T, sqrt##f(a[l])) \
    INLINE v##T floor_##T(v##T a) LANEWISE(T, floor##f(a[l])) \
    INLINE v##T addcmul_##T(v##T a, v##T b, v##T c) \
        LANEWISE(T, FUSES ? fma##f(b[l], c[l], a[l]) : a[l] + b[l] * c[l]) \
    INLINE v##T swapped_##T(v##T a, int distance) LANEWISE(T, a[(l ^ distance) % LANES])
BOUNDS(i32) INSTRUCTIONS(f64, )
#ifndef HAS_F32_INSTRUCTIONS
INSTRUCTIONS(f32, f)
#endif

INLINE vi32 and_i32(vi32 a, vi32 b) { return a & b; }
INLINE vi32 xor_i32(vi32 a, vi32 b) { return a ^ b; }
INLINE vi32 not_i32(vi32 a) { return ~a; }
INLINE vi32 shift_left_i32(vi32 a, vi32 b) { return a << b; }
INLINE vi32 shift_right_i32(vi32 a, vi32 b) { return a >> b; }
INLINE vi32 quotient_i32(vi32 a, vi32 b) { return a / b; }

/* Newton's method, from a guess that is exact near 0. */
APART f64 inverse_erf(f64 x) {
    f64 y = copysign(0.886226925452758 * sqrt(-log1p(-x * x)), x);
    for (int round = 0; round < 8; round++) y -= (erf(y) - x) * 0.886226925452758 * exp(y * y);
    return y;
}

/* Library calls work out the first n lanes only. */
#define CALLED(T, expression) { v##T r = splat_##T(0); EACH_LANE if (l < n) r[l] = (T)(expression); return r; }
/* As in torch, an integer power wraps around, and a negative one is rounded towards zero. */
INLINE i32 whole_power(i32 base, i32 exponent) {
    u32 power = exponent >= 0 || base == 1 || base == -1, factor = (u32)base;
    for (u32 left = (u32)exponent; left; left >>= 1, factor *= factor) power *= left & 1 ? factor : 1;
    return (i32)power;
}
APART vi32 pow_i32(vi32 a, vi32 b, int n) CALLED(i32, whole_power(a[l], b[l]))
/* Every lane and teammate joined, in a fixed order. Only the first of the team gets the result. */
#define FOLD(T, join) \
    INLINE T fold_##join##_##T(v##T a) { \
        a = join##_##T##_across(join##_##T##_across(join##_##T##_across(join##_##T##_across(a, 8), 4), 2), 1); \
        for (int distance = TEAM / 2; distance; distance /= 2) \
            a = join##_##T(a, splat_##T(FROM_TEAMMATE(a[0], distance))); \
        return a[0]; \
    }
#define ACROSS(T, join) \
    INLINE v##T join##_##T##_across(v##T a, int distance) { \
        return distance < LANES ? join##_##T(a, swapped_##T(a, distance)) : a; \
    }
#define REALS(T, f) \
    INLINE v##T div_##T(v##T a, v##T b) { return a / b; } \
    APART v##T pow_##T(v##T a, v##T b, int n) CALLED(T, pow##f(a[l], b[l])) \
    APART v##T exp_##T(v##T a, int n) CALLED(T, exp##f(a[l])) \
    APART v##T expm1_##T(v##T a, int n) CALLED(T, expm1##f(a[l])) \
    APART v##T erfinv_##T(v##T a, int n) CALLED(T, inverse_erf(a[l])) \
    ACROSS(T, add) ACROSS(T, at_least) FOLD(T, add) FOLD(T, at_least)
REALS(f32, f) REALS(f64, )

CONVERSION(f32, i32) CONVERSION(f64, i32) CONVERSION(i32, f32) CONVERSION(i32, f64)
CONVERSION(f32, f64) CONVERSION(f64, f32)
INLINE vi32 i32_from_flag(vi32 a) { return a & 1; }
INLINE vi32 i32_from_i8(vi32 a) { return a; }
INLINE vi32 i32_from_u8(vi32 a) { return a; }
INLINE vi32 i8_from_i32(vi32 a) { return (a << 24) >> 24; }
INLINE vi32 u8_from_i32(vi32 a) { return a & 255; }

INLINE vf32 infinity_f32(void) { return as_f32(splat_i32(0x7f800000)); }
INLINE vf64 infinity_f64(void) { return f64_from_f32(infinity_f32()); }
INLINE vf32 abs_f32(vf32 a) { return as_f32(as_i32(a) & 0x7fffffff); }
INLINE vf64 abs_f64(vf64 a) LANEWISE(f64, fabs(a[l]))
INLINE vf32 copysign_f32(vf32 a, vf32 b) { return as_f32((as_i32(a) & 0x7fffffff) | (as_i32(b) & ~0x7fffffff)); }
INLINE vf64 copysign_f64(vf64 a, vf64 b) LANEWISE(f64, copysign(a[l], b[l]))

INLINE vf32 f32_from_bf16(vi32 a) { return as_f32(a << 16); }
#ifndef high_half
#define high_half(a) (((a) >> 16) & 0xffff)
#endif
INLINE vi32 bf16_from_f32(vf32 a) {
    const vi32 nearest_even = as_i32(a) + 0x7fff + ((as_i32(a) >> 16) & 1);
    return where_i32(equal_f32(a, a), high_half(nearest_even), splat_i32(0x7fc0));
}

INLINE vf32 f32_from_f16(vi32 a) {
    const vi32 size = a & 0x7fff;
    const vi32 rebias = where_i32(less_i32(size, splat_i32(0x7c00)), splat_i32(112), splat_i32(224));
    const vi32 normal = (size << 13) + (rebias << 23);
    const vi32 subnormal = as_i32(f32_from_i32(size) * (1.0f / (1 << 24)));
    return as_f32(where_i32(less_i32(size, splat_i32(0x400)), subnormal, normal) | ((a & 0x8000) << 16));
}
INLINE vi32 f16_from_f32(vf32 a) {
    const vi32 size = as_i32(abs_f32(a));
    const vi32 normal = at_most_i32((size - (112 << 23) + 0xfff + ((size >> 13) & 1)) >> 13, splat_i32(0x7c00));
    const vi32 subnormal = as_i32(as_f32(size) + 0.5f) - 0x3f000000; /* the sum's last bit is worth 2^-24 */
    const vi32 rounded = where_i32(less_i32(size, splat_i32(113 << 23)), subnormal, normal);
    return where_i32(equal_f32(a, a), rounded, splat_i32(0x7e00)) | ((as_i32(a) >> 16) & 0x8000);
}

/* A CPU's library takes one lane at a time. The polynomial is a fit of (atan(t) - t) / t^3 in t^2, for t up to 1. */
INLINE vf32 atan2_f32(vf32 y, vf32 x) {
    const vi32 steep = less_f32(abs_f32(x), abs_f32(y));
    const vf32 low = where_f32(steep, abs_f32(x), abs_f32(y)), high = where_f32(steep, abs_f32(y), abs_f32(x));
    const vf32 tie = where_f32(equal_f32(high, splat_f32(0)), splat_f32(0), splat_f32(1));
    const vf32 t = where_f32(equal_f32(low, high), tie, low / high), square = t * t;
    const f32 terms[] = {
        -0.00179359386f, 0.0109144809f, -0.0311776128f, 0.0579573593f, -0.0840343664f,
        0.109521811f, -0.142642408f, 0.199985482f, -0.333332991f,
    };
    vf32 angle = splat_f32(terms[0]);
    for (int term = 1; term < 9; term++) angle = addcmul_f32(splat_f32(terms[term]), angle, square);
    angle = addcmul_f32(t, angle * square, t);
    angle = where_f32(steep, 1.57079632679f - angle, angle);
    return copysign_f32(where_f32(as_i32(x) >> 31, 3.14159265359f - angle, angle), y);
}
APART vf64 atan2_f64(vf64 y, vf64 x) LANEWISE(f64, atan2(y[l], x[l]))

/* Loads and stores of the first n lanes, one by one. */
#define ONE_BY_ONE(S, R) \
    APART v##R load_every_##S(const S *p, int stride, int n) CALLED(R, p[l * stride]) \
    APART v##R gather_##S(const S *p, vi32 places, int n) CALLED(R, p[places[l]]) \
    APART void store_every_##S(S *p, int stride, int n, v##R a) { EACH_LANE if (l < n) p[l * stride] = (S)a[l]; }
#define ENDS(S, R) \
    INLINE v##R load_first_##S(const S *p, int n) { return load_every_##S(p, 1, n); } \
    INLINE void store_first_##S(S *p, int n, v##R a) { store_every_##S(p, 1, n, a); }
#define UP_TO_32_BITS(each) each(i32, i32) each(f32, f32) each(bf16, i32) each(f16, i32) each(i8, i32) each(u8, i32)
UP_TO_32_BITS(ONE_BY_ONE) ONE_BY_ONE(f64, f64) ENDS(f64, f64)
#ifndef HAS_MASKED_ENDS
UP_TO_32_BITS(ENDS)
#endif
