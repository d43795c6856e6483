/* Stands in for the C library's mathematics, which firmware may not have.
 *
 * Roots and rounding to a whole number are common, and are quick here. The rest is rare in small models, so it is short
 * instead: series in double precision, which round to the nearest float in all but a few cases in a billion. */
#ifndef OFFRAMP_FIRMWARE_FUNCTIONS_H
#define OFFRAMP_FIRMWARE_FUNCTIONS_H

#include <stdint.h>

#define OFR_MATH static __attribute__((unused))
#define OFR_INFINITY __builtin_inf()
#define OFR_NAN __builtin_nan("")
#define OFR_LN2 0x1.62e42fefa39efp-1
#define OFR_HALF_PI 0x1.921fb54442d18p0
#define OFR_HALF_PI_REST 0x1.1a62633145c07p-54

/* From `whole` on, every value is a whole number. Below it, adding `whole` rounds to one. */
#define OFR_ROUNDINGS(T, f, whole)                                                                                     \
    OFR_MATH inline T ofr_math_rint##f(T x) {                                                                          \
        const T size = __builtin_fabs##f(x);                                                                           \
        return size < whole ? __builtin_copysign##f(size + whole - whole, x) : x;                                      \
    }                                                                                                                  \
    OFR_MATH inline T ofr_math_floor##f(T x) { return ofr_math_rint##f(x) - (ofr_math_rint##f(x) > x ? (T)1 : (T)0); } \
    OFR_MATH inline T ofr_math_ceil##f(T x) { return -ofr_math_floor##f(-x); }
OFR_ROUNDINGS(float, f, 0x1p23f)
OFR_ROUNDINGS(double, , 0x1p52)

/* Exact, as long division is. */
OFR_MATH double ofr_math_fmod(double x, double y) {
    double rest = __builtin_fabs(x), part = y = __builtin_fabs(y);
    if (!(rest < OFR_INFINITY && y > 0)) return OFR_NAN;
    while (2 * part <= rest) part *= 2;
    for (; rest >= y; part /= 2) rest -= part <= rest ? part : 0;
    return __builtin_copysign(rest, x);
}

/* The sum of a series whose term k, from 1, is the one before times x / k; or, if `step` is 2, times x / (k (k + 1)).
 */
OFR_MATH double ofr_math_taylor(double term, double x, int k, int step) {
    double sum = 0;
    for (; sum + term != sum; k += step) sum += term, term *= x / (step == 1 ? k : k * (k + 1));
    return sum == 0 ? term : sum;
}

/* x + x q / 3 + x q^2 / 5 + ..., which is atanh(x) if q is x^2, and atan(x) if it is -x^2. */
OFR_MATH double ofr_math_odd_series(double x, double q) {
    double sum = x;
    for (int k = 3; sum + (x *= q) / k != sum; k += 2) sum += x / k;
    return sum;
}

OFR_MATH double ofr_math_exp(double x) {
    if (!(__builtin_fabs(x) < 1000)) return x < 0 ? 0 : x * OFR_INFINITY;
    int n = (int)ofr_math_rint(x / OFR_LN2);
    double result = ofr_math_taylor(1, x - n * 0x1.62e42fep-1 - n * 0x1.f473de6af278fp-30, 1, 1);
    for (; n > 0; n--) result *= 2;
    for (; n < 0; n++) result /= 2;
    return result;
}

OFR_MATH double ofr_math_log(double x) {
    if (!(x > 0 && x < OFR_INFINITY)) return x == 0 ? -OFR_INFINITY : x > 0 ? x : OFR_NAN;
    int n = 0;
    for (; x > 1.5; n++) x /= 2;
    for (; x < 0.75; n--) x *= 2;
    const double s = (x - 1) / (x + 1);
    return n * OFR_LN2 + 2 * ofr_math_odd_series(s, s * s);
}

OFR_MATH inline float ofr_math_sqrtf(float x) {
    __asm__("vsqrt.f32 %0, %0" : "+t"(x));
    return x;
}

OFR_MATH double ofr_math_sqrt(double x) {
    if (!(x > 0 && x < OFR_INFINITY)) return x < 0 ? OFR_NAN : x;
    if (x < 0x1p-100 || x > 0x1p100)
        return x < 1 ? ofr_math_sqrt(x * 0x1p100) * 0x1p-50 : ofr_math_sqrt(x * 0x1p-100) * 0x1p50;
    double root = ofr_math_sqrtf((float)x);
    for (int i = 0; i < 2; i++) root += (x / root - root) / 2;
    return root;
}

OFR_MATH double ofr_math_expm1(double x) {
    return __builtin_fabs(x) < 1 ? ofr_math_taylor(x, x, 2, 1) : ofr_math_exp(x) - 1;
}

