/* 8-bit direct convolution on a matrix unit, with the packed input, the panels and the store of conv.h.
 *
 * The unit loads rows that lie at one pitch. So it takes the output in strips: a piece of one line, or a few short
 * lines together with the windows that fall between them, whose sums are dropped. A tile is two strips by one panel. */
#ifndef OFFRAMP_MATRIX_CONV_H
#define OFFRAMP_MATRIX_CONV_H

#include "conv.h"

#define ROWS_STORED_TOGETHER 4

struct matrix_conv {
    struct conv conv; /* whose `band` is in strips, and whose `prefetch_distance` is for a block */
    int lines, width; /* of a strip */
    int line_rows;    /* from one line's first row of sums to the next line's */
    int block;        /* steps in one product */
};

INLINE int strips_across(const struct matrix_conv *m) { return ceil_div(m->conv.out_width, m->width); }

/* The last strip in each direction steps back to stay whole. */
INLINE int strip_top(const struct matrix_conv *m, int strip) {
    return min(strip / strips_across(m) * m->lines, m->conv.out_height - m->lines);
}

INLINE int strip_left(const struct matrix_conv *m, int strip) {
    return min(strip % strips_across(m) * m->width, m->conv.out_width - m->width);
}

INLINE void multiply_strips(const struct matrix_conv *m, int nv, const int *strips, const uint8_t *packed,
                            int first_row, const uint8_t *panel, struct prefetch *prefetch) {
    const struct conv *s = &m->conv;
    const ptrdiff_t down = s->strides[0] * packed_row(&s->input), across = s->strides[1] * packed_pixel(&s->input);
    const uint8_t *weights = panel + constants_size(&s->epilogue, nv), *inputs[2];
    UNROLL for (int i = 0; i < 2; i++)
        inputs[i] = packed + (strip_top(m, strips[i]) - first_row) * down + strip_left(m, strips[i]) * across;
    matrix_fill(nv, panel + BIAS * nv * VECTOR_BYTES);
    ROLLED for (int segment = 0; segment < s->segments[0] * s->segments[1]; segment++) {
        ROLLED for (int step = 0; step < s->steps; step += m->block, weights += m->block * nv * VECTOR_BYTES) {
            const ptrdiff_t offset = conv_segment(s, segment / s->segments[1], segment % s->segments[1]) + 4 * step;
            matrix_multiply(s->input.type == INT8, nv, inputs[0] + offset, inputs[1] + offset, across, weights);
            prefetch_lines(prefetch);
        }
    }
}

INLINE void store_strip(const struct matrix_conv *m, int columns, int strip, const u32v *sums, const uint8_t *panel,
                        struct sink sink) {
    const struct conv *s = &m->conv;
    const int nv = ceil_div(columns, LANES), pixels = m->lines * m->width;
    const ptrdiff_t pitch = s->groups * s->filters;
    sink =
        sink_after(&s->epilogue, sink, ((ptrdiff_t)strip_top(m, strip) * s->out_width + strip_left(m, strip)) * pitch);
    UNROLL for (int first = 0; first < pixels; first += ROWS_STORED_TOGETHER) {
        const int count = min(ROWS_STORED_TOGETHER, pixels - first);
        u32v some[2 * ROWS_STORED_TOGETHER];
        ptrdiff_t places[ROWS_STORED_TOGETHER];
        UNROLL for (int i = 0; i < count; i++) {
            const int row = (first + i) / m->width * m->line_rows + (first + i) % m->width;
            places[i] = (first + i) * pitch;
            UNROLL for (int v = 0; v < nv; v++)
                some[i * nv + v] = sums[row * nv + v];
        }
        store_tile(&s->epilogue, panel, some, some, count, columns, sink, places);
    }
}

/* One panel over a band. The vector unit stores each tile while the matrix unit is still at work on the next. */
INLINE void matrix_panel(const struct matrix_conv *m, int columns, struct range band, const uint8_t *packed,
                         int first_row, const uint8_t *panel, struct sink sink) {
    const int nv = ceil_div(columns, LANES);
    struct prefetch prefetch = {(uintptr_t)panel + (uintptr_t)conv_panel_size(&m->conv, m->conv.nv),
                                m->conv.prefetch_distance};
    u32v sums[2 * MATRIX_ROWS * 2];
    ROLLED for (int next = band.begin; next < band.end + 2; next += 2) {
        const int strips[] = {next, min(next + 1, band.end - 1)};
        if (next < band.end) multiply_strips(m, nv, strips, packed, first_row, panel, &prefetch);
        ROLLED for (int strip = max(next - 2, band.begin); strip < min(next, band.end); strip++)
            store_strip(m, columns, strip, sums + (strip - next + 2) * MATRIX_ROWS * nv, panel, sink);
        if (next < band.end) matrix_store(nv, sums);
    }
}

INLINE void matrix_conv(const struct matrix_conv *m, const struct job *job) {
    const struct conv *s = &m->conv;
    const int per_image = ceil_div(s->out_height, m->lines) * strips_across(m);
    const struct range all = share_of(job, !s->splits_panels, s->batch * per_image),
                       panels = share_of(job, s->splits_panels, ceil_div(s->filters, s->nv * LANES));
    matrix_begin((m->lines - 1) * m->line_rows + m->width, m->block);
    for (int next = all.begin; next < all.end;) {
        const int image = next / per_image, first = next % per_image,
                  count = min(s->band, min(per_image - first, all.end - next));
        const int first_row = strip_top(m, first);
        const int packed_rows = conv_rows_read(s, strip_top(m, first + count - 1) + m->lines - first_row);
        const struct range band = {first, first + count};
        ROLLED for (int group = 0; group < s->groups; group++) {
            const uint8_t *packed =
                pack_input_rows(&s->input, job, image, group, first_row * s->strides[0], packed_rows, job->workspace);
            ROLLED for (int index = panels.begin; index < panels.end; index++)
                WITH_PANEL(s->filters, s->nv, index,
                           matrix_panel(m, columns, band, packed, first_row, conv_panel_at(s, job, group, index),
                                        sink_at(&s->epilogue, job, conv_first_output(s, image, group, first))));
        }
        next += count;
    }
    matrix_end();
}

#endif
