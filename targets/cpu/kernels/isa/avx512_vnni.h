/* AVX-512 with VNNI. Its byte products take unsigned values and signed weights. */
#include "avx512_common.h"

#define dot2_i16 dot2_i16
INLINE u32v dot2_i16(u32v sum, const void *x, u32v weights) {
    return (u32v)_mm512_dpwssd_epi32((__m512i)sum, broadcast_word(x), (__m512i)weights);
}

#define dot4_i8 dot4_i8
INLINE u32v dot4_i8(u32v sum, const void *x, u32v weights) {
    return (u32v)_mm512_dpbusd_epi32((__m512i)sum, broadcast_word(x), (__m512i)weights);
}

#define dot4_each dot4_each
INLINE void dot4_each(u32v *sums, const u32v *x, const u32v *weights, int count) {
    UNROLL for (int i = 0; i < count; i++)
        sums[i] = (u32v)_mm512_dpbusd_epi32((__m512i)sums[i], (__m512i)x[i], (__m512i)weights[i]);
}

INLINE void store_interleaved(uint8_t *to, const u32v *rows) {
    const __m512i a = transpose_lanes((__m512i)rows[0]), b = transpose_lanes((__m512i)rows[1]),
                  c = transpose_lanes((__m512i)rows[2]), d = transpose_lanes((__m512i)rows[3]);
    UNROLL for (int half = 0; half < 2; half++) {
        const __m512i ab = half ? _mm512_unpackhi_epi8(a, b) : _mm512_unpacklo_epi8(a, b);
        const __m512i cd = half ? _mm512_unpackhi_epi8(c, d) : _mm512_unpacklo_epi8(c, d);
        store_vector(to + 2 * half * VECTOR_BYTES, (u32v)_mm512_unpacklo_epi16(ab, cd));
        store_vector(to + (2 * half + 1) * VECTOR_BYTES, (u32v)_mm512_unpackhi_epi16(ab, cd));
    }
}
