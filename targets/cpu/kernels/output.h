/* A layer's last step: scale, activate, round, saturate and store. `OutputStage` in layers/arithmetic.py defines it. */
#ifndef OFFRAMP_OUTPUT_H
#define OFFRAMP_OUTPUT_H

#include "elements.h"

enum activation { LINEAR, LEAKY_RELU, HARD_SIGMOID, HARD_SWISH, SIGMOID, SILU, COARSE_SILU, GELU };

struct output {
    enum element type;
    enum activation activation;
    float alpha, beta;
    float inverse_scale; /* applied after an activation; a linear layer has it in its multiplier */
    float offset;        /* the zero point, and one half more if `floors` */
    int floors;
    int clamps_low, clamps_high; /* unset where narrowing saturates at the same bounds */
    float low, high;
};

INLINE f32v clamp(f32v x, float low, float high) { return vmin(splat(high), vmax(splat(low), x)); }

#define INTERLEAVED_CURVES 6
#define EACH_VALUE UNROLL for (int i = 0; i < count; i++)

/* Leaves two factors of 2^(x + extra): a polynomial of x's fraction in `x`, and 2^n in `scale`. The shifter leaves n in
 * the low bits, with a float's exponent bias. Several values go through each step together, to hide its latency. */
INLINE void exp2_factors(f32v *x, f32v *scale, int count, int extra) {
    static const float SERIES[] = {0x1.3cea88p-7f, 0x1.c6b752p-5f, 0x1.ebf9bcp-3f, 0x1.62e42ap-1f, 1};
    const f32v shifter = splat(ROUNDING_SHIFTER + (float)(127 + extra));
    f32v fraction[INTERLEAVED_CURVES];
    EACH_VALUE scale[i] = x[i] + shifter;
    EACH_VALUE fraction[i] = x[i] - (scale[i] - shifter);
    EACH_VALUE x[i] = splat(0x1.5bba14p-10f);
    UNROLL for (int term = 0; term < 5; term++)
        EACH_VALUE x[i] = vfma(x[i], fraction[i], splat(SERIES[term]));
    EACH_VALUE scale[i] = (f32v)((u32v)scale[i] << 23);
}

/* Divides x, or 1, by 1 + exp(-x). */
INLINE void logistic(f32v *x, int count, int times_x) {
    f32v power[INTERLEAVED_CURVES], scale[INTERLEAVED_CURVES];
    EACH_VALUE power[i] = x[i] * -0x1.715476p0f;
    EACH_VALUE power[i] = clamp(power[i], -120, 120);
    exp2_factors(power, scale, count, 0);
    EACH_VALUE power[i] = vfma(power[i], scale[i], splat(1));
    EACH_VALUE x[i] = (times_x ? x[i] : splat(1)) / power[i];
}

/* `coarse_silu` in layers/arithmetic.py. It needs no exponential, and so no clamps. */
INLINE void coarse_silu(f32v *x, int count) {
    static const float FIT[] = {0x1.76d05cp-5f, 0x1.35571ap-3f, 0x1.306fep0f};
    f32v size[INTERLEAVED_CURVES], root[INTERLEAVED_CURVES];
    EACH_VALUE size[i] = (f32v)((u32v)x[i] & 0x7FFFFFFF);
    EACH_VALUE root[i] = splat(0x1.b0e206p-9f);
    UNROLL for (int term = 0; term < 3; term++)
        EACH_VALUE root[i] = vfma(root[i], size[i], splat(FIT[term]));
    EACH_VALUE root[i] *= root[i];
    EACH_VALUE x[i] = vmax(splat(0), x[i]) - size[i] / (root[i] * root[i]);
}

/* For floats only: max(x, 0) - |x| Q(|x|), where Q is the normal distribution's tail. The polynomial is a minimax fit
 * of log2(2 Q) up to 6, and the result is within 3e-7 of GELU, or within its own last bit. */
