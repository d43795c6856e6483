/* 3x3 convolution by Winograd's F(2,3) and F(4,3): 2.25 or 4 times fewer multiplications.
 *
 * The transforms are scaled to whole numbers, so for 8-bit operands the result is exact: transformed values fit 16
 * bits, sums wrap modulo 2^32, and the scale divides out at the end. Weights are transformed as they are needed,
 * which keeps the bundle small and the weights in cache.
 *
 * In floats the transforms mix a patch's inputs, so a NaN, or the rounding error of a no-data value such as -9999,
 * would reach outputs whose windows do not hold it. A patch with such an outlier is computed directly. */
#ifndef OFFRAMP_WINOGRAD_H
#define OFFRAMP_WINOGRAD_H

#include "launch.h"
#include "packing.h"
#include "epilogue.h"
#include "rows.h"

#define MAX_POINTS 6
#define OUTLIER_ENERGY 0x1p14f /* a patch's sum of squares over one pixel's, where 36 is usual */
#define PREFETCHES_PER_ROW 2   /* in each step of `winograd_row`; one would leave out cache lines */

struct winograd {
    struct packing input;
    struct epilogue epilogue;
    int batch, out_height, out_width, filters;
    int size;         /* a patch gives size x size outputs from (size + 2)^2 points */
    int steps, chunk; /* over the input channels: all, and those transformed at once */
    int mr, nv;       /* of a tile: patches by filters */
    int band;         /* patches, a multiple of `mr` */
    int in_registers; /* transformed weights are used at once, by a tile of patches by one row of points */
    int prefetch_distance;
    int splits_panels;
    int patch_pitch, point_pitch;                   /* bytes, in the transformed input */
    int points_offset, weights_offset, sums_offset; /* in the workspace, after the packed rows */
    int outliers_offset;                            /* likewise: a byte for each patch of a band of floats */
};

enum lane_type { LANE_F32, LANE_I16, LANE_I32 };

/* a * factor + b */
INLINE u32v axpy(enum lane_type lane, u32v a, int factor, u32v b) {
    if (lane == LANE_I16) return (u32v)((u16v)a * (uint16_t)factor + (u16v)b);
    if (lane == LANE_I32) return a * (uint32_t)factor + b;
    if (factor == 1 || factor == -1) return (u32v)(factor == 1 ? (f32v)b + (f32v)a : (f32v)b - (f32v)a);
    return (u32v)multiply_add((f32v)a, splat((float)factor), (f32v)b);
}

INLINE u32v times(enum lane_type lane, u32v a, int factor) {
    return lane == LANE_F32 ? (u32v)((f32v)a * (float)factor) : axpy(lane, a, factor, (u32v){0});
}

INLINE void transform_input(enum lane_type lane, int size, const u32v *d, u32v *out) {
    if (size == 2) {
        out[0] = axpy(lane, d[2], -1, d[0]);
        out[1] = axpy(lane, d[2], 1, d[1]);
        out[2] = axpy(lane, d[1], -1, d[2]);
        out[3] = axpy(lane, d[1], -1, d[3]);
        return;
    }
    const u32v even = axpy(lane, d[2], -4, d[4]), odd = axpy(lane, d[1], -4, d[3]);
    const u32v near = axpy(lane, d[2], -1, d[4]), far = axpy(lane, d[1], -1, d[3]);
    out[0] = axpy(lane, axpy(lane, d[2], -1, d[0]), 4, near);
    out[1] = axpy(lane, odd, 1, even);
    out[2] = axpy(lane, odd, -1, even);
    out[3] = axpy(lane, far, 2, near);
    out[4] = axpy(lane, far, -2, near);
    out[5] = axpy(lane, far, -4, axpy(lane, d[3], -1, d[5]));
}

/* G is scaled to whole numbers: by 2 for F(2,3), and by 24 for F(4,3). The latter's rows for 1, -1 and infinity are
 * then divided by -4, -4 and 4, and `transform_output` makes that up. */
INLINE void transform_weights(enum lane_type lane, int size, const u32v *g, u32v *out) {
    const u32v ends = axpy(lane, g[0], 1, g[2]), skewed = axpy(lane, g[2], 4, g[0]);
    out[0] = times(lane, g[0], size == 2 ? 2 : 6);
    out[1] = axpy(lane, g[1], 1, ends);
    out[2] = axpy(lane, g[1], -1, ends);
    out[3] = axpy(lane, g[1], 2, skewed);
    out[4] = axpy(lane, g[1], -2, skewed);
    out[size + 1] = times(lane, g[2], size == 2 ? 2 : 6);
}

