/* Depthwise convolution in 32-bit lanes, a block of channels at a time. depthwise_dot.h is faster where it applies.
 *
 * Each input row is widened to 32-bit lanes once, into a ring of padded rows that stays in the first-level cache.
 * Sums of 8-bit products stay below 2^24, so they are computed exactly by the float multiply-add units.
 * A float convolution that feeds the layer may compute those rows instead, so that its large result is never stored. */
#ifndef OFFRAMP_DEPTHWISE_H
#define OFFRAMP_DEPTHWISE_H

#include "conv.h"

#define WIDENED_AT_ONCE 4 /* pixels */
#define MAX_TAPS_HELD 7
#define MAX_VALUES 64 /* vectors of input, in one row of a tile */

struct depthwise {
    enum element type;
    int flip, padding; /* added to each code; the zero point with that added */
    struct epilogue epilogue;
    int batch, height, width, channels, out_height, out_width;
    int kernel[2], strides[2], dilations[2], top, left;
    int ring_width;
    int pixels, nv; /* of a tile */
    int band;       /* output rows that go through every block before the next ones */
    int splits_blocks;
    int by_columns;                       /* see depthwise_add_columns */
    const struct conv *source;            /* its panels are this layer's blocks */
    int source_weights, source_workspace; /* offsets */
};

INLINE int depthwise_in_floats(const struct depthwise *s) {
    return s->epilogue.accumulator == ACC_F32 || s->epilogue.accumulator == ACC_I24;
}
INLINE int depthwise_columns(const struct depthwise *s) { return min(s->channels, s->nv * LANES); }
INLINE int depthwise_span(const struct depthwise *s) { return (s->kernel[0] - 1) * s->dilations[0] + 1; }

INLINE u32v depthwise_padding(const struct depthwise *s) {
    return depthwise_in_floats(s) ? (u32v)splat((float)s->padding) : (u32v){0} + (uint32_t)s->padding;
}

/* `mr` pixels of the source's result, whose windows start at `first`. */
INLINE void depthwise_source_tile(const struct depthwise *s, int mr, const uint8_t *first, const uint8_t *panel,
                                  u32v *ring) {
    const struct conv *source = s->source;
    const uint8_t *inputs[MAX_MR];
    ptrdiff_t places[MAX_MR];
    u32v sums[MAX_TILE];
    UNROLL for (int row = 0; row < mr; row++) {
        inputs[row] = first + row * source->strides[1] * packed_pixel(&source->input);
        places[row] = row * s->nv * LANES;
    }
    conv_sums(source, mr, s->nv * LANES, inputs, panel, NULL, NULL, NULL, sums, NULL);
    store_tile(&source->epilogue, panel, sums, NULL, mr, s->nv * LANES, (struct sink){(uint8_t *)ring}, places);
}

/* Row `y` of the source's result. `packed` is where the source's packed rows would start if they were all there. */
INLINE void depthwise_source_row(const struct depthwise *s, const uint8_t *packed, const uint8_t *panel, int y,
                                 u32v *ring) {
    const int mr = s->source->mr;
    const ptrdiff_t across = s->source->strides[1] * packed_pixel(&s->source->input);
    packed += y * s->source->strides[0] * packed_row(&s->source->input);
    ROLLED for (int tile = 0; tile < s->width / mr; tile++, packed += mr * across, ring += mr * s->nv)
        depthwise_source_tile(s, mr, packed, panel, ring);
    if (s->width % mr) depthwise_source_tile(s, s->width % mr, packed, panel, ring);
}

/* Widens `count` pixels of a block's channels. */
INLINE void depthwise_widen(const struct depthwise *s, const uint8_t *input, int count, u32v *to) {
    u32v lanes[WIDENED_AT_ONCE * MAX_NV];
    UNROLL for (int i = 0; i < count * s->nv; i++) {
        const uint8_t *from = input + ((ptrdiff_t)(i / s->nv) * s->channels + i % s->nv * LANES) * size_of(s->type);
        lanes[i] = load_lanes(s->type, from, lanes_of(i % s->nv, depthwise_columns(s))) + (uint32_t)s->flip;
    }
    UNROLL for (int i = 0; i < count * s->nv; i++)
        to[i] = s->epilogue.accumulator == ACC_I24 ? (u32v)to_float(lanes[i]) : lanes[i];
}

