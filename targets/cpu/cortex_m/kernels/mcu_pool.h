/* Max and average pools of bytes. An item is an output pixel. `Mean` in layers/runtimes.py defines the rounding. */
#ifndef OFFRAMP_MCU_POOL_H
#define OFFRAMP_MCU_POOL_H

#include "mcu_window.h"

struct mcu_pool {
    struct mcu_window window;
    int is_signed, averages;
    /* The rest is for averages. The weights hold the cells that count in each output row and column, as int32, and then
     * a multiplier for each product of the two, from the fewest on. */
    int fewest;
    int zero_point;     /* of the input */
    int added_per_cell; /* to the sum of steps */
    float added_before; /* rounding */
    int added_after;
    float low, high; /* before that */
};

#ifdef __ARM_FEATURE_MVE
typedef uint32_t mcu_bytes __attribute__((vector_size(16)));

MCU_INLINE mcu_bytes mcu_larger(mcu_bytes a, mcu_bytes b, int is_signed) {
    if (is_signed) __asm__("vmax.s8 %q0, %q0, %q1" : "+w"(a) : "w"(b));
    else __asm__("vmax.u8 %q0, %q0, %q1" : "+w"(a) : "w"(b));
    return a;
}
#else
typedef uint32_t mcu_bytes;

MCU_INLINE mcu_bytes mcu_larger(mcu_bytes a, mcu_bytes b, int is_signed) {
    mcu_bytes larger;
    if (is_signed) __asm__("ssub8 %0, %1, %2\nsel %0, %1, %2" : "=&r"(larger) : "r"(a), "r"(b) : "cc");
    else __asm__("usub8 %0, %1, %2\nsel %0, %1, %2" : "=&r"(larger) : "r"(a), "r"(b) : "cc");
    return larger;
}
#endif

typedef int32_t mcu_sums __attribute__((vector_size(16)));

MCU_INLINE mcu_sums mcu_widened(const uint8_t *from, int count, int is_signed) {
    int8_t __attribute__((vector_size(4))) signed_bytes = {0};
    uint8_t __attribute__((vector_size(4))) unsigned_bytes = {0};
    __builtin_memcpy(is_signed ? (void *)&signed_bytes : (void *)&unsigned_bytes, from, (size_t)count);
    return is_signed ? __builtin_convertvector(signed_bytes, mcu_sums)
                     : __builtin_convertvector(unsigned_bytes, mcu_sums);
}

/* The part of a window that lies on the map. */
struct mcu_cells {
    const uint8_t *first;
    int rows, columns;
};

MCU_INLINE struct mcu_items mcu_taps_inside(const struct mcu_window *w, int axis, int corner, int extent) {
    const int step = w->dilations[axis];
    if (!w->padded) return (struct mcu_items){0, w->kernel[axis]};
    const int begin = (mcu_max(-corner, 0) + step - 1) / step;
    return (struct mcu_items){begin, mcu_max(begin, mcu_min(w->kernel[axis], (extent - corner + step - 1) / step))};
}

#define MCU_EACH_CELL(w, cells, cell)                                                                                  \
    MCU_ROLLED for (int row = 0; row < (cells).rows;                                                                   \
                    row++) for (const uint8_t *cell = mcu_cell(w, (cells).first, row * (w)->dilations[0], 0),          \
                                *end = mcu_cell(w, cell, 0, (cells).columns * (w)->dilations[1]);                      \
                                cell != end; cell = mcu_cell(w, cell, 0, (w)->dilations[1]))

MCU_INLINE void mcu_largest(const struct mcu_pool *p, struct mcu_cells cells, int count, uint8_t *output) {
    mcu_bytes largest = (mcu_bytes){0} + (p->is_signed ? 0x80808080 : 0), bytes = largest;
    MCU_EACH_CELL(&p->window, cells, cell) {
        __builtin_memcpy(&bytes, cell, (size_t)count);
        largest = mcu_larger(largest, bytes, p->is_signed);
    }
    __builtin_memcpy(output, &largest, (size_t)count);
}

MCU_INLINE void mcu_average(const struct mcu_pool *p, struct mcu_cells cells, int count, int counted, float multiplier,
                            uint8_t *output) {
    mcu_sums sums = (mcu_sums){0} + (counted * p->added_per_cell - cells.rows * cells.columns * p->zero_point);
    MCU_EACH_CELL(&p->window, cells, cell) sums += mcu_widened(cell, count, p->is_signed);
    MCU_UNROLL for (int i = 0; i < count; i++) output[i] =
        (uint8_t)(mcu_round((float)sums[i] * multiplier + p->added_before, p->low, p->high) + p->added_after);
}

MCU_INLINE void mcu_pool(const struct mcu_pool *p, struct mcu_job job) {
    const struct mcu_window *w = &p->window;
    const int32_t *counts = (const int32_t *)job.weights;
    const int count = mcu_min(w->channels, p->averages ? 4 : (int)sizeof(mcu_bytes));
    MCU_ROLLED for (int item = job.items.begin; item < job.items.end; item++) {
        const struct mcu_corner corner = mcu_corner_of(w, job.input, (unsigned)item);
        const struct mcu_items ys = mcu_taps_inside(w, 0, corner.y, w->height);
        const struct mcu_items xs = mcu_taps_inside(w, 1, corner.x, w->width);
        const int y = corner.y + ys.begin * w->dilations[0], x = corner.x + xs.begin * w->dilations[1];
        MCU_ROLLED for (int next = 0; next < w->channels; next += count) {
            const int channel = mcu_min(next, w->channels - count);
            const struct mcu_cells cells = {mcu_cell(w, corner.image, y, x) + channel, ys.end - ys.begin,
                                            xs.end - xs.begin};
            uint8_t *output = job.output + item * w->channels + channel;
            if (p->averages) {
                const int counted =
                    counts[item / w->out_width % w->out_height] * counts[w->out_height + item % w->out_width];
                const float *multipliers = (const float *)(counts + w->out_height + w->out_width);
                mcu_average(p, cells, count, counted, multipliers[counted - p->fewest], output);
            } else mcu_largest(p, cells, count, output);
        }
    }
}

#endif