/* Row `y` of the transformed weights, from a vector of each of the 3x3 taps. With a constant `y`, the compiler drops
 * the work for the other rows. */
INLINE void transform_taps(enum lane_type lane, int size, const uint8_t *taps, int y, u32v *out) {
    const int widens = lane == LANE_I16;
    u32v g[3];
    UNROLL for (int x = 0; x < 3; x++) {
        u32v column[3];
        UNROLL for (int k = 0; k < 3; k++)
            column[k] = load_weights(widens, taps + (3 * k + x) * weight_vector_size(widens));
        transform_weights(lane, size, column, out);
        g[x] = out[y];
    }
    transform_weights(lane, size, g, out);
}

/* Output `i` lacks a factor of 2^output_shift(i). */
INLINE void transform_output(enum lane_type lane, int size, const u32v *m, u32v *out) {
    const u32v sum = axpy(lane, m[2], 1, m[1]), difference = axpy(lane, m[2], -1, m[1]);
    if (size == 2) {
        out[0] = axpy(lane, m[0], 1, sum);
        out[1] = axpy(lane, m[3], 1, difference);
        return;
    }
    const u32v far_sum = axpy(lane, m[4], 1, m[3]), far_difference = axpy(lane, m[4], -1, m[3]);
    out[0] = axpy(lane, sum, -4, axpy(lane, m[0], 1, far_sum));
    out[1] = axpy(lane, difference, -2, far_difference);
    out[2] = axpy(lane, sum, -1, far_sum);
    out[3] = axpy(lane, far_difference, 2, axpy(lane, difference, -1, m[5]));
}

INLINE int output_shift(int size, int i) { return size == 4 ? min(i, 2) : 0; }

/* Divides output (y, x) by G's scale squared: 4, or 576 = 9 * 64. Multiplying by the inverse of 9 modulo 2^32 divides
 * exactly. */
INLINE u32v unscale(enum lane_type lane, int size, int y, int x, u32v value, u32v bias) {
    const int shift = output_shift(size, y) + output_shift(size, x);
    const float factor = size == 2 ? 0.25f : (float)(1 << shift) * (1.0f / 576);
    if (lane == LANE_F32) return (u32v)multiply_add((f32v)value, splat(factor), (f32v)bias);
    return (u32v)(size == 2 ? (i32v)value >> 2 : (i32v)(value * (0x38E38E39u << shift)) >> 6) + bias;
}

INLINE int winograd_across(const struct winograd *s) { return ceil_div(s->out_width, s->size); }
INLINE enum lane_type operand_lane(const struct winograd *s) {
    return s->input.product == FMA_F32 ? LANE_F32 : LANE_I16;
}
INLINE ptrdiff_t winograd_sums_pitch(const struct winograd *s) {
    return ((ptrdiff_t)s->band * s->nv + 1) * VECTOR_BYTES;
}

/* A patch's first input, among the packed rows of the band that begins with patch `first`. */
INLINE const uint8_t *winograd_corner(const struct winograd *s, const struct job *job, int first, int patch) {
    const int across = winograd_across(s);
    return job->workspace + s->size * ((patch / across - first / across) * packed_row(&s->input) +
                                       patch % across * packed_pixel(&s->input));
}

/* Without the lanes that lie past a pixel's last channel, for a vector loaded `at` bytes into the pixel. */
INLINE f32v own_channels(const struct winograd *s, f32v x, int at) {
    const int rest = s->steps % LANES;
    return rest && at == 4 * (s->steps - rest) ? first_lanes(x, rest, 0) : x;
}

/* Whether a patch, whose squares add up to `energy`, dwarfs some output's own window. Each window holds one of the
 * pixels in rows and columns 2 to `size - 1`, or the map's last, so only those are looked at. NaN fails the test. */
