/* Rows of a table of small weights, as floats. A row is a filter of `small_weights.h`. */
#ifndef OFFRAMP_SMALL_GATHER_H
#define OFFRAMP_SMALL_GATHER_H

#include "launch.h"
#include "small_weights.h"

/* The code of one filter and channel. */
INLINE int one_code(const struct small_weights *w, const uint8_t *codes, int lane, int channel) {
    const int size = (int)operand_size(w->product), step = channel / (4 / size);
    const int bit = 8 * size * (channel % (4 / size)) + step % steps_per_vector(w) * w->bits, byte = bit / 8;
    const int place = w->planar ? byte / 2 * 2 * LANES + 2 * lane + byte % 2 : 4 * lane + byte;
    const uint8_t stored = codes[step / steps_per_vector(w) * VECTOR_BYTES + place];
    return w->is_signed ? (int8_t)stored : stored >> bit % 8 & ((1 << w->bits) - 1);
}

struct small_gather {
    struct small_weights weights;
    int rows, channels;
    int long_indices;
};

/* Items are indices. A negative one counts from the end. */
INLINE void small_gather(const struct small_gather *s, const struct job *job) {
    const struct small_weights *w = &s->weights;
    for (ptrdiff_t item = job->begin; item < job->end; item++) {
        const uint8_t *indices = job->tensors[0];
        int64_t row = s->long_indices ? ((const int64_t *)indices)[item] : ((const int32_t *)indices)[item];
        if (row < -s->rows || row >= s->rows) {
            job->context->error = OFR_INDEX_MESSAGE;
            row = 0;
        }
        row += row < 0 ? s->rows : 0;
        const uint8_t *filters = job->weights + row / LANES * filters_pitch(w);
        const int lane = (int)(row % LANES), per_vector = 32 / w->bits;
        float *to = (float *)job->tensors[1] + item * s->channels;
        ROLLED for (int first = 0; first < s->channels; first += w->block) {
            const uint8_t *header = filters + header_at(w, first / w->block);
            const float scale = block_scales(w, header)[lane];
            const int zero = (int)block_zeros(w, header)[lane];
            const uint8_t *codes = filters + codes_at(w, first / w->block);
            ROLLED for (int at = first; at < first + w->block; at += per_vector, codes += VECTOR_BYTES) {
                UNROLL for (int i = 0; i < per_vector; i++) {
                    if (s->channels % w->block == 0 || at + i < s->channels)
                        to[at + i] = (float)(one_code(w, codes, lane, i) - zero) * scale;
                }
            }
        }
    }
}

#endif
