/* Exact sums from x86's vpmaddubsw, which saturates unless two neighbouring codes add up to 256 or less.
 *
 * Staging splits each code into a safe part, which every tile multiplies, and an excess. Most codes lie near the zero
 * point, and have the same excess, which the bias accounts for. A tile goes back over the few steps that have another.
 */
#ifndef OFFRAMP_EXCESS_H
#define OFFRAMP_EXCESS_H

#include "gemm.h"

#define STEPS_PER_MARK 64

struct excess {
    int plane;      /* bytes from a safe part to its excess; 0 where products need no splitting */
    uint32_t usual; /* a word of the usual excess, which is at most 128 */
};

INLINE u8v smaller_bytes(u8v a, u8v b) {
    const u8v less = (u8v)(a < b);
    return (less & a) | (~less & b);
}

/* No excess is above 128, so the excesses are safe too. */
INLINE void store_split(const struct excess *s, uint8_t *to, u32v codes) {
    const u8v lowered = (u8v)codes - smaller_bytes((u8v)codes, (u8v)((u32v){0} + s->usual));
    const i16v too_large = (i16v)(((u16v)lowered & 0xFF) + ((u16v)lowered >> 8)) > 256;
    const u8v safe = smaller_bytes(lowered, (u8v) ~(too_large & 0x7F7F));
    store_vector(to, (u32v)safe);
    store_vector(to + s->plane, (u32v)((u8v)codes - safe));
}

/* Sets a bit for each of `steps` steps in which any row has an unusual excess. Returns the next marks. */
INLINE uint64_t *mark_excess(const struct excess *s, int rows, const uint8_t *const *inputs, ptrdiff_t offset,
                             int steps, uint64_t *marks) {
    ROLLED for (int first = 0; first < steps; first += STEPS_PER_MARK) {
        const int count = min(STEPS_PER_MARK, steps - first);
        uint64_t mark = 0;
        ROLLED for (int step = 0; step < count; step += LANES) {
            u32v unusual = {0};
            UNROLL for (int row = 0; row < rows; row++)
                unusual |= load_vector(inputs[row] + s->plane + offset + 4 * (ptrdiff_t)(first + step)) ^ s->usual;
            mark |= (uint64_t)nonzero_lanes(unusual) << step;
        }
        *marks++ = mark & ~(uint64_t)0 >> (STEPS_PER_MARK - count);
    }
    return marks;
}

/* Completes what `accumulate` did with the same arguments. Returns the next marks. */
INLINE const uint64_t *add_excess(const struct excess *s, int rows, int vectors, u32v *sums,
                                  const uint8_t *const *inputs, ptrdiff_t offset, int steps, const uint8_t *weights,
                                  const uint64_t *marks) {
    ROLLED for (int first = 0; first < steps; first += STEPS_PER_MARK) {
        ROLLED for (uint64_t mark = *marks++; __builtin_expect(mark != 0, 0); mark &= mark - 1) {
            const ptrdiff_t step = first + __builtin_ctzll(mark);
            const uint8_t *at = weights + step * vectors * VECTOR_BYTES;
            UNROLL for (int vector = 0; vector < vectors * (s->usual != 0); vector++) {
                const u32v counted = dot4_i8((u32v){0}, &s->usual, load_vector(at + vector * VECTOR_BYTES));
                UNROLL for (int row = 0; row < rows; row++)
                    sums[row * vectors + vector] = in_order(sums[row * vectors + vector] - counted);
            }
            accumulate(DOT4_I8, 0, rows, vectors, sums, inputs, s->plane + offset + 4 * step, 1, at, NULL);
        }
    }
    return marks;
}

#endif
