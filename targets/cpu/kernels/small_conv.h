/* Convolutions and dense layers that read floats and small weights. `layers/small_weights.py` defines the result.
 *
 * With no calibration, a scale for the input has to come from the input itself. One for the whole map would need a pass
 * of its own, and a single outlier would spoil it. So packing cuts each pixel's channels into runs, and rounds each run
 * by a scale of its own. A tile sums a run in integers, and adds that sum, times both scales, to its float totals. */
#ifndef OFFRAMP_SMALL_CONV_H
#define OFFRAMP_SMALL_CONV_H

#include "conv.h"
#include "rows.h"
#include "small_weights.h"

#define MAX_RUN 64
#define PREFETCH_LEAD 4096 /* bytes, at the least */

struct small_conv {
    struct conv conv; /* a segment is one tap, and a packed pixel is its runs */
    struct small_weights weights;
    int run;         /* channels; it divides a block of weights */
    int pairs;       /* the limit of 127 is on the magnitudes of two neighbouring codes together */
    int in_halves;   /* the byte product sums a run in 16-bit lanes */
    int spare_pixel; /* where the workspace has room for one pixel of floats */
};

/* What follows the codes of a run. `correction` takes the weights' zero points out of the sum: it is minus the sum of
 * the codes, and already times the zero point if that is the same everywhere. */
struct run_footer {
    float scale;
    uint32_t correction;
};

INLINE int rounds_input(const struct small_conv *s) { return s->weights.product != FMA_F32; }
INLINE ptrdiff_t run_codes_size(const struct small_conv *s) { return s->run * operand_size(s->weights.product); }
INLINE ptrdiff_t run_size(const struct small_conv *s) {
    return run_codes_size(s) + (rounds_input(s) ? (ptrdiff_t)sizeof(struct run_footer) : 0);
}

/* Magnitudes order as their bits do, with NaN above them all. So a NaN reaches the scale, and through it the sums. */
INLINE f32v larger_magnitudes(f32v a, f32v b) { return choose((u32v)a > (u32v)b, a, b); }

/* Packs a run, of which the first `count` channels exist. */
INLINE void pack_run(const struct small_conv *s, const uint8_t *from, int count, uint8_t *to) {
    f32v x[MAX_RUN / LANES], largest = splat(0x1p-100f);
    EACH_VECTOR(s->run) {
        const int lanes = lanes_of(vector, count);
        x[vector] = lanes > 0 ? (f32v)load_lanes(FLOAT32, from + vector * VECTOR_BYTES, lanes) : splat(0);
        const f32v size = (f32v)((u32v)x[vector] & 0x7FFFFFFF);
        largest = larger_magnitudes(largest, s->pairs ? size + swap_lanes(size, 1) : size);
    }
    if (!rounds_input(s)) {
        store_rows(FLOAT32, x, 1, s->run, &to);
        return;
    }
    UNROLL for (int level = s->pairs; 1 << level < LANES; level++)
        largest = larger_magnitudes(largest, swap_lanes(largest, 1 << level));
    const f32v inverse = splat(127 / largest[0]);
    u32v total = {0};
    EACH_VECTOR(s->run) {
        x[vector] *= inverse;
        total -= (u32v)round_to_int(x[vector]);
    }
    store_rows(s->weights.product == DOT2_I16 ? INT16 : INT8, x, 1, s->run, &to);
    const uint32_t factor = s->weights.has_zeros ? 1 : (uint32_t)s->weights.zero_point;
    const struct run_footer footer = {largest[0] * (1.0f / 127), integer_sum_of_lanes(total)[0] * factor};
    copy_bytes(to + run_codes_size(s), &footer, sizeof footer);
}

INLINE void pack_pixel(const struct small_conv *s, const uint8_t *from, uint8_t *to) {
    const int channels = s->conv.input.channels / s->conv.groups, runs = s->weights.blocks * s->weights.block / s->run;
    ROLLED for (int run = 0; run < channels / s->run; run++, from += 4 * s->run, to += run_size(s))
        pack_run(s, from, s->run, to);
    UNROLL for (int run = channels / s->run; run < runs; run++, to += run_size(s))
        pack_run(s, from, max(channels - run * s->run, 0), to);
}

