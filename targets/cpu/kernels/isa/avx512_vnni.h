/* AVX-512 with VNNI. Its byte products take unsigned values and signed weights. */
#define dot2_i16 dot2_i16
#define dot4_i8 dot4_i8
#include "avx512.h"

INLINE u32v dot2_i16(u32v sum, const void *x, u32v weights) {
    return (u32v)_mm512_dpwssd_epi32((__m512i)sum, broadcast_word(x), (__m512i)weights);
}

INLINE u32v dot4_i8(u32v sum, const void *x, u32v weights) {
    return (u32v)_mm512_dpbusd_epi32((__m512i)sum, broadcast_word(x), (__m512i)weights);
}

#define dot4_signed dot4_signed
INLINE u32v dot4_signed(u32v sum, const void *x, u32v weights, int in_halves) {
    return (u32v)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, broadcast_word(x));
}

/* The 256-bit forms take half the time on AMD's Zen 4. */
#ifndef OFR_EMULATED_AVX512
#define multiply_short_row multiply_short_row
INLINE void multiply_short_row(enum product product, int nv, u32v *sums, const void *x, const u32v *weights) {
    const __m512i values = nv > 1 ? (__m512i)in_order((u32v)broadcast_word(x)) : broadcast_word(x);
    UNROLL for (int v = 0; v < nv - 1; v++) {
        const __m512i sum = (__m512i)sums[v], w = (__m512i)weights[v];
        if (product == FMA_F32) sums[v] = (u32v)vfma((f32v)values, (f32v)w, (f32v)sum);
        else if (product == DOT2_I16) sums[v] = (u32v)_mm512_dpwssd_epi32(sum, values, w);
        else sums[v] = (u32v)_mm512_dpbusd_epi32(sum, values, w);
    }
    const __m256i a = _mm512_castsi512_si256(values), w = _mm512_castsi512_si256((__m512i)weights[nv - 1]);
    __m256i half = _mm512_castsi512_si256((__m512i)sums[nv - 1]);
    if (product == FMA_F32) half = (__m256i)_mm256_fmadd_ps((__m256)a, (__m256)w, (__m256)half);
    else half = product == DOT2_I16 ? _mm256_dpwssd_epi32(half, a, w) : _mm256_dpbusd_epi32(half, a, w);
    sums[nv - 1] = (u32v)_mm512_zextsi256_si512(half);
}
#endif

INLINE void dot4_each(u32v *sums, const u32v *x, const u32v *weights, int count) {
    UNROLL for (int i = 0; i < count; i++)
        sums[i] = (u32v)_mm512_dpbusd_epi32((__m512i)sums[i], (__m512i)x[i], (__m512i)weights[i]);
}