/* Row `y` of the input, or padding, into the middle of a ring row. */
INLINE void depthwise_pack_row(const struct depthwise *s, const uint8_t *input, const uint8_t *panel, int y, u32v *to) {
    const ptrdiff_t size = size_of(s->type);
    to += s->left * s->nv;
    if (y < 0 || y >= s->height) {
        ROLLED for (int i = 0; i < s->width * s->nv; i++)
            to[i] = depthwise_padding(s);
        return;
    }
    if (s->source) {
        depthwise_source_row(s, input, panel, y, to);
        return;
    }
    input += (ptrdiff_t)y * s->width * s->channels * size;
    ROLLED for (int left = s->width / WIDENED_AT_ONCE; left != 0; left--) {
        depthwise_widen(s, input, WIDENED_AT_ONCE, to);
        input += WIDENED_AT_ONCE * size * s->channels;
        to += WIDENED_AT_ONCE * s->nv;
    }
    depthwise_widen(s, input, s->width % WIDENED_AT_ONCE, to);
}

INLINE u32v depthwise_product(const struct depthwise *s, u32v value, u32v weight, u32v sum) {
    return depthwise_in_floats(s) ? (u32v)multiply_add((f32v)value, (f32v)weight, (f32v)sum)
                                  : sum + multiply_halves(value, weight);
}

/* The inputs that neighbouring windows share need not be kept: each is loaded once, and meets every tap that reads it.
 * This takes `by_columns` vectors of channels from `first` on, or with split loads all. */
INLINE void depthwise_add_columns(const struct depthwise *s, int first, const u32v *row, const u32v *weights,
                                  u32v *sums) {
    const int together = s->by_columns, width = s->kernel[1],
              columns = (s->pixels - 1) * s->strides[1] + (width - 1) * s->dilations[1] + 1;
    u32v taps[MAX_TAPS_HELD][MAX_NV], values[MAX_VALUES];
    struct stream stream = {(const uint8_t *)row, columns * together, 0, values};
    UNROLL for (int i = 0; i < 2 * OFR_SPLITS_LOADS; i++)
        stream_lower(&stream, i), stream_upper(&stream, i);
    UNROLL for (int i = 0; i < width * together; i++)
        taps[i / together][i % together] = weights[i / together * s->nv + first + i % together];
    UNROLL for (int i = 0; i < columns * together; i++) {
        const int column = i / together, v = i % together;
        UNROLL for (int next = 0; next < (v || OFR_SPLITS_LOADS ? 0 : together); next++)
            values[i + next] = row[column * s->nv + first + next];
        UNROLL for (int x = 0; x < width; x++) {
            const int start = column - x * s->dilations[1], pixel = start / s->strides[1],
                      at = pixel * s->nv + first + v;
            if (start >= 0 && start % s->strides[1] == 0 && pixel < s->pixels)
                sums[at] = in_order(depthwise_product(s, values[i], taps[x][v], sums[at]));
            if (OFR_SPLITS_LOADS && x == 0) stream_lower(&stream, i + 2);
            if (OFR_SPLITS_LOADS && x == min(1, width - 1)) stream_upper(&stream, i + 2);
        }
    }
}

/* Adds row `y` of the windows. */
INLINE void depthwise_add_row(const struct depthwise *s, const u32v *ring, int first_slot, int y, const u32v *weights,
                              u32v *sums) {
    int slot = first_slot + y * s->dilations[0];
    if (slot >= depthwise_span(s)) slot -= depthwise_span(s);
    const u32v *row = ring + (ptrdiff_t)slot * s->ring_width * s->nv;
    if (s->by_columns) {
        UNROLL for (int first = 0; first < s->nv; first += s->by_columns)
            depthwise_add_columns(s, first, row, weights + y * s->kernel[1] * s->nv, sums);
        return;
    }
    UNROLL for (int x = 0; x < s->kernel[1]; x++) {
        UNROLL for (int i = 0; i < s->pixels * s->nv; i++) {
            const u32v value = row[(i / s->nv * s->strides[1] + x * s->dilations[1]) * s->nv + i % s->nv];
            const u32v weight = weights[(y * s->kernel[1] + x) * s->nv + i % s->nv];
            sums[i] = depthwise_product(s, value, weight, sums[i]);
        }
    }
    UNROLL for (int i = 0; i < s->pixels * s->nv; i++)
        sums[i] = in_order(sums[i]);
}