/* A run may span pieces, so those are first put side by side, at the end of the workspace. */
INLINE const uint8_t *input_pixel(const struct small_conv *s, const struct job *job, ptrdiff_t pixel, int group) {
    const struct packing *map = &s->conv.input;
    if (!map->piece_count)
        return job->tensors[0] + 4 * (pixel * map->channels + group * map->channels / s->conv.groups);
    uint8_t *to = job->workspace + s->spare_pixel;
    UNROLL for (int i = 0; i < map->piece_count; i++) {
        copy_bytes(to, piece_at(map, job, i, pixel), 4 * (size_t)map->pieces[i].channels);
        to += 4 * map->pieces[i].channels;
    }
    return job->workspace + s->spare_pixel;
}

/* Packs `count` rows of the padded map from row `first`. Padding is all zeros, footers included. */
INLINE void pack_pixels(const struct small_conv *s, const struct job *job, int image, int group, int first, int count) {
    const struct packing *map = &s->conv.input;
    uint8_t *to = job->workspace;
    ROLLED for (ptrdiff_t y = first - map->top; y < first - map->top + count; y++) {
        ROLLED for (ptrdiff_t x = -map->left; x < map->packed_width - map->left; x++, to += packed_pixel(map)) {
            if (y < 0 || y >= map->height || x < 0 || x >= map->width) pack_input_padding(map, to, packed_pixel(map));
            else pack_pixel(s, input_pixel(s, job, ((ptrdiff_t)image * map->height + y) * map->width + x, group), to);
        }
    }
}

/* The fewest steps that take whole vectors of codes, and whole blocks of the instruction set. */
INLINE int steps_at_once(const struct small_conv *s) { return max(steps_per_vector(&s->weights), BLOCK_STEPS); }

/* Adds `steps` steps, from `offset` bytes into each input. Floats get their weights less the zero points. */
INLINE void small_steps(const struct small_conv *s, int nv, int steps, u32v *sums, const uint8_t *const *inputs,
                        ptrdiff_t offset, const uint8_t *header, const uint8_t *codes) {
    const struct small_weights *w = &s->weights;
    const uint8_t *rows[MAX_MR];
    UNROLL for (int row = 0; row < s->conv.mr; row++)
        rows[row] = inputs[row] + offset;
    UNROLL for (int first = 0; first < steps; first += BLOCK_STEPS) {
        const int count = min(BLOCK_STEPS, steps - first);
        u32v weights[BLOCK_STEPS * MAX_NV];
        UNROLL for (int i = 0; i < count * nv; i++) {
            const ptrdiff_t filters = i % nv * filters_pitch(w);
            weights[i] = step_codes(w, codes + filters, first + i / nv);
            if (!rounds_input(s)) weights[i] = (u32v)to_float(weights[i] - block_zeros(w, header + filters));
        }
        multiply_codes(w->product, s->in_halves, s->conv.mr, nv, count, sums, rows, weights);
    }
}

INLINE const struct run_footer *footer_of(const struct small_conv *s, const uint8_t *run) {
    return (const struct run_footer *)(run + run_codes_size(s));
}

INLINE u32v correction_of(const struct small_conv *s, const uint8_t *run, const uint8_t *header) {
    const struct small_weights *w = &s->weights;
    if (!rounds_input(s) || !(w->has_zeros || w->zero_point)) return (u32v){0};
    return footer_of(s, run)->correction * (w->has_zeros ? block_zeros(w, header) : (u32v){0} + 1);
}

INLINE void small_run(const struct small_conv *s, int nv, f32v *totals, const uint8_t *const *inputs, ptrdiff_t offset,
                      const uint8_t *header, const uint8_t *codes) {
    const struct small_weights *w = &s->weights;
    const int mr = s->conv.mr, steps = (int)run_codes_size(s) / 4, turn = steps <= 8 ? steps : steps_at_once(s);
    const ptrdiff_t turn_size = turn / steps_per_vector(w) * VECTOR_BYTES;
    u32v sums[MAX_TILE];
    UNROLL for (int i = 0; i < mr * nv; i++)
        sums[i] =
            s->in_halves ? (u32v){0} : correction_of(s, inputs[i / nv] + offset, header + i % nv * filters_pitch(w));
    ROLLED for (ptrdiff_t i = 0; i < steps / turn; i++)
        small_steps(s, nv, turn, sums, inputs, offset + 4 * turn * i, header, codes + turn_size * i);
    small_steps(s, nv, steps % turn, sums, inputs, offset + 4 * (steps - steps % turn), header,
                codes + turn_size * (steps / turn));
    UNROLL for (int i = 0; i < mr * nv; i++) {
        const uint8_t *run = inputs[i / nv] + offset, *own = header + i % nv * filters_pitch(w);
        const u32v sum = s->in_halves ? add_halves(sums[i]) + correction_of(s, run, own) : sums[i];
        const f32v scales = w->one_header ? splat(1) : block_scales(w, own);
        totals[i] = rounds_input(s) ? multiply_add(to_float(sum), scales * footer_of(s, run)->scale, totals[i])
                                    : multiply_add((f32v)sum, scales, totals[i]);
    }
}

