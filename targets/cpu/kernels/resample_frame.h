/* From a camera's frame to a picture of the model's size, a row at a time.
 *
 * Only the four pixels around each result are read, and colours are converted after they are blended. So the work
 * follows the size of the result, whatever the size of the frame. */
#ifndef OFFRAMP_RESAMPLE_FRAME_H
#define OFFRAMP_RESAMPLE_FRAME_H

#include "launch.h"

enum frame_packing { PACKED_RGB, PACKED_NV12, PACKED_YUYV };

struct resample_frame {
    enum frame_packing packing;
    int frame_height, stride;
    int height, width, channels, planar, fill;
    int top, rows, left, columns; /* the part of the result that the frame covers */
    int padded_columns;           /* rounded up to a vector of bytes */
    int weight_steps;             /* what the weights of two rows add up to */
    float colours[3][4];
};

/* The weights hold four arrays of `padded_columns` words, and then a `frame_row_tap` for each row. */
enum { PIXEL_OFFSETS, PIXEL_WEIGHTS, CHROMA_OFFSETS, CHROMA_WEIGHTS, COLUMN_ARRAYS };

struct frame_row_tap {
    int32_t upper, lower_weight;
};

struct frame_row_pair {
    const uint8_t *upper, *lower;
    u16v upper_weight, lower_weight;
};

/* Four neighbouring bytes in each lane, blended between two rows: bytes 0 and 2 in `even`, and 1 and 3 in `odd`. */
struct blended_bytes {
    u32v even, odd;
};

INLINE struct blended_bytes blend_frame_rows(const struct frame_row_pair *rows, const int32_t *offsets, int skip) {
    u32v upper = {0}, lower = {0};
    UNROLL for (int lane = 0; lane < LANES; lane++) {
        upper[lane] = load_word(rows->upper + skip + offsets[lane]);
        lower[lane] = load_word(rows->lower + skip + offsets[lane]);
    }
    u16v even = ((u16v)upper & 255) * rows->upper_weight + ((u16v)lower & 255) * rows->lower_weight;
    u16v odd = ((u16v)upper >> 8) * rows->upper_weight + ((u16v)lower >> 8) * rows->lower_weight;
    return (struct blended_bytes){(u32v)even, (u32v)odd};
}

INLINE f32v blended_byte(struct blended_bytes bytes, int index) {
    u32v pair = index % 2 ? bytes.odd : bytes.even;
    return to_float(index < 2 ? pair & 0xFFFF : pair >> 16);
}

INLINE f32v blend_frame_columns(f32v left, f32v right, const int32_t *weights) {
    return multiply_add(right - left, (f32v)load_vector(weights), left);
}

/* The three components of LANES results, each times `weight_steps`. `taps` points into the first of the four arrays. */
INLINE void sample_frame_components(const struct resample_frame *s, const struct frame_row_pair *pixels,
                                    const struct frame_row_pair *chroma, const int32_t *taps, f32v components[3]) {
    const int32_t *weights = taps + PIXEL_WEIGHTS * s->padded_columns;
    const int32_t *chroma_offsets = taps + CHROMA_OFFSETS * s->padded_columns;
    const int32_t *chroma_weights = taps + CHROMA_WEIGHTS * s->padded_columns;
    struct blended_bytes first = blend_frame_rows(pixels, taps, 0);
    if (s->packing == PACKED_RGB) {
        struct blended_bytes next =
            blend_frame_rows(pixels, taps, 2); /* ends with the next pixel, and so inside the row */
        UNROLL for (int c = 0; c < 3; c++) {
            components[c] = blend_frame_columns(blended_byte(first, c), blended_byte(next, c + 1), weights);
        }
    } else if (s->packing == PACKED_NV12) { /* Y Y, and in another row U V U V */
        struct blended_bytes uv = blend_frame_rows(chroma, chroma_offsets, 0);
        components[0] = blend_frame_columns(blended_byte(first, 0), blended_byte(first, 1), weights);
        components[1] = blend_frame_columns(blended_byte(uv, 0), blended_byte(uv, 2), chroma_weights);
        components[2] = blend_frame_columns(blended_byte(uv, 1), blended_byte(uv, 3), chroma_weights);
    } else { /* Y U Y V */
        struct blended_bytes left = blend_frame_rows(pixels, chroma_offsets, 0),
                             right = blend_frame_rows(pixels, chroma_offsets, 4);
        components[0] = blend_frame_columns(blended_byte(first, 0), blended_byte(first, 2), weights);
        components[1] = blend_frame_columns(blended_byte(left, 1), blended_byte(right, 1), chroma_weights);
        components[2] = blend_frame_columns(blended_byte(left, 3), blended_byte(right, 3), chroma_weights);
    }
}

