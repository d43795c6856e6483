/* Normalization, reductions and argmax, over the middle axis of [items, count, inner].
 * Sums of codes are integers, so the order of adding cannot change a result. */
#ifndef OFFRAMP_STATISTICS_H
#define OFFRAMP_STATISTICS_H

#include "launch.h"
#include "rows.h"

enum reduction { REDUCE_SUM, REDUCE_MIN, REDUCE_MAX };

struct statistics {
    struct encoding input;
    struct output output;
    int count, inner;
    float multiplier;
    double epsilon; /* of a normalization, in squared steps */
    enum reduction reduction;
    int rounds_first; /* a reduction is rounded before its zero point is added */
};

INLINE const uint8_t *statistics_input(const struct statistics *s, const struct job *job, int item) {
    return job->tensors[0] + (ptrdiff_t)item * s->count * s->inner * size_of(s->input.type);
}

struct moments {
    float mean, gain;
};

INLINE struct moments moments_of_codes(const struct statistics *s, int64_t sum, int64_t squares) {
    const double mean = (double)sum / s->count, variance = (double)squares / s->count - mean * mean;
    return (struct moments){(float)mean, (float)(1 / __builtin_sqrt((variance > 0 ? variance : 0) + s->epsilon))};
}

#define EXACT_RUN 32768 /* codes whose sum fits 32 bits, and 8-bit ones whose squares do */

INLINE struct moments moments_of_code_row(const struct statistics *s, const uint8_t *row) {
    int64_t sum = 0, squares = 0;
    for (ptrdiff_t first = 0; first < s->count; first += EXACT_RUN) {
        int32_t part = 0;
        uint32_t narrow_squares = 0;
        for (int i = 0; i < min(EXACT_RUN, s->count - (int)first); i++) {
            const int code = load_code(s->input.type, row, first + i);
            part += code;
            if (size_of(s->input.type) == 1) narrow_squares += (uint32_t)(code * code);
            else squares += (uint32_t)code * (uint32_t)code;
        }
        sum += part;
        squares += narrow_squares;
    }
    return moments_of_codes(s, sum, squares);
}

/* Adds a block's distances from `mean`, or their squares, to `sums`. */
INLINE void add_distances(const float *row, float mean, int squared, f32v *sums, int columns) {
    EACH_VECTOR(columns) {
        const int count = lanes_of(vector, columns);
        const f32v x = (f32v)load_lanes(FLOAT32, (const uint8_t *)(row + vector * LANES), count);
        const f32v distance = first_lanes(x - mean, count, 0);
        sums[vector] = squared ? multiply_add(distance, distance, sums[vector]) : sums[vector] + distance;
    }
}

INLINE float mean_distance(const struct statistics *s, const float *row, float mean, int squared) {
    f32v sums[BLOCK_VECTORS] = {0};
    EACH_BLOCK(s->count, add_distances(row + at, mean, squared, sums, columns));
    return sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]))[0] / (float)s->count;
}

/* Two passes, since floats far from zero would lose their variance in a difference of squares. */
INLINE struct moments moments_of_float_row(const struct statistics *s, const float *row) {
    const float mean = mean_distance(s, row, 0, 0);
    return (struct moments){mean, 1 / __builtin_sqrtf(mean_distance(s, row, mean, 1) + (float)s->epsilon)};
}

/* With `inner` above one, each column has its own mean and gain. */
INLINE void normalize_block(const struct statistics *s, const uint8_t *input, const float *means, const float *gains,
                            uint8_t *output, ptrdiff_t at, int columns) {
    u32v loaded[BLOCK_VECTORS];
    f32v values[BLOCK_VECTORS];
    load_block(s->input.type, input + at * size_of(s->input.type), columns, loaded);
    EACH_VECTOR(columns) {
        const f32v x = s->input.type == FLOAT32 ? (f32v)loaded[vector] : to_float(loaded[vector]);
        const ptrdiff_t first = at + vector * LANES;
        values[vector] = s->inner == 1 ? (x - *means) * *gains
                                       : (x - (f32v)load_vector(means + first)) * (f32v)load_vector(gains + first);
    }
    finish_block(&s->output, values, splat(s->multiplier), output, at, columns);
}

