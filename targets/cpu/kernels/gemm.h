/* The register tile under every convolution and matrix product. */
#ifndef OFFRAMP_GEMM_H
#define OFFRAMP_GEMM_H

#include "elements.h"

#define MAX_MR 16
#define MAX_NV 8

/* What one step multiplies: always four bytes of each input row, by one vector of weights per vector of outputs. */
enum product { FMA_F32, DOT2_I16, DOT4_I8 };

INLINE ptrdiff_t operand_size(enum product product) { return product == FMA_F32 ? 4 : product == DOT2_I16 ? 2 : 1; }

/* Weights for pairs may be stored as bytes, and widened as they are loaded. */
INLINE ptrdiff_t weight_vector_size(int widens) { return widens ? VECTOR_BYTES / 2 : VECTOR_BYTES; }

INLINE u32v load_weights(int widens, const uint8_t *from) {
    return widens ? load_halves(INT8, from, 2 * LANES) : load_vector(from);
}

INLINE u32v multiply_step(enum product product, u32v sum, const uint8_t *x, u32v weights) {
    if (product == FMA_F32) return (u32v)multiply_add(splat(*(const float *)x), (f32v)weights, (f32v)sum);
    return product == DOT2_I16 ? dot2_i16(sum, x, weights) : dot4_i8(sum, x, weights);
}

/* Fetches the weights that come next into the second-level cache, `pace` bytes with each step. */
struct lookahead {
    uintptr_t at;
    int pace;
};

/* Adds `steps` steps, from `offset` bytes into each input row, to rows x vectors sums. Returns the next weights. */
INLINE const uint8_t *accumulate(enum product product, int widens, int rows, int vectors, u32v *sums,
                                 const uint8_t *const *inputs, ptrdiff_t offset, int steps, const uint8_t *weights,
                                 struct lookahead *ahead) {
    ROLLED for (ptrdiff_t at = offset; at < offset + 4 * (ptrdiff_t)steps; at += 4) {
        u32v loaded[MAX_NV];
        UNROLL for (int vector = 0; vector < vectors; vector++)
            loaded[vector] = load_weights(widens, weights + vector * weight_vector_size(widens));
        weights += vectors * weight_vector_size(widens);
        if (ahead && ahead->pace) __builtin_prefetch((const void *)(ahead->at += (uintptr_t)ahead->pace), 0, 2);
        UNROLL for (int row = 0; row < rows; row++) {
            u32v *sum = sums + row * vectors;
            UNROLL for (int vector = 0; vector < vectors; vector++)
                sum[vector] = multiply_step(product, sum[vector], inputs[row] + at, loaded[vector]);
            UNROLL for (int vector = 0; vector < vectors; vector++)
                sum[vector] = in_order(sum[vector]);
        }
    }
    return weights;
}

#endif
