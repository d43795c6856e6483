/* From the sums of a convolution to its stored output. */
#ifndef OFFRAMP_SUMS_H
#define OFFRAMP_SUMS_H

#include "output.h"

enum sum_kind {
    ACC_F32, /* of floats */
    ACC_I24, /* of small integers, held exactly in floats */
    ACC_I32, /* 32-bit integers */
    ACC_I48, /* up to 47 bits: the low 32 in one vector, and the sum of every part's upper half in another */
};

/* Each vector of channels has its constants together, ahead of the weights. */
enum { BIAS, MULTIPLIER, GAIN, BIAS_HIGH };

struct epilogue {
    enum sum_kind sums;
    int shift;        /* where requantization is a shift: the bits that it drops */
    int residual;     /* floats only: the second tensor is added before the activation */
    int gains;        /* each channel is multiplied by a gain after the activation */
    int constants;    /* vectors of constants per vector of channels */
    float multiplier; /* of real sums, which need none per channel */
    struct output output;
};

INLINE u32v channel_constant(const struct epilogue *epilogue, const uint8_t *constants, int vector, int which) {
    return load_vector(constants + (vector * epilogue->constants + which) * VECTOR_BYTES);
}

INLINE ptrdiff_t constants_size(const struct epilogue *epilogue, int vectors) {
    return vectors * epilogue->constants * VECTOR_BYTES;
}

INLINE void add_to_wide(u32v *low, u32v *high, u32v part) {
    *low += part;
    *high += (u32v)((i32v)part >> 16);
}

INLINE f32v sum_as_float(const struct epilogue *epilogue, u32v sum, u32v high) {
    const uint64_t kept = ~(uint64_t)0 << epilogue->shift;
    if (epilogue->sums == ACC_I32) return to_float(sum & (uint32_t)kept);
    if (epilogue->sums != ACC_I48) return (f32v)sum;
    high += (sum - (high << 16)) >> 16;
    return multiply_add(to_float(high & (uint32_t)(kept >> 16)), splat(65536),
                        to_float(sum & (uint32_t)(kept & 0xFFFF)));
}

/* Finishes a tile whose sums include their bias. `added` is read only with a residual, and `high` with wide sums. */
INLINE void store_sums(const struct epilogue *epilogue, const uint8_t *constants, const u32v *sums, const u32v *high,
                       int rows, int columns, const uint8_t *const *added, uint8_t *const *to) {
    const int vectors = ceil_div(columns, LANES);
    const struct output *output = &epilogue->output;
    f32v values[MAX_TILE];
    UNROLL for (int at = 0; at < rows * vectors; at++) {
        const int vector = at % vectors;
        f32v x = sum_as_float(epilogue, sums[at], epilogue->sums == ACC_I48 ? high[at] : sums[at]);
        if (epilogue->residual)
            x += (f32v)load_lanes(FLOAT32, added[at / vectors] + vector * VECTOR_BYTES, lanes_of(vector, columns));
        f32v multiplier = epilogue->sums == ACC_F32 ? splat(epilogue->multiplier)
                                                    : (f32v)channel_constant(epilogue, constants, vector, MULTIPLIER);
        if (output->activation != LINEAR) values[at] = x * multiplier;
        else values[at] = output->type == INT32 ? (f32v)sums[at] : rescale(output, x, multiplier);
    }
    if (output->activation != LINEAR) {
        activate(output, values, rows * vectors);
        UNROLL for (int at = 0; at < rows * vectors; at++) {
            if (epilogue->gains) values[at] *= (f32v)channel_constant(epilogue, constants, at % vectors, GAIN);
            values[at] = rescale(output, values[at], splat(output->inverse_scale));
        }
    }
    store_rows(output->type, values, rows, columns, to);
}

#endif