INLINE void normalize_columns(const struct statistics *s, const uint8_t *input, uint8_t *workspace, uint8_t *output) {
    int64_t *restrict sums = (int64_t *)workspace, *restrict squares = sums + s->inner;
    float *means = (float *)(squares + s->inner), *gains = means + s->inner;
    const ptrdiff_t length = (ptrdiff_t)s->count * s->inner;
    for (int j = 0; j < s->inner; j++) sums[j] = squares[j] = 0;
    for (ptrdiff_t row = 0; row < length; row += s->inner) {
        for (int j = 0; j < s->inner; j++) {
            const int64_t code = load_code(s->input.type, input, row + j);
            sums[j] += code;
            squares[j] += code * code;
        }
    }
    for (int j = 0; j < s->inner; j++) {
        const struct moments moments = moments_of_codes(s, sums[j], squares[j]);
        means[j] = moments.mean, gains[j] = moments.gain;
    }
    for (ptrdiff_t row = 0; row < length; row += s->inner)
        EACH_BLOCK(s->inner, normalize_block(s, input + row * size_of(s->input.type), means, gains,
                                             output + row * size_of(s->output.type), at, columns));
}

INLINE void normalize(const struct statistics *s, const struct job *job) {
    for (int item = job->begin; item < job->end; item++) {
        const uint8_t *input = statistics_input(s, job, item);
        uint8_t *output = job->tensors[1] + (ptrdiff_t)item * s->count * s->inner * size_of(s->output.type);
        if (s->inner > 1) {
            normalize_columns(s, input, job->workspace, output);
            continue;
        }
        const struct moments moments =
            s->input.type == FLOAT32 ? moments_of_float_row(s, (const float *)input) : moments_of_code_row(s, input);
        EACH_BLOCK(s->count, normalize_block(s, input, &moments.mean, &moments.gain, output, at, columns));
    }
}

INLINE int reduce_step(enum reduction reduction, int a, int b) {
    return reduction == REDUCE_SUM ? a + b : reduction == REDUCE_MIN ? min(a, b) : max(a, b);
}

INLINE void reduce_store(const struct statistics *s, const int32_t *totals, uint8_t *output, ptrdiff_t at,
                         int columns) {
    f32v values[BLOCK_VECTORS];
    EACH_VECTOR(columns) {
        values[vector] = to_float(load_vector(totals + at + vector * LANES)) * s->multiplier;
        if (s->rounds_first) values[vector] = round_to_whole(values[vector]);
    }
    finish_block(&s->output, values, splat(1), output, at, columns);
}

INLINE void reduce(const struct statistics *s, const struct job *job) {
    int32_t *restrict totals = (int32_t *)job->workspace;
    for (int item = job->begin; item < job->end; item++) {
        const uint8_t *restrict input = statistics_input(s, job, item);
        for (int j = 0; j < s->inner; j++) totals[j] = load_code(s->input.type, input, j) - s->input.zero_point;
        for (ptrdiff_t row = 1; row < s->count; row++) {
            for (int j = 0; j < s->inner; j++) {
                const int steps = load_code(s->input.type, input, row * s->inner + j) - s->input.zero_point;
                totals[j] = reduce_step(s->reduction, totals[j], steps);
            }
        }
        uint8_t *output = job->tensors[1] + (ptrdiff_t)item * s->inner * size_of(s->output.type);
        EACH_BLOCK(s->inner, reduce_store(s, totals, output, at, columns));
    }
}

/* The first of equal codes wins. */
INLINE void arg_reduce(const struct statistics *s, const struct job *job) {
    for (int item = job->begin; item < job->end; item++) {
        const uint8_t *input = statistics_input(s, job, item);
        for (int j = 0; j < s->inner; j++) {
            int best = INT32_MIN, found = 0;
            for (int i = 0; i < s->count; i++) {
                const int code = load_code(s->input.type, input, (ptrdiff_t)i * s->inner + j),
                          merit = s->reduction == REDUCE_MIN ? -code : code;
                if (merit > best) best = merit, found = i;
            }
            ((int64_t *)job->tensors[1])[(ptrdiff_t)item * s->inner + j] = found;
        }
    }
}

#endif
