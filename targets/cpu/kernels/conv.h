/* Direct convolution, and with a 1x1 window, dense layers.
 *
 * A tile is a few consecutive output pixels by one panel of filters. A band of tiles is packed once and then meets
 * every panel, so that the band stays in the second-level cache and the panel in the first. */
#ifndef OFFRAMP_CONV_H
#define OFFRAMP_CONV_H

#include "halves.h"
#include "launch.h"
#include "packing.h"
#include "epilogue.h"
#include "rows.h"

struct conv {
    struct packing input;
    struct epilogue epilogue;
    struct halves halves;
    int batch, out_height, out_width, groups, filters; /* filters per group */
    int strides[2], dilations[2];
    int segments[2];   /* a window is read as this many rows and columns of segments, each contiguous in memory */
    int steps;         /* per segment */
    int chunk;         /* if set, the steps summed apart: those that surely fit 32 bits, or part of a long float sum */
    int unrolls;       /* the segments are so short that looping over them would cost much */
    int widens;        /* 8-bit weights are widened for DOT2_I16 */
    int weight_offset; /* was taken from every weight to make it a byte, and is put back times each window's sum */
    int depth;         /* with an offset: the bytes in a segment, */
    int terms;         /* and where the workspace has that product for each pixel of a band */
    int mr, nv;        /* of a tile */
    int band;          /* tiles */
    int prefetch_distance;
    int splits_panels; /* the threads share out panels rather than tiles */
};

INLINE int conv_pixels(const struct conv *s) { return s->out_height * s->out_width; }

INLINE int conv_rows_read(const struct conv *s, int out_rows) {
    return (out_rows - 1) * s->strides[0] + (s->segments[0] - 1) * s->dilations[0] + 1;
}

/* The last tile steps back to stay whole, and computes a few pixels again. */
INLINE int conv_tile_start(const struct conv *s, int tile) { return min(tile * s->mr, conv_pixels(s) - s->mr); }

INLINE ptrdiff_t conv_panel_size(const struct conv *s, int nv) {
    return constants_size(&s->epilogue, nv) +
           (ptrdiff_t)s->segments[0] * s->segments[1] * s->steps * nv * weight_vector_size(s->widens);
}

/* Each group has its whole panels, and then one for the filters that are left. */
INLINE const uint8_t *conv_panel_at(const struct conv *s, const struct job *job, int group, int index) {
    const int whole = s->filters / (s->nv * LANES), rest = s->filters % (s->nv * LANES);
    const ptrdiff_t group_size = whole * conv_panel_size(s, s->nv) + conv_panel_size(s, ceil_div(rest, LANES));
    return job->weights + group * group_size + index * conv_panel_size(s, s->nv);
}

INLINE ptrdiff_t conv_first_output(const struct conv *s, int image, int group, int filter) {
    return ((ptrdiff_t)image * conv_pixels(s) * s->groups + group) * s->filters + filter;
}

INLINE ptrdiff_t conv_segment(const struct conv *s, int y, int x) {
    return y * s->dilations[0] * packed_row(&s->input) + x * s->dilations[1] * packed_pixel(&s->input);
}

/* Adds one segment to a tile, and moves `weights` past it. */
INLINE void conv_add_segment(const struct conv *s, int mr, int columns, const uint8_t *const *inputs, ptrdiff_t offset,
                             const uint8_t **weights, struct run_cursor *runs, struct prefetch *prefetch, u32v *sums,
                             u32v *high) {
    const int nv = ceil_div(columns, LANES);
    if (s->halves.limits) {
        *weights = accumulate_runs(&s->halves, s->input.lowest, mr, nv, sums, inputs, offset, s->steps, *weights, runs,
                                   prefetch);
        return;
    }
    if (!s->chunk) {
        *weights =
            accumulate(s->input.product, s->widens, mr, columns, sums, inputs, offset, s->steps, *weights, prefetch);
        return;
    }
    ROLLED for (int step = 0; step < s->steps; step += s->chunk) {
        u32v parts[MAX_TILE];
        UNROLL for (int i = 0; i < mr * nv; i++)
            parts[i] = (u32v){0};
        *weights = accumulate(s->input.product, s->widens, mr, columns, parts, inputs, offset + 4 * step,
                              min(s->chunk, s->steps - step), *weights, prefetch);
        UNROLL for (int i = 0; i < mr * nv; i++) {
            if (s->epilogue.accumulator == ACC_I48) add_to_wide(&sums[i], &high[i], parts[i]);
            else sums[i] = (u32v)((f32v)sums[i] + (f32v)parts[i]);
        }
    }
}

/* A pointwise layer whose input is in place, in pieces, has a row of `inputs` for each piece. */
INLINE int conv_pieces(const struct conv *s) { return s->input.in_place ? s->input.piece_count : 0; }

