/* Softmax along rows, of codes or floats, with or without a mask. `Softmax` in layers/definitions.py defines it. */
#ifndef OFFRAMP_SOFTMAX_H
#define OFFRAMP_SOFTMAX_H

#include "operands.h"
#include "rows.h"
#include "transpose.h"

struct softmax_row {
    struct encoding input;
    struct output output;
    int count;
    float factor; /* from a difference of scores to a power of two */
    float multiplier;
    int half_bits; /* of the fixed point in which the powers of codes are summed */
    int masked, zeroes_empty_rows;
    struct matrices mask;
};

INLINE void softmax_scores(const struct softmax_row *s, const uint8_t *input, const uint8_t *mask, f32v *scores,
                           f32v *peaks, ptrdiff_t at, int columns) {
    u32v loaded[BLOCK_VECTORS];
    load_block(s->input.type, input + at * size_of(s->input.type), columns, loaded);
    EACH_VECTOR(columns) {
        const int count = lanes_of(vector, columns);
        /* Only differences of scores count, so without a mask the zero point can stay. */
        f32v x = s->masked || s->input.type == FLOAT32 ? centre(&s->input, loaded[vector]) : to_float(loaded[vector]);
        if (s->masked) {
            const ptrdiff_t stride = s->mask.column_stride, first = (at + vector * LANES) * stride;
            x = x * s->input.scale + (f32v)load_strided(FLOAT32, mask + 4 * first, stride, count);
            if (s->input.type != FLOAT32) x = choose(x < __builtin_inff(), x, splat(-__builtin_inff()));
        }
        scores[at / LANES + vector] = x = first_lanes(x, count, -__builtin_inff());
        peaks[vector] = vmax(peaks[vector], x);
    }
}

struct softmax_sums {
    f32v floats[BLOCK_VECTORS];
    u32v whole, high; /* `whole` may wrap: less the high halves, it is the sum of the low ones, which fits */
};

/* Turns a block of scores into their powers. At the lower limit a power is exactly zero. */
INLINE void softmax_powers(const struct softmax_row *s, f32v *x, f32v peak, struct softmax_sums *sums, int columns) {
    const f32v lowest = splat((float)(-127 - 2 * s->half_bits));
    f32v series[BLOCK_VECTORS], scale[BLOCK_VECTORS];
    EACH_VECTOR(columns) series[vector] = vmax(lowest, (x[vector] - peak) * s->factor);
    exp2_factors(series, scale, ceil_div(columns, LANES), 2 * s->half_bits);
    EACH_VECTOR(columns) {
        const f32v result = x[vector] = series[vector] * scale[vector];
        if (s->input.type == FLOAT32) sums->floats[vector] += result;
        else {
            const u32v fixed = (u32v)round_to_int(result);
            sums->whole += fixed;
            sums->high += fixed >> s->half_bits;
        }
    }
}

INLINE f32v fixed_total(const struct softmax_row *s, u32v whole, u32v high) {
    return to_float(high) * (float)(1 << s->half_bits) + to_float(whole - (high << s->half_bits));
}

INLINE f32v softmax_total(const struct softmax_row *s, const struct softmax_sums *sums) {
    if (s->input.type == FLOAT32)
        return sum_of_lanes((sums->floats[0] + sums->floats[1]) + (sums->floats[2] + sums->floats[3]));
    return fixed_total(s, integer_sum_of_lanes(sums->whole), integer_sum_of_lanes(sums->high));
}

INLINE void softmax_store(const struct softmax_row *s, const f32v *powers, f32v multiplier, uint8_t *output,
                          ptrdiff_t at, int columns) {
    f32v values[BLOCK_VECTORS];
    EACH_VECTOR(columns) values[vector] = powers[at / LANES + vector];
    finish_block(&s->output, values, multiplier, output, at, columns);
}

/* Starting from the lowest float makes the powers of a row that is all minus infinity zeros, not NaN. */
INLINE f32v softmax_peak(const struct softmax_row *s, const uint8_t *input, const uint8_t *mask, f32v *scores) {
    f32v peaks[BLOCK_VECTORS], peak = splat(-__FLT_MAX__);
    EACH_VECTOR(BLOCK) peaks[vector] = peak;
    EACH_BLOCK(s->count, softmax_scores(s, input, mask, scores, peaks, at, columns));
    EACH_VECTOR(min(s->count, BLOCK)) peak = vector ? vmax(peak, peaks[vector]) : peaks[0];
    return max_of_lanes(peak);
}

/* Turns scores into powers, and returns what scales them to the output. */
INLINE float softmax_multiplier(const struct softmax_row *s, f32v *scores, f32v peak) {
    struct softmax_sums sums = {0};
    EACH_BLOCK(s->count, softmax_powers(s, scores + at / LANES, peak, &sums, columns));
    const float total = softmax_total(s, &sums)[0];
    return s->zeroes_empty_rows && total == 0 ? 0 : s->multiplier / total;
}

#define SOFTMAX_ROWS 8

