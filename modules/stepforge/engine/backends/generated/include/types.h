/* Stored types. In a register, one that is narrower than 32 bits is an i32: a 16-bit float's bits, or an integer. */
typedef long long i64;
typedef int i32;
typedef unsigned int u32;
typedef float f32;
typedef double f64;
typedef unsigned short bf16;
typedef unsigned short f16;
typedef signed char i8;
typedef unsigned char u8;

#define EACH_LANE for (int l = 0; l < LANES; l++)
#define LESSER(a, b) ((a) < (b) ? (a) : (b))
