/* Softmax of bytes. An item is a row. `Softmax` in layers/definitions.py defines it.
 *
 * A power depends only on how far its code lies below the row's largest, so the weights are a table of them. */
#ifndef OFFRAMP_MCU_SOFTMAX_H
#define OFFRAMP_MCU_SOFTMAX_H

#include "mcu_kernel.h"

struct mcu_softmax {
    int count, is_signed;
    int half_bits; /* of the fixed point in which powers are summed */
    float multiplier;
    int stores_floats;
    float offset, low, high;
};

MCU_INLINE uint32_t mcu_nearest(float x) {
    __asm__("vcvtr.u32.f32 %0, %0" : "+t"(x));
    uint32_t whole;
    __builtin_memcpy(&whole, &x, sizeof whole);
    return whole;
}

MCU_INLINE void mcu_softmax(const struct mcu_softmax *s, struct mcu_job job) {
    const float *powers = (const float *)job.weights;
    const int flip = s->is_signed ? 0x80 : 0; /* orders signed codes as unsigned ones */
    MCU_ROLLED for (int row = job.items.begin; row < job.items.end; row++) {
        const uint8_t *codes = job.input + row * s->count;
        int peak = 0;
        MCU_ROLLED for (int i = 0; i < s->count; i++) peak = mcu_max(peak, codes[i] ^ flip);
        uint32_t high = 0, low = 0;
        MCU_ROLLED for (int i = 0; i < s->count; i++) {
            const uint32_t power = mcu_nearest(powers[peak - (codes[i] ^ flip)]);
            high += power >> s->half_bits, low += power & ((1u << s->half_bits) - 1);
        }
        const float multiplier = s->multiplier / ((float)high * (float)(1 << s->half_bits) + (float)low);
        MCU_ROLLED for (int i = 0; i < s->count; i++) {
            const float power = powers[peak - (codes[i] ^ flip)];
            const int at = row * s->count + i;
            if (s->stores_floats) ((float *)job.output)[at] = power * multiplier;
            else job.output[at] = (uint8_t)mcu_round(__builtin_fmaf(power, multiplier, s->offset), s->low, s->high);
        }
    }
}

#endif
