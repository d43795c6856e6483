/* Replaces some rows of a state where it lies, as a cache needs, and keeps a journal by which a failed run undoes it.
 */
#ifndef OFFRAMP_ROWS_IN_PLACE_H
#define OFFRAMP_ROWS_IN_PLACE_H

#include "routine.h"

/* The rows' numbers are followed by what those rows held. */
struct ofr_journal {
    uint32_t count, row_bytes;
    uint32_t rows[];
};

static inline uint8_t *ofr_old_row(const struct ofr_journal *journal, uint32_t index) {
    return (uint8_t *)(journal->rows + journal->count) + (size_t)index * journal->row_bytes;
}

static inline void ofr_undo_rows(uint8_t *state, const struct ofr_journal *journal) {
    const size_t bytes = journal->row_bytes;
    for (uint32_t i = journal->count; i--;) /* backwards, since a row may have been written twice */
        __builtin_memcpy(state + journal->rows[i] * bytes, ofr_old_row(journal, i), bytes);
}

/* The tensors are the state, the indices, the rows, the next state and the journal. The two states may be one. */
static inline void ofr_write_rows(struct ofr_context *context, void *const *tensors, int64_t extent, uint32_t count,
                                  size_t bytes, int index_bytes) {
    uint8_t *state = tensors[3];
    struct ofr_journal *journal = tensors[4];
    *journal = (struct ofr_journal){count, (uint32_t)bytes};
    for (uint32_t i = 0; i < count; i++) {
        const int64_t index = index_bytes == 8 ? ((const int64_t *)tensors[1])[i] : ((const int32_t *)tensors[1])[i];
        if (index < -extent || index >= extent) {
            context->error = OFR_INDEX_MESSAGE;
            return;
        }
        journal->rows[i] = (uint32_t)(index < 0 ? index + extent : index);
    }
    if (state != tensors[0]) __builtin_memcpy(state, tensors[0], (size_t)extent * bytes);
    for (uint32_t i = 0; i < count; i++) {
        __builtin_memcpy(ofr_old_row(journal, i), state + journal->rows[i] * bytes, bytes);
        __builtin_memcpy(state + journal->rows[i] * bytes, (const uint8_t *)tensors[2] + i * bytes, bytes);
    }
}

#endif