INLINE int has_outlier(const struct winograd *s, const uint8_t *corner, int patch, f32v energy) {
    const int last_row = s->input.top + s->input.height - 1 - patch / winograd_across(s) * s->size,
              last_column = s->input.left + s->input.width - 1 - patch % winograd_across(s) * s->size,
              side = s->size / 2;
    int found = 0;
    UNROLL for (int i = 0; i < side * side; i++) {
        const uint8_t *pixel = corner + min(2 + i / side, last_row) * packed_row(&s->input) +
                               min(2 + i % side, last_column) * packed_pixel(&s->input);
        f32v own = {0};
        for (int at = 0; at < 4 * s->steps; at += VECTOR_BYTES) {
            const f32v x = own_channels(s, (f32v)load_vector(pixel + at), at);
            own = multiply_add(x, x, own);
        }
        found |= !(sum_of_lanes(energy - OUTLIER_ENERGY * own)[0] <= 0);
    }
    return found;
}

INLINE void winograd_inputs(const struct winograd *s, const struct job *job, struct range patches) {
    const int points = s->size + 2, in_floats = operand_lane(s) == LANE_F32;
    uint8_t *to = job->workspace + s->points_offset, *outliers = job->workspace + s->outliers_offset;
    ROLLED for (int patch = patches.begin; patch < patches.end; patch++, to += s->patch_pitch) {
        const uint8_t *corner = winograd_corner(s, job, patches.begin, patch);
        f32v energy = {0};
        ROLLED for (int at = 0; at < 4 * s->steps; at += VECTOR_BYTES) {
            u32v half[MAX_POINTS][MAX_POINTS], in[MAX_POINTS], out[MAX_POINTS];
            f32v squares[2] = {0};
            ROLLED for (int x = 0; x < points; x++) {
                UNROLL for (int y = 0; y < points; y++) {
                    in[y] = load_vector(corner + y * packed_row(&s->input) + x * packed_pixel(&s->input) + at);
                    if (in_floats) squares[y % 2] = multiply_add((f32v)in[y], (f32v)in[y], squares[y % 2]);
                }
                transform_input(operand_lane(s), s->size, in, out);
                UNROLL for (int y = 0; y < points; y++)
                    half[y][x] = out[y];
            }
            ROLLED for (int y = 0; y < points; y++) {
                transform_input(operand_lane(s), s->size, half[y], out);
                UNROLL for (int x = 0; x < points; x++)
                    store_vector(to + (ptrdiff_t)(y * points + x) * s->point_pitch + at, out[x]);
            }
            if (in_floats) energy += own_channels(s, squares[0] + squares[1], at);
        }
        if (in_floats) *outliers++ = (uint8_t)has_outlier(s, corner, patch, energy);
    }
}

/* Row `y` of the transformed weights, for `count` vectors of 3x3 taps. */
INLINE void winograd_weights(const struct winograd *s, const uint8_t *taps, int y, int count, u32v *to, int pitch) {
    ROLLED for (int i = 0; i < count; i++, taps += 9 * weight_vector_size(s->input.product == DOT2_I16)) {
        u32v out[MAX_POINTS];
        transform_taps(operand_lane(s), s->size, taps, y, out);
        UNROLL for (int x = 0; x < s->size + 2; x++)
            to[x * pitch + i] = out[x];
    }
}

/* The products of one point, over one chunk of channels, for every patch of the band. */
INLINE void winograd_products(const struct winograd *s, const uint8_t *input, const u32v *weights, int patches,
                              int steps, int adds, struct prefetch *prefetch, u32v *to) {
    const int count = s->mr * s->nv;
    ROLLED for (int patch = 0; patch < patches; patch += s->mr, to += count) {
        const uint8_t *inputs[MAX_MR];
        u32v sums[MAX_TILE];
        UNROLL for (int row = 0; row < s->mr; row++)
            inputs[row] = input + (ptrdiff_t)(patch + row) * s->patch_pitch;
        UNROLL for (int i = 0; i < count; i++)
            sums[i] = adds ? to[i] : (u32v){0};
        accumulate(s->input.product, 0, s->mr, s->nv * LANES, sums, inputs, 0, steps, (const uint8_t *)weights,
                   prefetch);
        UNROLL for (int i = 0; i < count; i++)
            to[i] = sums[i];
    }
}

/* Row `y` of the points for one tile, from untransformed floats. With few patches, storing the transformed weights and
 * loading them again would cost more than the products. */
