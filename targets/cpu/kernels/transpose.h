/* Transposes square tiles whose rows are 16 bytes, a width that every instruction set shuffles freely. */
#ifndef OFFRAMP_TRANSPOSE_H
#define OFFRAMP_TRANSPOSE_H

#include "vector.h"

#define TILE_BYTES 16

typedef uint8_t tile_row __attribute__((vector_size(TILE_BYTES)));

/* Interleaves the elements of the lower, or upper, halves of two rows. */
INLINE tile_row zip(tile_row a, tile_row b, int size, int upper) {
    typedef uint16_t halves __attribute__((vector_size(TILE_BYTES)));
    typedef uint32_t words __attribute__((vector_size(TILE_BYTES)));
#define SHUFFLE(type, ...) (tile_row) __builtin_shufflevector((type)a, (type)b, __VA_ARGS__)
    if (size == 4) return upper ? SHUFFLE(words, 2, 6, 3, 7) : SHUFFLE(words, 0, 4, 1, 5);
    if (size == 2)
        return upper ? SHUFFLE(halves, 4, 12, 5, 13, 6, 14, 7, 15) : SHUFFLE(halves, 0, 8, 1, 9, 2, 10, 3, 11);
    return upper ? SHUFFLE(tile_row, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31)
                 : SHUFFLE(tile_row, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
#undef SHUFFLE
}

/* Each round of zips rotates the bits of an element's (row, column) by one, until the two have changed places. */
INLINE void transpose_tile(const uint8_t *from, ptrdiff_t from_pitch, uint8_t *to, ptrdiff_t to_pitch, int size) {
    const int side = TILE_BYTES / size;
    tile_row rows[TILE_BYTES], zipped[TILE_BYTES];
    UNROLL for (int row = 0; row < side; row++)
        copy_bytes(&rows[row], from + row * from_pitch, TILE_BYTES);
    UNROLL for (int round = 0; 1 << round < side; round++) {
        UNROLL for (int row = 0; row < side; row++)
            zipped[row] = zip(rows[row / 2], rows[row / 2 + side / 2], size, row % 2);
        UNROLL for (int row = 0; row < side; row++)
            rows[row] = zipped[row];
    }
    UNROLL for (int row = 0; row < side; row++)
        copy_bytes(to + row * to_pitch, &rows[row], TILE_BYTES);
}

#endif
