/* What the Cortex-M kernels share.
 *
 * A kernel is an always-inlined function of a constant shape, which computes items [begin, end) of its output in order.
 * Tensors, weights and scratch start on a multiple of four bytes. The output may overlap an input, as far as the
 * kernel's planner allows. */
#ifndef OFFRAMP_MCU_KERNEL_H
#define OFFRAMP_MCU_KERNEL_H

#include "routine.h"

#define MCU_INLINE static inline __attribute__((always_inline, unused))

#ifdef __clang__
#define MCU_UNROLL _Pragma("clang loop unroll(full)")
#define MCU_ROLLED _Pragma("clang loop unroll(disable)")
#else
#define MCU_UNROLL
#define MCU_ROLLED
#endif

/* An inner loop. primitives.py says what each makes of its arguments. None is a float, so any float ABI will do. */
typedef void mcu_primitive(void *to, const void *from, const void *constants, int count);
#define MCU_PRIMITIVE(name)                                                                                            \
    static __attribute__((naked, noinline)) void name(void *to, const void *from, const void *constants, int count)

struct mcu_items {
    int begin, end;
};

struct mcu_job {
    const uint8_t *input, *other;
    uint8_t *output;
    const uint8_t *weights;
    uint8_t *scratch;
    struct mcu_items items;
};

#define MCU_ROUTINE(kernel, inputs, ...)                                                                               \
    OFR_DEFINE_ROUTINE(KERNEL(run)) {                                                                                  \
        kernel(&KERNEL(shape),                                                                                         \
               (struct mcu_job){tensors[0], tensors[inputs - 1], tensors[inputs], weights, scratch, __VA_ARGS__});     \
    }

/* The routine of a whole layer, and that of a stage in mcu_bands.h, which finds its items after its tensors. */
#define MCU_WHOLE(kernel, inputs, count) MCU_ROUTINE(kernel, inputs, {0, count})
#define MCU_STAGE(kernel, inputs) MCU_ROUTINE(kernel, inputs, *(const struct mcu_items *)tensors[inputs + 1])

MCU_INLINE int mcu_min(int a, int b) { return a < b ? a : b; }
MCU_INLINE int mcu_max(int a, int b) { return a > b ? a : b; }

/* Sixteen bytes, which move in one vector, or with `ldm` and `stm` if they are aligned. */
#ifdef __ARM_FEATURE_MVE
typedef uint32_t mcu_chunk __attribute__((vector_size(16), aligned(1), may_alias));
typedef mcu_chunk mcu_aligned_chunk;
#else
typedef struct __attribute__((packed, may_alias)) {
    uint32_t a, b, c, d;
} mcu_chunk;
typedef struct __attribute__((may_alias)) {
    uint32_t a, b, c, d;
} mcu_aligned_chunk;
#endif

MCU_INLINE void mcu_copy_chunk(uint8_t *to, const uint8_t *from, int aligned) {
    if (aligned) *(mcu_aligned_chunk *)to = *(const mcu_aligned_chunk *)from;
    else *(mcu_chunk *)to = *(const mcu_chunk *)from;
}

/* For a constant count, without the call that memcpy would cost. `aligned` says that both are multiples of four. */
MCU_INLINE void mcu_copy(uint8_t *to, const uint8_t *from, int bytes, int aligned) {
    const int looped = bytes / 64 > 1 ? bytes / 64 * 64 : 0;
    MCU_ROLLED for (const uint8_t *end = from + looped; from != end; from += 64, to += 64) {
        MCU_UNROLL for (int at = 0; at < 64; at += 16) mcu_copy_chunk(to + at, from + at, aligned);
    }
    const int rest = bytes - looped, whole = rest / 16 * 16;
    MCU_UNROLL for (int at = 0; at < whole; at += 16) mcu_copy_chunk(to + at, from + at, aligned);
    __builtin_memcpy(to + whole, from + whole, (size_t)(rest - whole));
}

MCU_INLINE void mcu_fill(uint8_t *to, uint8_t byte, int bytes) {
    uint32_t word = byte * 0x01010101u;
    __asm__("" : "+r"(word)); /* hides from the compiler that this is a memset */
    const mcu_chunk chunk = {word, word, word, word};
    const int whole = bytes / 16 * 16;
    for (int at = 0; at < whole; at += 16) *(mcu_chunk *)(to + at) = chunk;
    __builtin_memcpy(to + whole, &chunk, (size_t)(bytes - whole));
}

/* To the nearest code, ties to even. Adding the shifter leaves a small float's integer in its low bits. */
MCU_INLINE int mcu_round(float x, float low, float high) {
    const union {
        float real;
        int32_t bits;
    } shifted = {(x < low ? low : x > high ? high : x) + 0x1.8p23f};
    return shifted.bits - 0x4B400000;
}

#endif