INLINE void winograd_row(const struct winograd *s, const uint8_t *input, const uint8_t *taps, int y, int steps,
                         int adds, struct prefetch *prefetch, uint8_t *to) {
    const int points = s->size + 2, count = points * s->mr;
    u32v sums[MAX_TILE], weights[MAX_POINTS];
    UNROLL for (int i = 0; i < count; i++)
        sums[i] = adds ? load_vector(to + i / s->mr * winograd_sums_pitch(s) + i % s->mr * VECTOR_BYTES) : (u32v){0};
    ROLLED for (; steps != 0; steps--, taps += 9 * VECTOR_BYTES, input += 4) {
        UNROLL for (int i = 0; i < PREFETCHES_PER_ROW; i++)
            __builtin_prefetch((const void *)(prefetch->at += (uintptr_t)prefetch->distance), 0, 2);
        transform_taps(LANE_F32, s->size, taps, y, weights);
        UNROLL for (int i = 0; i < count; i++) {
            const float *x = (const float *)(input + i / s->mr * s->point_pitch + i % s->mr * s->patch_pitch);
            sums[i] = in_order((u32v)multiply_add(splat(*x), (f32v)weights[i / s->mr], (f32v)sums[i]));
        }
    }
    UNROLL for (int i = 0; i < count; i++)
        store_vector(to + i / s->mr * winograd_sums_pitch(s) + i % s->mr * VECTOR_BYTES, sums[i]);
}

/* One row of a patch's outputs, right to left, by plain sums over the windows from `first` on. */
INLINE void winograd_direct_row(const struct winograd *s, const uint8_t *first, const uint8_t *constants, u32v *row) {
    const uint8_t *taps = constants + constants_size(&s->epilogue, s->nv);
    load_bias(constants, BIAS, s->size, s->nv, row);
    ROLLED for (int tap = 0; tap < 9; tap++) {
        const uint8_t *pixel = first + tap / 3 * packed_row(&s->input) + tap % 3 * packed_pixel(&s->input);
        ROLLED for (ptrdiff_t step = 0; step < s->steps; step++) {
            UNROLL for (int i = 0; i < s->size * s->nv; i++) {
                const float x = ((const float *)pixel)[(s->size - 1 - i / s->nv) * s->steps + step];
                const u32v weights = load_vector(taps + ((step * s->nv + i % s->nv) * 9 + tap) * VECTOR_BYTES);
                row[i] = (u32v)multiply_add(splat(x), (f32v)weights, (f32v)row[i]);
            }
        }
    }
}

/* One patch of one panel. The sink starts at the image's first output in the panel's first channel.
 * `corner` is null unless the patch must be computed directly. */
INLINE void winograd_outputs(const struct winograd *s, const uint8_t *sums, const uint8_t *corner,
                             const uint8_t *constants, int patch, struct sink sink) {
    const int points = s->size + 2, top = patch / winograd_across(s) * s->size,
              left = patch % winograd_across(s) * s->size;
    const int columns = min(s->filters, s->nv * LANES);
    const enum lane_type lane = s->input.product == FMA_F32 ? LANE_F32 : LANE_I32;
    u32v half[4][MAX_NV][MAX_POINTS], in[MAX_POINTS], out[4];
    ROLLED for (int x = 0; x < points; x++) {
        UNROLL for (int vector = 0; vector < s->nv; vector++) {
            UNROLL for (int y = 0; y < points; y++)
                in[y] = load_vector(sums + (y * points + x) * winograd_sums_pitch(s) + vector * VECTOR_BYTES);
            transform_output(lane, s->size, in, out);
            UNROLL for (int y = 0; y < s->size; y++)
                half[y][vector][x] = out[y];
        }
    }
    ROLLED for (int y = 0; y < min(s->size, s->out_height - top); y++) {
        u32v row[MAX_TILE];
        ptrdiff_t places[4];
        UNROLL for (int vector = 0; vector < s->nv; vector++) {
            transform_output(lane, s->size, half[y][vector], out);
            /* Right to left, so that a pixel past the edge is written first, where the last real one then goes. */
            UNROLL for (int x = 0; x < s->size; x++)
                row[(s->size - 1 - x) * s->nv + vector] =
                    unscale(lane, s->size, y, x, out[x], channel_constant(constants, s->nv, vector, BIAS));
        }
        if (__builtin_expect(corner != NULL, 0))
            winograd_direct_row(s, corner + y * packed_row(&s->input), constants, row);
        UNROLL for (int x = 0; x < s->size; x++) {
            const int column = s->out_width % s->size ? min(left + x, s->out_width - 1) : left + x;
            places[s->size - 1 - x] = ((ptrdiff_t)(top + y) * s->out_width + column) * s->filters;
        }
        store_tile(&s->epilogue, constants, row, row, s->size, columns, sink, places);
    }
}

