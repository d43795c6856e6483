/* AArch64 Advanced SIMD, with or without the dot-product extension. */
#include <arm_neon.h>

/* A product made of two multiplications takes every lane's first half of the weights, and then every lane's second. */
#define PAIRS_ARE_PLANAR

INLINE f32v vfma(f32v a, f32v b, f32v c) { return (f32v)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
INLINE f32v multiply_add(f32v a, f32v b, f32v c) { return vfma(a, b, c); }
INLINE f32v vmax(f32v a, f32v b) { return (f32v)vmaxq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE f32v vmin(f32v a, f32v b) { return (f32v)vminq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE f32v round_down(f32v x) { return (f32v)vrndmq_f32((float32x4_t)x); }
INLINE i32v round_to_int(f32v x) { return (i32v)vcvtnq_s32_f32((float32x4_t)x); }

INLINE u32v pack_halves(i32v a, i32v b, int is_signed) {
    if (is_signed) return (u32v)vqmovn_high_s32(vqmovn_s32((int32x4_t)a), (int32x4_t)b);
    return (u32v)vqmovun_high_s32(vqmovun_s32((int32x4_t)a), (int32x4_t)b);
}

INLINE u32v pack_bytes(i32v a, i32v b, i32v c, i32v d, int is_signed) {
    int16x8_t ab = (int16x8_t)pack_halves(a, b, 1), cd = (int16x8_t)pack_halves(c, d, 1);
    return is_signed ? (u32v)vqmovn_high_s16(vqmovn_s16(ab), cd) : (u32v)vqmovun_high_s16(vqmovun_s16(ab), cd);
}

INLINE u32v multiply_halves(u32v x, u32v weights) { return x * weights; }

/* Products by lane load eight bytes and use four, which needs no vector pipe. Staged rows have the slack. */
INLINE u32v dot2_i16(u32v sum, const void *x, u32v weights) {
    int16x4_t pair = vld1_s16(x);
    int32x4_t first = vmlal_lane_s16((int32x4_t)sum, vget_low_s16((int16x8_t)weights), pair, 0);
    return (u32v)vmlal_high_lane_s16(first, (int16x8_t)weights, pair, 1);
}

/* Quads take signed values and signed weights. */
#ifdef __ARM_FEATURE_DOTPROD
INLINE u32v dot4_i8(u32v sum, const void *x, u32v weights) {
    return (u32v)vdotq_lane_s32((int32x4_t)sum, (int8x16_t)weights, vld1_s8(x), 0);
}
#else
/* Two products fit 16 bits as long as no weight is -128. From intrinsics, Clang moves the upper weights into registers
 * of their own, and spills. */
INLINE u32v dot4_i8(u32v sum, const void *x, u32v weights) {
    int16_t pairs[2];
    u32v products;
    copy_bytes(pairs, x, sizeof pairs);
    __asm__("smull %1.8h, %2.8b, %3.8b\n\t"
            "smlal2 %1.8h, %2.16b, %4.16b\n\t"
            "sadalp %0.4s, %1.8h"
            : "+w"(sum), "=&w"(products)
            : "w"(weights), "w"(vdup_n_s16(pairs[0])), "w"(vdupq_n_s16(pairs[1])));
    return sum;
}
#endif
