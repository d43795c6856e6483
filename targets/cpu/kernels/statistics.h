/* Softmax, normalization and argmax of codes, over the middle axis of [items, count, inner].
 * Their sums are integers, so the order of adding cannot change a result. */
#ifndef OFFRAMP_STATISTICS_H
#define OFFRAMP_STATISTICS_H

#include "launch.h"
#include "output.h"

struct statistics {
    struct encoding input;
    struct output output;
    int count, inner;
    float multiplier;
    double epsilon; /* of a normalization, in squared codes */
    int smallest;   /* argmin */
};

INLINE const uint8_t *statistics_input(const struct statistics *s, const struct job *job, int item) {
    return job->tensors[0] + (ptrdiff_t)item * s->count * s->inner * size_of(s->input.type);
}

/* Finishes and stores the item's values, which the caller has left at the start of the workspace. */
INLINE void statistics_store(const struct statistics *s, const struct job *job, int item, float multiplier) {
    const int length = s->count * s->inner, columns = min(length, LANES);
    ROLLED for (int block = 0; block < length; block += LANES) {
        const ptrdiff_t at = min(block, length - columns);
        const f32v value =
            finish(&s->output, (f32v)load_lanes(FLOAT32, job->workspace + 4 * at, columns), splat(multiplier));
        uint8_t *to = job->tensors[1] + ((ptrdiff_t)item * length + at) * size_of(s->output.type);
        store_rows(s->output.type, &value, 1, columns, &to);
    }
}

/* The weights are exp(-scale * d) for the low byte of d, a code's distance from the largest, and then for the high. */
INLINE void softmax(const struct statistics *s, const struct job *job) {
    const float *low = (const float *)job->weights, *high = low + 256;
    float *powers = (float *)job->workspace;
    for (int item = job->begin; item < job->end; item++) {
        const uint8_t *input = statistics_input(s, job, item);
        int largest = INT32_MIN;
        int64_t sum = 0;
        for (int i = 0; i < s->count; i++) largest = max(largest, load_code(s->input.type, input, i));
        ROLLED for (int i = 0; i < s->count; i++) {
            const int distance = largest - load_code(s->input.type, input, i);
            powers[i] = size_of(s->input.type) == 1 ? low[distance] : low[distance & 255] * high[distance >> 8];
            sum += (int64_t)(powers[i] * 0x1p32f);
        }
        statistics_store(s, job, item, s->multiplier / (float)((double)sum * 0x1p-32));
    }
}

INLINE void normalize(const struct statistics *s, const struct job *job) {
    const ptrdiff_t length = (ptrdiff_t)s->count * s->inner;
    float *values = (float *)job->workspace, *means = values + length + length % 2, *gains = means + s->inner;
    int64_t *sums = (int64_t *)(gains + s->inner), *squares = sums + s->inner;
    for (int item = job->begin; item < job->end; item++) {
        const uint8_t *input = statistics_input(s, job, item);
        for (int j = 0; j < s->inner; j++) sums[j] = squares[j] = 0;
        for (ptrdiff_t row = 0; row < length; row += s->inner) {
            for (int j = 0; j < s->inner; j++) {
                const int64_t code = load_code(s->input.type, input, row + j);
                sums[j] += code;
                squares[j] += code * code;
            }
        }
        for (int j = 0; j < s->inner; j++) {
            const double mean = (double)sums[j] / s->count, variance = (double)squares[j] / s->count - mean * mean;
            means[j] = (float)mean;
            gains[j] = (float)(1 / __builtin_sqrt((variance > 0 ? variance : 0) + s->epsilon));
        }
        for (ptrdiff_t row = 0; row < length; row += s->inner)
            for (int j = 0; j < s->inner; j++)
                values[row + j] = ((float)load_code(s->input.type, input, row + j) - means[j]) * gains[j];
        statistics_store(s, job, item, s->multiplier);
    }
}

INLINE void arg_reduce(const struct statistics *s, const struct job *job) {
    for (int item = job->begin; item < job->end; item++) {
        const uint8_t *input = statistics_input(s, job, item);
        for (int j = 0; j < s->inner; j++) {
            int best = INT32_MIN, found = 0;
            for (int i = 0; i < s->count; i++) {
                const int code = load_code(s->input.type, input, (ptrdiff_t)i * s->inner + j),
                          merit = s->smallest ? -code : code;
                if (merit > best) best = merit, found = i;
            }
            ((int64_t *)job->tensors[1])[(ptrdiff_t)item * s->inner + j] = found;
        }
    }
}

#endif
