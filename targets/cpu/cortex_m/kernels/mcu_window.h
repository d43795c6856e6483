/* A window that slides over channels-last maps of bytes. */
#ifndef OFFRAMP_MCU_WINDOW_H
#define OFFRAMP_MCU_WINDOW_H

#include "mcu_kernel.h"

#define MCU_UNROLLED_BYTES 160 /* a smaller window is copied without a loop */

struct mcu_window {
    int images, height, width, channels, out_height, out_width;
    int kernel[2], strides[2], dilations[2], top, left;
    int padded;
    uint8_t padding; /* the code of zero */
};

/* A window's first cell, which may lie outside the map. */
struct mcu_corner {
    const uint8_t *image;
    int y, x;
};

/* `row` counts the output rows of all images. */
MCU_INLINE struct mcu_corner mcu_corner_at(const struct mcu_window *w, const uint8_t *input, unsigned row, int column) {
    const int image = w->images > 1 ? (int)(row / (unsigned)w->out_height) : 0;
    return (struct mcu_corner){input + image * w->height * w->width * w->channels,
                               ((int)row - image * w->out_height) * w->strides[0] - w->top,
                               column * w->strides[1] - w->left};
}

MCU_INLINE struct mcu_corner mcu_corner_of(const struct mcu_window *w, const uint8_t *input, unsigned pixel) {
    const unsigned row = w->images * w->out_height > 1 ? pixel / (unsigned)w->out_width : 0;
    return mcu_corner_at(w, input, row, (int)(pixel - row * (unsigned)w->out_width));
}

MCU_INLINE const uint8_t *mcu_cell(const struct mcu_window *w, const uint8_t *image, int y, int x) {
    return image + (y * w->width + x) * w->channels;
}

/* Whether all of `count` cells from `first` on, `step` apart, lie in [0, extent). */
MCU_INLINE int mcu_within(int first, int count, int step, int extent) {
    return extent > (count - 1) * step && (unsigned)first < (unsigned)(extent - (count - 1) * step);
}

/* Whether a window's rows of `columns` cells, `step` apart, have no padding. */
MCU_INLINE int mcu_is_inside(const struct mcu_window *w, struct mcu_corner corner, int columns, int step) {
    return mcu_within(corner.y, w->kernel[0], w->dilations[0], w->height) &
           mcu_within(corner.x, columns, step, w->width);
}

/* Copies a small window that has no padding, and whose cells are neighbours in each row. */
MCU_INLINE void mcu_copy_rows(const struct mcu_window *w, const uint8_t *from, int columns, uint8_t *to) {
    const int run = columns * w->channels;
    MCU_UNROLL for (int row = 0; row < w->kernel[0]; row++)
        mcu_copy(to + row * run, mcu_cell(w, from, row * w->dilations[0], 0), run, w->channels % 4 == 0);
}

/* Copies `channels` bytes of each cell of a window's rows, with the code of zero where there is padding. The rows have
 * `columns` cells, `step` apart. */
MCU_INLINE void mcu_gather(const struct mcu_window *w, struct mcu_corner corner, int columns, int step, int channels,
                           uint8_t *to) {
    const int aligned = w->channels % 4 == 0 && channels % 4 == 0, run = columns * channels;
    const int is_one_run = step == 1 && channels == w->channels && mcu_within(corner.x, columns, 1, w->width);
    const uint8_t *from = mcu_cell(w, corner.image, corner.y, corner.x);
    if (is_one_run && run * w->kernel[0] <= MCU_UNROLLED_BYTES && mcu_is_inside(w, corner, columns, step)) {
        mcu_copy_rows(w, from, columns, to);
        return;
    }
    MCU_ROLLED for (int row = 0; row < w->kernel[0]; row++) {
        if (w->padded && !mcu_within(corner.y + row * w->dilations[0], 1, 1, w->height)) mcu_fill(to, w->padding, run);
        else if (is_one_run) mcu_copy(to, from, run, aligned);
        else {
            for (int column = 0; column < columns; column++) {
                if (mcu_within(corner.x + column * step, 1, 1, w->width))
                    mcu_copy(to + column * channels, from + column * step * w->channels, channels, aligned);
                else mcu_fill(to + column * channels, w->padding, channels);
            }
        }
        from += w->dilations[0] * w->width * w->channels, to += run;
    }
}

#endif
