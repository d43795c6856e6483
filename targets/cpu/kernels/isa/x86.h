/* What is the same at every width of x86's vectors. The header that includes this one names that width, by `x86v` and
 * `X86`, and defines these two. */
INLINE u32v pack_offset_bytes(i32v a, i32v b, i32v c, i32v d, int offset, int is_signed);
INLINE x86v deal_lanes(x86v x);

/* Without it, where part of a vector is stored, the compiler keeps a second copy of the sums, and spills. */
#ifndef OFR_EMULATED_AVX512
#define in_order in_order
INLINE u32v in_order(u32v x) {
    __asm__ volatile("" : "+v"(x));
    return x;
}
#else
#define in_order(x) (x)
#endif

#define vfma vfma
INLINE f32v vfma(f32v a, f32v b, f32v c) { return X86(fmadd_ps)(a, b, c); }

#define vmax vmax
INLINE f32v vmax(f32v a, f32v b) { return X86(max_ps)(a, b); }
INLINE f32v vmin(f32v a, f32v b) { return X86(min_ps)(a, b); }

#define round_down round_down
INLINE f32v round_down(f32v x) { return X86(floor_ps)(x); }

#define round_to_int round_to_int
INLINE i32v round_to_int(f32v x) { return (i32v)X86(cvtps_epi32)(x); }

INLINE u32v pack_bytes(i32v a, i32v b, i32v c, i32v d, int is_signed) {
    return pack_offset_bytes(a, b, c, d, 0, is_signed);
}

#define round_to_bytes round_to_bytes
INLINE u32v round_to_bytes(const f32v *x, int zero_point, int is_signed, int fits_halves) {
    return pack_offset_bytes(round_to_int(x[0]), round_to_int(x[1]), round_to_int(x[2]), round_to_int(x[3]), zero_point,
                             is_signed);
}

#define multiply_halves multiply_halves
INLINE u32v multiply_halves(u32v x, u32v weights) { return (u32v)X86(madd_epi16)((x86v)x, (x86v)(weights & 0xFFFF)); }

INLINE x86v broadcast_word(const void *x) { return X86(set1_epi32)((int)load_word(x)); }

#define dot4_each dot4_each

/* Unpacking works within each 128 bits, so the lanes are first dealt out to those in turn. */
INLINE void store_interleaved(uint8_t *to, const u32v *rows) {
    const x86v a = deal_lanes((x86v)rows[0]), b = deal_lanes((x86v)rows[1]), c = deal_lanes((x86v)rows[2]),
               d = deal_lanes((x86v)rows[3]);
    UNROLL for (int half = 0; half < 2; half++) {
        const x86v ab = half ? X86(unpackhi_epi8)(a, b) : X86(unpacklo_epi8)(a, b);
        const x86v cd = half ? X86(unpackhi_epi8)(c, d) : X86(unpacklo_epi8)(c, d);
        store_vector(to + 2 * half * VECTOR_BYTES, (u32v)X86(unpacklo_epi16)(ab, cd));
        store_vector(to + (2 * half + 1) * VECTOR_BYTES, (u32v)X86(unpackhi_epi16)(ab, cd));
    }
}

/* The products without VNNI. */
#ifndef dot2_i16
#define dot2_i16 dot2_i16
INLINE u32v dot2_i16(u32v sum, const void *x, u32v weights) {
    return sum + (u32v)X86(madd_epi16)(broadcast_word(x), (x86v)weights);
}

INLINE u32v add_halves(u32v halves) { return (u32v)X86(madd_epi16)((x86v)halves, X86(set1_epi16)(1)); }

#define multiply_pairs multiply_pairs
INLINE u32v multiply_pairs(u32v codes, u32v weights) { return (u32v)X86(maddubs_epi16)((x86v)codes, (x86v)weights); }

#define dot4_signed dot4_signed
INLINE u32v dot4_signed(u32v sum, const void *x, u32v weights, int in_halves) {
    const u32v halves = multiply_pairs(weights, (u32v)broadcast_word(x));
    return in_halves ? (u32v)((u16v)sum + (u16v)halves) : sum + add_halves(halves);
}

/* Signed values times the weights' magnitudes cannot saturate. A negative weight takes its value's complement, which is
 * one short of the value's negative, and the bias makes that up. */
INLINE void dot4_each(u32v *sums, const u32v *x, const u32v *weights, int count) {
    UNROLL for (int i = 0; i < count; i++) {
        const u32v values = x[i] ^ (u32v)((i8v)weights[i] < 0);
        sums[i] += add_halves(multiply_pairs((u32v)X86(abs_epi8)((x86v)weights[i]), values));
    }
    UNROLL for (int i = 0; i < count; i++)
        sums[i] = in_order(sums[i]);
}
#endif
