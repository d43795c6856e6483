/* Depthwise convolutions. An item is a few neighbours in an output row.
 *
 * The patch that they read is gathered with its padding, a block of channels at a time, so that one primitive serves
 * the edges too. The last item of a row and the last block step back, so that all are whole. */
#ifndef OFFRAMP_MCU_DEPTHWISE_H
#define OFFRAMP_MCU_DEPTHWISE_H

#include "mcu_window.h"

struct mcu_depthwise {
    struct mcu_window window;
    int outputs, left, columns; /* of a patch */
    int reads_map;              /* a patch that has no padding lies in the map as it is */
    int block;
    int size;                    /* of an output element */
    int weight_bytes, constants; /* a block's weights, and where those of `finish` start among them */
    int sums;                    /* their place in scratch, after the patch */
    mcu_primitive *multiply;
    mcu_primitive *finish; /* null if `multiply` stores codes, and not sums */
};

MCU_INLINE void mcu_depthwise(const struct mcu_depthwise *d, struct mcu_job job) {
    const struct mcu_window *w = &d->window;
    const unsigned patches = (unsigned)(w->out_width + d->outputs - 1) / (unsigned)d->outputs;
    MCU_ROLLED for (unsigned item = (unsigned)job.items.begin; item < (unsigned)job.items.end; item++) {
        const int row = (int)(item / patches);
        const int column = mcu_min((int)(item % patches) * d->outputs, w->out_width - d->outputs);
        const uint8_t *weights = job.weights;
        MCU_ROLLED for (int next = 0; next < w->channels; next += d->block, weights += d->weight_bytes) {
            const int channel = mcu_min(next, w->channels - d->block);
            struct mcu_corner corner = mcu_corner_at(w, job.input + channel, (unsigned)row, column);
            corner.x += d->left;
            const uint8_t *patch = job.scratch;
            if (d->reads_map && mcu_is_inside(w, corner, d->columns, 1)) patch = mcu_cell(w, corner.image, corner.y, 0);
            else mcu_gather(w, corner, d->columns, 1, d->block, job.scratch);
            uint8_t *output = job.output + ((row * w->out_width + column) * w->channels + channel) * d->size;
            d->multiply(d->finish ? job.scratch + d->sums : output, patch, weights, d->block);
            if (d->finish) d->finish(output, job.scratch + d->sums, weights + d->constants, d->block);
        }
    }
}

#endif
