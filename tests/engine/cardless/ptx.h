/* What the C that ptx.py writes needs. The stand-in driver runs the threads. */
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

typedef unsigned char u8, pred;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef unsigned __int128 u128;
typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long long s64;
typedef __int128 s128;
typedef float f32;
typedef double f64;

/* Each instruction says how it reads a register's bits. */
typedef union { pred pred; u8 u8; u16 u16; u32 u32; u64 u64; s8 s8; s16 s16; s32 s32; s64 s64; f32 f32; f64 f64; } Bits;

extern const struct Index { unsigned x; } blockIdx, threadIdx;
double shuffle_down(unsigned mask, double value, unsigned distance);

static void require(int holds, const char *fault) {
    if (holds) return;
    fprintf(stderr, "PTX: %s\n", fault);
    _exit(1);
}

static void *aligned(u64 address, int bytes) {
    require(address % bytes == 0, "misaligned address");
    return (void *)address;
}

/* A card's fp32 arithmetic has one NaN, with every bit set but the sign. fp64 keeps a NaN's bits. */
static u64 result_f32(f32 value) { return value == value ? (Bits){.f32 = value}.u32 : 0x7fffffff; }
static u64 result_f64(f64 value) { return (Bits){.f64 = value}.u64; }

static f32 flushed_f32(f32 value) { return fpclassify(value) == FP_SUBNORMAL ? copysignf(0, value) : value; }
static f64 flushed_f64(f64 value) { return fpclassify(value) == FP_SUBNORMAL ? copysign(0, value) : value; }

/* A cast to an integer. long double holds every bound exactly. */
static long double saturated(long double value, long double least, long double most) {
    return value != value ? 0 : value < least ? least : value > most ? most : value;
}

/* A product of two floats is exact in a double. Rounding the sum twice could matter only to a last bit of exp. */
static f32 rounded_down(f64 value) { return (f32)value > value ? nextafterf(value, -INFINITY) : value; }

static u64 low_bits(u32 count) { return count < 64 ? (1ull << count) - 1 : ~0ull; }

/* Each digit of `choices` picks one of the eight bytes, or with its top bit that byte's sign. */
static u32 permuted(u32 low, u32 high, u32 choices) {
    u32 result = 0;
    for (int place = 0; place < 4; place++, choices >>= 4) {
        const s8 picked = ((u64)high << 32 | low) >> 8 * (choices & 7);
        result |= (u32)(u8)(choices & 8 ? picked >> 7 : picked) << 8 * place;
    }
    return result;
}

static u32 shuffled(u32 value, u32 distance, u32 last_lane, u32 mask) {
    require(last_lane == 31, "a shuffle in part of a warp");
    return shuffle_down(mask, value, distance);
}
