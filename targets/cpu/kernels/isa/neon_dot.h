/* AArch64 with sdot, and perhaps with i8mm's smmla. Both take signed values and signed weights. */
#include "neon_common.h"

#ifdef __ARM_FEATURE_MATMUL_INT8
/* smmla multiplies two rows by two filters, over eight bytes. So while a tile accumulates, two rows' vectors of sums
 * are held as two 2x2 matrices. The same exchange of halves leads into that form and out of it. */
#define regroup_sums regroup_sums
INLINE void regroup_sums(enum product product, int mr, int nv, u32v *sums) {
    UNROLL for (int i = 0; i < (product == DOT8_I8 ? mr / 2 * nv : 0); i++) {
        u32v *upper = &sums[i / nv * 2 * nv + i % nv], *lower = upper + nv;
        const uint64x2_t a = (uint64x2_t)*upper, b = (uint64x2_t)*lower;
        *upper = (u32v)vzip1q_u64(a, b);
        *lower = (u32v)vzip2q_u64(a, b);
    }
}

/* Of two steps' weights, the first has each vector's first two filters, and the second its other two. */
INLINE void multiply_matrices(int mr, int nv, int steps, u32v *sums, const uint8_t **rows, const uint8_t **packed) {
    u32v x[2][MAX_MR / 2], weights[4];
    UNROLL for (int pair = 0; pair < mr / 2; pair++) {
        const uint64x2_t a = (uint64x2_t)load_steps(DOT8_I8, &rows[2 * pair], steps);
        const uint64x2_t b = (uint64x2_t)load_steps(DOT8_I8, &rows[2 * pair + 1], steps);
        x[0][pair] = in_order((u32v)vzip1q_u64(a, b));
        if (steps > 2) x[1][pair] = in_order((u32v)vzip2q_u64(a, b));
    }
    UNROLL for (int i = 0; i < steps * nv; i++) {
        const int step = i / nv;
        if (i % 4 == 0) load_vectors(packed, min(4, steps * nv - i), weights);
        UNROLL for (int pair = 0; pair < mr / 2; pair++) {
            u32v *sum = &sums[(2 * pair + step % 2) * nv + i % nv];
            *sum = in_order((u32v)vmmlaq_s32((int32x4_t)*sum, (int8x16_t)x[step / 2][pair], (int8x16_t)weights[i % 4]));
        }
    }
}
#endif

INLINE void multiply_bytes(enum product product, int mr, int nv, int steps, u32v *sums, const uint8_t **rows,
                           const uint8_t **packed) {
    if (product == DOT4_I8) multiply_by_lane(product, 0, mr, nv, steps, sums, rows, packed);
#ifdef __ARM_FEATURE_MATMUL_INT8
    else multiply_matrices(mr, nv, steps, sums, rows, packed);
#endif
}

#define dot4_each dot4_each
INLINE void dot4_each(u32v *sums, const u32v *x, const u32v *weights, int count) {
    UNROLL for (int i = 0; i < count; i++)
        sums[i] = in_order((u32v)vdotq_s32((int32x4_t)sums[i], (int8x16_t)x[i], (int8x16_t)weights[i]));
}

INLINE void store_interleaved(uint8_t *to, const u32v *rows) {
    vst4q_u8(to,
             ((uint8x16x4_t){{(uint8x16_t)rows[0], (uint8x16_t)rows[1], (uint8x16_t)rows[2], (uint8x16_t)rows[3]}}));
}
