/* The register tile under every convolution and matrix product. */
#ifndef OFFRAMP_GEMM_H
#define OFFRAMP_GEMM_H

#include "elements.h"

INLINE ptrdiff_t operand_size(enum product product) { return product == FMA_F32 ? 4 : product == DOT2_I16 ? 2 : 1; }

/* Weights for DOT2_I16 may be stored as bytes, and widened as they are loaded. */
INLINE ptrdiff_t weight_vector_size(int widens) { return widens ? VECTOR_BYTES / 2 : VECTOR_BYTES; }

INLINE u32v load_weights(int widens, const uint8_t *from) {
    return widens ? load_halves(INT8, from, 2 * LANES) : load_vector(from);
}

/* Adds up to BLOCK_STEPS steps, and moves `rows` and `packed` past them. An instruction set may bring its own.
 * This one broadcasts each row's four bytes from memory. */
#ifndef multiply_block
#define BLOCK_STEPS 1

INLINE void multiply_row(enum product product, int nv, u32v *sums, const void *x, const u32v *weights) {
    UNROLL for (int v = 0; v < nv; v++) {
        if (product == FMA_F32) sums[v] = (u32v)multiply_add(splat(*(const float *)x), (f32v)weights[v], (f32v)sums[v]);
        else sums[v] = product == DOT2_I16 ? dot2_i16(sums[v], x, weights[v]) : dot4_i8(sums[v], x, weights[v]);
    }
}

/* The same for a row that does not use the upper half of its last vector. */
#ifndef multiply_short_row
#define multiply_short_row multiply_row
#endif

INLINE void multiply_block(enum product product, int widens, int mr, int columns, int steps, u32v *sums,
                           const uint8_t **rows, const uint8_t **packed) {
    const int nv = ceil_div(columns, LANES);
    u32v weights[MAX_NV];
    UNROLL for (int v = 0; v < nv; v++, *packed += weight_vector_size(widens))
        weights[v] = load_weights(widens, *packed);
    UNROLL for (int row = 0; row < mr; row++) {
        u32v *sum = sums + row * nv;
        if (lanes_of(nv - 1, columns) > LANES / 2) multiply_row(product, nv, sum, rows[row], weights);
        else multiply_short_row(product, nv, sum, rows[row], weights);
        UNROLL for (int v = 0; v < nv; v++)
            sum[v] = in_order(sum[v]);
        rows[row] += 4;
    }
}

/* The same for weights that have been unpacked into registers. Bytes of the input are signed, whatever the product. */
INLINE void multiply_codes(enum product product, int in_halves, int mr, int nv, int steps, u32v *sums,
                           const uint8_t **rows, const u32v *weights) {
    UNROLL for (int row = 0; row < mr; row++) {
        u32v *sum = sums + row * nv;
        if (product != DOT4_I8) multiply_row(product, nv, sum, rows[row], weights);
        UNROLL for (int v = 0; v < (product == DOT4_I8 ? nv : 0); v++)
            sum[v] = dot4_signed(sum[v], rows[row], weights[v], in_halves);
        UNROLL for (int v = 0; v < nv; v++)
            sum[v] = in_order(sum[v]);
        rows[row] += 4;
    }
}
#endif

/* A product that holds its sums in another order needs this before a tile's first step, and again after its last. */
#ifndef regroup_sums
INLINE void regroup_sums(enum product product, int mr, int nv, u32v *sums) {}
#endif

/* Fetches the weights that come next into the second-level cache, `distance` bytes further with each step. */
struct prefetch {
    uintptr_t at;
    int distance;
};

INLINE void prefetch_steps(struct prefetch *prefetch, int steps) {
    if (prefetch && prefetch->distance)
        __builtin_prefetch((const void *)(prefetch->at += (uintptr_t)(steps * prefetch->distance)), 0, 2);
}

/* For a step that is longer than a cache line. */
INLINE void prefetch_lines(struct prefetch *prefetch) {
    UNROLL for (int at = 0; at < prefetch->distance; at += 64)
        __builtin_prefetch((const void *)(prefetch->at + (uintptr_t)at), 0, 2);
    prefetch->at += (uintptr_t)prefetch->distance;
}

/* Adds `steps` steps, from `offset` bytes into each input row, to `mr` rows of `columns` sums. Returns the next
 * weights. An integer product may read one step more, to fill a block. */
INLINE const uint8_t *accumulate(enum product product, int widens, int mr, int columns, u32v *sums,
                                 const uint8_t *const *inputs, ptrdiff_t offset, int steps, const uint8_t *weights,
                                 struct prefetch *prefetch) {
    const uint8_t *rows[MAX_MR];
    UNROLL for (int row = 0; row < mr; row++)
        rows[row] = inputs[row] + offset;
    ROLLED for (ptrdiff_t left = steps / BLOCK_STEPS; left != 0; left--) {
        prefetch_steps(prefetch, BLOCK_STEPS);
        multiply_block(product, widens, mr, columns, BLOCK_STEPS, sums, rows, &weights);
        UNROLL for (int row = 0; row < (steps >= 2 * BLOCK_STEPS ? mr : 0); row++)
            rows[row] = advanced(rows[row]);
    }
    /* Spelled out, so that the blocks that cannot run are dropped before they are unrolled. */
    if (steps % BLOCK_STEPS == 1) multiply_block(product, widens, mr, columns, 1, sums, rows, &weights);
    if (steps % BLOCK_STEPS == 2) multiply_block(product, widens, mr, columns, 2, sums, rows, &weights);
    if (steps % BLOCK_STEPS == 3) multiply_block(product, widens, mr, columns, 3, sums, rows, &weights);
    return weights;
}

/* Runs the statement for panel number `index` of `count` columns, with `first` its first column and `columns` its
 * width, a constant. Only the last panel may be narrower than `nv` vectors. */
#define WITH_PANEL(count, nv, index, ...)                                                                              \
    do {                                                                                                               \
        const int width = (nv) * LANES, first = (index) * width;                                                       \
        if ((count) % width && ((count) < width || (index) >= (count) / width)) {                                      \
            const int columns = (count) % width;                                                                       \
            __VA_ARGS__;                                                                                               \
        } else {                                                                                                       \
            const int columns = width;                                                                                 \
            __VA_ARGS__;                                                                                               \
        }                                                                                                              \
    } while (0)

#endif
