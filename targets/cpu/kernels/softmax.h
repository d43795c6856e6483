/* Softmax along rows, of codes or floats, with or without a mask. `Softmax` in layers/definitions.py defines it. */
#ifndef OFFRAMP_SOFTMAX_H
#define OFFRAMP_SOFTMAX_H

#include "operands.h"
#include "rows.h"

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
                           f32v *peaks, int at, int columns) {
    u32v loaded[BLOCK_VECTORS];
    load_block(s->input.type, input + at * size_of(s->input.type), columns, loaded);
    EACH_VECTOR(columns) {
        const int count = lanes_of(vector, columns);
        f32v x = centre(&s->input, loaded[vector]);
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

/* Turns a block of scores into their powers. The vectors go through each step together, to hide its latency. */
INLINE void softmax_powers(const struct softmax_row *s, f32v *x, f32v peak, struct softmax_sums *sums, int columns) {
    static const float SERIES[] = {0x1.3cea88p-7f, 0x1.c6b752p-5f, 0x1.ebf9bcp-3f, 0x1.62e42ap-1f, 1};
    const float bias = (float)(127 + 2 * s->half_bits);
    const f32v shifter = splat(ROUNDING_SHIFTER + bias);
    f32v power[BLOCK_VECTORS], shifted[BLOCK_VECTORS], series[BLOCK_VECTORS];
    EACH_VECTOR(columns) power[vector] = vmax(splat(-bias), (x[vector] - peak) * s->factor);
    EACH_VECTOR(columns) shifted[vector] = power[vector] + shifter;
    EACH_VECTOR(columns) power[vector] -= shifted[vector] - shifter;
    EACH_VECTOR(columns) series[vector] = splat(0x1.5bba14p-10f);
    UNROLL for (int term = 0; term < 5; term++)
        EACH_VECTOR(columns) series[vector] = vfma(series[vector], power[vector], splat(SERIES[term]));
    EACH_VECTOR(columns) {
        const f32v result = x[vector] = series[vector] * (f32v)((u32v)shifted[vector] << 23);
        if (s->input.type == FLOAT32) sums->floats[vector] += result;
        else {
            const u32v fixed = (u32v)round_to_int(result);
            sums->whole += fixed;
            sums->high += fixed >> s->half_bits;
        }
    }
}

INLINE f32v softmax_total(const struct softmax_row *s, const struct softmax_sums *sums) {
    if (s->input.type == FLOAT32)
        return sum_of_lanes((sums->floats[0] + sums->floats[1]) + (sums->floats[2] + sums->floats[3]));
    const u32v high = integer_sum_of_lanes(sums->high),
               low = integer_sum_of_lanes(sums->whole) - (high << s->half_bits);
    return to_float(high) * (float)(1 << s->half_bits) + to_float(low);
}

INLINE void softmax_store(const struct softmax_row *s, const f32v *powers, f32v multiplier, uint8_t *output, int at,
                          int columns) {
    f32v values[BLOCK_VECTORS];
    EACH_VECTOR(columns) values[vector] = powers[at / LANES + vector];
    finish_block(&s->output, values, multiplier, output, at, columns);
}

/* `powers` has room for the row, in whole vectors. */
INLINE void softmax_row(const struct softmax_row *s, const uint8_t *input, const uint8_t *mask, f32v *restrict powers,
                        uint8_t *output) {
    /* Starting from the lowest float makes the powers of a row that is all minus infinity zeros, not NaN. */
    f32v peaks[BLOCK_VECTORS];
    struct softmax_sums sums = {0};
    EACH_VECTOR(BLOCK) peaks[vector] = splat(-__FLT_MAX__);
    EACH_BLOCK(s->count, softmax_scores(s, input, mask, powers, peaks, at, columns));
    const f32v peak = max_of_lanes(vmax(vmax(peaks[0], peaks[1]), vmax(peaks[2], peaks[3])));
    EACH_BLOCK(s->count, softmax_powers(s, powers + at / LANES, peak, &sums, columns));
    const f32v total = softmax_total(s, &sums);
    f32v multiplier = splat(s->multiplier / total[0]);
    if (s->zeroes_empty_rows) multiplier = choose(total == 0, splat(0), multiplier);
    EACH_BLOCK(s->count, softmax_store(s, powers, multiplier, output, at, columns));
}

INLINE const uint8_t *softmax_mask(const struct softmax_row *s, const struct job *job, int matrix, int row) {
    return s->masked ? matrix_at(&s->mask, job, matrix, row, 0) : NULL;
}

struct softmax {
    struct softmax_row row;
    struct operand input, result;
    int rows; /* in each matrix of the mask */
};

/* Items are rows. */
INLINE void softmax(const struct softmax *s, const struct job *job) {
    for (int item = job->begin; item < job->end; item++) {
        const ptrdiff_t first = (ptrdiff_t)item * s->row.count;
        softmax_row(&s->row, element_at(&s->input, job, first),
                    softmax_mask(&s->row, job, item / s->rows, item % s->rows), (f32v *)job->workspace,
                    element_at(&s->result, job, first));
    }
}

#endif
