/* Every vector operation in plain C. An instruction set replaces one by defining it, and a macro of the same name.
 * All but multiply_add give the same results everywhere. */
#define EACH_LANE UNROLL for (int lane = 0; lane < LANES; lane++)

/* a * b + c, rounded once. */
#ifndef vfma
INLINE f32v vfma(f32v a, f32v b, f32v c) {
    EACH_LANE c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
    return c;
}
#endif

/* a * b + c, rounded once or twice, whichever is faster. */
#ifndef multiply_add
INLINE f32v multiply_add(f32v a, f32v b, f32v c) { return vfma(a, b, c); }
#endif

/* A NaN in b comes through. */
#ifndef vmax
INLINE f32v vmax(f32v a, f32v b) { return choose(a > b, a, b); }
INLINE f32v vmin(f32v a, f32v b) { return choose(a < b, a, b); }
#endif

#ifndef round_down
INLINE f32v round_down(f32v x) {
    EACH_LANE x[lane] = __builtin_floorf(x[lane]);
    return x;
}
#endif

/* To nearest, ties to even. x must be below 2^31 and not NaN. */
#ifndef round_to_int
INLINE i32v round_to_int(f32v x) {
    /* The shifter rounds only within 2^22, so the upper and lower 16 bits take a turn each. */
    const f32v shifter = splat(ROUNDING_SHIFTER), bounded = vmax(splat(-0x1p31f), x);
    const f32v upper = bounded * 0x1p-16f + shifter, lower = bounded - (upper - shifter) * 0x1p16f + shifter;
    return (i32v)((((u32v)upper - (u32v)shifter) << 16) + ((u32v)lower - (u32v)shifter));
}
#endif

/* Narrows lanes in order, saturating. */
#ifndef pack_halves
INLINE int saturate(int x, int bits, int is_signed) {
    const int low = is_signed ? -(1 << (bits - 1)) : 0;
    return min(max(x, low), low + (1 << bits) - 1);
}

INLINE u32v pack_halves(i32v a, i32v b, int is_signed) {
    u16v halves = {0};
    EACH_LANE {
        halves[lane] = (uint16_t)saturate(a[lane], 16, is_signed);
        halves[LANES + lane] = (uint16_t)saturate(b[lane], 16, is_signed);
    }
    return (u32v)halves;
}

INLINE u32v pack_bytes(i32v a, i32v b, i32v c, i32v d, int is_signed) {
    const i32v parts[] = {a, b, c, d};
    u8v bytes = {0};
    UNROLL for (int at = 0; at < 4 * LANES; at++)
        bytes[at] = (uint8_t)saturate(parts[at / LANES][at % LANES], 8, is_signed);
    return (u32v)bytes;
}
#endif

/* Rounds four vectors below 2^30, adds the zero point, and narrows them as pack_bytes does.
 * `fits_halves` promises that the codes fit 16 bits before they saturate. */
#ifndef round_to_bytes
INLINE u32v round_to_bytes(const f32v *x, int zero_point, int is_signed, int fits_halves) {
    const f32v shifter = splat(ROUNDING_SHIFTER);
    i32v codes[4];
    UNROLL for (int i = 0; i < 4; i++)
        codes[i] = (fits_halves ? (i32v)(x[i] + shifter) - (i32v)shifter : round_to_int(x[i])) + zero_point;
    return pack_bytes(codes[0], codes[1], codes[2], codes[3], is_signed);
}
#endif

/* Replaces each byte by the entry that it indexes, unsigned, in a table of 256. */
#ifndef look_up
INLINE u32v look_up(const uint8_t *table, u32v codes) {
    uint8_t bytes[VECTOR_BYTES];
    store_vector(bytes, codes);
    ROLLED for (int at = 0; at < VECTOR_BYTES; at++)
        bytes[at] = table[bytes[at]];
    return load_vector(bytes);
}
#endif

/* The 32-bit products of lanes that hold 16-bit values. */
#ifndef multiply_halves
INLINE u32v multiply_halves(u32v x, u32v weights) { return x * weights; }
#endif

/* Adds to each lane its two 16-bit weights times the two values at x. */
#ifndef dot2_i16
INLINE u32v dot2_i16(u32v sum, const void *x, u32v weights) {
    int16_t pair[2];
    copy_bytes(pair, x, sizeof pair);
    return sum + (u32v)(((i32v)(weights << 16) >> 16) * pair[0]) + (u32v)(((i32v)weights >> 16) * pair[1]);
}
#endif

/* The same for four bytes. It is planned only where the instruction set's record lists DOT4_I8 as exact. */
#ifndef dot4_i8
INLINE u32v dot4_i8(u32v sum, const void *x, u32v weights) { __builtin_trap(); }
#endif

/* The same for signed values. Where dot4_i8 takes unsigned ones, it is the weights that are unsigned here.
 * Where that product saturates, `in_halves` leaves each sum as two halves of 16 bits, which add_halves joins. */
#ifndef dot4_signed
INLINE u32v dot4_signed(u32v sum, const void *x, u32v weights, int in_halves) { return dot4_i8(sum, x, weights); }
#endif

/* Each half is two unsigned codes times two signed weights, and saturates. Planned only where DOT4_I8 is like that. */
#ifndef multiply_pairs
INLINE u32v multiply_pairs(u32v codes, u32v weights) { __builtin_trap(); }
INLINE u32v add_halves(u32v halves) { __builtin_trap(); }
#endif

/* For depthwise layers, and planned only where there is DOT4_I8.
 *
 * store_interleaved turns four vectors of bytes into four in which each lane has one byte of each, in the order that
 * DOT4_I8 takes weights. dot4_each adds to each lane of sums[i] the products of its bytes in x[i] and weights[i]. */
#ifndef dot4_each
INLINE void store_interleaved(uint8_t *to, const u32v *rows) { __builtin_trap(); }
INLINE void dot4_each(u32v *sums, const u32v *x, const u32v *weights, int count) { __builtin_trap(); }
#endif

/* A bit for each lane that is not zero. It is planned only where DOT4_I8 saturates. */
#ifndef nonzero_lanes
INLINE unsigned nonzero_lanes(u32v x) { __builtin_trap(); }
#endif

/* Returns x, and keeps later loads behind its computation, where a load that the compiler hoists would spill a sum. */
#ifndef in_order
INLINE u32v in_order(u32v x) { return x; }
#endif

/* Returns the address, and makes the compiler load from it again, where that is cheaper than copying a register. */
#ifndef reloaded
INLINE const uint8_t *reloaded(const uint8_t *address) { return address; }
#endif

/* Returns the address, and makes a loop advance it in the load itself, where that is free. */
#ifndef advanced
INLINE const uint8_t *advanced(const uint8_t *address) { return address; }
#endif

/* Only for cores that split their loads. */
#ifndef stream_lower
INLINE void stream_lower(struct stream *s, int i) { __builtin_trap(); }
INLINE void stream_upper(struct stream *s, int i) { __builtin_trap(); }
#endif

#undef EACH_LANE
