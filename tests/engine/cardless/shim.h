// What g++ needs to build CUDA C. The stand-in driver runs the threads.
#include <math.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __float_as_int(value) __builtin_bit_cast(int, value)
#define __int_as_float(bits) __builtin_bit_cast(float, bits)

extern "C" const struct Index { unsigned x; } blockIdx, threadIdx;
extern "C" double shuffle_down(unsigned mask, double value, unsigned distance);

#ifdef __HIP__
// Any other width would mix two teams in a wavefront of 64 lanes.
template <typename T> T __shfl_down(T value, unsigned distance, int width = 64) {
    return (T)shuffle_down(width == 32 ? ~0u : 0, value, distance);
}
#else
template <typename T> T __shfl_down_sync(unsigned mask, T value, unsigned distance) {
    return (T)shuffle_down(mask, value, distance);
}
#endif

// How the stand-in driver calls a kernel, without knowing the size of the row that it takes by value.
#define ENTER(name) \
    extern "C" void enter_##name(const i64 *table, i64 count, const real *numbers, char *scratch, const Row *row) { \
        name(table, count, numbers, scratch, *row); \
    }
