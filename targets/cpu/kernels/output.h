/* A layer's last step: scale, activate, round, saturate and store. `OutputStage` in mma/arithmetic.py defines it. */
#ifndef OFFRAMP_OUTPUT_H
#define OFFRAMP_OUTPUT_H

#include "elements.h"

#define MAX_TILE 32 /* vectors that a kernel finishes at once */

enum activation { LINEAR, LEAKY_RELU, HARD_SIGMOID, HARD_SWISH, SIGMOID, SILU };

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

INLINE f32v clamp(f32v x, float low, float high) { return smaller(splat(high), larger(splat(low), x)); }

/* 1 + exp(-x). Adding the shifter leaves the rounded exponent, biased, in the low bits. */
INLINE f32v logistic_denominator(f32v x) {
    const f32v shifter = splat(0x1.8p23f + 127);
    f32v power = clamp(x * -0x1.715476p0f, -120, 120), shifted = power + shifter,
         fraction = power - (shifted - shifter);
    f32v series = fused(fraction, splat(0x1.5bba14p-10f), splat(0x1.3cea88p-7f));
    series = fused(series, fraction, splat(0x1.c6b752p-5f));
    series = fused(series, fraction, splat(0x1.ebf9bcp-3f));
    series = fused(series, fraction, splat(0x1.62e42ap-1f));
    series = fused(series, fraction, splat(1));
    return fused(series, (f32v)((u32v)shifted << 23), splat(1));
}

INLINE f32v activate(const struct output *output, f32v x) {
    switch (output->activation) {
    case LEAKY_RELU: return choose(x < 0, x * output->alpha, x);
    case HARD_SIGMOID: return clamp(fused(x, splat(output->alpha), splat(output->beta)), 0, 1);
    case HARD_SWISH: return x * clamp(fused(x, splat(1.0f / 6), splat(0.5f)), 0, 1);
    case SIGMOID: return 1 / logistic_denominator(x);
    case SILU: return x / logistic_denominator(x);
    default: return x;
    }
}

/* The value in the output's units, not yet rounded to the nearest code. */
INLINE f32v rescale(const struct output *output, f32v x, f32v multiplier) {
    x = output->type == FLOAT32 || output->offset == 0 ? x * multiplier : fused(x, multiplier, splat(output->offset));
    if (output->floors) x = round_down(x);
    if (output->clamps_low) x = larger(splat(output->low), x);
    return output->clamps_high ? smaller(splat(output->high), x) : x;
}

INLINE f32v finish(const struct output *output, f32v x, f32v multiplier) {
    if (output->activation == LINEAR) return rescale(output, x, multiplier);
    return rescale(output, activate(output, x * multiplier), splat(output->inverse_scale));
}

INLINE u32v pack(enum element type, const f32v *values, int first, int count) {
    i32v codes[4];
    if (size_of(type) == 4) return (u32v)values[first];
    UNROLL for (int i = 0; i < 4; i++)
        codes[i] = round_to_int(values[lesser(first + i, count - 1)]);
    if (size_of(type) == 2) return pack_halves(codes[0], codes[1], type == INT16);
    return pack_bytes(codes[0], codes[1], codes[2], codes[3], type == INT8);
}

/* Stores `columns` finished values to each of `rows` places. Neighbouring rows share one narrowing. */
INLINE void store_rows(enum element type, const f32v *values, int rows, int columns, uint8_t *const *to) {
    const int vectors = divide_up(columns, LANES), size = (int)size_of(type), together = 4 / size;
    u32v packed = {0};
    UNROLL for (int at = 0; at < rows * vectors; at++) {
        const int vector = at % vectors, part = at % together;
        if (part == 0) packed = pack(type, values, at, rows * vectors);
        if (part == 0 || vector == 0) {
            const int count = lesser((together - part) * LANES, columns - vector * LANES);
            copy_bytes(to[at / vectors] + vector * LANES * size, (const uint8_t *)&packed + part * LANES * size,
                       (size_t)(count * size));
        }
    }
}

#endif
