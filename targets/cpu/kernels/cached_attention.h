/* Attention over the valid rows of a cache, read where they lie. `cached_attention` in ir/ops/attention.py defines it.
 *
 * A decoder has few queries for each run, so packing the cache for a matrix product would cost more than it saves. */
#ifndef OFFRAMP_CACHED_ATTENTION_H
#define OFFRAMP_CACHED_ATTENTION_H

#include "launch.h"
#include "softmax.h"

#define MOST_HEADS_TOGETHER 3

struct cached_attention {
    struct softmax_row softmax;
    int tokens, heads, groups, rows, depth, value_depth;
    int together; /* heads of one group that share a pass over its values */
};

/* Lane i of the result is the sum of the lanes of x[i]. Each level halves the vectors that are left. */
INLINE f32v sums_of_vectors(f32v *x) {
    UNROLL for (int level = 0; 1 << level < LANES; level++) {
        i32v upper = {0};
        UNROLL for (int lane = 0; lane < LANES; lane++)
            upper[lane] = -(lane >> level & 1);
        UNROLL for (int i = 0; i < LANES >> (level + 1); i++)
            x[i] =
                choose(upper, x[2 * i + 1], x[2 * i]) + swap_lanes(choose(upper, x[2 * i], x[2 * i + 1]), 1 << level);
    }
    return x[0];
}

INLINE f32v float_lanes(const float *row, int vector, int count) {
    return (f32v)load_lanes(FLOAT32, (const uint8_t *)(row + vector * LANES), lanes_of(vector, count));
}

/* The products of a query with `count` keys, at most LANES. The last key fills the other lanes. */
INLINE f32v key_scores(const struct cached_attention *s, const float *query, const float *keys, int count) {
    f32v sums[LANES] = {0};
    EACH_VECTOR(s->depth) {
        const f32v x = float_lanes(query, vector, s->depth);
        UNROLL for (int key = 0; key < LANES; key++)
            sums[key] =
                multiply_add(x, float_lanes(keys + min(key, count - 1) * s->depth, vector, s->depth), sums[key]);
    }
    return sums_of_vectors(sums);
}

/* Leaves a power for each of `count` keys, and returns the factor that makes their sum one. */
INLINE float attention_weights(const struct cached_attention *s, const float *query, const float *keys, int count,
                               f32v *powers) {
    f32v peak = splat(-__FLT_MAX__);
    int at = 0;
    ROLLED for (; at + LANES <= count; at += LANES)
        peak = vmax(peak, powers[at / LANES] = key_scores(s, query, keys + (ptrdiff_t)at * s->depth, LANES));
    if (at < count)
        peak = vmax(peak, powers[at / LANES] = key_scores(s, query, keys + (ptrdiff_t)at * s->depth, count - at));
    const f32v absent = splat(-__builtin_inff());
    EACH_VECTOR(BLOCK) store_vector((uint8_t *)powers + 4 * count + vector * VECTOR_BYTES, (u32v)absent);
    struct softmax_sums sums = {0};
    peak = max_of_lanes(peak);
    ROLLED for (at = 0; at < count; at += BLOCK)
        softmax_powers(&s->softmax, powers + at / LANES, peak, &sums, BLOCK);
    return 1 / softmax_total(&s->softmax, &sums)[0];
}

INLINE void blend_values(const struct cached_attention *s, const uint8_t *powers, ptrdiff_t pitch, const float *factors,
                         const float *values, int count, float *output, int columns) {
    f32v sums[MOST_HEADS_TOGETHER][BLOCK_VECTORS] = {0};
    ROLLED for (ptrdiff_t row = 0; row < count; row++) {
        UNROLL for (int head = 0; head < s->together; head++) {
            const f32v weight = (f32v)((u32v){0} + load_word(powers + head * pitch + 4 * row));
            EACH_VECTOR(columns) {
                const f32v value = float_lanes(values + row * s->value_depth, vector, columns);
                sums[head][vector] = multiply_add(weight, value, sums[head][vector]);
            }
        }
    }
    UNROLL for (int head = 0; head < s->together; head++) {
        EACH_VECTOR(columns) {
            const f32v result = sums[head][vector] * factors[head];
            copy_bytes(output + head * s->value_depth + vector * LANES, &result, 4 * (size_t)lanes_of(vector, columns));
        }
    }
}

/* An item is one token of `together` heads. The tokens of those heads are neighbours, and share the cache's lines. */
INLINE void cached_attention(const struct cached_attention *s, const struct job *job) {
    const ptrdiff_t pitch = (ceil_div(s->rows, LANES) + BLOCK_VECTORS) * VECTOR_BYTES;
    ROLLED for (int item = job->begin; item < job->end; item++) {
        const int token = item % s->tokens, first = item / s->tokens * s->together;
        const int count = min(max(load_code(INT32, job->tensors[3], token), 1), s->rows);
        const ptrdiff_t place = (ptrdiff_t)token * s->heads + first;
        const ptrdiff_t first_row = (ptrdiff_t)(first / (s->heads / s->groups)) * s->rows;
        const float *queries = (const float *)job->tensors[0] + place * s->depth;
        const float *keys = (const float *)job->tensors[1] + first_row * s->depth;
        const float *values = (const float *)job->tensors[2] + first_row * s->value_depth;
        float *output = (float *)job->tensors[4] + place * s->value_depth, factors[MOST_HEADS_TOGETHER];
        ROLLED for (int head = 0; head < s->together; head++)
            factors[head] =
                attention_weights(s, queries + head * s->depth, keys, count, (f32v *)(job->workspace + head * pitch));
        EACH_BLOCK(s->value_depth,
                   blend_values(s, job->workspace, pitch, factors, values + at, count, output + at, columns));
    }
}

#endif
