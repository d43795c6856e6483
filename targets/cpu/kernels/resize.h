/* Bilinear and nearest resize. Input rows are resized across, each once, and two of them blend into an output row. */
#ifndef OFFRAMP_RESIZE_H
#define OFFRAMP_RESIZE_H

#include "launch.h"
#include "rows.h"

struct resize {
    struct encoding input;
    struct output output;
    float multiplier;
    int blends; /* else every coordinate is whole */
    int copies; /* and the codes stay as they are */
    int height, width, channels, out_height, out_width;
    int line; /* floats in the workspace for each resized row, with a vector to spare */
};

/* The weights hold one of these per output row, and then per output column. */
struct sample {
    int32_t first, second;
    float weight;
};

INLINE f32v resize_blend(const struct resize *s, f32v first, f32v second, float weight) {
    return s->blends ? vfma(second - first, splat(weight), first) : first;
}

/* A last vector that is only partly filled runs into the next pixel, which then overwrites it. */
INLINE void resize_channels(const struct resize *s, const uint8_t *row, struct sample column, float *pixel,
                            ptrdiff_t at, int columns) {
    const ptrdiff_t size = size_of(s->input.type);
    u32v a[BLOCK_VECTORS], b[BLOCK_VECTORS];
    load_block(s->input.type, row + (column.first * s->channels + at) * size, columns, a);
    load_block(s->input.type, row + (column.second * s->channels + at) * size, columns, b);
    EACH_VECTOR(columns) {
        const f32v x = resize_blend(s, centre(&s->input, a[vector]), centre(&s->input, b[vector]), column.weight);
        store_vector(pixel + at + vector * LANES, (u32v)x);
    }
}

INLINE void resize_down(const struct resize *s, const float *first, const float *second, float weight, uint8_t *output,
                        ptrdiff_t at, int columns) {
    f32v values[BLOCK_VECTORS];
    EACH_VECTOR(columns) {
        const ptrdiff_t offset = at + vector * LANES;
        values[vector] = resize_blend(s, (f32v)load_vector(first + offset), (f32v)load_vector(second + offset), weight);
    }
    finish_block(&s->output, values, splat(s->multiplier), output, at, columns);
}

/* Items are output rows. The workspace holds an even and an odd input row, since an output blends neighbours. */
INLINE void resize(const struct resize *s, const struct job *job) {
    const struct sample *down = (const struct sample *)job->weights, *across = down + s->out_height;
    const ptrdiff_t pitch = s->width * s->channels * size_of(s->input.type),
                    pixel = s->channels * size_of(s->output.type);
    float *lines = (float *)job->workspace;
    int held[2] = {-1, -1};
    for (int item = job->begin; item < job->end; item++) {
        const struct sample sample = down[item % s->out_height];
        const int top = item / s->out_height * s->height, first = top + sample.first, second = top + sample.second;
        uint8_t *output = job->tensors[1] + (ptrdiff_t)item * s->out_width * pixel;
        if (s->copies) {
            const uint8_t *input = job->tensors[0] + first * pitch;
            ROLLED for (int x = 0; x < s->out_width; x++)
                copy_bytes(output + x * pixel, input + across[x].first * pixel, (size_t)pixel);
            continue;
        }
        ROLLED for (int row = first; row <= second; row++) {
            const uint8_t *input = job->tensors[0] + row * pitch;
            float *line = lines + (row & 1) * s->line;
            ROLLED for (int x = 0; x < (held[row & 1] == row ? 0 : s->out_width); x++)
                EACH_BLOCK(s->channels, resize_channels(s, input, across[x], line + x * s->channels, at, columns));
            held[row & 1] = row;
        }
        const float *upper = lines + (first & 1) * s->line, *lower = lines + (second & 1) * s->line;
        EACH_BLOCK(s->out_width * s->channels, resize_down(s, upper, lower, sample.weight, output, at, columns));
    }
}

#endif