/* `runs` is read only with sums in halves, and `terms` with a weight offset. `high` is only for ACC_I48. */
INLINE void conv_sums(const struct conv *s, int mr, int columns, const uint8_t *const *inputs, const uint8_t *panel,
                      struct run_cursor *runs, const uint32_t *terms, struct prefetch *prefetch, u32v *sums,
                      u32v *high) {
    const int nv = ceil_div(columns, LANES);
    const uint8_t *weights = panel + constants_size(&s->epilogue, nv);
    load_bias(panel, BIAS, mr, nv, sums);
    if (s->epilogue.accumulator == ACC_I48) load_bias(panel, BIAS_HIGH, mr, nv, high);
    UNROLL for (int i = 0; i < (s->weight_offset ? mr * nv : 0); i++)
        sums[i] += terms[i / nv];
    regroup_sums(s->input.product, mr, nv, sums);
    if (conv_pieces(s)) {
        UNROLL for (int i = 0; i < conv_pieces(s); i++) {
            const int steps = s->input.pieces[i].channels * (int)operand_size(s->input.product) / 4;
            weights = accumulate(s->input.product, s->widens, mr, columns, sums, inputs + i * mr, 0, steps, weights,
                                 prefetch);
        }
    } else if (s->unrolls) {
        UNROLL for (int i = 0; i < s->segments[0] * s->segments[1]; i++) {
            const ptrdiff_t offset = conv_segment(s, i / s->segments[1], i % s->segments[1]);
            conv_add_segment(s, mr, columns, inputs, offset, &weights, runs, prefetch, sums, high);
        }
    } else {
        ROLLED for (int y = 0; y < s->segments[0]; y++) {
            ROLLED for (int x = 0; x < s->segments[1]; x++)
                conv_add_segment(s, mr, columns, inputs, conv_segment(s, y, x), &weights, runs, prefetch, sums, high);
        }
    }
    regroup_sums(s->input.product, mr, nv, sums);
}

/* Where the windows of a tile's pixels begin, if `packed` starts at output row `first_row`. */
INLINE void conv_windows(const struct conv *s, const uint8_t *packed, int first_row, size_t start, const uint8_t **to) {
    const ptrdiff_t down = s->strides[0] * packed_row(&s->input), across = s->strides[1] * packed_pixel(&s->input);
    const size_t x = start % s->out_width;
    const uint8_t *first = packed + (start / s->out_width - first_row) * down + x * across;
    UNROLL for (int row = 0; row < s->mr; row++) {
        size_t wraps = (x + row) / s->out_width;
        if (s->out_width >= s->mr) wraps = s->out_width % s->mr && x + row >= (size_t)s->out_width;
        to[row] = first + row * across + wraps * (down - s->out_width * across);
    }
}

INLINE void conv_mark(const struct conv *s, const struct job *job, struct range tiles, const uint8_t *packed,
                      int first_row) {
    struct marks *marks = (struct marks *)(job->workspace + s->halves.marks);
    ROLLED for (int tile = tiles.begin; tile < tiles.end; tile++) {
        const uint8_t *inputs[MAX_MR], *limits = job->weights + s->halves.limits;
        conv_windows(s, packed, first_row, (size_t)conv_tile_start(s, tile), inputs);
        ROLLED for (int y = 0; y < s->segments[0]; y++) {
            ROLLED for (int x = 0; x < s->segments[1]; x++, limits += limits_size(s->steps))
                marks = mark_runs(&s->halves, s->input.lowest, s->mr, inputs, conv_segment(s, y, x), s->steps, limits,
                                  marks);
        }
    }
}

INLINE uint32_t *conv_terms(const struct conv *s, const struct job *job, int tile_in_band) {
    return s->weight_offset ? (uint32_t *)(job->workspace + s->terms) + tile_in_band * s->mr : NULL;
}

/* `count` packed codes, summed in fours. */
INLINE u32v sums_of_four(const struct conv *s, const uint8_t *from, int count) {
    u8v codes = {0};
    copy_bytes(&codes, from, (size_t)count);
    const u16v raised = (u16v)(codes - (uint8_t)s->input.lowest);
    const u32v pairs = (u32v)((raised & 0xFF) + (raised >> 8));
    return (pairs & 0xFFFF) + (pairs >> 16) + (uint32_t)(4 * s->input.lowest);
}

