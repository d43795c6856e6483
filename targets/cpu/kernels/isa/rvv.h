/* RISC-V with the vector extension 1.0.
 *
 * Every such core has vectors of at least 128 bits. The intrinsics' types have no fixed size, so these are Clang's
 * operations on fixed vectors, each of which becomes one or two vector instructions whatever the core's width. */
typedef int16_t i16_half __attribute__((vector_size(VECTOR_BYTES / 2)));
typedef int32_t i32_double __attribute__((vector_size(VECTOR_BYTES * 2)));
typedef int16_t i16_double __attribute__((vector_size(VECTOR_BYTES * 2)));

#define vfma vfma
INLINE f32v vfma(f32v a, f32v b, f32v c) { return __builtin_elementwise_fma(a, b, c); }

#define round_down round_down
INLINE f32v round_down(f32v x) { return __builtin_elementwise_floor(x); }

#define CLAMPED(x, low, high) __builtin_elementwise_min(__builtin_elementwise_max(x, low), high)

#define pack_halves pack_halves
INLINE u32v pack_halves(i32v a, i32v b, int is_signed) {
    const i32_double both = __builtin_shufflevector(a, b, 0, 1, 2, 3, 4, 5, 6, 7);
    const i32_double low = (i32_double){0} + (is_signed ? INT16_MIN : 0);
    return (u32v) __builtin_convertvector(CLAMPED(both, low, low + UINT16_MAX), i16v);
}

INLINE u32v pack_bytes(i32v a, i32v b, i32v c, i32v d, int is_signed) {
    const i16_double all = __builtin_shufflevector((i16v)pack_halves(a, b, 1), (i16v)pack_halves(c, d, 1), 0, 1, 2, 3,
                                                   4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    const i16_double low = (i16_double){0} + (int16_t)(is_signed ? INT8_MIN : 0);
    return (u32v) __builtin_convertvector(CLAMPED(all, low, low + UINT8_MAX), i8v);
}

#undef CLAMPED

/* Two widening multiply-adds by a scalar. */
#define dot2_i16 dot2_i16
INLINE u32v dot2_i16(u32v sum, const void *x, u32v weights) {
    const i16_half firsts = __builtin_shufflevector((i16v)weights, (i16v)weights, 0, 1, 2, 3);
    const i16_half seconds = __builtin_shufflevector((i16v)weights, (i16v)weights, 4, 5, 6, 7);
    const int16_t *pair = x;
    sum += (u32v)(__builtin_convertvector(firsts, i32v) * pair[0]);
    return sum + (u32v)(__builtin_convertvector(seconds, i32v) * pair[1]);
}
