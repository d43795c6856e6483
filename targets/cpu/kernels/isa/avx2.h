/* AVX2 with FMA. */
#include <immintrin.h>

typedef __m256i x86v;
#define X86(operation) _mm256_##operation
#include "x86.h"

INLINE __m256i deal_lanes(__m256i x) { return _mm256_permutevar8x32_epi32(x, (__m256i)(i32v){0, 2, 4, 6, 1, 3, 5, 7}); }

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

/* vpshufb looks up 16 entries by an index's low bits, and gives zero where its top bit is set. So one pair of look-ups
 * serves a row from each half of the table, and the three bits between choose among eight such pairs. */
#define look_up look_up
INLINE u32v look_up(const uint8_t *table, u32v codes) {
    __m256i found[8];
    UNROLL for (int row = 0; row < 8; row++) {
        const __m256i lower = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table + row)),
                      upper = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table + row + 8));
        found[row] =
            _mm256_shuffle_epi8(lower, (__m256i)codes) | _mm256_shuffle_epi8(upper, (__m256i)(codes ^ 0x80808080));
        UNROLL for (int bit = 0; bit < 3; bit++) {
            if (~row & ((2 << bit) - 1)) continue; /* not yet the last of the rows that this bit chooses among */
            found[row] = _mm256_blendv_epi8(found[row - (1 << bit)], found[row], (__m256i)((u16v)codes << (3 - bit)));
        }
        found[row] = (__m256i)in_order((u32v)found[row]);
    }
    return (u32v)found[7];
}

#define nonzero_lanes nonzero_lanes
INLINE unsigned nonzero_lanes(u32v x) { return (unsigned)_mm256_movemask_ps((__m256)(x == 0)) ^ 0xFF; }
