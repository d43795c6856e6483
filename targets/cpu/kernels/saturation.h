/* Exact sums from x86's vpmaddubsw, which saturates unless two neighbouring codes add up to 256 or less.
 *
 * Packing splits each code into a safe part, which every tile multiplies, and a residual. Most codes lie near the zero
 * point and have the same, usual residual, which the bias accounts for. A bitmap marks the few steps of a tile that
 * have another one, and the tile goes back over those. */
#ifndef OFFRAMP_SATURATION_H
#define OFFRAMP_SATURATION_H

#include "gemm.h"

#define STEPS_PER_WORD 64 /* of the bitmap */

struct saturation {
    int plane;      /* bytes from a safe part to its residual; 0 where products need no splitting */
    uint32_t usual; /* the usual residual, which is at most 128, in each byte */
};

/* No residual is above 128, so the residuals are safe too. */
INLINE void store_split(const struct saturation *s, uint8_t *to, u32v codes) {
    const u8v lowered = (u8v)codes - (u8v)pick_bytes(UINT8, 0, codes, (u32v){0} + s->usual);
    const i16v too_large = (i16v)(((u16v)lowered & 0xFF) + ((u16v)lowered >> 8)) > 256;
    const u8v safe = (u8v)pick_bytes(UINT8, 0, (u32v)lowered, (u32v) ~(too_large & 0x7F7F));
    store_vector(to, (u32v)safe);
    store_vector(to + s->plane, (u32v)((u8v)codes - safe));
}

/* Sets a bit for each of `steps` steps in which any row has an unusual residual. Returns the end of those bits. */
INLINE uint64_t *mark_residuals(const struct saturation *s, int mr, const uint8_t *const *inputs, ptrdiff_t offset,
                                int steps, uint64_t *bitmap) {
    ROLLED for (int first = 0; first < steps; first += STEPS_PER_WORD) {
        const int count = min(STEPS_PER_WORD, steps - first);
        uint64_t bits = 0;
        ROLLED for (int step = 0; step < count; step += LANES) {
            u32v unusual = {0};
            UNROLL for (int row = 0; row < mr; row++)
                unusual |= load_vector(inputs[row] + s->plane + offset + 4 * (ptrdiff_t)(first + step)) ^ s->usual;
            bits |= (uint64_t)nonzero_lanes(unusual) << step;
        }
        *bitmap++ = bits & ~(uint64_t)0 >> (STEPS_PER_WORD - count);
    }
    return bitmap;
}

/* Adds what `accumulate` leaves out, given the same arguments. Returns the end of the bits that it read. */
INLINE const uint64_t *add_residuals(const struct saturation *s, int mr, int nv, u32v *sums,
                                     const uint8_t *const *inputs, ptrdiff_t offset, int steps, const uint8_t *weights,
                                     const uint64_t *bitmap) {
    ROLLED for (int first = 0; first < steps; first += STEPS_PER_WORD) {
        ROLLED for (uint64_t bits = *bitmap++; __builtin_expect(bits != 0, 0); bits &= bits - 1) {
            const ptrdiff_t step = first + __builtin_ctzll(bits);
            const uint8_t *at = weights + step * nv * VECTOR_BYTES;
            UNROLL for (int v = 0; v < (s->usual ? nv : 0); v++) {
                const u32v in_bias = dot4_i8((u32v){0}, &s->usual, load_vector(at + v * VECTOR_BYTES));
                UNROLL for (int row = 0; row < mr; row++)
                    sums[row * nv + v] = in_order(sums[row * nv + v] - in_bias);
            }
            accumulate(DOT4_I8, 0, mr, nv * LANES, sums, inputs, s->plane + offset + 4 * step, 1, at, NULL);
        }
    }
    return bitmap;
}

#endif
