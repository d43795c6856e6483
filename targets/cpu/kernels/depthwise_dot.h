/* Depthwise convolution of 8-bit codes, by the same four-way byte products as other convolutions.
 *
 * Packing interleaves four input rows, so that a lane holds four vertical neighbours of one channel. One product then
 * takes up to four taps of a window's column: a 3x3 window needs three, not nine. A strip is the one or two output rows
 * that share the packed rows, each with its weights moved down within the lanes. */
#ifndef OFFRAMP_DEPTHWISE_DOT_H
#define OFFRAMP_DEPTHWISE_DOT_H

#include "epilogue.h"

#define PACKED_ROWS 4
#define MAX_RESIDENT 24 /* vectors of weights that can stay in registers along a strip */

struct depthwise_dot {
    uint32_t flip;    /* a word of sign bits, where the product wants the other signedness */
    uint32_t padding; /* a word of the input's zero points */
    struct epilogue epilogue;
    int batch, height, width, channels, out_height, out_width;
    int kernel[2], strides[2], dilations[2], top, left;
    int strip, pixels, nv; /* of a tile: output rows, output columns, and vectors of channels */
    int groups;            /* of PACKED_ROWS input rows, that a strip reads */
    int parts;             /* 2 where a weight does not fit a byte, and is the sum of two that do */
    int chunk;             /* output columns whose input is packed at once */
    int group_pitch;       /* bytes; the workspace holds the groups, and then a row of padding */
    int resident;          /* whether a block's weights stay in registers */
};

INLINE int dot_columns(const struct depthwise_dot *s) { return min(s->channels, s->nv * LANES); }
INLINE int dot_weight_count(const struct depthwise_dot *s) {
    return s->groups * s->kernel[1] * s->parts * s->strip * s->nv;
}

INLINE int dot_packed_width(const struct depthwise_dot *s) {
    return (s->chunk - 1) * s->strides[1] + (s->kernel[1] - 1) * s->dilations[1] + 1;
}

/* Writes whole vectors, so it may write too far. That is safe: rows are packed left to right, and the workspace has
 * slack. */
INLINE void dot_fill(uint8_t *to, ptrdiff_t bytes, uint32_t word) {
    ROLLED for (ptrdiff_t at = 0; at < bytes; at += VECTOR_BYTES)
        store_vector(to + at, (u32v){0} + word);
}

/* Rows from `used` on meet only zero weights, so any bytes will do for them. */
INLINE void dot_pack_vector(const struct depthwise_dot *s, const uint8_t *const *rows, int used, ptrdiff_t at,
                            int count, uint8_t *to) {
    u32v loaded[PACKED_ROWS] = {0};
    UNROLL for (int i = 0; i < used; i++) {
        copy_bytes(&loaded[i], rows[i] + at, (size_t)count);
        loaded[i] ^= s->flip;
    }
    store_interleaved(to + PACKED_ROWS * at, loaded);
}

/* Packs one group, from input row `top` and column `left`, either of which may lie in the padding. */
INLINE void dot_pack_group(const struct depthwise_dot *s, const uint8_t *image, int top, int left, int group,
                           uint8_t *workspace) {
    const int used = min(PACKED_ROWS, (s->strip - 1) * s->strides[0] + s->kernel[0] - group * PACKED_ROWS);
    const int width = dot_packed_width(s), before = min(max(-left, 0), width);
    const int inside = max(min(s->width - left, width) - before, 0);
    const ptrdiff_t pixel = PACKED_ROWS * s->channels, bytes = (ptrdiff_t)inside * s->channels;
    const uint8_t *rows[PACKED_ROWS];
    UNROLL for (int i = 0; i < used; i++) {
        const int y = top + (group * PACKED_ROWS + i) * s->dilations[0];
        rows[i] = y >= 0 && y < s->height && inside ? image + ((ptrdiff_t)y * s->width + left + before) * s->channels
                                                    : workspace + s->groups * s->group_pitch;
    }
    uint8_t *to = workspace + group * s->group_pitch;
    dot_fill(to, before * pixel, s->padding ^ s->flip);
    to += before * pixel;
    if (bytes >= VECTOR_BYTES) {
        ROLLED for (ptrdiff_t at = 0; at < bytes - VECTOR_BYTES; at += VECTOR_BYTES)
            dot_pack_vector(s, rows, used, at, VECTOR_BYTES, to);
        dot_pack_vector(s, rows, used, bytes - VECTOR_BYTES, VECTOR_BYTES, to);
    } else if (s->channels < VECTOR_BYTES) {
        ROLLED for (ptrdiff_t at = 0; at < bytes; at += s->channels)
            dot_pack_vector(s, rows, used, at, s->channels, to);
    }
    dot_fill(to + inside * pixel, (width - before - inside) * pixel, s->padding ^ s->flip);
}

