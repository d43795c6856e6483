/* Scalar operations with the evaluator's meaning and no undefined behaviour.
 *
 * The float32 functions have no branch and no fused multiply-add, so they vectorize and give the same bits on every
 * target. Each is within a few units in the last place; tests/targets/cpu/codegen/test_accuracy.py holds the bounds.
 */
#ifndef OFFRAMP_SCALAR_H
#define OFFRAMP_SCALAR_H

/* A GPU's prelude brings its own integer types, and its own forms of these two macros. */
#ifndef OFR_SCALAR
#include <stdint.h>

#define OFR_SCALAR static inline __attribute__((always_inline, unused))
#define OFR_BITCAST(from, to, value)                                                                                   \
    (((union {                                                                                                         \
         from in;                                                                                                      \
         to out;                                                                                                       \
     }){.in = (value)})                                                                                                \
         .out)
#endif

OFR_SCALAR int64_t ofr_check(int64_t index, int64_t extent, int *failed) {
    const int outside = (uint64_t)index >= (uint64_t)extent;
    *failed |= outside;
    return outside ? 0 : index;
}

/* Division by zero gives zero, and the lowest value divided by -1 wraps around to itself. */
#define OFR_INTEGER_OPERATIONS(name, T)                                                                                \
    OFR_SCALAR T ofr_div_##name(T a, T b) { return b == 0 ? 0 : b < 0 && b == (T) - 1 ? (T) - (uint64_t)a : a / b; }   \
    OFR_SCALAR T ofr_fmod_##name(T a, T b) { return b == 0 || (b < 0 && b == (T) - 1) ? 0 : a % b; }                   \
    OFR_SCALAR int ofr_rounds_up_##name(T a, T b) { return ofr_fmod_##name(a, b) != 0 && (a < 0) != (b < 0); }         \
    OFR_SCALAR T ofr_floordiv_##name(T a, T b) { return ofr_div_##name(a, b) - ofr_rounds_up_##name(a, b); }           \
    OFR_SCALAR T ofr_mod_##name(T a, T b) { return ofr_fmod_##name(a, b) + (ofr_rounds_up_##name(a, b) ? b : 0); }     \
    OFR_SCALAR T ofr_shift_left_##name(T a, T b) { return (uint64_t)b < 8 * sizeof a ? (T)((uint64_t)a << b) : 0; }    \
    OFR_SCALAR T ofr_shift_right_##name(T a, T b) {                                                                    \
        return (uint64_t)b < 8 * sizeof a ? a >> b : a < 0 ? (T) - 1 : 0;                                              \
    }                                                                                                                  \
    OFR_SCALAR T ofr_pow_##name(T a, T b) {                                                                            \
        if (b < 0) return a == 1 || a == (T) - 1 ? (b & 1 ? a : 1) : 0;                                                \
        uint64_t power = 1;                                                                                            \
        for (uint64_t square = a; b; b >>= 1, square *= square) power *= b & 1 ? square : 1;                           \
        return (T)power;                                                                                               \
    }

OFR_INTEGER_OPERATIONS(int8, int8_t)
OFR_INTEGER_OPERATIONS(int16, int16_t)
OFR_INTEGER_OPERATIONS(int32, int32_t)
OFR_INTEGER_OPERATIONS(int64, int64_t)
OFR_INTEGER_OPERATIONS(uint8, uint8_t)
OFR_INTEGER_OPERATIONS(uint16, uint16_t)
OFR_INTEGER_OPERATIONS(uint32, uint32_t)
OFR_INTEGER_OPERATIONS(uint64, uint64_t)

/* Toward zero. NaN, and what does not fit, give zero. */
OFR_SCALAR int64_t ofr_whole(double x) { return (int64_t)(__builtin_fabs(x) < 0x1p63 ? x : 0); }

