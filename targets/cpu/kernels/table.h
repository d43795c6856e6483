/* Any function of one code, by looking it up; `map.h` does those from byte to byte.
 * The weights are the table, from the lowest code on. */
#ifndef OFFRAMP_TABLE_H
#define OFFRAMP_TABLE_H

#include "elements.h"
#include "launch.h"

#define TABLE_BATCH 8 /* independent look-ups in a row, which hide each other's latency */

struct table {
    enum element input, output;
    int lowest;
};

/* Items are elements. */
INLINE void table(const struct table *s, const struct job *job) {
    const ptrdiff_t size = size_of(s->output);
    const uint8_t *input = job->tensors[0], *entries = job->weights - s->lowest * size;
    uint8_t *output = job->tensors[1];
    ptrdiff_t at = job->begin;
    ROLLED for (; at + TABLE_BATCH <= job->end; at += TABLE_BATCH) {
        int codes[TABLE_BATCH];
        UNROLL for (int i = 0; i < TABLE_BATCH; i++)
            codes[i] = load_code(s->input, input, at + i);
        UNROLL for (int i = 0; i < TABLE_BATCH; i++)
            copy_bytes(output + (at + i) * size, entries + codes[i] * size, (size_t)size);
    }
    ROLLED for (; at < job->end; at++)
        copy_bytes(output + at * size, entries + load_code(s->input, input, at) * size, (size_t)size);
}

#endif