OFR_MATH double ofr_math_log1p(double x) {
    const double s = x / (2 + x);
    return __builtin_fabs(x) < 0.5 ? 2 * ofr_math_odd_series(s, s * s) : ofr_math_log(1 + x);
}

OFR_MATH double ofr_math_pow(double x, double y) {
    const int is_whole = ofr_math_rint(y) == y, is_odd = __builtin_fabs(ofr_math_fmod(y, 2)) == 1;
    if (y == 0 || x == 1 || (x == -1 && is_whole)) return is_odd ? x : 1;
    if (x < 0 && x > -OFR_INFINITY && !is_whole) return OFR_NAN;
    return __builtin_copysign(ofr_math_exp(y * ofr_math_log(__builtin_fabs(x))), is_odd ? x : 1);
}

/* sin(x + quarters * pi / 2). The part of pi that a double leaves out is taken off once for each whole turn. */
OFR_MATH double ofr_math_sine(double x, int quarters) {
    if (!(__builtin_fabs(x) < OFR_INFINITY)) return OFR_NAN;
    while (__builtin_fabs(x) > 16) {
        const double rest = ofr_math_fmod(x, 4 * OFR_HALF_PI);
        x = rest - (x - rest) / OFR_HALF_PI * OFR_HALF_PI_REST;
    }
    int turned = 0;
    for (; x > 1; turned++) x -= OFR_HALF_PI;
    for (; x < -1; turned--) x += OFR_HALF_PI;
    x -= turned ? turned * OFR_HALF_PI_REST : 0, quarters += turned;
    const double size = quarters & 1 ? ofr_math_taylor(1, -x * x, 1, 2) : ofr_math_taylor(x, -x * x, 2, 2);
    return quarters & 2 ? -size : size;
}

OFR_MATH double ofr_math_atan(double x) {
    if (__builtin_fabs(x) > 1) return __builtin_copysign(OFR_HALF_PI, x) - ofr_math_atan(1 / x);
    if (x != x) return x;
    x /= 1 + ofr_math_sqrt(1 + x * x); /* half the angle */
    return 2 * ofr_math_odd_series(x, -x * x);
}

OFR_MATH double ofr_math_atan2(double y, double x) {
    const double rise = __builtin_fabs(y), run = __builtin_fabs(x);
    const double angle = ofr_math_atan(rise == run ? rise != 0 : rise / run);
    return __builtin_copysign(__builtin_signbit(x) ? 2 * OFR_HALF_PI - angle : angle, y);
}

OFR_MATH double ofr_math_erf(double x) {
    if (!(__builtin_fabs(x) < 6)) return x != x ? x : __builtin_copysign(1, x);
    double sum = x, term = x;
    for (int k = 3; sum + (term *= 2 * x * x / k) != sum; k += 2) sum += term;
    return sum * ofr_math_exp(-x * x) * 0x1.20dd750429b6dp0; /* 2 / sqrt(pi) */
}

OFR_MATH double ofr_math_tanh(double x) {
    const double less = ofr_math_expm1(-2 * __builtin_fabs(x));
    return __builtin_copysign(less / (less + 2), x);
}

OFR_MATH double ofr_math_asinh(double x) {
    const double size = __builtin_fabs(x), above = size + size * size / (1 + ofr_math_sqrt(1 + size * size));
    return __builtin_copysign(size < 0x1p30 ? ofr_math_log1p(above) : ofr_math_log(size) + OFR_LN2, x);
}

OFR_MATH double ofr_math_acosh(double x) {
    return x < 1 ? OFR_NAN : ofr_math_asinh(ofr_math_sqrt(x - 1) * ofr_math_sqrt(x + 1));
}
OFR_MATH double ofr_math_atanh(double x) { return (ofr_math_log1p(x) - ofr_math_log1p(-x)) / 2; }
OFR_MATH double ofr_math_sinh(double x) { return (ofr_math_expm1(x) - ofr_math_expm1(-x)) / 2; }
OFR_MATH double ofr_math_cosh(double x) { return (ofr_math_exp(x) + ofr_math_exp(-x)) / 2; }
OFR_MATH double ofr_math_sin(double x) { return ofr_math_sine(x, 0); }
OFR_MATH double ofr_math_cos(double x) { return ofr_math_sine(x, 1); }
OFR_MATH double ofr_math_tan(double x) { return ofr_math_sin(x) / ofr_math_cos(x); }
OFR_MATH double ofr_math_asin(double x) { return ofr_math_atan2(x, ofr_math_sqrt((1 - x) * (1 + x))); }
OFR_MATH double ofr_math_acos(double x) { return ofr_math_atan2(ofr_math_sqrt((1 - x) * (1 + x)), x); }

#endif
