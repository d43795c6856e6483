/* AVX-512, with or without VNNI. Tests on other CPUs supply the intrinsics from an emulation. */
#ifndef OFR_EMULATED_AVX512
#include <immintrin.h>
#endif

INLINE f32v vfma(f32v a, f32v b, f32v c) { return _mm512_fmadd_ps(a, b, c); }
INLINE f32v multiply_add(f32v a, f32v b, f32v c) { return vfma(a, b, c); }
INLINE f32v vmax(f32v a, f32v b) { return _mm512_max_ps(a, b); }
INLINE f32v vmin(f32v a, f32v b) { return _mm512_min_ps(a, b); }
INLINE f32v round_down(f32v x) { return _mm512_floor_ps(x); }
INLINE i32v round_to_int(f32v x) { return (i32v)_mm512_cvtps_epi32(x); }

/* The pack instructions work within 128-bit quarters; a permutation restores the order. */
INLINE u32v pack_bytes(i32v a, i32v b, i32v c, i32v d, int is_signed) {
    __m512i ab = _mm512_packs_epi32((__m512i)a, (__m512i)b), cd = _mm512_packs_epi32((__m512i)c, (__m512i)d);
    __m512i bytes = is_signed ? _mm512_packs_epi16(ab, cd) : _mm512_packus_epi16(ab, cd);
    const i32v order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    return (u32v)_mm512_permutexvar_epi32((__m512i)order, bytes);
}

INLINE u32v pack_halves(i32v a, i32v b, int is_signed) {
    __m512i halves =
        is_signed ? _mm512_packs_epi32((__m512i)a, (__m512i)b) : _mm512_packus_epi32((__m512i)a, (__m512i)b);
    const i32v order = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
    return (u32v)_mm512_permutexvar_epi32((__m512i)order, halves);
}

INLINE u32v multiply_halves(u32v x, u32v weights) {
    return (u32v)_mm512_madd_epi16((__m512i)x, (__m512i)(weights & 0xFFFF));
}

INLINE __m512i spread_word(const void *x) { return _mm512_set1_epi32((int)load_word(x)); }

/* Quads take unsigned values and signed weights. */
#if defined __AVX512VNNI__ || defined OFR_EMULATED_VNNI
INLINE u32v dot2_i16(u32v sum, const void *x, u32v weights) {
    return (u32v)_mm512_dpwssd_epi32((__m512i)sum, spread_word(x), (__m512i)weights);
}

INLINE u32v dot4_i8(u32v sum, const void *x, u32v weights) {
    return (u32v)_mm512_dpbusd_epi32((__m512i)sum, spread_word(x), (__m512i)weights);
}
#else
#define QUADS_SATURATE /* see saturation.h */

INLINE u32v dot2_i16(u32v sum, const void *x, u32v weights) {
    return sum + (u32v)_mm512_madd_epi16(spread_word(x), (__m512i)weights);
}

INLINE u32v dot4_i8(u32v sum, const void *x, u32v weights) {
    return sum + (u32v)_mm512_madd_epi16(_mm512_maddubs_epi16(spread_word(x), (__m512i)weights), _mm512_set1_epi16(1));
}

INLINE unsigned nonzero_lanes(u32v x) { return _mm512_test_epi32_mask((__m512i)x, (__m512i)x); }
#endif
