/* Direct convolution, and with a 1x1 window, dense layers.
 *
 * A tile is a few consecutive output pixels by one panel of filters. A band of tiles is staged once and then meets
 * every panel, so that the band stays in the second-level cache and the panel in the first. */
#ifndef OFFRAMP_CONV_H
#define OFFRAMP_CONV_H

#include "launch.h"
#include "packing.h"
#include "epilogue.h"

struct conv {
    struct staging input;
    struct epilogue epilogue;
    int batch, out_height, out_width, groups, filters; /* filters per group */
    int strides[2], dilations[2];
    int segments[2]; /* a window is read as rows x columns of contiguous runs */
    int steps;       /* per segment */
    int chunk;       /* with wide sums: the steps that surely fit 32 bits */
    int widens;
    int rows, vectors; /* of a tile */
    int band;          /* tiles */
    int pace;          /* of the lookahead */
    int splits_panels; /* the threads share out panels rather than tiles */
};

INLINE int conv_pixels(const struct conv *s) { return s->out_height * s->out_width; }

INLINE int conv_rows_read(const struct conv *s, int out_rows) {
    return (out_rows - 1) * s->strides[0] + (s->segments[0] - 1) * s->dilations[0] + 1;
}

/* The last tile steps back to stay whole, and computes a few pixels again. */
INLINE int conv_tile_start(const struct conv *s, int tile) { return min(tile * s->rows, conv_pixels(s) - s->rows); }

INLINE ptrdiff_t conv_panel_size(const struct conv *s, int vectors) {
    return constants_size(&s->epilogue, vectors) +
           (ptrdiff_t)s->segments[0] * s->segments[1] * s->steps * vectors * weight_vector_size(s->widens);
}

INLINE ptrdiff_t conv_segment(const struct conv *s, int y, int x) {
    return y * s->dilations[0] * staged_row(&s->input) + x * s->dilations[1] * staged_pixel(&s->input);
}

/* `marks` are read only where the input is split, and `high` is written only with wide sums. */
INLINE void conv_sums(const struct conv *s, int vectors, const uint8_t *const *inputs, const uint8_t *panel,
                      const uint64_t *marks, struct lookahead *ahead, u32v *sums, u32v *high) {
    const uint8_t *weights = panel + constants_size(&s->epilogue, vectors);
    const int wide = s->epilogue.sums == ACC_I48, count = s->rows * vectors;
    UNROLL for (int i = 0; i < count; i++) {
        sums[i] = channel_constant(&s->epilogue, panel, i % vectors, BIAS);
        if (wide) high[i] = channel_constant(&s->epilogue, panel, i % vectors, BIAS_HIGH);
    }
    ROLLED for (int y = 0; y < s->segments[0]; y++) {
        ROLLED for (int x = 0; x < s->segments[1]; x++) {
            const ptrdiff_t offset = conv_segment(s, y, x);
            if (s->input.excess.plane)
                marks = add_excess(&s->input.excess, s->rows, vectors, sums, inputs, offset, s->steps, weights, marks);
            if (!wide) {
                weights = accumulate(s->input.product, s->widens, s->rows, vectors, sums, inputs, offset, s->steps,
                                     weights, ahead);
                continue;
            }
            ROLLED for (int step = 0; step < s->steps; step += s->chunk) {
                u32v parts[MAX_TILE];
                UNROLL for (int i = 0; i < count; i++)
                    parts[i] = (u32v){0};
                weights = accumulate(DOT2_I16, s->widens, s->rows, vectors, parts, inputs, offset + 4 * step,
                                     min(s->chunk, s->steps - step), weights, ahead);
                UNROLL for (int i = 0; i < count; i++)
                    add_to_wide(&sums[i], &high[i], parts[i]);
            }
        }
    }
}

/* Where the windows of a tile's pixels begin, if `staged` starts at output row `first_row`. */
INLINE void conv_windows(const struct conv *s, const uint8_t *staged, int first_row, size_t start, const uint8_t **to) {
    const ptrdiff_t down = s->strides[0] * staged_row(&s->input), across = s->strides[1] * staged_pixel(&s->input);
    const size_t x = start % s->out_width;
    const uint8_t *first = staged + (start / s->out_width - first_row) * down + x * across;
    UNROLL for (int row = 0; row < s->rows; row++) {
        size_t wraps = (x + row) / s->out_width;
        if (s->out_width >= s->rows) wraps = s->out_width % s->rows && x + row >= (size_t)s->out_width;
        to[row] = first + row * across + wraps * (down - s->out_width * across);
    }
}

