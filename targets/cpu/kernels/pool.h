/* Max and average pools of any window, global ones included. Taps that fall in the padding are skipped. */
#ifndef OFFRAMP_POOL_H
#define OFFRAMP_POOL_H

#include "launch.h"
#include "rows.h"

struct pool {
    struct encoding input;
    struct output output;
    float multiplier;
    int averages;
    int is_global;        /* an average of the whole map, whose divisor is in the multiplier */
    int rounds_first;     /* it is rounded before the zero point is added */
    int keeps_zero_point; /* the codes themselves are averaged */
    int picks_bytes;      /* a max pool that keeps its 8-bit codes needs no widening */
    int height, width, channels, out_height, out_width;
    int kernel[2], strides[2], dilations[2], top, left;
    int columns; /* channels at once; the last block steps back to stay whole */
};

/* The taps of one axis that fall on the map, for a window that starts at `origin`. */
INLINE struct range pool_taps(const struct pool *s, int axis, int origin, int extent) {
    const int dilation = s->dilations[axis];
    return (struct range){ceil_div(max(-origin, 0), dilation),
                          min(s->kernel[axis], ceil_div(max(extent - origin, 0), dilation))};
}

/* Folds one tap's channels into `folded`. */
INLINE void pool_tap(const struct pool *s, const uint8_t *from, u32v *folded) {
    if (s->picks_bytes) {
        UNROLL for (int first = 0; first < s->columns; first += VECTOR_BYTES, folded++) {
            u32v x = {0};
            copy_bytes(&x, from + first, (size_t)min(VECTOR_BYTES, s->columns - first));
            *folded = pick_bytes(s->input.type, 1, x, *folded);
        }
        return;
    }
    u32v x[MAX_NV];
    load_block(s->input.type, from, s->columns, x);
    EACH_VECTOR(s->columns) {
        if (!s->averages) folded[vector] = (u32v)vmax((f32v)folded[vector], centre(&s->input, x[vector]));
        else if (s->input.type == FLOAT32) folded[vector] = (u32v)((f32v)folded[vector] + (f32v)x[vector]);
        else folded[vector] += x[vector];
    }
}

#define LONGEST_RUN 1024 /* floats that are added before their sum moves to a double, so that it cannot drift */

typedef double f64v __attribute__((vector_size(2 * VECTOR_BYTES)));

INLINE int pool_sums_doubles(const struct pool *s) {
    return s->averages && s->input.type == FLOAT32 && s->kernel[0] * s->kernel[1] > LONGEST_RUN;
}

INLINE void pool_carry(int vectors, u32v *folded, f64v *carried) {
    UNROLL for (int vector = 0; vector < vectors; vector++) {
        carried[vector] += __builtin_convertvector((f32v)folded[vector], f64v);
        folded[vector] = (u32v){0};
    }
}

INLINE void pool_block(const struct pool *s, const uint8_t *input, ptrdiff_t corner, struct range rows,
                       struct range columns, int cells, uint8_t *to) {
    const int vectors = ceil_div(s->columns, s->picks_bytes ? VECTOR_BYTES : LANES);
    const u32v lowest =
        s->picks_bytes ? (u32v){0} + (s->input.type == INT8 ? 0x80808080u : 0) : (u32v)splat(-__builtin_inff());
    u32v folded[MAX_TILE];
    f32v values[MAX_TILE];
    f64v carried[MAX_TILE];
    int run = 0;
    UNROLL for (int vector = 0; vector < vectors; vector++) {
        folded[vector] = s->averages ? (u32v){0} : lowest;
        carried[vector] = (f64v){0};
    }
    for (int y = rows.begin; y < rows.end; y++) {
        for (int x = columns.begin; x < columns.end; x++) {
            const ptrdiff_t tap =
                corner + ((ptrdiff_t)y * s->dilations[0] * s->width + x * s->dilations[1]) * s->channels;
            pool_tap(s, input + tap * size_of(s->input.type), folded);
            if (pool_sums_doubles(s) && ++run % LONGEST_RUN == 0) pool_carry(vectors, folded, carried);
        }
    }
    if (s->picks_bytes) {
        copy_bytes(to, folded, (size_t)s->columns);
        return;
    }
    const int taps = max(rows.end - rows.begin, 0) * max(columns.end - columns.begin, 0);
    const uint32_t zeros = (uint32_t)s->input.zero_point * (uint32_t)(s->keeps_zero_point ? taps - cells : taps);
    const float per_cell = s->multiplier * (1 / (float)cells);
    const float multiplier = s->is_global ? s->multiplier : per_cell;
    UNROLL for (int vector = 0; vector < vectors; vector++) {
        f32v x = s->averages && s->input.type != FLOAT32 ? to_float(folded[vector] - zeros) : (f32v)folded[vector];
        if (pool_sums_doubles(s)) x += __builtin_convertvector(carried[vector], f32v);
        if (!s->averages) values[vector] = finish(&s->output, x, splat(s->multiplier));
        else
            values[vector] =
                finish(&s->output, s->rounds_first ? round_to_whole(x * multiplier) : x * multiplier, splat(1));
    }
    store_rows(s->output.type, values, 1, s->columns, &to);
}

/* Items are output rows. The weights are an average's cell counts: one per output row, then one per output column. */
INLINE void pool(const struct pool *s, const struct job *job) {
    const int32_t *counts = (const int32_t *)job->weights;
    const uint8_t *input = job->tensors[0];
    uint8_t *output = job->tensors[1];
    for (int item = job->begin; item < job->end; item++) {
        const int y = item % s->out_height, top = y * s->strides[0] - s->top;
        const struct range rows = pool_taps(s, 0, top, s->height);
        ROLLED for (int x = 0; x < s->out_width; x++) {
            const int left = x * s->strides[1] - s->left;
            const struct range columns = pool_taps(s, 1, left, s->width);
            const int cells = s->averages ? max(counts[y] * counts[s->out_height + x], 1) : 1;
            const ptrdiff_t corner =
                (((ptrdiff_t)(item / s->out_height) * s->height + top) * s->width + left) * s->channels;
            const int whole = s->kernel[0] * s->kernel[1] <= 9 && rows.end - rows.begin == s->kernel[0] &&
                              columns.end - columns.begin == s->kernel[1];
            ROLLED for (int block = 0; block < s->channels; block += s->columns) {
                const int channel = min(block, s->channels - s->columns);
                uint8_t *to =
                    output + (((ptrdiff_t)item * s->out_width + x) * s->channels + channel) * size_of(s->output.type);
                /* Constant bounds let the common case unroll. */
                if (whole)
                    pool_block(s, input, corner + channel, (struct range){0, s->kernel[0]},
                               (struct range){0, s->kernel[1]}, cells, to);
                else pool_block(s, input, corner + channel, rows, columns, cells, to);
            }
        }
    }
}

#endif
