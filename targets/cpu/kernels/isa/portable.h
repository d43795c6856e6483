/* Plain C, for a CPU that has no header of its own. */
#define EACH_LANE UNROLL for (int lane = 0; lane < LANES; lane++)

INLINE f32v vfma(f32v a, f32v b, f32v c) {
    EACH_LANE c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
    return c;
}

INLINE f32v multiply_add(f32v a, f32v b, f32v c) { return a * b + c; }
INLINE f32v vmax(f32v a, f32v b) { return choose(a > b, a, b); }
INLINE f32v vmin(f32v a, f32v b) { return choose(a < b, a, b); }

INLINE f32v round_down(f32v x) {
    EACH_LANE x[lane] = __builtin_floorf(x[lane]);
    return x;
}

/* Exact within 2^22, beyond which every code saturates anyway. */
INLINE i32v round_to_int(f32v x) {
    const f32v shifter = splat(0x1.8p23f);
    return (i32v)(vmin(splat(0x1p22f), vmax(splat(-0x1p22f), x)) + shifter) - (i32v)shifter;
}

INLINE int saturate(int x, int bits, int is_signed) {
    int low = is_signed ? -(1 << (bits - 1)) : 0;
    return min(max(x, low), low + (1 << bits) - 1);
}

INLINE u32v pack_bytes(i32v a, i32v b, i32v c, i32v d, int is_signed) {
    const i32v parts[] = {a, b, c, d};
    u8v bytes = {0};
    UNROLL for (int at = 0; at < 4 * LANES; at++)
        bytes[at] = (uint8_t)saturate(parts[at / LANES][at % LANES], 8, is_signed);
    return (u32v)bytes;
}

INLINE u32v pack_halves(i32v a, i32v b, int is_signed) {
    u16v halves = {0};
    EACH_LANE {
        halves[lane] = (uint16_t)saturate(a[lane], 16, is_signed);
        halves[LANES + lane] = (uint16_t)saturate(b[lane], 16, is_signed);
    }
    return (u32v)halves;
}

INLINE u32v multiply_halves(u32v x, u32v weights) { return x * weights; }

INLINE u32v dot2_i16(u32v sum, const void *x, u32v weights) {
    int16_t pair[2];
    copy_bytes(pair, x, sizeof pair);
    return sum + (u32v)(((i32v)(weights << 16) >> 16) * pair[0]) + (u32v)(((i32v)weights >> 16) * pair[1]);
}

/* Bytes are multiplied as pairs here. */
INLINE u32v dot4_i8(u32v sum, const void *x, u32v weights) { __builtin_trap(); }
