/* AArch64 without the dot-product extension.
 *
 * A byte product is smull, smlal2 and sadalp: two products of signed bytes fit 16 bits as long as no weight is -128.
 * Each needs the result of the one before, so a batch of independent ones goes through each instruction together. */
#include "neon_common.h"

#define BATCH 6

/* These are assembly because, from intrinsics, Clang moves upper halves into registers of their own, and spills. */
INLINE u32v multiply_low(u32v x, u32v weights) {
    u32v products;
    __asm__ volatile("smull %0.8h, %1.8b, %2.8b" : "=w"(products) : "w"(weights), "w"(x));
    return products;
}

INLINE u32v multiply_high(u32v products, u32v x, u32v weights) {
    __asm__ volatile("smlal2 %0.8h, %1.16b, %2.16b" : "+w"(products) : "w"(weights), "w"(x));
    return products;
}

INLINE u32v add_pairs(u32v sum, u32v products) {
    __asm__ volatile("sadalp %0.4s, %1.8h" : "+w"(sum) : "w"(products));
    return sum;
}

/* How many of `count` lines, each of `length` products, make a batch. It divides `count`, so batches are all alike. */
INLINE int lines_per_batch(int length, int count) {
#define FITS(lines) (count % lines == 0 && lines * length <= BATCH)
    return FITS(6) ? 6 : FITS(5) ? 5 : FITS(4) ? 4 : FITS(3) ? 3 : FITS(2) ? 2 : 1;
#undef FITS
}

/* DOT4_I8 broadcasts each row's two pairs of bytes as it loads them. A batch is whole rows of one step, and its loads
 * come before the last batch's additions, which hide their latency. */
INLINE void multiply_broadcast(int mr, int nv, int steps, u32v *sums, const uint8_t **rows, const uint8_t **packed) {
    const int lines = lines_per_batch(nv, mr), size = lines * nv;
    u32v weights[MAX_NV], firsts[BATCH], seconds[BATCH], products[MAX_NV];
    UNROLL for (int step = 0; step < steps; step++) {
        load_vectors(packed, min(nv, 4), weights);
        load_vectors(packed, nv - 4, weights + 4);
        UNROLL for (int row = 0; row < mr; row += lines) {
            UNROLL for (int line = 0; line < lines; line++) {
                const int16x8x2_t pairs = vld2q_dup_s16((const int16_t *)rows[row + line]);
                rows[row + line] = reloaded(rows[row + line] + 4);
                firsts[line] = (u32v)pairs.val[0], seconds[line] = (u32v)pairs.val[1];
            }
            if (step || row) {
                u32v *last = sums + ((row ? row : mr) - lines) * nv;
                UNROLL for (int i = 0; i < size; i++)
                    last[i] = add_pairs(last[i], products[i]);
            }
            UNROLL for (int i = 0; i < size; i++)
                products[i] = multiply_low(firsts[i / nv], weights[i % nv]);
            UNROLL for (int i = 0; i < size; i++)
                products[i] = multiply_high(products[i], seconds[i / nv], weights[i % nv]);
        }
    }
    UNROLL for (int i = 0; i < size; i++)
        sums[mr * nv - size + i] = add_pairs(sums[mr * nv - size + i], products[i]);
}

INLINE void add_columns(int mr, int nv, int columns, u32v *sums, const u32v *products) {
    UNROLL for (int i = 0; i < columns * mr; i++)
        sums[i % mr * nv + i / mr] = add_pairs(sums[i % mr * nv + i / mr], products[i]);
}

/* DOT16_I8 needs no broadcast. A row's register holds eight pairs of bytes, and lane i of each half starts with pair i.
 * Reversing the pairs between steps brings it pairs i ^ 1, i ^ 2 and i ^ 3, and its weights come in that order.
 * A batch is whole columns of one step. Split loads bring in the next batch's weights meanwhile. */
INLINE void multiply_reversed(int mr, int nv, u32v *sums, const uint8_t **rows, const uint8_t **packed) {
    const int lines = lines_per_batch(mr, nv), size = lines * mr, per_load = mr <= 4 ? OFR_VECTORS_PER_LOAD : 2;
    const int splits = OFR_SPLITS_LOADS && lines <= 2;
    u32v x[MAX_MR], loaded[BLOCK_STEPS * MAX_NV], products[MAX_MR];
    struct stream stream = {*packed, splits ? BLOCK_STEPS * nv : 0, 0, loaded};
    stream_turn(&stream, 0);
    UNROLL for (int row = 0; row < mr; row++)
        x[row] = load_steps(DOT16_I8, &rows[row], BLOCK_STEPS);
    UNROLL for (int i = 1; i <= lines; i++)
        stream_turn(&stream, i);
    *packed += stream.count * VECTOR_BYTES;
    UNROLL for (int step = 0; step < BLOCK_STEPS; step++) {
        if (step) {
            UNROLL for (int row = 0; row < mr; row++)
                x[row] = in_order((u32v)(step % 2 ? vrev32q_u16((uint16x8_t)x[row]) : vrev64q_u16((uint16x8_t)x[row])));
        }
        UNROLL for (int column = 0; column < nv; column += lines) {
            const int first = step * nv + column;
            const u32v *weights = loaded + first;
            UNROLL for (int i = first; i < first + lines; i++) {
                if (!splits && i % per_load == 0) load_vectors(packed, per_load, loaded + i);
            }
            if (first) add_columns(mr, nv, lines, sums + (column ? column : nv) - lines, products);
            UNROLL for (int i = 0; i < size; i++)
                products[i] = multiply_low(x[i % mr], weights[i / mr]);
            stream_turn(&stream, first + lines + 1);
            UNROLL for (int i = 0; i < size; i++)
                products[i] = multiply_high(products[i], x[i % mr], weights[i / mr]);
            if (lines == 2) stream_turn(&stream, first + 4);
        }
    }
    add_columns(mr, nv, lines, sums + nv - lines, products);
}

INLINE void multiply_bytes(enum product product, int mr, int nv, int steps, u32v *sums, const uint8_t **rows,
                           const uint8_t **packed) {
    if (product == DOT4_I8) multiply_broadcast(mr, nv, steps, sums, rows, packed);
    else multiply_reversed(mr, nv, sums, rows, packed);
}

#define dot4_each dot4_each
INLINE void dot4_each(u32v *sums, const u32v *x, const u32v *weights, int count) {
    const int size = lines_per_batch(1, count);
    UNROLL for (int first = 0; first < count; first += size) {
        u32v products[BATCH];
        UNROLL for (int i = 0; i < size; i++)
            products[i] = multiply_low(x[first + i], weights[first + i]);
        UNROLL for (int i = 0; i < size; i++)
            products[i] = multiply_high(products[i], x[first + i], weights[first + i]);
        UNROLL for (int i = 0; i < size; i++)
            sums[first + i] = add_pairs(sums[first + i], products[i]);
    }
}

INLINE void store_interleaved(uint8_t *to, const u32v *rows) {
    const uint8x16x2_t ab = vzipq_u8((uint8x16_t)rows[0], (uint8x16_t)rows[1]);
    const uint8x16x2_t cd = vzipq_u8((uint8x16_t)rows[2], (uint8x16_t)rows[3]);
    UNROLL for (int half = 0; half < 2; half++)
        vst2q_u64((uint64_t *)to + 4 * half, ((uint64x2x2_t){{(uint64x2_t)ab.val[half], (uint64x2_t)cd.val[half]}}));
}
