/* AVX2 with FMA. */
#include <immintrin.h>

INLINE f32v vfma(f32v a, f32v b, f32v c) { return _mm256_fmadd_ps(a, b, c); }
INLINE f32v multiply_add(f32v a, f32v b, f32v c) { return vfma(a, b, c); }
INLINE f32v vmax(f32v a, f32v b) { return _mm256_max_ps(a, b); }
INLINE f32v vmin(f32v a, f32v b) { return _mm256_min_ps(a, b); }
INLINE f32v round_down(f32v x) { return _mm256_floor_ps(x); }
INLINE i32v round_to_int(f32v x) { return (i32v)_mm256_cvtps_epi32(x); }

/* The pack instructions work within 128-bit halves; a permutation restores the order. */
INLINE u32v pack_bytes(i32v a, i32v b, i32v c, i32v d, int is_signed) {
    __m256i ab = _mm256_packs_epi32((__m256i)a, (__m256i)b), cd = _mm256_packs_epi32((__m256i)c, (__m256i)d);
    __m256i bytes = is_signed ? _mm256_packs_epi16(ab, cd) : _mm256_packus_epi16(ab, cd);
    return (u32v)_mm256_permutevar8x32_epi32(bytes, (__m256i)(i32v){0, 4, 1, 5, 2, 6, 3, 7});
}

INLINE u32v pack_halves(i32v a, i32v b, int is_signed) {
    __m256i halves =
        is_signed ? _mm256_packs_epi32((__m256i)a, (__m256i)b) : _mm256_packus_epi32((__m256i)a, (__m256i)b);
    return (u32v)_mm256_permute4x64_epi64(halves, 0xD8);
}

INLINE u32v multiply_halves(u32v x, u32v weights) {
    return (u32v)_mm256_madd_epi16((__m256i)x, (__m256i)(weights & 0xFFFF));
}

INLINE u32v dot2_i16(u32v sum, const void *x, u32v weights) {
    return sum + (u32v)_mm256_madd_epi16(_mm256_set1_epi32((int)load_word(x)), (__m256i)weights);
}

/* Unsigned values and signed weights. See saturation.h. */
#define QUADS_SATURATE

INLINE u32v dot4_i8(u32v sum, const void *x, u32v weights) {
    const __m256i halves = _mm256_maddubs_epi16(_mm256_set1_epi32((int)load_word(x)), (__m256i)weights);
    return sum + (u32v)_mm256_madd_epi16(halves, _mm256_set1_epi16(1));
}

INLINE unsigned nonzero_lanes(u32v x) { return (unsigned)_mm256_movemask_ps((__m256)(x == 0)) ^ 0xFF; }