INLINE void conv_sum_windows(const struct conv *s, struct range tiles, const uint8_t *packed, int first_row,
                             uint32_t *terms) {
    ROLLED for (int tile = tiles.begin; tile < tiles.end; tile++) {
        const uint8_t *inputs[MAX_MR];
        conv_windows(s, packed, first_row, (size_t)conv_tile_start(s, tile), inputs);
        ROLLED for (int row = 0; row < s->mr; row++) {
            u32v sums = {0};
            for (int i = 0; i < s->segments[0] * s->segments[1]; i++) {
                const uint8_t *codes = inputs[row] + conv_segment(s, i / s->segments[1], i % s->segments[1]);
                for (int left = s->depth / VECTOR_BYTES; left != 0; left--, codes += VECTOR_BYTES)
                    sums += sums_of_four(s, codes, VECTOR_BYTES);
                if (s->depth % VECTOR_BYTES) sums += sums_of_four(s, codes, s->depth % VECTOR_BYTES);
            }
            *terms++ = integer_sum_of_lanes(sums)[0] * (uint32_t)s->weight_offset;
        }
    }
}

/* One panel over a band of tiles. `first` is the panel's first output. */
INLINE void conv_panel(const struct conv *s, const struct job *job, int columns, struct range tiles,
                       const uint8_t *packed, int first_row, const uint8_t *panel, ptrdiff_t first) {
    const ptrdiff_t pitch = s->groups * s->filters;
    const struct sink sink = sink_at(&s->epilogue, job, first);
    struct prefetch prefetch = {(uintptr_t)panel + (uintptr_t)conv_panel_size(s, s->nv), s->prefetch_distance};
    const int nv = ceil_div(columns, LANES), steps = s->segments[0] * s->segments[1] * s->steps;
    u32v *prefixes = (u32v *)(job->workspace + s->halves.prefixes);
    struct run_cursor runs = {(const struct marks *)(job->workspace + s->halves.marks)};
    if (s->halves.centre) sum_prefixes(&s->halves, nv, steps, panel + constants_size(&s->epilogue, nv), prefixes);
    ROLLED for (int tile = tiles.begin; tile < tiles.end; tile++) {
        const size_t start = (size_t)conv_tile_start(s, tile);
        const uint8_t *inputs[MAX_PIECES * MAX_MR];
        ptrdiff_t places[MAX_MR];
        if (!conv_pieces(s)) conv_windows(s, packed, first_row, start, inputs);
        UNROLL for (int i = 0; i < conv_pieces(s) * s->mr; i++)
            inputs[i] = piece_at(&s->input, job, i / s->mr, (ptrdiff_t)start + i % s->mr);
        UNROLL for (int row = 0; row < s->mr; row++)
            places[row] = row * pitch;
        u32v sums[MAX_TILE], high[MAX_TILE];
        runs.prefixes = prefixes;
        conv_sums(s, s->mr, columns, inputs, panel, &runs, conv_terms(s, job, tile - tiles.begin), &prefetch, sums,
                  high);
        store_tile(&s->epilogue, panel, sums, high, s->mr, columns, sink_after(&s->epilogue, sink, start * pitch),
                   places);
    }
}

/* Tiles of one image, whose input is packed together. */
struct band {
    int image;
    struct range tiles;
    int first_row;   /* of the output */
    int packed_rows; /* of the input */
};

/* The job's tiles, counted through all the images. */
INLINE struct range conv_share(const struct conv *s, const struct job *job) {
    return share_of(job, !s->splits_panels, s->batch * ceil_div(conv_pixels(s), s->mr));
}

/* Takes a band from the tiles that are `left`. */
INLINE struct band conv_next_band(const struct conv *s, struct range *left) {
    const int per_image = ceil_div(conv_pixels(s), s->mr), image = left->begin / per_image,
              first = left->begin % per_image, count = min(s->band, min(per_image - first, left->end - left->begin));
    const int first_row = conv_tile_start(s, first) / s->out_width;
    const int last_row = (conv_tile_start(s, first + count - 1) + s->mr - 1) / s->out_width;
    left->begin += count;
    return (struct band){image, {first, first + count}, first_row, conv_rows_read(s, last_row - first_row + 1)};
}

INLINE void conv(const struct conv *s, const struct job *job) {
    const struct range panels = share_of(job, s->splits_panels, ceil_div(s->filters, s->nv * LANES));
    for (struct range left = conv_share(s, job); left.begin < left.end;) {
        const struct band band = conv_next_band(s, &left);
        ROLLED for (int group = 0; group < s->groups; group++) {
            const uint8_t *packed = pack_input_rows(&s->input, job, band.image, group, band.first_row * s->strides[0],
                                                    band.packed_rows, job->workspace);
            if (s->halves.limits) conv_mark(s, job, band.tiles, packed, band.first_row);
            if (s->weight_offset) conv_sum_windows(s, band.tiles, packed, band.first_row, conv_terms(s, job, 0));
            ROLLED for (int index = panels.begin; index < panels.end; index++)
                WITH_PANEL(s->filters, s->nv, index,
                           conv_panel(s, job, columns, band.tiles, packed, band.first_row,
                                      conv_panel_at(s, job, group, index),
                                      conv_first_output(s, band.image, group, first)));
        }
    }
}

#endif
