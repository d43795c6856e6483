/* Any function of one code, by looking it up; `map.h` does those from byte to byte.
 * The weights are the table, from the lowest code on. */
#ifndef OFFRAMP_TABLE_H
#define OFFRAMP_TABLE_H

#include "elements.h"
#include "launch.h"

struct table {
    enum element input, output;
    int lowest;
};

/* Items are elements. */
INLINE void table(const struct table *s, const struct job *job) {
    const ptrdiff_t size = size_of(s->output);
    const uint8_t *input = job->tensors[0];
    uint8_t *output = job->tensors[1];
    for (ptrdiff_t at = job->begin; at < job->end; at++)
        copy_bytes(output + at * size, job->weights + (load_code(s->input, input, at) - s->lowest) * size,
                   (size_t)size);
}

#endif
