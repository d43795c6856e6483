/* From a region of a camera's frame to a picture of the model's size, a row at a time.
 *
 * Only the four pixels around each result are read, and colours are converted after they are blended. So the work
 * follows the size of the result, whatever the size of the frame. A tap says which pixels those are. An upright region
 * has the same taps in every row, and finds them once; a turned one finds them for each row. That row crosses many of
 * the frame's, so a turned region is done one narrow strip at a time. */
#ifndef OFFRAMP_RESAMPLE_FRAME_H
#define OFFRAMP_RESAMPLE_FRAME_H

#include "launch.h"

#define MARGIN 4          /* pixels */
#define STRIP_COLUMNS 128 /* whole vectors of bytes, on every target */
#define ROWS_FETCHED_AHEAD 12

struct frame_component {
    int plane, offset, step, x_shift, y_shift;
    int taps;         /* the component whose taps serve this one too */
    int second_word;  /* where to load the bytes of two pixels that the first word leaves out */
    int reads_halves; /* a whole word could pass the end of the frame */
};

struct resample_frame {
    int frame_height, frame_width;
    int height, width, padded_width; /* the last is rounded up to a vector of bytes */
    int channels, planar, fill, weight_bits, component_count;
    struct frame_component components[3];
    float colours[3][4];
};

/* The second and third tensors. */
struct frame_placing {
    struct {
        float across, down, start;
    } x, y;
    float left, top, right, bottom;
};

struct frame_plane {
    int32_t offset, stride;
};

/* The workspace holds a `frame_taps` for each vector of columns, and then a row of bytes for each channel. */
struct frame_taps {
    i32v shown;
    struct {
        i32v offsets;
        f32v across;
        i32v down; /* in both halves of each lane */
    } of[3];
};

struct axis_taps {
    i32v first, weight; /* of the second */
};

/* A position that is `inside` is further than MARGIN from both ends, and needs no clamp. */
INLINE struct axis_taps taps_along(const struct resample_frame *s, f32v position, int extent, int shift, int inside) {
    int bits = s->weight_bits, whole = 1 << bits, last_first = max((extent >> shift) - 2, 0);
    f32v scaled = multiply_add(position, splat(whole), splat(-whole / 2));
    if (!inside) scaled = vmin(choose(scaled > 0, scaled, splat(0)), splat((extent - 1) * whole));
    i32v steps = round_to_int(scaled), first = steps >> (bits + shift), weight = steps & (whole - 1);
    if (shift) weight &= steps << (31 - bits) >> 31;
    i32v is_last = inside ? (i32v){0} : first > last_first; /* true is -1 */
    return (struct axis_taps){first + is_last, weight + (is_last & whole)};
}

INLINE int rows_of_component(const struct resample_frame *s, int c) {
    return s->frame_height >> s->components[c].y_shift;
}

/* For a turned region the offsets lead to the upper row's pixel, and for an upright one only along a row. */
INLINE void find_frame_taps(const struct resample_frame *s, const struct frame_placing *p,
                            const struct frame_plane *planes, int row, struct range columns, int is_turned, int inside,
                            struct frame_taps *taps) {
    f32v lanes;
    UNROLL for (int lane = 0; lane < LANES; lane++)
        lanes[lane] = lane;
    float x_start = p->x.down * row + p->x.start, y_start = p->y.down * row + p->y.start;
    ROLLED for (int at = columns.begin; at < columns.end; at += LANES) {
        f32v column = lanes + (float)at, x = p->x.across * column + x_start, y = p->y.across * column + y_start;
        struct frame_taps *found = taps + at / LANES;
        found->shown = (column >= p->left) & (column < p->right);
        if (!inside) found->shown &= (x >= 0) & (x <= (float)s->frame_width);
        if (!inside && is_turned) found->shown &= (y >= 0) & (y <= (float)s->frame_height);
        UNROLL for (int c = 0; c < s->component_count; c++) {
            const struct frame_component *one = &s->components[c];
            if (one->taps != c) continue;
            struct axis_taps across = taps_along(s, x, s->frame_width, one->x_shift, inside);
            found->of[c].offsets = across.first * one->step;
            found->of[c].across = to_float((u32v)across.weight) * (1.0f / (1 << s->weight_bits));
            if (!is_turned) continue;
            struct axis_taps down = taps_along(s, y, s->frame_height, one->y_shift, inside);
            found->of[c].offsets += down.first * planes[one->plane].stride;
            found->of[c].down = down.weight | down.weight << 16;
        }
    }
}

