/* A layer's last step: scale, activate, round, saturate and store. `OutputStage` in layers/arithmetic.py defines it. */
#ifndef OFFRAMP_OUTPUT_H
#define OFFRAMP_OUTPUT_H

#include "elements.h"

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

INLINE f32v clamp(f32v x, float low, float high) { return vmin(splat(high), vmax(splat(low), x)); }

#define INTERLEAVED_CURVES 6
#define EACH_VALUE UNROLL for (int i = 0; i < count; i++)

/* Divides x, or 1, by 1 + exp(-x), where exp is 2^n times a polynomial of the remainder. The shifter leaves n in the
 * low bits, with a float's exponent bias. Several values go through each step together, to hide its latency. */
INLINE void logistic(f32v *x, int count, int times_x) {
    static const float SERIES[] = {0x1.3cea88p-7f, 0x1.c6b752p-5f, 0x1.ebf9bcp-3f, 0x1.62e42ap-1f, 1};
    const f32v shifter = splat(ROUNDING_SHIFTER + 127);
    f32v power[INTERLEAVED_CURVES], shifted[INTERLEAVED_CURVES], series[INTERLEAVED_CURVES];
    EACH_VALUE power[i] = x[i] * -0x1.715476p0f;
    EACH_VALUE power[i] = clamp(power[i], -120, 120);
    EACH_VALUE shifted[i] = power[i] + shifter;
    EACH_VALUE power[i] -= shifted[i] - shifter;
    EACH_VALUE series[i] = splat(0x1.5bba14p-10f);
    UNROLL for (int term = 0; term < 5; term++)
        EACH_VALUE series[i] = vfma(series[i], power[i], splat(SERIES[term]));
    EACH_VALUE series[i] = vfma(series[i], (f32v)((u32v)shifted[i] << 23), splat(1));
    EACH_VALUE x[i] = (times_x ? x[i] : splat(1)) / series[i];
}

INLINE void activate(const struct output *output, f32v *x, int count) {
    switch (output->activation) {
    case LINEAR: break;
    case LEAKY_RELU: EACH_VALUE x[i] = choose(x[i] < 0, x[i] * output->alpha, x[i]); break;
    case HARD_SIGMOID: EACH_VALUE x[i] = clamp(vfma(x[i], splat(output->alpha), splat(output->beta)), 0, 1); break;
    case HARD_SWISH: EACH_VALUE x[i] *= clamp(vfma(x[i], splat(1.0f / 6), splat(0.5f)), 0, 1); break;
    default:
        UNROLL for (int first = 0; first < count; first += INTERLEAVED_CURVES)
            logistic(x + first, min(INTERLEAVED_CURVES, count - first), output->activation == SILU);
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
