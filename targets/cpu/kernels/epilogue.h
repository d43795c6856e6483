/* From the sums of a convolution to its stored output, through the layers that are fused into the store. */
#ifndef OFFRAMP_EPILOGUE_H
#define OFFRAMP_EPILOGUE_H

#include "launch.h"
#include "output.h"

enum accumulator {
    ACC_F32,
    ACC_I24, /* integers that floats hold exactly */
    ACC_I32,
    ACC_I48, /* the low 32 bits in one vector, and the sum of every part's upper half in another */
};

/* The per-channel constants that come before a panel's weights, as [constant, vector]. */
#define BIAS 0
#define MULTIPLIER 1
#define GAIN 2
#define BIAS_HIGH 3

/* A residual connection between 8-bit tensors: `Elementwise.affine` in layers/definitions.py. */
struct skip {
    enum element types[2];
    int slot; /* the operand that the convolution computes */
    float factors[2], offset;
    struct output output;
};

struct epilogue {
    enum accumulator accumulator;
    int shift;        /* where requantization is a shift: the bits that it drops */
    int gains;        /* each channel is multiplied by a gain after the activation */
    int constants;    /* how many of the per-channel constants there are */
    float multiplier; /* of ACC_F32, which needs none per channel */
    struct output output;
    int zero_point;  /* added to 8-bit codes after rounding; or else it is part of the output's offset */
    int fits_halves; /* no input can take a code beyond 16 bits before it saturates */
    int low, high;   /* if they differ, bounds on 8-bit codes that are tighter than the type's */
    int table;       /* if not 0, the offset among the weights of a table that 8-bit codes go through */
    int adds;        /* the second tensor is added: to float sums as they are, or to 8-bit codes as `skip` says */
    struct skip skip;
    enum element stored;
    int more_inputs; /* tensors between the first and that second one, which hold pieces of the input */
};

/* Where a tile's results go, and what the fused layers read. */
struct sink {
    uint8_t *output;
    const uint8_t *other, *table;
};

INLINE struct sink sink_after(const struct epilogue *e, struct sink sink, ptrdiff_t elements) {
    const ptrdiff_t bytes = elements * size_of(e->stored);
    return (struct sink){sink.output + bytes, e->adds ? sink.other + bytes : NULL, sink.table};
}

INLINE struct sink sink_at(const struct epilogue *e, const struct job *job, ptrdiff_t element) {
    uint8_t *const *tensors = job->tensors + e->more_inputs;
    return sink_after(e, (struct sink){tensors[1 + e->adds], tensors[1], job->weights + e->table}, element);
}

INLINE ptrdiff_t constants_size(const struct epilogue *e, int nv) { return nv * e->constants * VECTOR_BYTES; }

INLINE u32v channel_constant(const uint8_t *constants, int nv, int vector, int which) {
    return load_vector(constants + (which * nv + vector) * VECTOR_BYTES);
}

INLINE void load_bias(const uint8_t *constants, int which, int mr, int nv, u32v *sums) {
    UNROLL for (int row = 0; row < mr; row++) {
        if (row == 0 || !OFR_SPLITS_LOADS) constants = reloaded(constants); /* those cores copy sooner than they load */
        UNROLL for (int v = 0; v < nv; v++)
            sums[row * nv + v] = channel_constant(constants, nv, v, which);
    }
}

INLINE void add_to_wide(u32v *low, u32v *high, u32v part) {
    *low += part;
    *high += (u32v)((i32v)part >> 16);
}

INLINE f32v sum_as_float(const struct epilogue *e, u32v sum, u32v high) {
    const uint64_t kept = ~(uint64_t)0 << e->shift;
    if (e->accumulator == ACC_I32) return to_float(sum & (uint32_t)kept);
    if (e->accumulator != ACC_I48) return (f32v)sum;
    high += (sum - (high << 16)) >> 16;
    return multiply_add(to_float(high & (uint32_t)(kept >> 16)), splat(65536),
                        to_float(sum & (uint32_t)(kept & 0xFFFF)));
}