struct frame_rows {
    const uint8_t *upper, *lower;
    u16v down;
    ptrdiff_t ahead; /* bytes, to about where a later row of the result will read */
};

/* Byte `index` from each lane's offset, blended between two rows. The compiler shares the loads of its neighbours. */
INLINE f32v blended_byte(const struct resample_frame *s, const struct frame_component *one, struct frame_rows rows,
                         const int32_t *offsets, int index) {
    int skip = index < 4 ? 0 : one->second_word;
    u32v upper = {0}, lower = {0};
    UNROLL for (int lane = 0; lane < LANES; lane++) {
        uint32_t above = 0, below = 0;
        copy_bytes(&above, rows.upper + skip + offsets[lane], one->reads_halves ? 2 : 4);
        copy_bytes(&below, rows.lower + skip + offsets[lane], one->reads_halves ? 2 : 4);
        upper[lane] = above, lower[lane] = below;
    }
    index -= skip;
    u16v above = index % 2 ? (u16v)upper >> 8 : (u16v)upper & 255,
         below = index % 2 ? (u16v)lower >> 8 : (u16v)lower & 255;
    u32v pair = (u32v)(above * ((uint16_t)(1 << s->weight_bits) - rows.down) + below * rows.down);
    return to_float(index < 2 ? pair & 0xFFFF : pair >> 16);
}

/* The components are still multiplied by what the weights of two rows add up to. */
INLINE i32v mix_frame_channel(const struct resample_frame *s, int channel, const f32v components[3], i32v shown) {
    const float *colour = s->colours[channel];
    f32v sum = splat(colour[s->component_count]);
    UNROLL for (int c = 0; c < s->component_count; c++) {
        if (colour[c]) sum += components[c] * (colour[c] / (1 << s->weight_bits));
    }
    return round_to_int(choose(shown, sum, splat(s->fill)));
}

/* How many pixels a position moves in ROWS_FETCHED_AHEAD rows. Any placing keeps it small. */
INLINE int pixels_ahead(float per_row) {
    return __builtin_fabsf(per_row) < 64 ? (int)(per_row * ROWS_FETCHED_AHEAD) : 0;
}

/* Leaves each channel of those columns in `sampled`. */
INLINE void sample_frame_row(const struct resample_frame *s, const struct job *job, const struct frame_placing *p,
                             int row, struct range columns, int is_turned, const struct frame_taps *taps,
                             uint8_t *sampled) {
    const float y = p->y.down * row + p->y.start;
    struct frame_rows rows[3];
    UNROLL for (int c = 0; c < s->component_count; c++) {
        const struct frame_component *one = &s->components[c];
        struct frame_plane plane = ((const struct frame_plane *)job->tensors[2])[one->plane];
        struct axis_taps down = taps_along(s, splat(y), s->frame_height, one->y_shift, 0);
        const uint8_t *upper = job->tensors[0] + plane.offset + (is_turned ? 0 : down.first[0] * plane.stride);
        const uint8_t *lower = rows_of_component(s, c) > 1 ? upper + plane.stride : upper;
        const ptrdiff_t ahead = (pixels_ahead(p->x.down) >> one->x_shift) * one->step +
                                (ptrdiff_t)(pixels_ahead(p->y.down) >> one->y_shift) * plane.stride;
        rows[c] = (struct frame_rows){upper, lower, (u16v)(down.weight | down.weight << 16), ahead};
    }
    ROLLED for (int x = columns.begin; x < columns.end; x += VECTOR_BYTES) {
        i32v mixed[3][4];
        ROLLED for (int v = 0; v < 4; v++) {
            const struct frame_taps *found = taps + x / LANES + v;
            f32v components[3];
            UNROLL for (int c = 0; c < s->component_count; c++) {
                const struct frame_component *one = &s->components[c];
                const int32_t *offsets = (const int32_t *)&found->of[one->taps].offsets;
                struct frame_rows pair = rows[one->taps];
                if (is_turned) pair.down = (u16v)found->of[one->taps].down;
                /* No CPU foresees a slanting walk. A cache line serves several rows, so the lanes take turns. */
                if (is_turned && one->taps == c) {
                    const ptrdiff_t ahead = pair.ahead + offsets[row & (LANES - 1)];
                    __builtin_prefetch((const void *)((uintptr_t)pair.upper + ahead));
                    __builtin_prefetch((const void *)((uintptr_t)pair.lower + ahead));
                }
                f32v left = blended_byte(s, one, pair, offsets, one->offset);
                f32v right = blended_byte(s, one, pair, offsets, one->offset + one->step);
                components[c] = multiply_add(right - left, found->of[one->taps].across, left);
            }
            UNROLL for (int c = 0; c < s->channels; c++)
                mixed[c][v] = mix_frame_channel(s, c, components, found->shown);
        }
        UNROLL for (int c = 0; c < s->channels; c++) {
            u32v bytes = pack_bytes(mixed[c][0], mixed[c][1], mixed[c][2], mixed[c][3], 0);
            store_vector(sampled + c * s->padded_width + x, bytes);
        }
    }
}

