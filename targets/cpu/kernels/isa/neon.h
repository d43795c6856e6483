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

/* DOT4_I8 broadcasts each row's two pairs of bytes as it loads them. A batch is whole rows of one step, and its loads
 * come before the last batch's additions, which hide their latency. */
INLINE void multiply_broadcast(int mr, int nv, int steps, u32v *sums, const uint8_t **rows, const uint8_t **packed) {
    const int together = max(BATCH / nv, 1), batches = ceil_div(mr, together);
    u32v loaded[MAX_NV], firsts[MAX_NV], seconds[MAX_NV], weights[MAX_NV], products[MAX_NV];
    UNROLL for (int index = 0; index <= steps * batches; index++) {
        const int step = index / batches, row = index % batches * together;
        const int count = step < steps ? min(together, mr - row) * nv : 0;
        if (count && row == 0) {
            load_vectors(packed, min(nv, 4), loaded);
            load_vectors(packed, nv - 4, loaded + 4);
        }
        UNROLL for (int i = 0; i < count; i += nv) {
            const int16x8x2_t pairs = vld2q_dup_s16((const int16_t *)rows[row + i / nv]);
            rows[row + i / nv] = reloaded(rows[row + i / nv] + 4);
            UNROLL for (int v = 0; v < nv; v++)
                firsts[i + v] = (u32v)pairs.val[0], seconds[i + v] = (u32v)pairs.val[1], weights[i + v] = loaded[v];
        }
        const int last_row = (index + batches - 1) % batches * together;
        if (index) add_batch(sums + last_row * nv, products, min(together, mr - last_row) * nv);
        multiply_batch(products, firsts, seconds, weights, count);
    }
}

/* DOT16_I8 needs no broadcast. A row's register holds eight pairs of bytes, and lane i of each half starts with pair i.
 * Reversing the pairs between steps brings it pairs i ^ 1, i ^ 2 and i ^ 3, and its weights come in that order.
 * A batch is whole columns of one step. */
INLINE void multiply_reversed(int mr, int nv, u32v *sums, const uint8_t **rows, const uint8_t **packed) {
    const int together = max(BATCH / mr, 1), batches = ceil_div(nv, together);
    const int per_load = mr <= 4 ? OFR_VECTORS_PER_LOAD : 2;
    u32v x[MAX_MR], loaded[BLOCK_STEPS * MAX_NV], values[MAX_MR], weights[MAX_MR], products[MAX_MR];
    UNROLL for (int row = 0; row < mr; row++)
        x[row] = load_steps(DOT16_I8, &rows[row], BLOCK_STEPS);
    UNROLL for (int index = 0; index <= BLOCK_STEPS * batches; index++) {
        const int step = index / batches, column = index % batches * together, first = step * nv + column;
        const int columns = step < BLOCK_STEPS ? min(together, nv - column) : 0;
        UNROLL for (int row = 0; row < (step && columns && column == 0 ? mr : 0); row++)
            x[row] = in_order((u32v)(step % 2 ? vrev32q_u16((uint16x8_t)x[row]) : vrev64q_u16((uint16x8_t)x[row])));
        UNROLL for (int i = first; i < first + columns; i++)
            if (i % per_load == 0) load_vectors(packed, per_load, loaded + i);
        const int last = (index + batches - 1) % batches * together;
        UNROLL for (int i = 0; i < (index ? min(together, nv - last) * mr : 0); i++)
            add_batch(&sums[i % mr * nv + last + i / mr], &products[i], 1);
        UNROLL for (int i = 0; i < columns * mr; i++)
            values[i] = x[i % mr], weights[i] = loaded[first + i / mr];
        multiply_batch(products, values, values, weights, columns * mr);
    }
}

INLINE void multiply_bytes(enum product product, int mr, int nv, int steps, u32v *sums, const uint8_t **rows,
                           const uint8_t **packed) {
    if (product == DOT4_I8) multiply_broadcast(mr, nv, steps, sums, rows, packed);
    else multiply_reversed(mr, nv, sums, rows, packed);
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
