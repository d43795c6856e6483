/* AVX2 with FMA. */
#include <immintrin.h>

#define vfma vfma
INLINE f32v vfma(f32v a, f32v b, f32v c) { return _mm256_fmadd_ps(a, b, c); }

#define vmax vmax
INLINE f32v vmax(f32v a, f32v b) { return _mm256_max_ps(a, b); }
INLINE f32v vmin(f32v a, f32v b) { return _mm256_min_ps(a, b); }

#define round_down round_down
INLINE f32v round_down(f32v x) { return _mm256_floor_ps(x); }

#define round_to_int round_to_int
INLINE i32v round_to_int(f32v x) { return (i32v)_mm256_cvtps_epi32(x); }

/* The pack instructions work within 128-bit halves; a permutation restores the order. */
#define pack_halves pack_halves
INLINE u32v pack_halves(i32v a, i32v b, int is_signed) {
    __m256i halves =
        is_signed ? _mm256_packs_epi32((__m256i)a, (__m256i)b) : _mm256_packus_epi32((__m256i)a, (__m256i)b);
    return (u32v)_mm256_permute4x64_epi64(halves, 0xD8);
}

INLINE u32v pack_offset_bytes(i32v a, i32v b, i32v c, i32v d, int offset, int is_signed) {
    __m256i ab = _mm256_packs_epi32((__m256i)a, (__m256i)b), cd = _mm256_packs_epi32((__m256i)c, (__m256i)d);
    ab = _mm256_adds_epi16(ab, _mm256_set1_epi16((short)offset));
    cd = _mm256_adds_epi16(cd, _mm256_set1_epi16((short)offset));
    __m256i bytes = is_signed ? _mm256_packs_epi16(ab, cd) : _mm256_packus_epi16(ab, cd);
    return (u32v)_mm256_permutevar8x32_epi32(bytes, (__m256i)(i32v){0, 4, 1, 5, 2, 6, 3, 7});
}

INLINE u32v pack_bytes(i32v a, i32v b, i32v c, i32v d, int is_signed) {
    return pack_offset_bytes(a, b, c, d, 0, is_signed);
}

#define round_to_bytes round_to_bytes
INLINE u32v round_to_bytes(const f32v *x, int zero_point, int is_signed, int fits_halves) {
    return pack_offset_bytes(round_to_int(x[0]), round_to_int(x[1]), round_to_int(x[2]), round_to_int(x[3]), zero_point,
                             is_signed);
}

/* vpshufb looks up 16 entries, and gives zero where an index has its top bit set. The saturating addition sets that
 * bit in the codes that belong to other rows of the table. */
#define look_up look_up
INLINE u32v look_up(const uint8_t *table, u32v codes) {
    __m256i found = _mm256_setzero_si256(), rest = (__m256i)codes;
    UNROLL for (int row = 0; row < 16; row++) {
        const __m256i entries = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table + row));
        found |= _mm256_shuffle_epi8(entries, _mm256_adds_epu8(rest, _mm256_set1_epi8(0x70)));
        rest = _mm256_sub_epi8(rest, _mm256_set1_epi8(16));
        __asm__("" : "+x"(rest)); /* or the compiler keeps 16 constants */
    }
    return (u32v)found;
}

#define multiply_halves multiply_halves
INLINE u32v multiply_halves(u32v x, u32v weights) {
    return (u32v)_mm256_madd_epi16((__m256i)x, (__m256i)(weights & 0xFFFF));
}

#define dot2_i16 dot2_i16
INLINE u32v dot2_i16(u32v sum, const void *x, u32v weights) {
    return sum + (u32v)_mm256_madd_epi16(_mm256_set1_epi32((int)load_word(x)), (__m256i)weights);
}

/* Unsigned values and signed weights. It saturates: see saturation.h. */
#define dot4_i8 dot4_i8
INLINE u32v dot4_i8(u32v sum, const void *x, u32v weights) {
    const __m256i halves = _mm256_maddubs_epi16(_mm256_set1_epi32((int)load_word(x)), (__m256i)weights);
    return sum + (u32v)_mm256_madd_epi16(halves, _mm256_set1_epi16(1));
}

#define nonzero_lanes nonzero_lanes
INLINE unsigned nonzero_lanes(u32v x) { return (unsigned)_mm256_movemask_ps((__m256)(x == 0)) ^ 0xFF; }

#define in_order in_order
INLINE u32v in_order(u32v x) {
    __asm__ volatile("" : "+x"(x));
    return x;
}
