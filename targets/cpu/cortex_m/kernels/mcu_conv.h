/* Convolutions and dense layers. An item is a tile of a few output pixels.
 *
 * Their windows are packed into a panel, which is multiplied by one block of filters after another. The last tile
 * steps back, and repeats some pixels, so that every tile is whole. */
#ifndef OFFRAMP_MCU_CONV_H
#define OFFRAMP_MCU_CONV_H

#include "mcu_window.h"

#define MCU_MOST_PIXELS 4

struct mcu_conv {
    struct mcu_window window;
    int pixels, tile;
    int filters, padded_filters, block;
    int size;                         /* of an output element */
    int gathers;                      /* `pack` cannot read the map itself, even where there is no padding */
    int depth;                        /* the bytes of a gathered window */
    int weight_bytes, constant_bytes; /* for each filter */
    int constants;                    /* where they start in the weights */
    int sums, ragged;                 /* places in scratch, after the panel. Windows are gathered where the sums go. */
    mcu_primitive *pack;              /* null if the input is a panel as it is */
    mcu_primitive *multiply, *requantize;
};

/* Most tiles lie in one row and meet no padding, so their windows are at fixed distances from the first. */
MCU_INLINE int mcu_is_regular(const struct mcu_conv *c, struct mcu_corner corner) {
    const struct mcu_window *w = &c->window;
    if (w->dilations[1] > 1 || (c->gathers && c->depth > MCU_UNROLLED_BYTES)) return 0;
    if (!w->padded && c->pixels == w->out_width) return 1;
    return corner.x + w->left <= (w->out_width - c->tile) * w->strides[1] &&
           mcu_is_inside(w, corner, (c->tile - 1) * w->strides[1] + w->kernel[1], 1);
}

MCU_INLINE const uint8_t *mcu_panel(const struct mcu_conv *c, const struct mcu_job *job, int first) {
    const struct mcu_window *w = &c->window;
    const struct mcu_corner corner = mcu_corner_of(w, job->input, (unsigned)first);
    const uint8_t *windows[MCU_MOST_PIXELS], *from = mcu_cell(w, corner.image, corner.y, corner.x);
    if (!c->pack) return from;
    const int is_regular = mcu_is_regular(c, corner), in_place = is_regular && !c->gathers;
    uint8_t *gathered = job->scratch + c->sums;
    MCU_UNROLL for (int pixel = 0; pixel < c->tile; pixel++) {
        const uint8_t *window = mcu_cell(w, from, 0, pixel * w->strides[1]);
        windows[pixel] = in_place ? window : gathered + pixel * c->depth;
        if (is_regular && c->gathers) mcu_copy_rows(w, window, w->kernel[1], gathered + pixel * c->depth);
    }
    MCU_ROLLED for (int pixel = 0; !is_regular && pixel < c->tile; pixel++) {
        const struct mcu_corner own = mcu_corner_of(w, job->input, (unsigned)(first + pixel));
        mcu_gather(w, own, w->kernel[1], w->dilations[1], w->channels, gathered + pixel * c->depth);
    }
    c->pack(job->scratch, windows, NULL, (in_place ? w->dilations[0] * w->width : w->kernel[1]) * w->channels);
    return job->scratch;
}

MCU_INLINE void mcu_conv_block(const struct mcu_conv *c, const struct mcu_job *job, const uint8_t *panel,
                               uint8_t *output, int filter, int count) {
    /* Primitives store whole groups of filters, so a pixel that ends inside a group goes through scratch. */
    const int is_ragged = c->filters != c->padded_filters;
    const int padded = count + (filter + count == c->filters ? c->padded_filters - c->filters : 0);
    uint8_t *sums = job->scratch + c->sums, *ragged = job->scratch + c->ragged;
    const uint8_t *constants = job->weights + c->constants + filter * c->constant_bytes;
    c->multiply(sums, panel, job->weights + filter * c->weight_bytes, padded);
    c->requantize(is_ragged ? ragged : output + filter * c->size, sums, constants, padded);
    MCU_ROLLED for (int pixel = 0; is_ragged && pixel < c->tile; pixel++) mcu_copy(
        output + (pixel * c->filters + filter) * c->size, ragged + pixel * c->block * c->size, count * c->size, 0);
}

MCU_INLINE void mcu_conv(const struct mcu_conv *c, struct mcu_job job) {
    const int whole = c->filters / c->block * c->block;
    MCU_ROLLED for (int item = job.items.begin; item < job.items.end; item++) {
        const int first = mcu_min(item * c->tile, c->pixels - c->tile);
        const uint8_t *panel = mcu_panel(c, &job, first);
        uint8_t *output = job.output + first * c->filters * c->size;
        MCU_ROLLED for (int filter = 0; filter < whole; filter += c->block)
            mcu_conv_block(c, &job, panel, output, filter, c->block);
        if (whole < c->filters) mcu_conv_block(c, &job, panel, output, whole, c->filters - whole);
    }
}

#endif
