/* The product of two matrices that are both packed at run time: the left into rows, and the right into panels.
 *
 * Packing adds an offset to each code, to bring it into the range that the product takes. Where that leaves a zero
 * point, the sums start from the terms that cancel it: one for each row, and one for each column. */
#ifndef OFFRAMP_MATMUL_H
#define OFFRAMP_MATMUL_H

#include "gemm.h"
#include "operands.h"
#include "rows.h"

#define LONGEST_RUN_OF_STEPS 1024 /* a longer sum of floats is added up in runs, so that it cannot drift */

struct factor {
    struct matrices matrices;
    int offset, zero_point; /* the zero point is of the packed codes */
};

struct multiplication {
    struct factor left, right;
    struct output output;
    enum product product;
    int parts;  /* 2 where sums would not fit 32 bits: the left's low and high bytes are then rows of their own */
    int planar; /* the instruction set takes every lane's first weight, and then every lane's second */
    int shift;  /* where requantization is a shift: the bits that it drops */
    float multiplier;
    int rounds_first, zero_point, fits_halves; /* for `round_to_bytes` */
    int k, n, mr, nv;
    int row_size, panel_size; /* packed, in bytes; no row size where floats are multiplied in place */
};

INLINE int matmul_depth(const struct multiplication *s) { return 4 / (int)operand_size(s->product); }
INLINE int matmul_steps(const struct multiplication *s) { return ceil_div(s->k, matmul_depth(s)); }
INLINE int64_t matmul_half(const struct multiplication *s) { return ((int64_t)1 << s->shift) >> 1; }
INLINE enum element type_of(const struct factor *x) { return x->matrices.operand.encoding.type; }

/* One part of a packed row. For codes, it ends with its term. */
INLINE void pack_part(const struct multiplication *s, const uint8_t *restrict from, int part, uint8_t *restrict to) {
    uint32_t sum = 0;
    for (ptrdiff_t i = 0; i < s->k; i++) {
        int code = load_code(type_of(&s->left), from, i * s->left.matrices.column_stride) + s->left.offset;
        if (s->parts == 2) code = part ? (code + 128) >> 8 : (int8_t)code;
        if (s->product == FMA_F32) ((int32_t *)to)[i] = code;
        else if (s->product == DOT2_I16) ((int16_t *)to)[i] = (int16_t)code;
        else to[i] = (uint8_t)code;
        sum += (uint32_t)code;
    }
    if (s->right.zero_point) ((uint32_t *)to)[matmul_steps(s)] = -sum * (uint32_t)s->right.zero_point;
}

INLINE void pack_row(const struct multiplication *s, const uint8_t *from, uint8_t *to) {
    UNROLL for (int part = 0; part < s->parts; part++)
        pack_part(s, from, part, to + part * s->row_size / 2);
}

INLINE ptrdiff_t row_pitch(const struct multiplication *s) {
    return s->row_size ? s->row_size : 4 * (ptrdiff_t)s->left.matrices.row_stride;
}

/* Returns `count` rows of a left matrix, as a tile takes them. */
INLINE const uint8_t *pack_rows(const struct multiplication *s, const struct job *job, int matrix, int first, int count,
                                uint8_t *to) {
    if (!s->row_size) return matrix_at(&s->left.matrices, job, matrix, first, 0);
    ROLLED for (int row = 0; row < count; row++)
        pack_row(s, matrix_at(&s->left.matrices, job, matrix, first + row, 0), to + row * row_pitch(s));
    return to;
}

/* `count` columns of row `k` of the right matrix, with the offset added. */
INLINE u32v right_lanes(const struct multiplication *s, const uint8_t *right, int k, int count) {
    const struct matrices *x = &s->right.matrices;
    const uint8_t *row = right + (ptrdiff_t)k * x->row_stride * size_of(type_of(&s->right));
    return load_strided(type_of(&s->right), row, x->column_stride, count) + (uint32_t)s->right.offset;
}

/* One step of one vector, from the first `depth` of the step's rows. The rest are zeros. */
INLINE u32v pack_step(const struct multiplication *s, const uint8_t *right, int step, int depth, int count,
                      u32v *column_sums) {
    const struct matrices *x = &s->right.matrices;
    if (s->product == DOT4_I8 && depth == 4 && x->row_stride == 1) { /* transposed, so each lane is a word in memory */
        u32v words = {0};
        UNROLL for (int lane = 0; lane < count; lane++)
            words[lane] = load_word(right + 4 * step + (ptrdiff_t)lane * x->column_stride);
        words ^= s->right.offset ? 0x80808080 : 0;
        UNROLL for (int byte = 0; byte < 4; byte++)
            *column_sums += (u32v)((i32v)(words << 8 * byte) >> 24);
        return words;
    }
    u32v rows[4] = {0};
    UNROLL for (int i = 0; i < depth; i++)
        *column_sums += rows[i] = right_lanes(s, right, step * matmul_depth(s) + i, count);
    if (s->product == DOT4_I8) return (rows[0] & 0xFF) | (rows[1] & 0xFF) << 8 | (rows[2] & 0xFF) << 16 | rows[3] << 24;
    if (s->product == FMA_F32) return rows[0];
    return s->planar ? pack_halves((i32v)rows[0], (i32v)rows[1], 1) : (rows[0] & 0xFFFF) | rows[1] << 16;
}