/* The remainder with the sign of the divisor. */
OFR_SCALAR double ofr_mod_float64(double a, double b) {
    const double rest = __builtin_fmod(a, b);
    return rest == 0 ? __builtin_copysign(0.0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

OFR_SCALAR float ofr_mod_float32(float a, float b) { return (float)ofr_mod_float64(a, b); }

/* The first has so few bits that its product with an exponent is exact. */
#define OFR_LN2_HIGH 0.693359375f
#define OFR_LN2_LOW -2.12194440e-4f

/* For an exponent in [-126, 127], as an unsigned number that may have wrapped. */
OFR_SCALAR float ofr_power_of_two(uint32_t exponent) { return OFR_BITCAST(uint32_t, float, (exponent + 127) << 23); }

/* Finds n and returns q such that exp(x) = 2^n * (1 + q). The polynomial is a minimax fit on |r| < ln(2) / 2. */
OFR_SCALAR float ofr_exp_parts(float x, uint32_t *n) {
    const float shifted = x * 1.44269504f + 0x1.8p23f, whole = shifted - 0x1.8p23f;
    const float r = x - whole * OFR_LN2_HIGH - whole * OFR_LN2_LOW;
    *n = OFR_BITCAST(float, uint32_t, shifted) - OFR_BITCAST(float, uint32_t, 0x1.8p23f);
    return r + r * r * (0.5f + r * (0.166665435f + r * (0.0416662805f + r * (0.0083666062f + r * 0.00139464845f))));
}

OFR_SCALAR float ofr_exp_float32(float x) {
    /* Masked scores are common, and underflowing a product is slow on some CPUs. */
    const int vanishes = x < -104.0f;
    uint32_t n;
    const float fraction = 1.0f + ofr_exp_parts(vanishes ? 0.0f : x > 89.0f ? 89.0f : x, &n);
    const uint32_t first = (uint32_t)((int32_t)n >> 1);
    const float result = fraction * ofr_power_of_two(first) * ofr_power_of_two(n - first);
    return vanishes ? 0.0f : result;
}

OFR_SCALAR float ofr_expm1_float32(float x) {
    uint32_t n;
    const float above = x < -20.0f ? -20.0f : x, q = ofr_exp_parts(above > 89.0f ? 89.0f : above, &n);
    const float halved = ofr_power_of_two(n - 1);
    return n == 0 ? q : 2.0f * (halved * q + (halved - 0.5f));
}

OFR_SCALAR float ofr_tanh_float32(float x) {
    uint32_t n;
    const float size = __builtin_fabsf(x), q = ofr_exp_parts(2.0f * (size > 10.0f ? 10.0f : size), &n);
    const float grown = ofr_power_of_two(n) * q + (ofr_power_of_two(n) - 1.0f);
    return __builtin_copysignf(grown / (grown + 2.0f), x);
}

/* Minimax fits: of erf(x) / x in x^2 below 1, and of log(erfc(x)) in x - 1 from there to 4. */
OFR_SCALAR float ofr_erf_float32(float x) {
    const float size = __builtin_fabsf(x), s = x * x, t = (size > 4.0f ? 4.0f : size) - 1.0f;
    const float near_tail = -0.026853811f + s * (0.00518832589f + s * (-0.00080101745f + s * 7.85379161e-5f));
    const float near = size + size * (0.128379166f + s * (-0.37612626f + s * (0.112835854f + s * near_tail)));
    const float far_tail = -0.0415007025f + t * (0.00989091117f + t * (-0.00182617584f + t * 0.000185576995f));
    uint32_t n;
    const float q = ofr_exp_parts(-1.84960556f + t * (-2.6389668f + t * (-0.84311831f + t * far_tail)), &n);
    return __builtin_copysignf(size < 1.0f ? near : 1.0f - (1.0f + q) * ofr_power_of_two(n), x);
}

/* With x = 2^n * (1 + f) and s = f / (2 + f), log(1 + f) is 2 atanh(s), whose series converges quickly. */
OFR_SCALAR float ofr_log_float32(float x) {
    const int tiny = x < 0x1p-126f;
    const uint32_t root_half = 0x3f3504f3, bits = OFR_BITCAST(float, uint32_t, tiny ? x * 0x1p23f : x) - root_half;
    const float n = (float)((int32_t)bits >> 23) - (tiny ? 23.0f : 0.0f);
    const float f = OFR_BITCAST(uint32_t, float, (bits & 0x7fffff) + root_half) - 1.0f, s = f / (2.0f + f), z = s * s;
    const float series = z * (2.0f / 3 + z * (2.0f / 5 + z * (2.0f / 7 + z * (2.0f / 9))));
    const float result = n * OFR_LN2_HIGH + (f - (s * (f - series) - n * OFR_LN2_LOW));
    const float finite = x > 0 ? result : x == 0 ? -__builtin_inff() : __builtin_nanf("");
    return x == __builtin_inff() ? x : finite;
}

#endif
