/* What every AArch64 core has. The header that includes this one defines multiply_bytes, the block of byte products.
 *
 * Tiles multiply by lane, so one load of a row feeds four steps. Their instructions are kept in the order written here,
 * which leaves each result time to arrive on an in-order core, and the compiler no reason to spill. */
#include "arm.h"

#define round_down round_down
INLINE f32v round_down(f32v x) { return (f32v)vrndmq_f32((float32x4_t)x); }

#define round_to_int round_to_int
INLINE i32v round_to_int(f32v x) { return (i32v)vcvtnq_s32_f32((float32x4_t)x); }

#define reloaded reloaded
INLINE const uint8_t *reloaded(const uint8_t *address) {
    __asm__ volatile("" : "+r"(address));
    return address;
}

#define advanced advanced
INLINE const uint8_t *advanced(const uint8_t *address) {
    return OFR_VECTORS_PER_LOAD == 4 ? reloaded(address) : address;
}

#define pack_halves pack_halves
INLINE u32v pack_halves(i32v a, i32v b, int is_signed) {
    if (is_signed) return (u32v)vqmovn_high_s32(vqmovn_s32((int32x4_t)a), (int32x4_t)b);
    return (u32v)vqmovun_high_s32(vqmovun_s32((int32x4_t)a), (int32x4_t)b);
}

INLINE u32v narrow_halves(int16x8_t ab, int16x8_t cd, int is_signed) {
    return is_signed ? (u32v)vqmovn_high_s16(vqmovn_s16(ab), cd) : (u32v)vqmovun_high_s16(vqmovun_s16(ab), cd);
}

INLINE u32v pack_bytes(i32v a, i32v b, i32v c, i32v d, int is_signed) {
    return narrow_halves((int16x8_t)pack_halves(a, b, 1), (int16x8_t)pack_halves(c, d, 1), is_signed);
}

/* Codes that fit 16 bits are narrowed two vectors at a time, and the addition that rounds them brings the zero point
 * too. It may bring only an even number, or ties would round the other way. */
#define round_to_bytes round_to_bytes
INLINE u32v round_to_bytes(const f32v *x, int zero_point, int is_signed, int fits_halves) {
    const int early = fits_halves ? zero_point & ~1 : 0;
    const f32v shifter = splat(ROUNDING_SHIFTER + (float)early);
    int16x8_t halves[2];
    UNROLL for (int i = 0; i < 2; i++) {
        const f32v a = x[2 * i], b = x[2 * i + 1];
        halves[i] = fits_halves ? vuzp1q_s16((int16x8_t)(a + shifter), (int16x8_t)(b + shifter))
                                : (int16x8_t)pack_halves(round_to_int(a), round_to_int(b), 1);
        if (zero_point != early) halves[i] = vqaddq_s16(halves[i], vdupq_n_s16((int16_t)(zero_point - early)));
    }
    return narrow_halves(halves[0], halves[1], is_signed);
}

/* tbx leaves alone the bytes whose index is past its 64 entries. */
#define look_up look_up
INLINE u32v look_up(const uint8_t *table, u32v codes) {
    uint8x16_t found = vqtbl4q_u8(vld1q_u8_x4(table), (uint8x16_t)codes);
    UNROLL for (int first = 64; first < 256; first += 64)
        found = vqtbx4q_u8(found, vld1q_u8_x4(table + first), (uint8x16_t)codes ^ vdupq_n_u8((uint8_t)first));
    return (u32v)found;
}

#define BLOCK_STEPS 4

/* The lane of an instruction has to be a literal. */
#define BY_LANE(lane, formula)                                                                                         \
    ((lane) == 0 ? formula(0) : (lane) == 1 ? formula(1) : (lane) == 2 ? formula(2) : formula(3))

/* Three steps of integers are loaded as four. */
INLINE u32v load_steps(enum product product, const uint8_t **row, int steps) {
    const uint8_t *from = *row;
    *row += 4 * steps;
    if (steps == 4 || (steps == 3 && product != FMA_F32)) return load_vector(from);
    u32v x = {0};
    copy_bytes(&x, from, 4 * (size_t)steps);
    return in_order(x); /* or the compiler loads and broadcasts each lane apart */
}

