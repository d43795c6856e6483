/* AArch64 without the dot-product extension.
 *
 * A byte product is smull, smlal2 and sadalp: two products of signed bytes fit 16 bits as long as no weight is -128.
 * Each needs the result of the one before, so a batch of independent ones goes through each instruction together. */
#include "neon_common.h"

#define BATCH 6

/* These are assembly because, from intrinsics, Clang moves upper halves into registers of their own, and spills. */
INLINE void multiply_batch(u32v *products, const u32v *firsts, const u32v *seconds, const u32v *weights, int count) {
    UNROLL for (int i = 0; i < count; i++)
        __asm__ volatile("smull %0.8h, %1.8b, %2.8b" : "=w"(products[i]) : "w"(weights[i]), "w"(firsts[i]));
    UNROLL for (int i = 0; i < count; i++)
        __asm__ volatile("smlal2 %0.8h, %1.16b, %2.16b" : "+w"(products[i]) : "w"(weights[i]), "w"(seconds[i]));
}

INLINE void add_batch(u32v *sums, const u32v *products, int count) {
    UNROLL for (int i = 0; i < count; i++)
        __asm__ volatile("sadalp %0.4s, %1.8h" : "+w"(sums[i]) : "w"(products[i]));
}

/* A batch is whole rows of one step. Its loads come before the last batch's additions, which hide their latency. */
INLINE void multiply_bytes(enum product product, int mr, int nv, int steps, u32v *sums, const uint8_t *const *inputs,
                           ptrdiff_t at, const uint8_t *packed) {
    const int together = max(BATCH / nv, 1), batches = ceil_div(mr, together);
    u32v loaded[MAX_NV], firsts[MAX_NV], seconds[MAX_NV], weights[MAX_NV], products[MAX_NV];
    UNROLL for (int index = 0; index <= steps * batches; index++) {
        const int step = index / batches, row = index % batches * together;
        const int count = step < steps ? min(together, mr - row) * nv : 0;
        if (count && row == 0) {
            load_vectors(packed + step * nv * VECTOR_BYTES, min(nv, 4), loaded);
            load_vectors(packed + (step * nv + 4) * VECTOR_BYTES, nv - 4, loaded + 4);
        }
        UNROLL for (int i = 0; i < count; i += nv) {
            const int16x8x2_t pairs = vld2q_dup_s16((const int16_t *)(inputs[row + i / nv] + at + 4 * step));
            UNROLL for (int v = 0; v < nv; v++)
                firsts[i + v] = (u32v)pairs.val[0], seconds[i + v] = (u32v)pairs.val[1], weights[i + v] = loaded[v];
        }
        const int last_row = (index + batches - 1) % batches * together;
        if (index) add_batch(sums + last_row * nv, products, min(together, mr - last_row) * nv);
        multiply_batch(products, firsts, seconds, weights, count);
    }
}

#define dot4_each dot4_each
INLINE void dot4_each(u32v *sums, const u32v *x, const u32v *weights, int count) {
    const int size = ceil_div(count, ceil_div(count, BATCH));
    UNROLL for (int first = 0; first < count; first += size) {
        u32v products[BATCH];
        multiply_batch(products, x + first, x + first, weights + first, min(size, count - first));
        add_batch(sums + first, products, min(size, count - first));
    }
}

INLINE void store_interleaved(uint8_t *to, const u32v *rows) {
    const uint8x16x2_t ab = vzipq_u8((uint8x16_t)rows[0], (uint8x16_t)rows[1]);
    const uint8x16x2_t cd = vzipq_u8((uint8x16_t)rows[2], (uint8x16_t)rows[3]);
    UNROLL for (int half = 0; half < 2; half++)
        vst2q_u64((uint64_t *)to + 4 * half, ((uint64x2x2_t){{(uint64x2_t)ab.val[half], (uint64x2_t)cd.val[half]}}));
}