INLINE void gelu(f32v *x, int count) {
    static const float FIT[] = {-0x1.74c6a2p-11f, 0x1.0265dep-7f, -0x1.b309b8p-5f, -0x1.d60494p-2f, -0x1.26b04ep0f};
    f32v size[INTERLEAVED_CURVES], tail[INTERLEAVED_CURVES], scale[INTERLEAVED_CURVES];
    EACH_VALUE size[i] = vmin(splat(6), (f32v)((u32v)x[i] & 0x7FFFFFFF));
    EACH_VALUE tail[i] = splat(0x1.bdd4bcp-16f);
    UNROLL for (int term = 0; term < 5; term++)
        EACH_VALUE tail[i] = vfma(tail[i], size[i], splat(FIT[term]));
    EACH_VALUE tail[i] *= size[i];
    exp2_factors(tail, scale, count, -1);
    EACH_VALUE x[i] = vfma(-size[i] * scale[i], tail[i], vmax(splat(0), x[i]));
}

INLINE void activate(const struct output *output, f32v *x, int count) {
    switch (output->activation) {
    case LINEAR: break;
    case LEAKY_RELU: EACH_VALUE x[i] = choose(x[i] < 0, x[i] * output->alpha, x[i]); break;
    case HARD_SIGMOID: EACH_VALUE x[i] = clamp(vfma(x[i], splat(output->alpha), splat(output->beta)), 0, 1); break;
    case HARD_SWISH: EACH_VALUE x[i] *= clamp(vfma(x[i], splat(1.0f / 6), splat(0.5f)), 0, 1); break;
    default:
        UNROLL for (int first = 0; first < count; first += INTERLEAVED_CURVES) {
            const int some = min(INTERLEAVED_CURVES, count - first);
            if (output->activation == GELU) gelu(x + first, some);
            else if (output->activation == COARSE_SILU) coarse_silu(x + first, some);
            else logistic(x + first, some, output->activation == SILU);
        }
    }
}

/* The value in the output's units, not yet rounded to the nearest code. */
INLINE f32v rescale(const struct output *output, f32v x, f32v multiplier) {
    x = output->type == FLOAT32 || output->offset == 0 ? x * multiplier : vfma(x, multiplier, splat(output->offset));
    if (output->floors) x = round_down(x);
    if (output->clamps_low) x = vmax(splat(output->low), x);
    return output->clamps_high ? vmin(splat(output->high), x) : x;
}

INLINE f32v finish(const struct output *output, f32v x, f32v multiplier) {
    if (output->activation == LINEAR) return rescale(output, x, multiplier);
    x *= multiplier;
    activate(output, &x, 1);
    return rescale(output, x, splat(output->inverse_scale));
}

INLINE u32v pack(enum element type, const f32v *values, int first, int count) {
    i32v codes[4];
    if (size_of(type) == 4) return (u32v)values[first];
    UNROLL for (int i = 0; i < 4; i++)
        codes[i] = round_to_int(values[min(first + i, count - 1)]);
    if (size_of(type) == 2) return pack_halves(codes[0], codes[1], type == INT16);
    return pack_bytes(codes[0], codes[1], codes[2], codes[3], type == INT8);
}

/* Stores `columns` elements to each of `rows` places, from vectors of them in which each row starts at a multiple of
 * LANES. So neighbouring rows share one narrowing. */
INLINE void store_narrowed(enum element type, const u32v *narrowed, int rows, int columns, uint8_t *const *to) {
    const int vectors = ceil_div(columns, LANES), size = (int)size_of(type), together = 4 / size;
    UNROLL for (int at = 0; at < rows * vectors; at++) {
        const int vector = at % vectors, part = at % together;
        if (part == 0 || vector == 0) {
            const int count = min((together - part) * LANES, columns - vector * LANES);
            copy_bytes(to[at / vectors] + vector * LANES * size,
                       (const uint8_t *)&narrowed[at / together] + part * LANES * size, (size_t)(count * size));
        }
    }
}

/* Rounds `columns` finished values for each of `rows` places, and stores them. */
INLINE void store_rows(enum element type, const f32v *values, int rows, int columns, uint8_t *const *to) {
    const int count = rows * ceil_div(columns, LANES), together = 4 / (int)size_of(type);
    u32v narrowed[MAX_TILE];
    UNROLL for (int at = 0; at < count; at += together)
        narrowed[at / together] = pack(type, values, at, count);
    store_narrowed(type, narrowed, rows, columns, to);
}

#endif