INLINE i32v mix_frame_channel(const struct resample_frame *s, int channel, const f32v components[3]) {
    const float *colour = s->colours[channel];
    f32v sum = splat(colour[3]);
    UNROLL for (int c = 0; c < 3; c++) {
        if (colour[c]) sum += components[c] * (colour[c] / s->weight_steps);
    }
    return round_to_int(sum);
}

INLINE struct frame_row_pair pair_of_frame_rows(const struct resample_frame *s, const uint8_t *plane,
                                                struct frame_row_tap tap, int shift) {
    const uint8_t *upper = plane + (size_t)(tap.upper >> shift) * s->stride;
    const uint8_t *lower = plane + (size_t)((tap.upper + 1) >> shift) * s->stride;
    u16v lower_weight = (u16v){0} + (uint16_t)tap.lower_weight;
    return (struct frame_row_pair){upper, lower, (uint16_t)s->weight_steps - lower_weight, lower_weight};
}

/* Leaves each channel of the covered columns in the workspace, `padded_columns` apart. */
INLINE void sample_frame_row(const struct resample_frame *s, const struct job *job, int row) {
    const int32_t *taps = (const int32_t *)job->weights;
    struct frame_row_tap tap = ((const struct frame_row_tap *)(taps + COLUMN_ARRAYS * s->padded_columns))[row];
    const uint8_t *frame = job->tensors[0];
    struct frame_row_pair pixels = pair_of_frame_rows(s, frame, tap, 0), chroma = pixels;
    if (s->packing == PACKED_NV12) chroma = pair_of_frame_rows(s, frame + (size_t)s->frame_height * s->stride, tap, 1);
    ROLLED for (int x = 0; x < s->columns; x += VECTOR_BYTES) {
        i32v mixed[3][4];
        ROLLED for (int v = 0; v < 4; v++) {
            f32v components[3];
            sample_frame_components(s, &pixels, &chroma, taps + x + v * LANES, components);
            UNROLL for (int c = 0; c < s->channels; c++)
                mixed[c][v] = mix_frame_channel(s, c, components);
        }
        UNROLL for (int c = 0; c < s->channels; c++) {
            u32v bytes = pack_bytes(mixed[c][0], mixed[c][1], mixed[c][2], mixed[c][3], 0);
            store_vector(job->workspace + c * s->padded_columns + x, bytes);
        }
    }
}

INLINE void store_frame_row(const struct resample_frame *s, const uint8_t *restrict sampled, uint8_t *restrict row) {
    size_t channel_step = s->planar ? (size_t)s->height * s->width : 1, column_step = s->planar ? 1 : s->channels;
    for (int x = 0; x < s->columns; x++) {
        UNROLL for (int c = 0; c < s->channels; c++) {
            row[c * channel_step + (s->left + x) * column_step] = sampled[c * s->padded_columns + x];
        }
    }
}

/* An item is a covered row, with its share of the rows that are only filled: those a multiple of `rows` away. */
INLINE void resample_frame(const struct resample_frame *s, const struct job *job) {
    int planes = s->planar ? s->channels : 1, row_bytes = s->width * s->channels / planes;
    for (int item = job->begin; item < job->end; item++) {
        for (int y = (s->top + item) % s->rows; y < s->height; y += s->rows) {
            uint8_t *row = job->tensors[1] + (size_t)y * row_bytes;
            int covered = y == s->top + item;
            for (int plane = 0; plane < planes && (!covered || s->columns < s->width); plane++)
                __builtin_memset(row + (size_t)plane * s->height * row_bytes, s->fill, row_bytes);
            if (!covered) continue;
            sample_frame_row(s, job, item);
            store_frame_row(s, job->workspace, row);
        }
    }
}

#endif
