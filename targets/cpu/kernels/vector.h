/* Vector types, and the choice of instruction set. Every kernel is written once over this header.
 *
 * A kernel is an always-inlined function of a constant shape, so the compiler specialises it for each layer:
 * branches on the shape vanish, and the loops marked UNROLL become straight code on registers. */
#ifndef OFFRAMP_VECTOR_H
#define OFFRAMP_VECTOR_H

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

#if defined OFR_PORTABLE
#define ISA_HEADER "isa/portable.h"
#define LANES 4
#elif defined __AVX512BW__ || defined OFR_EMULATED_AVX512
#define ISA_HEADER "isa/avx512.h"
#define LANES 16
#elif defined __AVX2__
#define ISA_HEADER "isa/avx2.h"
#define LANES 8
#else
#define ISA_HEADER "isa/neon.h"
#define LANES 4
#endif

#define VECTOR_BYTES (4 * LANES)

/* Sums are unsigned, so that they wrap: only the final value has to fit, and the compiler has proved that it does. */
typedef float f32v __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t i32v __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t u32v __attribute__((vector_size(VECTOR_BYTES)));
typedef int16_t i16v __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t u16v __attribute__((vector_size(VECTOR_BYTES)));
typedef int8_t i8v __attribute__((vector_size(VECTOR_BYTES)));
typedef uint8_t u8v __attribute__((vector_size(VECTOR_BYTES)));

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

/* Each instruction set defines these. All but multiply_add give the same results everywhere.
 *
 *   vfma(a, b, c)             a * b + c, rounded once
 *   multiply_add(a, b, c)      the same, or rounded twice where that is faster
 *   vmax(a, b), smaller      b's NaN comes through
 *   round_down(x)
 *   round_to_int(x)            to nearest, ties to even; x must be below 2^31 and not NaN
 *   pack_bytes(a, b, c, d, signed), pack_halves(a, b, signed)     narrow in order, saturating
 *   multiply_halves(x, w)      32-bit products of lanes that hold 16-bit values
 *   dot2_i16(sum, x, w)       adds to each lane its two 16-bit weights times the two values at x
 *   dot4_i8(sum, x, w)       the same for four bytes, within the limits that the header states
 *   nonzero_lanes(x)           a bit for each lane, where QUADS_SATURATE is defined */
#include ISA_HEADER

/* Keeps later loads behind the computing of `x`. With 16 registers, a load that the compiler hoists spills a sum. */
INLINE u32v in_order(u32v x) {
#if LANES == 8
    __asm__ volatile("" : "+x"(x));
#endif
    return x;
}

#ifndef QUADS_SATURATE
INLINE unsigned nonzero_lanes(u32v x) { __builtin_trap(); }
#endif

#endif
