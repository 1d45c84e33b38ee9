/* Vectors on a GPU. One warp works on a tile, and each of its threads holds LANES neighbours. */
#define TEAM 32
#ifdef __HIP__ /* AMD's wavefront may have 64 lanes, and then holds two teams */
#define FROM_TEAMMATE(value, distance) __shfl_down(value, distance, TEAM)
#else
#define FROM_TEAMMATE(value, distance) __shfl_down_sync(0xffffffffu, value, distance)
#endif
/* With one lane, a tile's two loops would be the same, so only the second is built. */
#define ALIGNED(addresses) (LANES > 1 && ((addresses) & 15) == 0)
#define INLINE static __device__ __forceinline__
#define APART INLINE
#define TILE INLINE
#define FUSES 1
#if LANES == 1 /* NVRTC takes up to four times as long over loops of one round */
#undef EACH_LANE
#define EACH_LANE if (constexpr int l = 0; true)
#endif

/* A table of one tensor comes by value, as `own`, so that a gradient hook has nothing to upload. */
struct Row { i64 cells[ROW_CELLS]; };
#define TABLE_ARGUMENTS const i64 *table, i64 count, const Row &own
#define FIELD(column) (table ? table[(column) * count] : own.cells[(column) % ROW_CELLS])

template <typename T> struct Vector {
    T lanes[LANES];
    __device__ __forceinline__ Vector() {}
    __device__ __forceinline__ Vector(T a) { EACH_LANE lanes[l] = a; }
    __device__ __forceinline__ T &operator[](int l) { return lanes[l]; }
    __device__ __forceinline__ T operator[](int l) const { return lanes[l]; }
};
typedef Vector<i32> vi32;
typedef Vector<f32> vf32;
typedef Vector<f64> vf64;

#define MAPPED(R, expression) { v##R r; EACH_LANE r[l] = (R)(expression); return r; }
#define OPERATOR(T, sign, As) INLINE v##T operator sign(v##T a, v##T b) MAPPED(T, (As)a[l] sign (As)b[l])
/* Integers add and multiply as unsigned ones, which wrap around. */
#define BASICS(T, As) \
    OPERATOR(T, +, As) OPERATOR(T, -, As) OPERATOR(T, *, As) OPERATOR(T, /, T) \
    INLINE v##T operator-(v##T a) MAPPED(T, -(As)a[l]) \
    INLINE v##T splat_##T(T a) { return a; } \
    INLINE vi32 less_##T(v##T a, v##T b) MAPPED(i32, a[l] < b[l] ? -1 : 0) \
    INLINE vi32 less_equal_##T(v##T a, v##T b) MAPPED(i32, a[l] <= b[l] ? -1 : 0) \
    INLINE vi32 equal_##T(v##T a, v##T b) MAPPED(i32, a[l] == b[l] ? -1 : 0) \
    INLINE v##T where_##T(vi32 flags, v##T a, v##T b) MAPPED(T, flags[l] ? a[l] : b[l])
BASICS(i32, u32)
BASICS(f32, f32)
BASICS(f64, f64)
OPERATOR(i32, &, i32) OPERATOR(i32, |, i32) OPERATOR(i32, ^, i32) OPERATOR(i32, <<, u32) OPERATOR(i32, >>, i32)
INLINE vi32 operator~(vi32 a) MAPPED(i32, ~a[l])

#define CONVERSION(To, From) INLINE v##To To##_from_##From(v##From a) MAPPED(To, a[l])
INLINE vi32 as_i32(vf32 a) MAPPED(i32, __float_as_int(a[l]))
INLINE vf32 as_f32(vi32 a) MAPPED(f32, __int_as_float(a[l]))

/* Loads and stores of a whole vector, in one instruction where that exists. The tile has checked the alignment. */
template <typename S> struct alignas(LESSER(LANES * sizeof(S), 16)) Stored { S lanes[LANES]; };
#define WHOLE(S, R) \
    INLINE v##R load_##S(const S *p) { const Stored<S> a = *(const Stored<S> *)p; MAPPED(R, a.lanes[l]) } \
    INLINE void store_##S(S *p, v##R a) { Stored<S> r; EACH_LANE r.lanes[l] = (S)a[l]; *(Stored<S> *)p = r; }
WHOLE(i32, i32) WHOLE(f32, f32) WHOLE(f64, f64) WHOLE(bf16, i32) WHOLE(f16, i32) WHOLE(i8, i32) WHOLE(u8, i32)

/* A sweep's kernel. The column `ends` counts tiles up to and including each tensor, so a warp can find its own. */
#define ENTRY(name, tile_function, ends_column) \
    extern "C" __global__ void __launch_bounds__(BLOCK) \
    name(const i64 *table, i64 count, const real *numbers, char *scratch, const Row own) { \
        i64 tile = (i64)blockIdx.x * (BLOCK / TEAM) + threadIdx.x / TEAM; \
        if (table) { \
            const i64 *ends = table + ends_column * count; \
            if (tile >= ends[count - 1]) return; \
            i32 low = 0, high = (i32)count - 1; \
            while (low < high) { \
                const i32 middle = (low + high) / 2; \
                if (ends[middle] > tile) high = middle; else low = middle + 1; \
            } \
            table += low, tile -= low ? ends[low - 1] : 0; \
        } else if (tile >= FIELD(ends_column)) return; \
        if (FIELD(DUE)) tile_function(table, count, own, numbers, scratch, tile, threadIdx.x % TEAM); \
    }