/* One vector's columns of a panel that is `nv` vectors wide. A panel begins with what its sums start from. */
INLINE void pack_vector(const struct multiplication *s, const uint8_t *right, int count, int nv, u32v *to) {
    const int depth = matmul_depth(s);
    u32v column_sums = {0};
    ROLLED for (int step = 0; step < s->k / depth; step++)
        to[(ptrdiff_t)(1 + step) * nv] = pack_step(s, right, step, depth, count, &column_sums);
    if (s->k % depth)
        to[(ptrdiff_t)matmul_steps(s) * nv] = pack_step(s, right, s->k / depth, s->k % depth, count, &column_sums);
    const u32v centred_sums = column_sums - (uint32_t)s->k * (uint32_t)s->right.zero_point;
    to[0] = (uint32_t)matmul_half(s) - centred_sums * (uint32_t)s->left.zero_point;
}

INLINE void pack_panel(const struct multiplication *s, const struct job *job, int matrix, int first, int columns,
                       uint8_t *panel) {
    const int nv = ceil_div(columns, LANES), whole = columns / LANES;
    ROLLED for (int vector = 0; vector < whole; vector++)
        pack_vector(s, matrix_at(&s->right.matrices, job, matrix, 0, first + vector * LANES), LANES, nv,
                    (u32v *)panel + vector);
    if (whole < nv)
        pack_vector(s, matrix_at(&s->right.matrices, job, matrix, 0, first + whole * LANES), columns % LANES, nv,
                    (u32v *)panel + whole);
}

INLINE void matmul_long_sums(const struct multiplication *s, int nv, u32v *sums, const uint8_t *const *inputs,
                             const uint8_t *weights) {
    ROLLED for (ptrdiff_t step = 0; step < s->k; step += LONGEST_RUN_OF_STEPS) {
        u32v run[MAX_TILE] = {0};
        const int steps = min(LONGEST_RUN_OF_STEPS, s->k - (int)step);
        weights = accumulate(FMA_F32, 0, s->mr, nv * LANES, run, inputs, 4 * step, steps, weights, NULL);
        UNROLL for (int i = 0; i < s->mr * nv; i++)
            sums[i] = (u32v)((f32v)sums[i] + (f32v)run[i]);
    }
}

/* Stores sums that have become floats. */
INLINE void matmul_store(const struct multiplication *s, f32v *values, int rows, int columns, uint8_t *const *to) {
    const int count = rows * ceil_div(columns, LANES);
    UNROLL for (int i = 0; i < count; i++)
        if (s->output.type != INT32) values[i] = rescale(&s->output, values[i], splat(s->multiplier));
    if (!s->rounds_first) return store_rows(s->output.type, values, rows, columns, to);
    u32v codes[MAX_TILE / 4];
    UNROLL for (int first = 0; first < count; first += 4) {
        f32v four[4];
        UNROLL for (int i = 0; i < 4; i++)
            four[i] = values[min(first + i, count - 1)];
        codes[first / 4] = round_to_bytes(four, s->zero_point, s->output.type == INT8, s->fits_halves);
    }
    store_narrowed(s->output.type, codes, rows, columns, to);
}

/* `low + 256 * high`, less the bits that a shift drops, as `sum_as_float` in layers/arithmetic.py rounds it. */
INLINE f32v join_parts(const struct multiplication *s, u32v low, u32v high) {
    const uint64_t kept = ~(uint64_t)0 << s->shift;
    const i32v upper = (i32v)high + ((i32v)low >> 8);
    const u32v lower = ((u32v)upper << 8 | (low & 0xFF)) & (uint32_t)(kept & 0xFFFF);
    return multiply_add(to_float((u32v)(upper >> 8) & (uint32_t)(kept >> 16)), splat(65536), to_float(lower));
}

