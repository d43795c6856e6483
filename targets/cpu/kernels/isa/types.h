/* Vector types, and the operations that need no particular instruction set. */
#include <stddef.h>
#include <stdint.h>

#ifndef INLINE
#define INLINE static inline __attribute__((always_inline))
#endif
#define copy_bytes __builtin_memcpy

#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#define ROLLED _Pragma("clang loop unroll(disable)")
#pragma clang diagnostic ignored "-Wpass-failed"
#else
#define UNROLL
#define ROLLED
#endif

#define LANES OFR_LANES
#define VECTOR_BYTES (4 * LANES)

/* A register tile is `mr` rows by `nv` vectors of sums, so its NR is nv * LANES. */
#define MAX_MR 16
#define MAX_NV 8
#define MAX_TILE 32

/* What one step of a tile multiplies: four bytes of each row, by one vector of weights for each vector of sums.
 * DOT8_I8 and DOT16_I8 take their steps two and four at a time, with the weights in an order of their own.
 * MATRIX_I8 is many steps of DOT4_I8 for many rows, on a matrix unit. */
enum product { FMA_F32, DOT2_I16, DOT4_I8, DOT8_I8, DOT16_I8, MATRIX_I8 };

/* Sums are unsigned, so that they wrap: only the final value has to fit, and the compiler has proved that it does. */
typedef float f32v __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t i32v __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t u32v __attribute__((vector_size(VECTOR_BYTES)));
typedef int16_t i16v __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t u16v __attribute__((vector_size(VECTOR_BYTES)));
typedef int8_t i8v __attribute__((vector_size(VECTOR_BYTES)));
typedef uint8_t u8v __attribute__((vector_size(VECTOR_BYTES)));

/* `count` vectors that are loaded one after another, each two turns before it is used: see neon_in_order.h. */
struct stream {
    const uint8_t *from;
    int count;
    int widens; /* each is eight bytes in memory, so it has no upper half to load */
    u32v *vectors;
    uint64_t upper;
};

/* Adding this to a float below 2^22 rounds it to an integer, ties to even, and leaves that in the low bits. */
#define ROUNDING_SHIFTER 0x1.8p23f

INLINE int min(int a, int b) { return a < b ? a : b; }
INLINE int max(int a, int b) { return a > b ? a : b; }
INLINE int ceil_div(int a, int b) { return (a + b - 1) / b; }

INLINE f32v splat(float x) { return x - (f32v){0}; }
INLINE f32v to_float(u32v x) { return __builtin_convertvector((i32v)x, f32v); }
INLINE f32v choose(i32v mask, f32v a, f32v b) { return (f32v)((mask & (i32v)a) | (~mask & (i32v)b)); }

INLINE u32v load_vector(const void *from) {
    u32v x;
    copy_bytes(&x, from, sizeof x);
    return x;
}

INLINE void store_vector(void *to, u32v x) { copy_bytes(to, &x, sizeof x); }

INLINE uint32_t load_word(const void *from) {
    uint32_t x;
    copy_bytes(&x, from, sizeof x);
    return x;
}
