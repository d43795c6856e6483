/* The schedule for the Cortex-A53 and A55.
 *
 * On these cores a 128-bit load holds up the arithmetic. So a vector comes in halves: the lower straight into its
 * register, and the upper through a general register, from which it is inserted once it has arrived. On the A55 all
 * three instructions issue beside a multiplication. On the A53 the second does, and an insertion shares a cycle with
 * the next vector's first load. */
#define ROWS_AHEAD 3 /* that are loaded before a block's first multiplication, to cover a load's latency */

INLINE u32v load_lower(const uint8_t *from, int bytes) {
    u32v x = {0};
    copy_bytes(&x, from, (size_t)min(bytes, 8));
    return in_order(x);
}

INLINE uint64_t load_upper(const uint8_t *from, int bytes) {
    uint64_t x = 0;
    copy_bytes(&x, from + 8, (size_t)(bytes - 8));
    __asm__ volatile("" : "+r"(x));
    return x;
}

INLINE u32v insert_upper(u32v x, uint64_t upper) {
    __asm__ volatile("ins %0.d[1], %1" : "+w"(x) : "r"(upper));
    return x;
}

#define stream_lower stream_lower

/* The first part of a turn: starts on vector `i`, and completes the one before. */
INLINE void stream_lower(struct stream *s, int i) {
    if (i < s->count) s->vectors[i] = load_lower(s->from + i * (s->widens ? 8 : 16), 8);
    if (i < 1 || i > s->count) return;
    u32v *before = &s->vectors[i - 1];
    *before = s->widens ? in_order((u32v)vmovl_s8(vget_low_s8((int8x16_t)*before))) : insert_upper(*before, s->upper);
}

/* The second part, which belongs after a multiplication. */
INLINE void stream_upper(struct stream *s, int i) {
    if (i < s->count && !s->widens) s->upper = load_upper(s->from + 16 * i, 16);
}

INLINE void stream_turn(struct stream *s, int i) {
    stream_lower(s, i);
    stream_upper(s, i);
}

/* `multiply_by_lane` with split loads. The rows' upper halves arrive during the two steps that use their lower ones.
 * A 16-bit product's second instruction comes a vector late, so that it need not wait for its first. */
INLINE void multiply_in_order(enum product product, int widens, int mr, int nv, int steps, u32v *sums,
                              const uint8_t **rows, const uint8_t **packed) {
    const int count = steps * nv, turns = 2 * nv - 1;
    u32v x[MAX_MR], weights[BLOCK_STEPS * MAX_NV];
    uint64_t uppers[MAX_MR];
    struct stream stream = {*packed, count, widens, weights};
    stream_turn(&stream, 0);
    UNROLL for (int row = 0; row < min(mr, ROWS_AHEAD); row++)
        x[row] = load_lower(rows[row], 4 * steps);
    stream_turn(&stream, 1);
    UNROLL for (int i = 0; i <= count; i++) {
        UNROLL for (int row = 0; row < (i < count ? mr : 0); row++) {
            u32v *sum = &sums[row * nv + i % nv];
            *sum = in_order(multiply_lane(product, 0, *sum, weights[i], x[row], i / nv));
            if (i == 0 && row + ROWS_AHEAD < mr) x[row + ROWS_AHEAD] = load_lower(rows[row + ROWS_AHEAD], 4 * steps);
            if (row == min(1, mr - 1)) stream_lower(&stream, i + 2);
            if (row == min(2, mr - 1)) stream_upper(&stream, i + 2);
            if (steps > 2 && i == row % turns) uppers[row] = load_upper(rows[row], 4 * steps);
            if (steps > 2 && i == row % turns + 1) x[row] = insert_upper(x[row], uppers[row]);
        }
        UNROLL for (int row = 0; row < (product == DOT2_I16 && i > 0 ? mr : 0); row++) {
            u32v *sum = &sums[row * nv + (i - 1) % nv];
            *sum = in_order(multiply_lane(product, 1, *sum, weights[i - 1], x[row], (i - 1) / nv));
        }
    }
    UNROLL for (int row = 0; row < mr; row++)
        rows[row] += 4 * steps;
    *packed += count * (widens ? 8 : 16);
}
