/* The product of two matrices. The right one is packed into panels at run time. */
#ifndef OFFRAMP_MATMUL_H
#define OFFRAMP_MATMUL_H

#include "gemm.h"
#include "launch.h"
#include "output.h"

struct matmul {
    enum { NEITHER, LEFT, RIGHT } constant; /* the operand that lies among the weights */
    int constant_offset;
    struct encoding left, right;
    struct output output;
    enum product product;
    int wide; /* the operands or their sums are too large for pairs */
    int shift;
    float multiplier;
    int m, k, n;
    int rows, vectors;
};

INLINE int matmul_steps(const struct matmul *s) { return s->product == FMA_F32 ? s->k : ceil_div(s->k, 2); }
INLINE int matmul_columns(const struct matmul *s) { return min(s->n, s->vectors * LANES); }
INLINE int64_t matmul_half(const struct matmul *s) { return ((int64_t)1 << s->shift) >> 1; }

INLINE u32v matmul_row(const struct matmul *s, const uint8_t *right, int k, int vector) {
    if (k >= s->k) return (u32v){0};
    const uint8_t *from = right + ((ptrdiff_t)k * s->n + vector * LANES) * size_of(s->right.type);
    return load_lanes(s->right.type, from, lanes_of(vector, matmul_columns(s))) - (uint32_t)s->right.zero_point;
}

INLINE u32v pair_up(u32v first, u32v second) {
#ifdef PAIRS_ARE_PLANAR
    return pack_halves((i32v)first, (i32v)second, 1);
#else
    return (first & 0xFFFF) | second << 16;
#endif
}

INLINE void matmul_pack(const struct matmul *s, const uint8_t *right, u32v *panel) {
    ROLLED for (int step = 0; step < matmul_steps(s); step++) {
        UNROLL for (int vector = 0; vector < s->vectors; vector++)
            *panel++ = s->product == FMA_F32 ? matmul_row(s, right, step, vector)
                                             : pair_up(matmul_row(s, right, 2 * step, vector),
                                                       matmul_row(s, right, 2 * step + 1, vector));
    }
}

INLINE void matmul_tile(const struct matmul *s, const uint8_t *left, const u32v *panel, uint8_t *output) {
    const uint8_t *inputs[MAX_MR];
    uint8_t *to[MAX_MR];
    u32v sums[MAX_TILE];
    f32v values[MAX_TILE];
    UNROLL for (int row = 0; row < s->rows; row++) {
        inputs[row] = left + (ptrdiff_t)row * s->k * operand_size(s->product);
        to[row] = output + (ptrdiff_t)row * s->n * size_of(s->output.type);
    }
    UNROLL for (int i = 0; i < s->rows * s->vectors; i++)
        sums[i] = (u32v){0} + (uint32_t)matmul_half(s);
    accumulate(s->product, 0, s->rows, s->vectors, sums, inputs, 0, matmul_steps(s), (const uint8_t *)panel, NULL);
    UNROLL for (int i = 0; i < s->rows * s->vectors; i++) {
        const f32v x = s->product == FMA_F32 ? (f32v)sums[i] : to_float(sums[i] & (uint32_t)(~(uint64_t)0 << s->shift));
        values[i] = s->output.type == INT32 ? (f32v)sums[i] : finish(&s->output, x, splat(s->multiplier));
    }
    store_rows(s->output.type, values, s->rows, matmul_columns(s), to);
}

/* One row of one panel, in 64-bit sums. */
INLINE void matmul_wide_row(const struct matmul *s, const uint8_t *left, const uint8_t *right, uint8_t *to) {
    int64_t sums[MAX_NV * LANES];
    f32v values[MAX_NV] = {0};
    for (int column = 0; column < matmul_columns(s); column++) sums[column] = matmul_half(s);
    ROLLED for (int k = 0; k < s->k; k++) {
        const int a = load_code(s->left.type, left, k) - s->left.zero_point;
        for (int column = 0; column < matmul_columns(s); column++)
            sums[column] +=
                (int64_t)a * (load_code(s->right.type, right, (ptrdiff_t)k * s->n + column) - s->right.zero_point);
    }
    ROLLED for (int column = 0; column < matmul_columns(s); column++) {
        const int64_t sum = sums[column] & (int64_t)(~(uint64_t)0 << s->shift);
        ((float *)values)[column] = (float)(sum >> 16) * 65536 + (float)(sum & 0xFFFF);
    }
    UNROLL for (int vector = 0; vector < s->vectors; vector++)
        values[vector] = finish(&s->output, values[vector], splat(s->multiplier));
    store_rows(s->output.type, values, 1, matmul_columns(s), &to);
}

/* Items are panels of each matrix of the batch. The weights say which left and right matrix each one takes. */
INLINE void matmul(const struct matmul *s, const struct job *job) {
    const int panels = ceil_div(s->n, matmul_columns(s));
    const int32_t *sources = (const int32_t *)job->weights;
    const ptrdiff_t out_row = s->n * size_of(s->output.type);
    const uint8_t *lefts = s->constant == LEFT ? job->weights + s->constant_offset : job->tensors[0];
    const uint8_t *rights =
        s->constant == RIGHT ? job->weights + s->constant_offset : job->tensors[s->constant == NEITHER];
    uint8_t *outputs = job->tensors[s->constant == NEITHER ? 2 : 1];
    u32v *panel = (u32v *)job->workspace;
    int16_t *centred = (int16_t *)(panel + (ptrdiff_t)matmul_steps(s) * s->vectors);
    for (int item = job->begin; item < job->end; item++) {
        const int matrix = item / panels, column = min(item % panels * matmul_columns(s), s->n - matmul_columns(s));
        const uint8_t *left = lefts + (ptrdiff_t)sources[2 * matrix] * s->m * s->k * size_of(s->left.type);
        const uint8_t *right =
            rights + ((ptrdiff_t)sources[2 * matrix + 1] * s->k * s->n + column) * size_of(s->right.type);
        uint8_t *output = outputs + (ptrdiff_t)matrix * s->m * out_row + column * size_of(s->output.type);
        if (s->wide) {
            ROLLED for (int row = 0; row < s->m; row++)
                matmul_wide_row(s, left + (ptrdiff_t)row * s->k * size_of(s->left.type), right, output + row * out_row);
            continue;
        }
        if (s->product == DOT2_I16) {
            if (item == job->begin || item % panels == 0)
                for (int i = 0; i < s->m * s->k; i++)
                    centred[i] = (int16_t)(load_code(s->left.type, left, i) - s->left.zero_point);
            left = (const uint8_t *)centred;
        }
        matmul_pack(s, right, panel);
        ROLLED for (int tile = 0; tile < s->m; tile += s->rows) {
            const ptrdiff_t row = min(tile, s->m - s->rows);
            matmul_tile(s, left + row * s->k * operand_size(s->product), panel, output + row * out_row);
        }
    }
}

#endif