/* The marks of a band's tiles follow its two staged planes. */
INLINE uint64_t *conv_marks(const struct conv *s, const struct job *job, int tile_in_band) {
    return (uint64_t *)(job->workspace + 2 * (ptrdiff_t)s->input.excess.plane) +
           (ptrdiff_t)tile_in_band * s->segments[0] * s->segments[1] * ceil_div(s->steps, STEPS_PER_MARK);
}

INLINE void conv_mark(const struct conv *s, struct range tiles, const uint8_t *staged, int first_row, uint64_t *marks) {
    ROLLED for (int tile = tiles.begin; tile < tiles.end; tile++) {
        const uint8_t *inputs[MAX_MR];
        conv_windows(s, staged, first_row, (size_t)conv_tile_start(s, tile), inputs);
        ROLLED for (int y = 0; y < s->segments[0]; y++) {
            ROLLED for (int x = 0; x < s->segments[1]; x++)
                marks = mark_excess(&s->input.excess, s->rows, inputs, conv_segment(s, y, x), s->steps, marks);
        }
    }
}

/* One panel over a band of tiles. `first` is the panel's first output. */
INLINE void conv_panel(const struct conv *s, const struct job *job, int columns, struct range tiles,
                       const uint8_t *staged, int first_row, const uint8_t *panel, ptrdiff_t first) {
    const ptrdiff_t size = size_of(s->epilogue.output.type), pitch = s->groups * s->filters * size;
    const uint8_t *residual = job->tensors[1] + first * size;
    uint8_t *output = job->tensors[1 + s->epilogue.residual] + first * size;
    struct lookahead ahead = {(uintptr_t)panel + (uintptr_t)conv_panel_size(s, s->vectors), s->pace};
    ROLLED for (int tile = tiles.begin; tile < tiles.end; tile++) {
        const size_t start = (size_t)conv_tile_start(s, tile);
        const uint8_t *inputs[MAX_MR], *added[MAX_MR];
        uint8_t *to[MAX_MR];
        conv_windows(s, staged, first_row, start, inputs);
        UNROLL for (int row = 0; row < s->rows; row++) {
            added[row] = residual + start * pitch + row * pitch;
            to[row] = output + start * pitch + row * pitch;
        }
        u32v sums[MAX_TILE], high[MAX_TILE];
        const uint64_t *marks = s->input.excess.plane ? conv_marks(s, job, tile - tiles.begin) : NULL;
        conv_sums(s, ceil_div(columns, LANES), inputs, panel, marks, &ahead, sums, high);
        store_sums(&s->epilogue, panel, sums, high, s->rows, columns, added, to);
    }
}

INLINE void conv(const struct conv *s, const struct job *job) {
    const int per_image = ceil_div(conv_pixels(s), s->rows), width = s->vectors * LANES;
    const int whole = s->filters / width, rest = s->filters % width;
    const ptrdiff_t group_size = whole * conv_panel_size(s, s->vectors) + conv_panel_size(s, ceil_div(rest, LANES));
    const struct range all = share_of(job, !s->splits_panels, s->batch * per_image),
                       panels = share_of(job, s->splits_panels, whole + (rest > 0));
    for (int next = all.begin; next < all.end;) {
        const int image = next / per_image, first = next % per_image,
                  count = min(s->band, min(per_image - first, all.end - next));
        const int first_row = conv_tile_start(s, first) / s->out_width;
        const int last_row = (conv_tile_start(s, first + count - 1) + s->rows - 1) / s->out_width;
        const int staged_rows = conv_rows_read(s, last_row - first_row + 1);
        const struct range tiles = {first, first + count};
        ROLLED for (int group = 0; group < s->groups; group++) {
            const uint8_t *staged = stage_rows(&s->input, job->tensors[0], image, group, first_row * s->strides[0],
                                               staged_rows, job->workspace);
            if (s->input.excess.plane) conv_mark(s, tiles, staged, first_row, conv_marks(s, job, 0));
            ROLLED for (int index = panels.begin; index < panels.end; index++) {
                const uint8_t *panel = job->weights + group * group_size + index * conv_panel_size(s, s->vectors);
                const ptrdiff_t output =
                    ((ptrdiff_t)image * conv_pixels(s) * s->groups + group) * s->filters + index * width;
                if (!rest || (whole && index < whole))
                    conv_panel(s, job, width, tiles, staged, first_row, panel, output);
                else conv_panel(s, job, rest, tiles, staged, first_row, panel, output);
            }
        }
        next += count;
    }
}

#endif
