/* 32-bit Arm with NEON and VFPv4. Its vector floats flush denormals to zero, which cannot change a code. */
#include "arm.h"

/* The conversion truncates. Floats from 2^23 on are whole already. */
#define round_down round_down
INLINE f32v round_down(f32v x) {
    const f32v whole = to_float((u32v)vcvtq_s32_f32((float32x4_t)x));
    return choose((f32v)vabsq_f32((float32x4_t)x) < 0x1p23f, choose(whole > x, whole - 1, whole), x);
}

#define pack_halves pack_halves
INLINE u32v pack_halves(i32v a, i32v b, int is_signed) {
    if (is_signed) return (u32v)vcombine_s16(vqmovn_s32((int32x4_t)a), vqmovn_s32((int32x4_t)b));
    return (u32v)vcombine_u16(vqmovun_s32((int32x4_t)a), vqmovun_s32((int32x4_t)b));
}

INLINE u32v pack_bytes(i32v a, i32v b, i32v c, i32v d, int is_signed) {
    const int16x8_t ab = (int16x8_t)pack_halves(a, b, 1), cd = (int16x8_t)pack_halves(c, d, 1);
    if (is_signed) return (u32v)vcombine_s8(vqmovn_s16(ab), vqmovn_s16(cd));
    return (u32v)vcombine_u8(vqmovun_s16(ab), vqmovun_s16(cd));
}

#define dot2_i16 dot2_i16
INLINE u32v dot2_i16(u32v sum, const void *x, u32v weights) {
    const int16x4_t pair = (int16x4_t)vdup_n_u32(load_word(x));
    const int32x4_t first = vmlal_lane_s16((int32x4_t)sum, vget_low_s16((int16x8_t)weights), pair, 0);
    return (u32v)vmlal_lane_s16(first, vget_high_s16((int16x8_t)weights), pair, 1);
}

/* Two products of signed bytes fit 16 bits as long as no weight is -128. */
INLINE u32v add_byte_products(u32v sum, int8x8_t firsts, int8x8_t seconds, u32v weights) {
    const int16x8_t products = vmull_s8(firsts, vget_low_s8((int8x16_t)weights));
    return (u32v)vpadalq_s16((int32x4_t)sum, vmlal_s8(products, seconds, vget_high_s8((int8x16_t)weights)));
}

#define dot4_i8 dot4_i8
INLINE u32v dot4_i8(u32v sum, const void *x, u32v weights) {
    int16_t pairs[2];
    copy_bytes(pairs, x, sizeof pairs);
    return add_byte_products(sum, (int8x8_t)vdup_n_s16(pairs[0]), (int8x8_t)vdup_n_s16(pairs[1]), weights);
}

#define dot4_each dot4_each
INLINE void dot4_each(u32v *sums, const u32v *x, const u32v *weights, int count) {
    UNROLL for (int i = 0; i < count; i++)
        sums[i] = add_byte_products(sums[i], vget_low_s8((int8x16_t)x[i]), vget_high_s8((int8x16_t)x[i]), weights[i]);
}

INLINE void store_interleaved(uint8_t *to, const u32v *rows) {
    const uint8x16x2_t ab = vzipq_u8((uint8x16_t)rows[0], (uint8x16_t)rows[1]);
    const uint8x16x2_t cd = vzipq_u8((uint8x16_t)rows[2], (uint8x16_t)rows[3]);
    UNROLL for (int half = 0; half < 2; half++, to += 2 * VECTOR_BYTES) {
        vst1q_u8(to, vcombine_u8(vget_low_u8(ab.val[half]), vget_low_u8(cd.val[half])));
        vst1q_u8(to + VECTOR_BYTES, vcombine_u8(vget_high_u8(ab.val[half]), vget_high_u8(cd.val[half])));
    }
}
