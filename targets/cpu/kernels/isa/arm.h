/* What NEON has on both 32-bit and 64-bit Arm. */
#include <arm_neon.h>

#define vfma vfma
INLINE f32v vfma(f32v a, f32v b, f32v c) { return (f32v)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }

#define vmax vmax
INLINE f32v vmax(f32v a, f32v b) { return (f32v)vmaxq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE f32v vmin(f32v a, f32v b) { return (f32v)vminq_f32((float32x4_t)a, (float32x4_t)b); }

#define in_order in_order
INLINE u32v in_order(u32v x) {
    __asm__ volatile("" : "+w"(x));
    return x;
}