INLINE void depthwise_tile(const struct depthwise *s, const u32v *ring, int first_slot, const uint8_t *constants,
                           struct sink sink) {
    const int count = s->pixels * s->nv, wide = s->epilogue.accumulator == ACC_I48;
    const u32v *weights = (const u32v *)(constants + constants_size(&s->epilogue, s->nv));
    u32v sums[MAX_TILE], high[MAX_TILE];
    load_bias(constants, BIAS, s->pixels, s->nv, sums);
    UNROLL for (int i = 0; i < (wide ? count : 0); i++)
        sums[i] = (u32v){0};
    if (s->kernel[0] <= 3) {
        UNROLL for (int y = 0; y < s->kernel[0]; y++)
            depthwise_add_row(s, ring, first_slot, y, weights, sums);
    } else {
        ROLLED for (int y = 0; y < s->kernel[0]; y++)
            depthwise_add_row(s, ring, first_slot, y, weights, sums);
    }
    UNROLL for (int i = 0; i < (wide ? count : 0); i++) {
        const u32v part = sums[i];
        sums[i] = channel_constant(constants, s->nv, i % s->nv, BIAS);
        high[i] = channel_constant(constants, s->nv, i % s->nv, BIAS_HIGH);
        add_to_wide(&sums[i], &high[i], part);
    }
    ptrdiff_t places[MAX_MR];
    UNROLL for (int pixel = 0; pixel < s->pixels; pixel++)
        places[pixel] = (ptrdiff_t)pixel * s->channels;
    store_tile(&s->epilogue, constants, sums, high, s->pixels, depthwise_columns(s), sink, places);
}

/* The last block of channels, like the last tile of a row, steps back to stay whole. */
INLINE void depthwise_block(const struct depthwise *s, const struct job *job, const uint8_t *input, int image,
                            struct range rows, int block) {
    const int channel = min(block * s->nv * LANES, s->channels - depthwise_columns(s)), span = depthwise_span(s);
    const uint8_t *constants = job->weights + block * (constants_size(&s->epilogue, s->nv) +
                                                       s->kernel[0] * s->kernel[1] * s->nv * VECTOR_BYTES);
    const uint8_t *panel =
        s->source ? job->weights + s->source_weights + block * conv_panel_size(s->source, s->nv) : NULL;
    if (!s->source) input += channel * size_of(s->type);
    u32v *ring = (u32v *)job->workspace;
    int packed = 0;
    ROLLED for (int y = rows.begin; y < rows.end; y++) {
        const int top = y * s->strides[0];
        ROLLED for (packed = max(packed, top); packed < top + span; packed++)
            depthwise_pack_row(s, input, panel, packed - s->top,
                               ring + (ptrdiff_t)(packed % span) * s->ring_width * s->nv);
        const struct sink sink =
            sink_at(&s->epilogue, job, ((ptrdiff_t)image * s->out_height + y) * s->out_width * s->channels + channel);
        ROLLED for (ptrdiff_t next = 0; next < s->out_width; next += s->pixels) {
            const ptrdiff_t x = s->out_width % s->pixels ? min((int)next, s->out_width - s->pixels) : next;
            depthwise_tile(s, ring + x * s->strides[1] * s->nv, top % span, constants,
                           sink_after(&s->epilogue, sink, x * s->channels));
        }
    }
}

/* Where row 0 of what a band reads would be: the input's, or the source's packed input's. */
INLINE const uint8_t *depthwise_input(const struct depthwise *s, const struct job *job, int image, struct range rows) {
    const struct conv *source = s->source;
    if (!source) return job->tensors[0] + (ptrdiff_t)image * s->height * s->width * s->channels * size_of(s->type);
    const int first = max(rows.begin * s->strides[0] - s->top, 0);
    const int end = min((rows.end - 1) * s->strides[0] - s->top + depthwise_span(s), s->height);
    const int top = first * source->strides[0], count = end > first ? conv_rows_read(source, end - first) : 0;
    return pack_input_rows(&source->input, job, image, 0, top, count, job->workspace + s->source_workspace) -
           top * packed_row(&source->input);
}

INLINE void depthwise(const struct depthwise *s, const struct job *job) {
    const struct range all = share_of(job, !s->splits_blocks, s->batch * s->out_height);
    const struct range blocks = share_of(job, s->splits_blocks, ceil_div(s->channels, s->nv * LANES));
    ROLLED for (int slot = 0; slot < depthwise_span(s); slot++) {
        u32v *row = (u32v *)job->workspace + (ptrdiff_t)slot * s->ring_width * s->nv;
        ROLLED for (int i = 0; i < s->left * s->nv; i++)
            row[i] = depthwise_padding(s);
        ROLLED for (int i = (s->left + s->width) * s->nv; i < s->ring_width * s->nv; i++)
            row[i] = depthwise_padding(s);
    }
    for (int next = all.begin; next < all.end;) {
        const int first = next % s->out_height, count = min(s->band, min(s->out_height - first, all.end - next));
        const struct range rows = {first, first + count};
        const uint8_t *input = depthwise_input(s, job, next / s->out_height, rows);
        ROLLED for (int block = blocks.begin; block < blocks.end; block++)
            depthwise_block(s, job, input, next / s->out_height, rows, block);
        next += count;
    }
}

#endif
