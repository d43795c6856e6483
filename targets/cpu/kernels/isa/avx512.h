/* AVX-512 without VNNI. */
#include "avx512_common.h"

#define dot2_i16 dot2_i16
INLINE u32v dot2_i16(u32v sum, const void *x, u32v weights) {
    return sum + (u32v)_mm512_madd_epi16(broadcast_word(x), (__m512i)weights);
}

/* Unsigned values and signed weights. It saturates: see saturation.h. */
#define dot4_i8 dot4_i8
INLINE u32v dot4_i8(u32v sum, const void *x, u32v weights) {
    const __m512i halves = _mm512_maddubs_epi16(broadcast_word(x), (__m512i)weights);
    return sum + (u32v)_mm512_madd_epi16(halves, _mm512_set1_epi16(1));
}

#define nonzero_lanes nonzero_lanes
INLINE unsigned nonzero_lanes(u32v x) { return _mm512_test_epi32_mask((__m512i)x, (__m512i)x); }