INLINE void store_frame_row(const struct resample_frame *s, const uint8_t *restrict sampled, struct range columns,
                            uint8_t *restrict row) {
    size_t channel_step = s->planar ? (size_t)s->height * s->width : 1, column_step = s->planar ? 1 : s->channels;
    for (int x = columns.begin; x < min(columns.end, s->width); x++) {
        UNROLL for (int c = 0; c < s->channels; c++)
            row[c * channel_step + x * column_step] = sampled[c * s->padded_width + x];
    }
}

/* The whole vectors of bytes that hold the covered columns. Any placing keeps them inside a row. */
INLINE struct range covered_columns(const struct resample_frame *s, const struct frame_placing *p) {
    int left = p->left > 0 ? (p->left < s->width ? p->left : s->width) : 0;
    int right = p->right > 0 ? (p->right < s->width - 1 ? p->right + 1 : s->width) : 0;
    return (struct range){left / VECTOR_BYTES * VECTOR_BYTES, ceil_div(right, VECTOR_BYTES) * VECTOR_BYTES};
}

INLINE int is_inside(const struct resample_frame *s, const struct frame_placing *p, int row, int column) {
    float x = p->x.across * column + (p->x.down * row + p->x.start),
          y = p->y.across * column + (p->y.down * row + p->y.start);
    return x > MARGIN && x < s->frame_width - MARGIN && y > MARGIN && y < s->frame_height - MARGIN;
}

INLINE void resample_strip(const struct resample_frame *s, const struct job *job, struct range strip, int is_turned) {
    const struct frame_placing p = *(const struct frame_placing *)job->tensors[1];
    const struct frame_plane *planes = (const struct frame_plane *)job->tensors[2];
    struct frame_taps *taps = (struct frame_taps *)job->workspace;
    uint8_t *sampled = (uint8_t *)(taps + s->padded_width / LANES);
    const struct range covered = covered_columns(s, &p),
                       columns = {max(strip.begin, covered.begin), min(strip.end, covered.end)};
    const int pictures = s->planar ? s->channels : 1, row_bytes = s->width * s->channels / pictures;
    __builtin_memset(sampled, s->fill, s->channels * s->padded_width);
    if (!is_turned) find_frame_taps(s, &p, planes, 0, columns, 0, 0, taps);
    for (int row = job->begin; row < job->end; row++) {
        uint8_t *out = job->tensors[3] + (size_t)row * row_bytes;
        float y = p.y.down * row + p.y.start;
        if (!(row >= p.top && row < p.bottom && (is_turned || (y >= 0 && y <= s->frame_height)))) {
            for (int c = 0; c < pictures && strip.begin == 0; c++)
                __builtin_memset(out + (size_t)c * s->height * row_bytes, s->fill, row_bytes);
            continue;
        }
        if (is_turned && is_inside(s, &p, row, columns.begin) && is_inside(s, &p, row, columns.end))
            find_frame_taps(s, &p, planes, row, columns, 1, 1, taps);
        else if (is_turned) find_frame_taps(s, &p, planes, row, columns, 1, 0, taps);
        sample_frame_row(s, job, &p, row, columns, is_turned, taps, sampled);
        store_frame_row(s, sampled, strip, out);
    }
}

INLINE void resample_frame(const struct resample_frame *s, const struct job *job) {
    const struct frame_placing *p = (const struct frame_placing *)job->tensors[1];
    if (p->x.down == 0 && p->y.across == 0) return resample_strip(s, job, (struct range){0, s->padded_width}, 0);
    for (int first = 0; first < s->width; first += STRIP_COLUMNS)
        resample_strip(s, job, (struct range){first, first + STRIP_COLUMNS}, 1);
}

#endif