/* Scales and activates sums that include their bias, to values in the output's units. */
INLINE void scale_sums(const struct epilogue *e, const uint8_t *constants, const u32v *sums, const u32v *high, int mr,
                       int columns, struct sink sink, const ptrdiff_t *places, f32v *values) {
    const int nv = ceil_div(columns, LANES);
    const struct output *output = &e->output;
    UNROLL for (int at = 0; at < mr * nv; at++) {
        const int v = at % nv;
        f32v x = sum_as_float(e, sums[at], e->accumulator == ACC_I48 ? high[at] : sums[at]);
        if (e->adds && e->stored == FLOAT32)
            x += (f32v)load_lanes(FLOAT32, sink.other + 4 * places[at / nv] + v * VECTOR_BYTES, lanes_of(v, columns));
        const f32v multiplier =
            e->accumulator == ACC_F32 ? splat(e->multiplier) : (f32v)channel_constant(constants, nv, v, MULTIPLIER);
        if (output->activation != LINEAR) values[at] = x * multiplier;
        else values[at] = output->type == INT32 ? (f32v)sums[at] : rescale(output, x, multiplier);
    }
    if (output->activation == LINEAR) return;
    activate(output, values, mr * nv);
    UNROLL for (int at = 0; at < mr * nv; at++) {
        if (e->gains) values[at] *= (f32v)channel_constant(constants, nv, at % nv, GAIN);
        values[at] = rescale(output, values[at], splat(output->inverse_scale));
    }
}

/* Up to four vectors of values as one vector of 8-bit codes. */
INLINE u32v byte_codes(const struct epilogue *e, const f32v *values, int count) {
    const f32v four[] = {values[0], values[min(1, count - 1)], values[min(2, count - 1)], values[min(3, count - 1)]};
    const u32v codes = round_to_bytes(four, e->zero_point, e->output.type == INT8, e->fits_halves);
    const u32v low = (u32v)((u8v){0} + (uint8_t)e->low), high = (u32v)((u8v){0} + (uint8_t)e->high);
    return e->low == e->high ? codes : pick_bytes(e->output.type, 0, pick_bytes(e->output.type, 1, codes, low), high);
}

/* Adds the other operand to `mr` rows of codes, and leaves the sums in `values`. */
INLINE void add_skip(const struct skip *skip, const u32v *codes, const uint8_t *other, const ptrdiff_t *places, int mr,
                     int columns, f32v *values) {
    const int nv = ceil_div(columns, LANES);
    u32v lanes[2][MAX_TILE];
    load_block(skip->types[skip->slot], (const uint8_t *)codes, mr * nv * LANES, lanes[skip->slot]);
    UNROLL for (int row = 0; row < mr; row++) {
        load_block(skip->types[!skip->slot], other + places[row], columns, lanes[!skip->slot] + row * nv);
        UNROLL for (int at = row * nv; at < (row + 1) * nv; at++) {
            const f32v second = vfma(to_float(lanes[1][at]), splat(skip->factors[1]), splat(skip->offset));
            values[at] =
                rescale(&skip->output, vfma(to_float(lanes[0][at]), splat(skip->factors[0]), second), splat(1));
        }
    }
}

/* Finishes and stores a tile. Row r goes `places[r]` elements into the sink. `high` is read only for ACC_I48. */
INLINE void store_tile(const struct epilogue *e, const uint8_t *constants, const u32v *sums, const u32v *high, int mr,
                       int columns, struct sink sink, const ptrdiff_t *places) {
    const int nv = ceil_div(columns, LANES), count = mr * nv;
    f32v values[MAX_TILE];
    u32v codes[MAX_TILE / 4];
    uint8_t *to[MAX_MR];
    UNROLL for (int row = 0; row < mr; row++)
        to[row] = sink.output + places[row] * size_of(e->stored);
    scale_sums(e, constants, sums, high, mr, columns, sink, places, values);
    if (size_of(e->stored) > 1) {
        store_rows(e->stored, values, mr, columns, to);
        return;
    }
    UNROLL for (int at = 0; at < count; at += 4)
        codes[at / 4] = byte_codes(e, values + at, count - at);
    UNROLL for (int at = 0; at < (e->table ? count : 0); at += 4)
        codes[at / 4] = look_up(sink.table, codes[at / 4]);
    if (!e->adds) {
        store_narrowed(e->stored, codes, mr, columns, to);
        return;
    }
    add_skip(&e->skip, codes, sink.other, places, mr, columns, values);
    store_rows(e->stored, values, mr, columns, to);
}

#endif