/* The last panel steps back to stay whole. */
INLINE void winograd_panel(const struct winograd *s, const struct job *job, int image, struct range patches,
                           int index) {
    const int points = s->size + 2, count = patches.end - patches.begin, width = s->nv * LANES,
              pitch = s->chunk * s->nv + 2;
    const ptrdiff_t step_size = 9 * s->nv * weight_vector_size(s->input.product == DOT2_I16);
    const uint8_t *constants = job->weights + index * (constants_size(&s->epilogue, s->nv) + s->steps * step_size);
    const uint8_t *taps = constants + constants_size(&s->epilogue, s->nv), *inputs = job->workspace + s->points_offset;
    u32v *weights = (u32v *)(job->workspace + s->weights_offset);
    uint8_t *sums = job->workspace + s->sums_offset;
    ROLLED for (int step = 0; step < s->steps; step += s->chunk) {
        const int steps = s->steps % s->chunk ? min(s->chunk, s->steps - step) : s->chunk;
        struct prefetch prefetch = {(uintptr_t)(taps + (step + steps) * step_size), s->prefetch_distance};
        ROLLED for (int patch = 0; patch < (s->in_registers ? count : 0); patch += s->mr) {
            UNROLL for (int y = 0; y < points; y++)
                winograd_row(s, inputs + (ptrdiff_t)y * points * s->point_pitch + patch * s->patch_pitch + 4 * step,
                             taps + step * step_size, y, steps, step > 0, &prefetch,
                             sums + y * points * winograd_sums_pitch(s) + patch * VECTOR_BYTES);
        }
        ROLLED for (int y = 0; y < (s->in_registers ? 0 : points); y++) {
            UNROLL for (int row = 0; row < points; row++)
                if (row == y) winograd_weights(s, taps + step * step_size, row, steps * s->nv, weights, pitch);
            ROLLED for (int x = 0; x < points; x++) {
                const ptrdiff_t point = y * points + x;
                winograd_products(s, inputs + point * s->point_pitch + 4 * step, weights + x * pitch, count, steps,
                                  step > 0, &prefetch, (u32v *)(sums + point * winograd_sums_pitch(s)));
            }
        }
    }
    const ptrdiff_t first =
        (ptrdiff_t)image * s->out_height * s->out_width * s->filters + max(0, min(index * width, s->filters - width));
    const struct sink sink = sink_at(&s->epilogue, job, first);
    ROLLED for (int i = 0; i < count; i++) {
        const int directly = operand_lane(s) == LANE_F32 && job->workspace[s->outliers_offset + i];
        const uint8_t *corner = directly ? winograd_corner(s, job, patches.begin, patches.begin + i) : NULL;
        winograd_outputs(s, sums + i * s->nv * VECTOR_BYTES, corner, constants, patches.begin + i, sink);
    }
}

INLINE void winograd(const struct winograd *s, const struct job *job) {
    const int across = winograd_across(s), per_image = ceil_div(s->out_height, s->size) * across,
              tiles = ceil_div(per_image, s->mr);
    const struct range all = share_of(job, !s->splits_panels, s->batch * tiles);
    const struct range panels = share_of(job, s->splits_panels, ceil_div(s->filters, s->nv * LANES));
    for (int next = all.begin; next < all.end;) {
        /* Even bands, because each one pays for transforming the weights. */
        const int image = next / tiles, first = next % tiles, left = min(tiles - first, all.end - next);
        const int count = ceil_div(left, ceil_div(left, s->band / s->mr));
        const struct range patches = {first * s->mr, min((first + count) * s->mr, per_image)};
        const int top = patches.begin / across, rows = ((patches.end - 1) / across - top + 1) * s->size + 2;
        pack_input_rows(&s->input, job, image, 0, top * s->size, rows, job->workspace);
        winograd_inputs(s, job, patches);
        ROLLED for (int index = panels.begin; index < panels.end; index++)
            winograd_panel(s, job, image, patches, index);
        next += count;
    }
}

#endif
