/* Bilinear sampling of a map at the coordinates of a grid, with zeros off the map. */
#ifndef OFFRAMP_GRID_SAMPLE_H
#define OFFRAMP_GRID_SAMPLE_H

#include "operands.h"
#include "rows.h"

/* A grid's coordinate g is at pixel (g + 1) * scale + offset. */
struct grid_axis {
    int extent;
    float scale, offset;
};

struct grid_sample {
    struct operand input, grid, result;
    struct output output;
    float multiplier;
    struct grid_axis rows, columns;
    int channels, points; /* `points` for each image */
};

/* The two cells around a coordinate. One that is off the map has no weight, and stands at 0. */
struct grid_taps {
    int cells[2];
    float weights[2];
};

INLINE struct grid_taps grid_taps(const struct grid_axis *axis, const struct encoding *grid, const uint8_t *from) {
    const float unit = centre(grid, load_lanes(grid->type, from, 1))[0] * grid->scale;
    const float at = (unit + 1) * axis->scale + axis->offset, first = round_down(splat(at))[0];
    struct grid_taps taps;
    UNROLL for (int side = 0; side < 2; side++) {
        const float cell = first + (float)side;
        const int on_map = cell >= 0 && cell <= (float)(axis->extent - 1);
        taps.cells[side] = on_map ? min((int)cell, axis->extent - 1) : 0;
        taps.weights[side] = !on_map ? 0 : side ? at - first : 1 - (at - first);
    }
    return taps;
}

INLINE void grid_block(const struct grid_sample *s, const uint8_t *const *corners, const float *weights,
                       uint8_t *output, ptrdiff_t at, int columns) {
    const struct encoding *input = &s->input.encoding;
    f32v values[BLOCK_VECTORS] = {0};
    UNROLL for (int corner = 0; corner < 4; corner++) {
        u32v loaded[BLOCK_VECTORS];
        load_block(input->type, corners[corner] + at * size_of(input->type), columns, loaded);
        EACH_VECTOR(columns) values[vector] += centre(input, loaded[vector]) * weights[corner];
    }
    finish_block(&s->output, values, splat(s->multiplier), output, at, columns);
}

/* Items are points of the grid. */
INLINE void grid_sample(const struct grid_sample *s, const struct job *job) {
    for (ptrdiff_t item = job->begin; item < job->end; item++) {
        const struct grid_taps across = grid_taps(&s->columns, &s->grid.encoding, element_at(&s->grid, job, 2 * item));
        const struct grid_taps down = grid_taps(&s->rows, &s->grid.encoding, element_at(&s->grid, job, 2 * item + 1));
        const uint8_t *corners[4];
        float weights[4];
        UNROLL for (int corner = 0; corner < 4; corner++) {
            const ptrdiff_t row = item / s->points * s->rows.extent + down.cells[corner / 2];
            corners[corner] =
                element_at(&s->input, job, (row * s->columns.extent + across.cells[corner % 2]) * s->channels);
            weights[corner] = down.weights[corner / 2] * across.weights[corner % 2];
        }
        uint8_t *output = element_at(&s->result, job, item * s->channels);
        EACH_BLOCK(s->channels, grid_block(s, corners, weights, output, at, columns));
    }
}

#endif
