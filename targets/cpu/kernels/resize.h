/* Bilinear and nearest resize: two input rows are blended into the workspace, and then its columns. */
#ifndef OFFRAMP_RESIZE_H
#define OFFRAMP_RESIZE_H

#include "launch.h"
#include "output.h"

struct resize {
    struct encoding input;
    struct output output;
    float multiplier;
    int blends; /* else every coordinate is whole */
    int copies; /* and the codes stay as they are */
    int height, width, channels, out_height, out_width;
    int columns; /* channels at once; the last block steps back to stay whole */
};

/* The weights hold one of these per output row, and then per output column. */
struct sample {
    int32_t first, second;
    float weight;
};

INLINE f32v resize_blend(const struct resize *s, f32v first, f32v second, float weight) {
    return s->blends ? vfma(second - first, splat(weight), first) : first;
}

INLINE void resize_rows(const struct resize *s, const uint8_t *first, const uint8_t *second, float weight, float *to) {
    const int length = s->width * s->channels, count = min(LANES, length);
    ROLLED for (int block = 0; block < length; block += LANES) {
        const ptrdiff_t at = min(block, length - count), offset = at * size_of(s->input.type);
        const f32v a = centre(&s->input, load_lanes(s->input.type, first + offset, count));
        const f32v b = centre(&s->input, load_lanes(s->input.type, second + offset, count));
        store_vector(to + at, (u32v)resize_blend(s, a, b, weight));
    }
}

INLINE void resize_pixel(const struct resize *s, const float *line, struct sample column, uint8_t *pixel) {
    ROLLED for (int block = 0; block < s->channels; block += s->columns) {
        const int channel = min(block, s->channels - s->columns);
        const float *first = line + column.first * s->channels + channel,
                    *second = line + column.second * s->channels + channel;
        uint8_t *to = pixel + channel * size_of(s->output.type);
        f32v values[MAX_TILE];
        UNROLL for (int vector = 0; vector < ceil_div(s->columns, LANES); vector++) {
            const f32v x = resize_blend(s, (f32v)load_vector(first + vector * LANES),
                                        (f32v)load_vector(second + vector * LANES), column.weight);
            values[vector] = finish(&s->output, x, splat(s->multiplier));
        }
        store_rows(s->output.type, values, 1, s->columns, &to);
    }
}

/* Items are output rows. */
INLINE void resize(const struct resize *s, const struct job *job) {
    const struct sample *rows = (const struct sample *)job->weights, *columns = rows + s->out_height;
    const ptrdiff_t pitch = s->width * s->channels * size_of(s->input.type),
                    pixel = s->channels * size_of(s->output.type);
    float *line = (float *)job->workspace;
    for (int item = job->begin; item < job->end; item++) {
        const struct sample row = rows[item % s->out_height];
        const uint8_t *image = job->tensors[0] + item / s->out_height * s->height * pitch;
        uint8_t *to = job->tensors[1] + (ptrdiff_t)item * s->out_width * pixel;
        if (!s->copies) resize_rows(s, image + row.first * pitch, image + row.second * pitch, row.weight, line);
        ROLLED for (int x = 0; x < s->out_width; x++, to += pixel) {
            if (s->copies) copy_bytes(to, image + row.first * pitch + columns[x].first * pixel, (size_t)pixel);
            else resize_pixel(s, line, columns[x], to);
        }
    }
}

#endif