/* Some rows of one matrix, which lie `pitch` bytes apart. */
struct softmax_rows {
    int matrix, first, count;
    const uint8_t *input;
    uint8_t *output;
    ptrdiff_t input_pitch, output_pitch;
};

/* Each pass ends in a long chain of latencies, which the same pass over the next row can overlap.
 * `powers` has room for SOFTMAX_ROWS rows, each in whole vectors. */
INLINE void softmax_rows(const struct softmax_row *s, const struct job *job, struct softmax_rows rows,
                         f32v *restrict powers) {
    const ptrdiff_t vectors = ceil_div(s->count, LANES);
    f32v peaks[SOFTMAX_ROWS];
    float multipliers[SOFTMAX_ROWS];
    ROLLED for (int row = 0; row < rows.count; row++) {
        const uint8_t *mask = s->masked ? matrix_at(&s->mask, job, rows.matrix, rows.first + row, 0) : NULL;
        peaks[row] = softmax_peak(s, rows.input + row * rows.input_pitch, mask, powers + row * vectors);
    }
    ROLLED for (int row = 0; row < rows.count; row++)
        multipliers[row] = softmax_multiplier(s, powers + row * vectors, peaks[row]);
    ROLLED for (int row = 0; row < rows.count; row++) {
        uint8_t *output = rows.output + row * rows.output_pitch;
        EACH_BLOCK(s->count, softmax_store(s, powers + row * vectors, splat(multipliers[row]), output, at, columns));
    }
}

struct softmax {
    struct softmax_row row;
    struct operand input, result;
    int rows; /* in each matrix of the mask */
};

/* Rows of a few codes, or of a tile's bytes, are so short that each takes a lane instead. Returns how many of those go
 * together, or 0 for other rows. */
INLINE int rows_by_lanes(const struct softmax_row *s) {
    if (s->masked || s->input.type == FLOAT32) return 0;
    if (s->count <= BLOCK_VECTORS) return LANES;
    return s->count == TILE_BYTES && size_of(s->input.type) == 1 && size_of(s->output.type) == 1 ? TILE_BYTES : 0;
}

INLINE void transpose_codes(const uint8_t *from, int rows, int columns, ptrdiff_t size, uint8_t *to) {
    if (rows == columns && rows * size == TILE_BYTES)
        return transpose_tile(from, TILE_BYTES, to, TILE_BYTES, (int)size);
    UNROLL for (int i = 0; i < rows * columns; i++)
        copy_bytes(to + i * size, from + (i % rows * columns + i / rows) * size, (size_t)size);
}

INLINE void softmax_by_lanes(const struct softmax_row *s, const uint8_t *input, uint8_t *output) {
    const ptrdiff_t from_size = size_of(s->input.type), to_size = size_of(s->output.type);
    const int rows = rows_by_lanes(s);
    uint8_t planes[4 * TILE_BYTES * TILE_BYTES], results[4 * TILE_BYTES * TILE_BYTES];
    transpose_codes(input, rows, s->count, from_size, planes);
    ROLLED for (int row = 0; row < rows; row += LANES) {
        f32v x[TILE_BYTES], peak = splat(-__FLT_MAX__);
        struct softmax_sums sums = {0};
        UNROLL for (int i = 0; i < s->count; i++) {
            x[i] = to_float(load_lanes(s->input.type, planes + (i * rows + row) * from_size, LANES));
            peak = vmax(peak, x[i]);
        }
        UNROLL for (int i = 0; i < s->count; i += BLOCK_VECTORS)
            softmax_powers(s, x + i, peak, &sums, min(s->count - i, BLOCK_VECTORS) * LANES);
        const f32v multiplier = s->multiplier / fixed_total(s, sums.whole, sums.high);
        uint8_t *to[TILE_BYTES];
        UNROLL for (int i = 0; i < s->count; i++) {
            x[i] = finish(&s->output, x[i], multiplier);
            to[i] = results + (i * rows + row) * to_size;
        }
        store_rows(s->output.type, x, s->count, LANES, to);
    }
    transpose_codes(results, s->count, rows, to_size, output);
}

/* Items are rows. */
INLINE void softmax(const struct softmax *s, const struct job *job) {
    const ptrdiff_t length = s->row.count;
    int item = job->begin;
    for (const int rows = rows_by_lanes(&s->row); rows && item + rows <= job->end; item += rows)
        softmax_by_lanes(&s->row, element_at(&s->input, job, item * length),
                         element_at(&s->result, job, item * length));
    for (int count; item < job->end; item += count) {
        count = min(min(SOFTMAX_ROWS, job->end - item), s->rows - item % s->rows);
        const struct softmax_rows rows = {
            .matrix = item / s->rows,
            .first = item % s->rows,
            .count = count,
            .input = element_at(&s->input, job, item * length),
            .output = element_at(&s->result, job, item * length),
            .input_pitch = length * size_of(s->row.input.type),
            .output_pitch = length * size_of(s->row.output.type),
        };
        softmax_rows(&s->row, job, rows, (f32v *)job->workspace);
    }
}

#endif