INLINE void small_tile(const struct small_conv *s, int nv, f32v *totals, const uint8_t *const *inputs,
                       const uint8_t *panel, struct prefetch *prefetch) {
    const struct small_weights *w = &s->weights;
    UNROLL for (int i = 0; i < s->conv.mr * nv; i++)
        totals[i] = w->one_header ? splat(0) : (f32v)load_vector(panel + i % nv * filters_pitch(w));
    ROLLED for (int tap = 0; tap < w->taps; tap++) {
        ptrdiff_t offset = conv_segment(&s->conv, tap / s->conv.segments[1], tap % s->conv.segments[1]);
        ROLLED for (int block = tap * w->blocks; block < (tap + 1) * w->blocks; block++) {
            ROLLED for (int channel = 0; channel < w->block; channel += s->run, offset += run_size(s)) {
                prefetch_lines(prefetch);
                small_run(s, nv, totals, inputs, offset, panel + header_at(w, block),
                          panel + codes_at(w, block) + codes_size(w, channel));
            }
        }
    }
    UNROLL for (int i = 0; i < (w->one_header ? s->conv.mr * nv : 0); i++) {
        const uint8_t *own = panel + i % nv * filters_pitch(w);
        totals[i] = multiply_add(totals[i], block_scales(w, own + header_at(w, 0)), (f32v)load_vector(own));
    }
}

/* One panel over a band of tiles. `first` is the panel's first output. */
INLINE void small_panel(const struct small_conv *s, const struct job *job, int columns, struct range tiles,
                        int first_row, const uint8_t *panel, ptrdiff_t first) {
    const struct conv *c = &s->conv;
    const ptrdiff_t pitch = c->groups * c->filters, size = c->nv * filters_pitch(&s->weights);
    struct prefetch prefetch = {(uintptr_t)panel + (uintptr_t)(size > PREFETCH_LEAD ? size : PREFETCH_LEAD),
                                c->prefetch_distance};
    ROLLED for (int tile = tiles.begin; tile < tiles.end; tile++) {
        const size_t start = (size_t)conv_tile_start(c, tile);
        const uint8_t *inputs[MAX_MR];
        ptrdiff_t places[MAX_MR];
        f32v totals[MAX_TILE];
        conv_windows(c, job->workspace, first_row, start, inputs);
        UNROLL for (int row = 0; row < c->mr; row++)
            places[row] = row * pitch;
        small_tile(s, ceil_div(columns, LANES), totals, inputs, panel, &prefetch);
        store_tile(&c->epilogue, NULL, (const u32v *)totals, NULL, c->mr, columns,
                   sink_at(&c->epilogue, job, first + (ptrdiff_t)start * pitch), places);
    }
}

INLINE void small_conv(const struct small_conv *s, const struct job *job) {
    const struct conv *c = &s->conv;
    const struct range panels = share_of(job, c->splits_panels, ceil_div(c->filters, c->nv * LANES));
    for (struct range left = conv_share(c, job); left.begin < left.end;) {
        const struct band band = conv_next_band(c, &left);
        ROLLED for (int group = 0; group < c->groups; group++) {
            pack_pixels(s, job, band.image, group, band.first_row * c->strides[0], band.packed_rows);
            ROLLED for (int index = panels.begin; index < panels.end; index++) {
                const ptrdiff_t vector = group * ceil_div(c->filters, LANES) + index * c->nv;
                const uint8_t *panel = job->weights + vector * filters_pitch(&s->weights);
                WITH_PANEL(c->filters, c->nv, index,
                           small_panel(s, job, columns, band.tiles, band.first_row, panel,
                                       conv_first_output(c, band.image, group, first)));
            }
        }
    }
}

#endif
