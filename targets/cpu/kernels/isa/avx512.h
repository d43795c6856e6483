/* AVX-512, to which avx512_vnni.h adds its products. Tests on other CPUs supply the intrinsics from an emulation. */
#ifndef OFR_EMULATED_AVX512
#include <immintrin.h>
#endif

typedef __m512i x86v;
#define X86(operation) _mm512_##operation
#include "x86.h"

/* Packing and unpacking work within 128-bit quarters, and need the lanes transposed as a 4x4 matrix to keep order. */
INLINE __m512i deal_lanes(__m512i x) {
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
    if (is_signed && offset == INT8_MIN) return (u32v)deal_lanes(_mm512_packus_epi16(ab, cd)) ^ 0x80808080;
    ab = _mm512_adds_epi16(ab, _mm512_set1_epi16((short)offset));
    cd = _mm512_adds_epi16(cd, _mm512_set1_epi16((short)offset));
    return (u32v)deal_lanes(is_signed ? _mm512_packs_epi16(ab, cd) : _mm512_packus_epi16(ab, cd));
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

#define nonzero_lanes nonzero_lanes
INLINE unsigned nonzero_lanes(u32v x) { return _mm512_test_epi32_mask((__m512i)x, (__m512i)x); }
