/* Depthwise convolution in 32-bit lanes, a block of channels at a time. depthwise_dot.h is faster where it applies.
 *
 * Each input row is widened to 32-bit lanes once, into a ring of padded rows that stays in the first-level cache.
 * Sums of 8-bit products stay below 2^24, so they are computed exactly by the float multiply-add units.
 * A float convolution that feeds the layer may compute those rows instead, so that its large result is never stored. */
#ifndef OFFRAMP_DEPTHWISE_H
#define OFFRAMP_DEPTHWISE_H

#include "conv.h"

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

/* Row `y` of the source's result. `packed` is where the source's packed rows would start if they were all there. */
INLINE void depthwise_compute_row(const struct depthwise *s, const uint8_t *packed, const uint8_t *panel, int y,
                                  u32v *ring) {
    const struct conv *source = s->source;
    const ptrdiff_t across = source->strides[1] * packed_pixel(&source->input);
    ROLLED for (int x = 0; x < s->width; x += source->mr) {
        const ptrdiff_t start = min(x, s->width - source->mr);
        const uint8_t *first = packed + y * source->strides[0] * packed_row(&source->input) + start * across,
                      *inputs[MAX_MR];
        ptrdiff_t places[MAX_MR];
        u32v sums[MAX_TILE];
        UNROLL for (int row = 0; row < source->mr; row++) {
            inputs[row] = first + row * across;
            places[row] = row * s->nv * LANES;
        }
        conv_sums(source, s->nv, inputs, panel, NULL, NULL, sums, NULL);
        const struct sink sink = {.output = (uint8_t *)(ring + start * s->nv)};
        store_tile(&source->epilogue, panel, sums, NULL, source->mr, s->nv * LANES, sink, places);
    }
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
        depthwise_compute_row(s, input, panel, y, to);
        return;
    }
    input += (ptrdiff_t)y * s->width * s->channels * size;
    ROLLED for (int x = 0; x < s->width; x++, input += s->channels * size, to += s->nv) {
        UNROLL for (int vector = 0; vector < s->nv; vector++) {
            const u32v lanes =
                load_lanes(s->type, input + vector * LANES * size, lanes_of(vector, depthwise_columns(s))) +
                (uint32_t)s->flip;
            to[vector] = s->epilogue.accumulator == ACC_I24 ? (u32v)to_float(lanes) : lanes;
        }
    }
}

INLINE void depthwise_tile(const struct depthwise *s, const u32v *ring, int first_slot, int start,
                           const uint8_t *constants, struct sink sink) {
    const int count = s->pixels * s->nv, wide = s->epilogue.accumulator == ACC_I48;
    const u32v *weights = (const u32v *)(constants + constants_size(&s->epilogue, s->nv));
    u32v sums[MAX_TILE], high[MAX_TILE];
    load_bias(constants, BIAS, s->pixels, s->nv, sums);
    UNROLL for (int i = 0; i < (wide ? count : 0); i++)
        sums[i] = (u32v){0};
    int slot = first_slot;
    ROLLED for (int y = 0; y < s->kernel[0]; y++, weights += s->kernel[1] * s->nv) {
        const u32v *row = ring + ((ptrdiff_t)slot * s->ring_width + start * s->strides[1]) * s->nv;
        /* In the order of the input columns, so that each is loaded once and then dropped. */
        UNROLL for (int vector = 0; vector < s->nv; vector++) {
            UNROLL for (int tap = 0; tap < s->pixels * s->kernel[1]; tap++) {
                const int pixel = tap / s->kernel[1], x = tap % s->kernel[1];
                const u32v value = row[(pixel * s->strides[1] + x * s->dilations[1]) * s->nv + vector],
                           weight = weights[x * s->nv + vector];
                u32v *sum = &sums[pixel * s->nv + vector];
                *sum = depthwise_in_floats(s) ? (u32v)multiply_add((f32v)value, (f32v)weight, (f32v)*sum)
                                              : *sum + multiply_halves(value, weight);
            }
        }
        slot += s->dilations[0];
        if (slot >= depthwise_span(s)) slot -= depthwise_span(s);
    }
    UNROLL for (int i = 0; i < (wide ? count : 0); i++) {
        const u32v part = sums[i];
        sums[i] = channel_constant(constants, s->nv, i % s->nv, BIAS);
        high[i] = channel_constant(constants, s->nv, i % s->nv, BIAS_HIGH);
        add_to_wide(&sums[i], &high[i], part);
    }
    ptrdiff_t places[MAX_MR];
    UNROLL for (int pixel = 0; pixel < s->pixels; pixel++)
        places[pixel] = ((ptrdiff_t)start + pixel) * s->channels;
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
        ROLLED for (int x = 0; x < s->out_width; x += s->pixels)
            depthwise_tile(s, ring, top % span, min(x, s->out_width - s->pixels), constants, sink);
    }
}

/* Where row 0 of what a band reads would be: the input's, or the source's packed input's. */
INLINE const uint8_t *depthwise_input(const struct depthwise *s, const struct job *job, int image, struct range rows) {
    const struct conv *source = s->source;
    if (!source) return job->tensors[0] + (ptrdiff_t)image * s->height * s->width * s->channels * size_of(s->type);
    const int first = max(rows.begin * s->strides[0] - s->top, 0);
    const int end = min((rows.end - 1) * s->strides[0] - s->top + depthwise_span(s), s->height);
    const int top = first * source->strides[0], count = end > first ? conv_rows_read(source, end - first) : 0;
    return pack_input_rows(&source->input, job->tensors[0], image, 0, top, count,
                           job->workspace + s->source_workspace) -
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