/* The weights are [group, window column, part, output row, vector]. */
INLINE void dot_tile(const struct depthwise_dot *s, const uint8_t *packed, const uint8_t *constants,
                     const u32v *weights, struct sink sink) {
    const int mr = s->strip * s->pixels;
    u32v sums[MAX_TILE], x[MAX_TILE], w[MAX_TILE];
    ptrdiff_t places[MAX_MR];
    load_bias(constants, BIAS, mr, s->nv, sums);
    UNROLL for (int tap = 0; tap < s->groups * s->kernel[1]; tap++) {
        const uint8_t *group = packed + tap / s->kernel[1] * s->group_pitch;
        const int slides =
            tap % s->kernel[1] && s->strides[1] == s->dilations[1]; /* a pixel gets the next one's column */
        UNROLL for (int i = 0; i < mr * s->nv; i++) {
            const int v = i % s->nv, row = i / s->nv % s->strip, pixel = i / s->nv / s->strip;
            const ptrdiff_t column = pixel * s->strides[1] + tap % s->kernel[1] * s->dilations[1];
            if (row) x[i] = x[i - s->nv];
            else if (slides && pixel + 1 < s->pixels) x[i] = x[i + s->strip * s->nv];
            else x[i] = load_vector(group + PACKED_ROWS * column * s->channels + v * VECTOR_BYTES);
        }
        UNROLL for (int part = 0; part < s->parts; part++) {
            UNROLL for (int i = 0; i < mr * s->nv; i++)
                w[i] = weights[(tap * s->parts + part) * s->strip * s->nv + i % (s->strip * s->nv)];
            dot4_each(sums, x, w, mr * s->nv);
        }
    }
    UNROLL for (int i = 0; i < mr; i++)
        places[i] = ((ptrdiff_t)(i % s->strip) * s->out_width + i / s->strip) * s->channels;
    store_tile(&s->epilogue, constants, sums, sums, mr, dot_columns(s), sink, places);
}

/* One block of channels along a chunk. */
INLINE void dot_block(const struct depthwise_dot *s, const uint8_t *packed, const uint8_t *constants,
                      struct sink sink) {
    const u32v *weights = (const u32v *)(constants + constants_size(&s->epilogue, s->nv));
    u32v resident[MAX_RESIDENT];
    UNROLL for (int i = 0; i < (s->resident ? dot_weight_count(s) : 0); i++)
        resident[i] = weights[i];
    ROLLED for (ptrdiff_t next = 0; next < s->chunk; next += s->pixels) {
        const ptrdiff_t x = s->chunk % s->pixels ? min((int)next, s->chunk - s->pixels) : next;
        dot_tile(s, packed + PACKED_ROWS * x * s->strides[1] * s->channels, constants, s->resident ? resident : weights,
                 sink_after(&s->epilogue, sink, x * s->channels));
    }
}

/* The strip from output row `y`. The last chunk, block and tile each step back to stay whole, and repeat a few outputs.
 */
INLINE void dot_strip(const struct depthwise_dot *s, const struct job *job, ptrdiff_t image, int y) {
    const ptrdiff_t block_size = constants_size(&s->epilogue, s->nv) + dot_weight_count(s) * VECTOR_BYTES;
    const uint8_t *input = job->tensors[0] + image * s->height * s->width * s->channels;
    uint8_t *workspace = job->workspace;
    ROLLED for (int column = 0; column < s->out_width; column += s->chunk) {
        const int x = min(column, s->out_width - s->chunk);
        UNROLL for (int group = 0; group < s->groups; group++)
            dot_pack_group(s, input, y * s->strides[0] - s->top, x * s->strides[1] - s->left, group, workspace);
        const struct sink sink =
            sink_at(&s->epilogue, job, ((image * s->out_height + y) * s->out_width + x) * s->channels);
        const uint8_t *constants = job->weights;
        ROLLED for (int next = 0; next < s->channels; next += dot_columns(s), constants += block_size) {
            const ptrdiff_t channel = min(next, s->channels - dot_columns(s));
            dot_block(s, workspace + PACKED_ROWS * channel, constants, sink_after(&s->epilogue, sink, channel));
        }
    }
}

/* Items are strips, counted back from an image's last row. A row that is left over needs a strip that overlaps the
 * first one, so it belongs to the same item: two threads must not write the same outputs. */
INLINE void depthwise_dot(const struct depthwise_dot *s, const struct job *job) {
    const int per_image = s->out_height / s->strip, left_over = s->out_height % s->strip;
    dot_fill(job->workspace + s->groups * s->group_pitch, (ptrdiff_t)dot_packed_width(s) * s->channels, s->padding);
    ROLLED for (int item = job->begin; item < job->end; item++) {
        const int last = left_over + item % per_image * s->strip;
        ROLLED for (int y = item % per_image ? last : 0; y <= last; y++)
            dot_strip(s, job, item / per_image, y);
    }
}

#endif
