/* The sum of two tensors of bytes, or a table of one. An item is MCU_ELEMENTS of them. */
#ifndef OFFRAMP_MCU_ELEMENTWISE_H
#define OFFRAMP_MCU_ELEMENTWISE_H

#include "mcu_kernel.h"

#define MCU_ELEMENTS 16

struct mcu_elementwise {
    int count;
    int has_table; /* in the weights, in place of a second operand */
    mcu_primitive *apply;
};

MCU_INLINE void mcu_elementwise(const struct mcu_elementwise *e, struct mcu_job job) {
    const int whole = e->count / MCU_ELEMENTS * MCU_ELEMENTS, rest = e->count - whole;
    const int begin = job.items.begin * MCU_ELEMENTS, end = job.items.end * MCU_ELEMENTS;
    if (begin < whole) {
        const uint8_t *other = e->has_table ? job.weights : job.other + begin;
        e->apply(job.output + begin, job.input + begin, other, mcu_min(end, whole) - begin);
    }
    if (rest && end > whole) {
        uint8_t *left = job.scratch, *right = job.scratch + MCU_ELEMENTS;
        mcu_copy(left, job.input + whole, rest, 0);
        mcu_copy(right, job.other + whole, rest, 0);
        e->apply(left, left, e->has_table ? job.weights : right, MCU_ELEMENTS);
        mcu_copy(job.output + whole, left, rest, 0);
    }
}

#endif
