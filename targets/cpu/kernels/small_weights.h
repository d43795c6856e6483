/* Weights of 8 or 4 bits with a scale for each block of channels, as they lie in the bundle.
 *
 * Each vector of filters has its bias, and then for each tap and block a header and the codes. A 32-bit lane holds the
 * codes of several steps of a product, which a shift and a mask take apart. Nothing here depends on the tile, so layers
 * that differ only in their number of rows, and a gather from the same table, share one copy. */
#ifndef OFFRAMP_SMALL_WEIGHTS_H
#define OFFRAMP_SMALL_WEIGHTS_H

#include "gemm.h"

struct small_weights {
    enum product product;
    int planar;       /* a vector has every lane's first half, and then every lane's second */
    int bits;         /* of a code */
    int is_signed;    /* the codes are signed bytes, for a product that takes no others */
    int taps, blocks; /* blocks for each tap */
    int block;        /* channels */
    int one_header;   /* every block would have the same header, so it is stored once, after the bias */
    int half_scales;  /* only the upper halves of the scales are stored, since the lower ones are zero */
    int has_zeros;    /* a header ends with a byte for each filter, which is added to `zero_point` */
    int zero_point;
};

INLINE ptrdiff_t scales_size(const struct small_weights *w) { return w->half_scales ? VECTOR_BYTES / 2 : VECTOR_BYTES; }
INLINE ptrdiff_t header_size(const struct small_weights *w) { return scales_size(w) + w->has_zeros * LANES; }
INLINE ptrdiff_t codes_size(const struct small_weights *w, int channels) { return channels * w->bits / 8 * LANES; }
INLINE ptrdiff_t block_size(const struct small_weights *w) {
    return (w->one_header ? 0 : header_size(w)) + codes_size(w, w->block);
}

/* These two count from the start of a vector of filters, and blocks through all the taps. */
INLINE ptrdiff_t header_at(const struct small_weights *w, ptrdiff_t block) {
    return VECTOR_BYTES + (w->one_header ? 0 : block * block_size(w));
}

INLINE ptrdiff_t codes_at(const struct small_weights *w, ptrdiff_t block) {
    return VECTOR_BYTES + header_size(w) + block * block_size(w);
}

/* From one vector of filters to the next. */
INLINE ptrdiff_t filters_pitch(const struct small_weights *w) {
    return codes_at(w, w->taps * w->blocks - 1) + codes_size(w, w->block);
}

/* How many steps of the product one vector of codes holds. */
INLINE int steps_per_vector(const struct small_weights *w) { return 8 * (int)operand_size(w->product) / w->bits; }

INLINE f32v block_scales(const struct small_weights *w, const uint8_t *header) {
    return (f32v)(w->half_scales ? load_lanes(UINT16, header, LANES) << 16 : load_vector(header));
}

INLINE u32v block_zeros(const struct small_weights *w, const uint8_t *header) {
    return (w->has_zeros ? load_lanes(UINT8, header + scales_size(w), LANES) : (u32v){0}) + (uint32_t)w->zero_point;
}

/* The codes of one step, each as wide as the product's operands. */
INLINE u32v step_codes(const struct small_weights *w, const uint8_t *codes, int step) {
    const int together = steps_per_vector(w), shift = step % together * w->bits, mask = (1 << w->bits) - 1;
    const u32v packed = load_vector(codes + step / together * VECTOR_BYTES);
    if (w->product == FMA_F32) return packed >> shift & (uint32_t)mask;
    if (w->product == DOT2_I16) return (u32v)((u16v)packed >> shift & (uint16_t)mask);
    return (u32v)((u8v)packed >> shift & (uint8_t)mask);
}

#endif
