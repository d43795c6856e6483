/* Passes over a row of any length, a few vectors at a time, and folds across the lanes of a vector. */
#ifndef OFFRAMP_ROWS_H
#define OFFRAMP_ROWS_H

#include "output.h"

/* Runs the statement for each block of a row, with `at` its first element and `columns` its length, a constant. */
#define EACH_BLOCK(count, ...)                                                                                         \
    do {                                                                                                               \
        ROLLED for (ptrdiff_t at = 0; at <= (count) - BLOCK; at += BLOCK) {                                            \
            const int columns = BLOCK;                                                                                 \
            __VA_ARGS__;                                                                                               \
        }                                                                                                              \
        if ((count) % BLOCK) {                                                                                         \
            const int columns = (count) % BLOCK, at = (count) - columns;                                               \
            __VA_ARGS__;                                                                                               \
        }                                                                                                              \
    } while (0)

#define EACH_VECTOR(columns) UNROLL for (int vector = 0; vector < ceil_div(columns, LANES); vector++)

/* `x` in its first `count` lanes, and `fill` in the others. */
INLINE f32v first_lanes(f32v x, int count, float fill) {
    UNROLL for (int lane = count; lane < LANES; lane++)
        x[lane] = fill;
    return x;
}

INLINE f32v swap_lanes(f32v x, int distance) {
    f32v swapped = x;
    UNROLL for (int lane = 0; lane < LANES; lane++)
        swapped[lane] = x[lane ^ distance];
    return swapped;
}

/* These leave their result in every lane. */
INLINE f32v max_of_lanes(f32v x) {
    UNROLL for (int level = 0; 1 << level < LANES; level++)
        x = vmax(x, swap_lanes(x, 1 << level));
    return x;
}

INLINE f32v sum_of_lanes(f32v x) {
    UNROLL for (int level = 0; 1 << level < LANES; level++)
        x += swap_lanes(x, 1 << level);
    return x;
}

INLINE u32v integer_sum_of_lanes(u32v x) {
    uint32_t sum = 0;
    UNROLL for (int lane = 0; lane < LANES; lane++)
        sum += x[lane];
    return (u32v){0} + sum;
}

/* To the nearest whole number, ties to even. Beyond 2^22, where any code saturates, it is only close. */
INLINE f32v round_to_whole(f32v x) { return x + ROUNDING_SHIFTER - ROUNDING_SHIFTER; }

/* Finishes a block of values in place, and stores them from element `at` of a row. */
INLINE void finish_block(const struct output *output, f32v *values, f32v multiplier, uint8_t *row, ptrdiff_t at,
                         int columns) {
    uint8_t *to = row + at * size_of(output->type);
    EACH_VECTOR(columns) values[vector] = finish(output, values[vector], multiplier);
    store_rows(output->type, values, 1, columns, &to);
}

#endif
