/* Vectors on a CPU, in the extensions that GCC and Clang share. One thread works on a tile. */
#include <math.h>

#if defined(__AVX512BW__) && defined(__AVX512VL__)
#define VECTOR_BYTES 64
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
#define LANES (VECTOR_BYTES / REAL_BYTES)
#define TEAM 1
#define FROM_TEAMMATE(value, distance) (value)
#define ALIGNED(addresses) 1
#define INLINE static inline __attribute__((always_inline, unused))
#define APART static __attribute__((noinline, unused)) /* rare or slow anyway, and costly to build in each place */
#define TILE static
/* A column of the table, which points at one tensor's row. */
#define TABLE_ARGUMENTS const i64 *table, i64 count
#define FIELD(column) table[(column) * count]

#define VECTOR(T) T __attribute__((vector_size(LANES * sizeof(T))))
typedef VECTOR(i32) vi32;
typedef VECTOR(u32) vu32;
typedef VECTOR(i64) vi64;
typedef VECTOR(f32) vf32;
typedef VECTOR(f64) vf64;

#define BASICS(T, Mask) \
    INLINE v##T splat_##T(T a) { return a - (v##T){0}; } \
    INLINE vi32 less_##T(v##T a, v##T b) { return __builtin_convertvector(a < b, vi32); } \
    INLINE vi32 less_equal_##T(v##T a, v##T b) { return __builtin_convertvector(a <= b, vi32); } \
    INLINE vi32 equal_##T(v##T a, v##T b) { return __builtin_convertvector(a == b, vi32); } \
    INLINE v##T where_##T(vi32 flags, v##T a, v##T b) { \
        Mask mask = __builtin_convertvector(flags, Mask); \
        return (v##T)(((Mask)a & mask) | ((Mask)b & ~mask)); \
    }
BASICS(i32, vi32)
BASICS(f32, vi32)
BASICS(f64, vi64)

#define CONVERSION(To, From) INLINE v##To To##_from_##From(v##From a) { return __builtin_convertvector(a, v##To); }
INLINE vi32 as_i32(vf32 a) { return (vi32)a; }
INLINE vf32 as_f32(vi32 a) { return (vf32)a; }
#define high_half(a) ((vi32)((vu32)(a) >> 16))

#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
#define FUSES 1
#else
#define FUSES 0
#endif

/* A compiler that is left to find these in a loop over lanes sometimes gives up, at five times the cost. */
#if defined(__FMA__) && VECTOR_BYTES >= 32 && REAL_BYTES == 4
#define HAS_F32_INSTRUCTIONS
#define INSTRUCTION(text, ...) { vf32 r; __asm__(text : "=v"(r) : __VA_ARGS__); return r; }
INLINE vf32 at_least_f32(vf32 a, vf32 b) INSTRUCTION("vmaxps %1, %2, %0", "vm"(a), "v"(b))
INLINE vf32 at_most_f32(vf32 a, vf32 b) INSTRUCTION("vminps %1, %2, %0", "vm"(a), "v"(b))
INLINE vf32 sqrt_f32(vf32 a) INSTRUCTION("vsqrtps %1, %0", "v"(a))
INLINE vf32 addcmul_f32(vf32 a, vf32 b, vf32 c) INSTRUCTION("vfmadd231ps %2, %3, %0", "0"(a), "vm"(b), "v"(c))
#if LANES == 16
INLINE vf32 floor_f32(vf32 a) INSTRUCTION("vrndscaleps $9, %1, %0", "v"(a))
#else
INLINE vf32 floor_f32(vf32 a) { vf32 r; __asm__("vroundps $9, %1, %0" : "=x"(r) : "x"(a)); return r; }
/* For flags from outside the loop, as in every lerp, GCC takes three instructions in a row. */
#define where_f32(flags, a, b) __builtin_ia32_blendvps256(b, a, (vf32)(flags))
#endif
INLINE vf32 swapped_f32(vf32 a, int distance) {
    vi32 places;
    EACH_LANE places[l] = l;
    INSTRUCTION("vpermps %1, %2, %0", "v"(a), "v"(places ^ distance))
}
#endif

/* Loads and stores of a whole vector, at any address. */
#define WHOLE(S, R) \
    typedef VECTOR(S) __attribute__((aligned(1), may_alias)) stored_##S; \
    INLINE v##R load_##S(const S *p) { return __builtin_convertvector(*(const stored_##S *)p, v##R); } \
    INLINE void store_##S(S *p, v##R a) { *(stored_##S *)p = __builtin_convertvector(a, stored_##S); }
WHOLE(i32, i32)
WHOLE(f32, f32)
WHOLE(f64, f64)

/* GCC widens and narrows half a vector at a time, and immintrin.h would double the time that a build takes. */
#define SPAN(S, p) (*(S(*)[LANES])(p))
#define WIDENING(S, widen) \
    INLINE vi32 load_##S(const S *p) { vi32 r; __asm__(widen " %1, %0" : "=v"(r) : "m"(SPAN(const S, p))); return r; }
#if LANES == 16
#define NARROW(S, widen, narrow, pack) \
    WIDENING(S, widen) \
    INLINE void store_##S(S *p, vi32 a) { __asm__(narrow " %1, %0" : "=m"(SPAN(S, p)) : "v"(a)); }
#elif LANES == 8 && VECTOR_BYTES == 32
#define NARROW(S, widen, narrow, pack) \
    WIDENING(S, widen) \
    INLINE void store_##S(S *p, vi32 a) { \
        vi32 r; \
        __asm__("vextracti128 $1, %1, %x0\n" pack : "=&x"(r) : "x"(a)); \
        __builtin_memcpy(p, &r, LANES * sizeof(S)); \
    }
#else
#define NARROW(S, widen, narrow, pack) WHOLE(S, i32)
#endif
NARROW(bf16, "vpmovzxwd", "vpmovdw", "vpackusdw %x0, %x1, %x0")
NARROW(f16, "vpmovzxwd", "vpmovdw", "vpackusdw %x0, %x1, %x0")
NARROW(i8, "vpmovsxbd", "vpmovdb", "vpackssdw %x0, %x1, %x0\n vpacksswb %x0, %x0, %x0")
NARROW(u8, "vpmovzxbd", "vpmovdb", "vpackusdw %x0, %x1, %x0\n vpackuswb %x0, %x0, %x0")

#if LANES == 16 /* The end of a line, under a mask. Lanes that are masked off never touch memory. */
#define HAS_MASKED_ENDS
#define FIRST(n) ((unsigned short)((1 << (n)) - 1))
#define MASKED(S, R, widen, narrow) \
    INLINE v##R load_first_##S(const S *p, int n) { \
        v##R r; \
        __asm__(widen " %1, %0%{%2%}%{z%}" : "=v"(r) : "m"(SPAN(const S, p)), "Yk"(FIRST(n))); \
        return r; \
    } \
    INLINE void store_first_##S(S *p, int n, v##R a) { \
        __asm__(narrow " %1, %0%{%2%}" : "+m"(SPAN(S, p)) : "v"(a), "Yk"(FIRST(n))); \
    }
MASKED(i32, i32, "vmovdqu32", "vmovdqu32")
MASKED(f32, f32, "vmovups", "vmovups")
MASKED(bf16, i32, "vpmovzxwd", "vpmovdw")
MASKED(f16, i32, "vpmovzxwd", "vpmovdw")
MASKED(i8, i32, "vpmovsxbd", "vpmovdb")
MASKED(u8, i32, "vpmovzxbd", "vpmovdb")
#endif
