/* What AVX-512 has with or without VNNI. Tests on other CPUs supply the intrinsics from an emulation. */
#ifndef OFR_EMULATED_AVX512
#include <immintrin.h>
#endif

/* Without it, where part of a vector is stored, the compiler keeps a second copy of the sums, and spills. */
#ifndef OFR_EMULATED_AVX512
#define in_order in_order
INLINE u32v in_order(u32v x) {
    __asm__ volatile("" : "+v"(x));
    return x;
}
#endif

#define vfma vfma
INLINE f32v vfma(f32v a, f32v b, f32v c) { return _mm512_fmadd_ps(a, b, c); }

#define vmax vmax
INLINE f32v vmax(f32v a, f32v b) { return _mm512_max_ps(a, b); }
INLINE f32v vmin(f32v a, f32v b) { return _mm512_min_ps(a, b); }

#define round_down round_down
INLINE f32v round_down(f32v x) { return _mm512_floor_ps(x); }

#define round_to_int round_to_int
INLINE i32v round_to_int(f32v x) { return (i32v)_mm512_cvtps_epi32(x); }

/* Packing and unpacking work within 128-bit quarters, and need the lanes transposed as a 4x4 matrix to keep order. */
INLINE __m512i transpose_lanes(__m512i x) {
    const i32v order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    return _mm512_permutexvar_epi32((__m512i)order, x);
}

#define pack_halves pack_halves
INLINE u32v pack_halves(i32v a, i32v b, int is_signed) {
    __m512i halves =
        is_signed ? _mm512_packs_epi32((__m512i)a, (__m512i)b) : _mm512_packus_epi32((__m512i)a, (__m512i)b);
    const i32v order = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
    return (u32v)_mm512_permutexvar_epi32((__m512i)order, halves);
}

INLINE u32v pack_offset_bytes(i32v a, i32v b, i32v c, i32v d, int offset, int is_signed) {
    __m512i ab = _mm512_packs_epi32((__m512i)a, (__m512i)b), cd = _mm512_packs_epi32((__m512i)c, (__m512i)d);
    if (is_signed && offset == INT8_MIN) return (u32v)transpose_lanes(_mm512_packus_epi16(ab, cd)) ^ 0x80808080;
    ab = _mm512_adds_epi16(ab, _mm512_set1_epi16((short)offset));
    cd = _mm512_adds_epi16(cd, _mm512_set1_epi16((short)offset));
    return (u32v)transpose_lanes(is_signed ? _mm512_packs_epi16(ab, cd) : _mm512_packus_epi16(ab, cd));
}

INLINE u32v pack_bytes(i32v a, i32v b, i32v c, i32v d, int is_signed) {
    return pack_offset_bytes(a, b, c, d, 0, is_signed);
}

#define round_to_bytes round_to_bytes
INLINE u32v round_to_bytes(const f32v *x, int zero_point, int is_signed, int fits_halves) {
    return pack_offset_bytes(round_to_int(x[0]), round_to_int(x[1]), round_to_int(x[2]), round_to_int(x[3]), zero_point,
                             is_signed);
}

/* The two neighbouring entries that include the one for the low byte of each 16-bit lane. */
INLINE u16v look_up_pair(const uint8_t *table, u16v codes) {
    __m512i halves[2];
    UNROLL for (int i = 0; i < 2; i++)
        halves[i] = _mm512_permutex2var_epi16((__m512i)load_vector(table + 128 * i), (__m512i)(codes >> 1),
                                              (__m512i)load_vector(table + 128 * i + 64));
    return (u16v)_mm512_mask_blend_epi16(_mm512_movepi16_mask((__m512i)(codes << 8)), halves[0], halves[1]);
}

/* Permuting bytes needs a later extension, so this permutes pairs of entries, and then picks from each pair. */
#define look_up look_up
INLINE u32v look_up(const uint8_t *table, u32v codes) {
    const __m512i even = (__m512i)look_up_pair(table, (u16v)codes),
                  odd = (__m512i)look_up_pair(table, (u16v)codes >> 8);
    const u32v pairs = {0x02020000, 0x06060404, 0x0A0A0808, 0x0E0E0C0C, 0x02020000, 0x06060404, 0x0A0A0808, 0x0E0E0C0C,
                        0x02020000, 0x06060404, 0x0A0A0808, 0x0E0E0C0C, 0x02020000, 0x06060404, 0x0A0A0808, 0x0E0E0C0C};
    const __m512i picks = (__m512i)(pairs | (codes & 0x01010101));
    return (u32v)_mm512_mask_shuffle_epi8(_mm512_shuffle_epi8(even, picks), 0xAAAAAAAAAAAAAAAA, odd, picks);
}

#define multiply_halves multiply_halves
INLINE u32v multiply_halves(u32v x, u32v weights) {
    return (u32v)_mm512_madd_epi16((__m512i)x, (__m512i)(weights & 0xFFFF));
}

INLINE __m512i broadcast_word(const void *x) { return _mm512_set1_epi32((int)load_word(x)); }
