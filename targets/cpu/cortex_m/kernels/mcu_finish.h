/* From sums to any output that the primitives do not store themselves: floats, 16-bit codes, or an activation that is
 * more than a clip. The vector kernels' last step does the arithmetic. */
#ifndef OFFRAMP_MCU_FINISH_H
#define OFFRAMP_MCU_FINISH_H

#include "mcu_kernel.h"
#include "output.h"

struct mcu_finish {
    struct output output;
    int pixels, pitch;               /* in the output, in bytes */
    int pixel_stride, filter_stride; /* in the sums */
};

/* Every LANES filters have a vector of biases and one of multipliers. */
MCU_INLINE void mcu_finish(const struct mcu_finish *f, uint8_t *output, const uint32_t *sums, const uint8_t *constants,
                           int filters) {
    MCU_ROLLED for (int filter = 0; filter < filters; filter += LANES, constants += 2 * VECTOR_BYTES) {
        MCU_ROLLED for (int pixel = 0; pixel < f->pixels; pixel++) {
            u32v total = load_vector(constants);
            MCU_UNROLL for (int lane = 0; lane < LANES; lane++) total[lane] +=
                sums[pixel * f->pixel_stride + (filter + lane) * f->filter_stride];
            const f32v values = finish(&f->output, to_float(total), (f32v)load_vector(constants + VECTOR_BYTES));
            uint8_t *to = output + pixel * f->pitch + filter * (int)size_of(f->output.type);
            store_rows(f->output.type, &values, 1, LANES, &to);
        }
    }
}

#define MCU_FINISH(name, shape)                                                                                        \
    static void name(void *to, const void *from, const void *constants, int count) {                                   \
        mcu_finish(&shape, to, from, constants, count);                                                                \
    }

#endif