/* Loads up to four vectors and moves past them, in one instruction where the core gains by it. */
INLINE void load_vectors(const uint8_t **from, int count, u32v *to) {
    if (count <= 0) return;
    if (OFR_VECTORS_PER_LOAD < 4) {
        UNROLL for (int i = 0; i < count; i++, *from += VECTOR_BYTES)
            to[i] = load_vector(*from);
        return;
    }
#define LOAD_TOGETHER(n)                                                                                               \
    const uint8x16x##n##_t loaded = vld1q_u8_x##n(*from);                                                              \
    UNROLL for (int i = 0; i < n; i++)                                                                                 \
        to[i] = (u32v)loaded.val[i];
    if (count == 4) {
        LOAD_TOGETHER(4)
    } else if (count == 3) {
        LOAD_TOGETHER(3)
    } else if (count == 2) {
        LOAD_TOGETHER(2)
    } else to[0] = load_vector(*from);
#undef LOAD_TOGETHER
    *from = advanced(*from + count * VECTOR_BYTES);
}

INLINE u32v multiply_lane(enum product product, int half, u32v sum, u32v weights, u32v x, int step) {
#define FLOATS(lane) (u32v) vfmaq_laneq_f32((float32x4_t)sum, (float32x4_t)weights, (float32x4_t)x, lane)
#define FIRSTS(lane) (u32v) vmlal_laneq_s16((int32x4_t)sum, vget_low_s16((int16x8_t)weights), (int16x8_t)x, 2 * lane)
#define SECONDS(lane) (u32v) vmlal_high_laneq_s16((int32x4_t)sum, (int16x8_t)weights, (int16x8_t)x, 2 * lane + 1)
#ifdef __ARM_FEATURE_DOTPROD
#define BYTES(lane) (u32v) vdotq_laneq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)x, lane)
    if (product == DOT4_I8) return BY_LANE(step, BYTES);
#undef BYTES
#endif
    return product == FMA_F32 ? BY_LANE(step, FLOATS) : half ? BY_LANE(step, SECONDS) : BY_LANE(step, FIRSTS);
#undef FLOATS
#undef FIRSTS
#undef SECONDS
}

#include "neon_in_order.h"

/* Weights stream through a few registers. */
INLINE void multiply_by_lane(enum product product, int widens, int mr, int nv, int steps, u32v *sums,
                             const uint8_t **rows, const uint8_t **packed) {
    const int count = steps * nv, together = widens ? 2 : 4;
    u32v x[MAX_MR], weights[BLOCK_STEPS * MAX_NV];
    if (OFR_SPLITS_LOADS) return multiply_in_order(product, widens, mr, nv, steps, sums, rows, packed);
    UNROLL for (int row = 0; row < mr; row++)
        x[row] = load_steps(product, &rows[row], steps);
    UNROLL for (int first = 0; first < count; first += together) {
        const int end = min(first + together, count);
        if (widens) {
            const int8x16_t bytes = (int8x16_t)load_steps(product, packed, 2 * (end - first));
            weights[first] = (u32v)vmovl_s8(vget_low_s8(bytes));
            weights[first + 1] = (u32v)vmovl_high_s8(bytes);
        } else load_vectors(packed, end - first, weights + first);
        UNROLL for (int half = 0; half < (product == DOT2_I16 ? 2 : 1); half++) {
            UNROLL for (int i = first; i < end; i++) {
                UNROLL for (int row = 0; row < mr; row++) {
                    u32v *sum = &sums[row * nv + i % nv];
                    *sum = in_order(multiply_lane(product, half, *sum, weights[i], x[row], i / nv));
                }
            }
        }
    }
}

INLINE void multiply_bytes(enum product product, int mr, int nv, int steps, u32v *sums, const uint8_t **rows,
                           const uint8_t **packed);

#define multiply_block multiply_block
INLINE void multiply_block(enum product product, int widens, int mr, int columns, int steps, u32v *sums,
                           const uint8_t **rows, const uint8_t **packed) {
    const int nv = ceil_div(columns, LANES);
    if (product == FMA_F32 || product == DOT2_I16) multiply_by_lane(product, widens, mr, nv, steps, sums, rows, packed);
    else multiply_bytes(product, mr, nv, steps, sums, rows, packed);
}

INLINE void multiply_codes(enum product product, int in_halves, int mr, int nv, int steps, u32v *sums,
                           const uint8_t **rows, const u32v *weights) {
#ifndef __ARM_FEATURE_DOTPROD
    if (product == DOT4_I8) {
        multiply_bytes(product, mr, nv, steps, sums, rows, &(const uint8_t *){(const uint8_t *)weights});
        return;
    }
#endif
    u32v x[MAX_MR];
    UNROLL for (int row = 0; row < mr; row++)
        x[row] = load_steps(product, &rows[row], steps);
    UNROLL for (int i = 0; i < steps * nv; i++) {
        UNROLL for (int row = 0; row < mr; row++) {
            u32v *sum = &sums[row * nv + i % nv];
            *sum = in_order(multiply_lane(product, 0, *sum, weights[i], x[row], i / nv));
        }
    }
}