INLINE void matmul_tile(const struct multiplication *s, const uint8_t *left, const uint8_t *panel, int columns,
                        uint8_t *output, ptrdiff_t output_pitch) {
    const int nv = ceil_div(columns, LANES), count = s->mr * nv;
    const uint8_t *inputs[MAX_MR], *weights = panel + nv * VECTOR_BYTES;
    uint8_t *to[MAX_MR];
    u32v sums[MAX_TILE];
    f32v values[MAX_TILE];
    UNROLL for (int row = 0; row < s->mr * s->parts; row++) { /* the rows' low parts, and then any high ones */
        const int part = row / s->mr, has_column_terms = part == 0 && (s->left.zero_point || s->shift);
        inputs[row] = left + row % s->mr * row_pitch(s) + part * s->row_size / 2;
        to[row] = output + row % s->mr * output_pitch;
        const uint32_t term = s->right.zero_point ? load_word(inputs[row] + 4 * matmul_steps(s)) : 0;
        UNROLL for (int vector = 0; vector < nv; vector++)
            sums[row * nv + vector] = term + (has_column_terms ? ((const u32v *)panel)[vector] : (u32v){0});
    }
    if (s->product == FMA_F32 && s->k > 4 * LONGEST_RUN_OF_STEPS) matmul_long_sums(s, nv, sums, inputs, weights);
    else accumulate(s->product, 0, s->mr * s->parts, nv * LANES, sums, inputs, 0, matmul_steps(s), weights, NULL);
    UNROLL for (int i = 0; i < count; i++) {
        if (s->product == FMA_F32 || s->output.type == INT32) values[i] = (f32v)sums[i];
        else if (s->parts == 2) values[i] = join_parts(s, sums[i], sums[count + i]);
        else values[i] = to_float(sums[i] & (uint32_t)(~(uint64_t)0 << s->shift));
    }
    matmul_store(s, values, s->mr, columns, to);
}

/* `count` rows times one panel. The last tile steps back to stay whole. */
INLINE void matmul_panel(const struct multiplication *s, const uint8_t *left, int count, const uint8_t *panel,
                         int columns, uint8_t *output, ptrdiff_t output_pitch) {
    ROLLED for (int tile = 0; tile < count; tile += s->mr) {
        const ptrdiff_t row = min(tile, count - s->mr);
        matmul_tile(s, left + row * row_pitch(s), panel, columns, output + row * output_pitch, output_pitch);
    }
}

INLINE int matmul_panels(const struct multiplication *s) { return ceil_div(s->n, s->nv * LANES); }

struct matmul {
    struct multiplication product;
    struct matrices result;
    int m;
    int wide; /* the sums do not fit 32 bits even in two parts */
};

/* One row of one panel, in 64-bit sums, from operands that are not packed. */
INLINE void matmul_wide_row(const struct multiplication *s, const uint8_t *left, const uint8_t *right, int columns,
                            uint8_t *to) {
    const struct encoding *a = &s->left.matrices.operand.encoding, *b = &s->right.matrices.operand.encoding;
    int64_t sums[MAX_NV * LANES];
    f32v values[MAX_NV] = {0};
    for (int column = 0; column < columns; column++) sums[column] = matmul_half(s);
    ROLLED for (ptrdiff_t k = 0; k < s->k; k++) {
        const int64_t steps = load_code(a->type, left, k) - a->zero_point;
        for (int column = 0; column < columns; column++)
            sums[column] += steps * (load_code(b->type, right, k * s->n + column) - b->zero_point);
    }
    ROLLED for (int column = 0; column < columns; column++) {
        const int64_t sum = sums[column] & (int64_t)(~(uint64_t)0 << s->shift);
        ((float *)values)[column] = (float)(sum >> 16) * 65536 + (float)(sum & 0xFFFF);
    }
    matmul_store(s, values, 1, columns, &to);
}

INLINE void matmul_item(const struct matmul *s, const struct job *job, const uint8_t *left, int matrix, int first,
                        int columns) {
    const struct multiplication *p = &s->product;
    uint8_t *output = matrix_at(&s->result, job, matrix, 0, first);
    const ptrdiff_t pitch = s->result.row_stride * size_of(p->output.type);
    if (s->wide) {
        ROLLED for (int row = 0; row < s->m; row++)
            matmul_wide_row(p, matrix_at(&p->left.matrices, job, matrix, row, 0),
                            matrix_at(&p->right.matrices, job, matrix, 0, first), columns, output + row * pitch);
        return;
    }
    pack_panel(p, job, matrix, first, columns, job->workspace);
    matmul_panel(p, left, s->m, job->workspace, columns, output, pitch);
}

/* Items are the panels of each matrix of the batch. The workspace holds one panel, and then the packed rows. */
INLINE void matmul(const struct matmul *s, const struct job *job) {
    const struct multiplication *p = &s->product;
    const uint8_t *left = NULL;
    for (int item = job->begin; item < job->end; item++) {
        const int matrix = item / matmul_panels(p), panel = item % matmul_panels(p);
        if (!s->wide && (item == job->begin || panel == 0))
            left = pack_rows(p, job, matrix, 0, s->m, job->workspace + p->panel_size);
        WITH_PANEL(p->n, p->nv, panel, matmul_item(s, job, left, matrix, first, columns));
    }
}

#endif
