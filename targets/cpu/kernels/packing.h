/* Copies rows of a map into the workspace, padded and in the form that a product takes, so that every tap of every
 * window lies at a constant offset and no im2col is needed. */
#ifndef OFFRAMP_STAGING_H
#define OFFRAMP_STAGING_H

#include "saturation.h"

struct staging {
    enum product product;
    enum element type;
    int height, width, channels;       /* of the input */
    int top, left;                     /* padding */
    int staged_width, staged_channels; /* the latter is one group's */
    uint32_t flip;                     /* a word of sign bits, where the product wants the other signedness */
    uint32_t padding;                  /* a word of staged zero points */
    int in_place;                      /* the input is already in this form */
    struct excess excess;
};

INLINE ptrdiff_t staged_pixel(const struct staging *s) { return s->staged_channels * operand_size(s->product); }
INLINE ptrdiff_t staged_row(const struct staging *s) { return s->staged_width * staged_pixel(s); }

INLINE void store_staged(const struct staging *s, uint8_t *to, u32v x) {
    if (s->excess.plane) store_split(&s->excess, to, x);
    else store_vector(to, x);
}

/* Writes whole vectors, so up to one too many bytes: rows are staged left to right, and the workspace has slack. */
INLINE void stage_padding(const struct staging *s, uint8_t *to, ptrdiff_t bytes) {
    ROLLED for (ptrdiff_t at = 0; at < bytes; at += VECTOR_BYTES)
        store_staged(s, to + at, (u32v){0} + s->padding);
}

INLINE void stage_vector(const struct staging *s, uint8_t *to, const uint8_t *from, ptrdiff_t at, int count) {
    from += at * size_of(s->type);
    u32v x = {0};
    if (s->product == DOT2_I16) x = load_halves(s->type, from, count);
    else copy_bytes(&x, from, (size_t)(count * size_of(s->type)));
    store_staged(s, to + at * operand_size(s->product), x ^ s->flip);
}

INLINE void stage_run(const struct staging *s, uint8_t *to, const uint8_t *from, ptrdiff_t count) {
    const int whole = VECTOR_BYTES / (int)operand_size(s->product);
    if (count < whole) {
        stage_vector(s, to, from, 0, (int)count);
        return;
    }
    ROLLED for (ptrdiff_t at = 0; at < count - whole; at += whole)
        stage_vector(s, to, from, at, whole);
    stage_vector(s, to, from, count - whole, whole);
}

/* Stages `count` rows of the padded map from row `first`, and returns where they are. */
INLINE const uint8_t *stage_rows(const struct staging *s, const uint8_t *input, int image, int group, int first,
                                 int count, uint8_t *workspace) {
    const ptrdiff_t pixel = s->channels * size_of(s->type), row = s->width * pixel;
    const int right = s->staged_width - s->left - s->width;
    input += (ptrdiff_t)image * s->height * row + group * s->staged_channels * size_of(s->type);
    if (s->in_place) return input + first * row;
    if (s->staged_width == 1 && s->staged_channels == s->channels && s->top == 0 && first + count <= s->height) {
        stage_run(s, workspace, input + first * row, (ptrdiff_t)count * s->channels);
        return workspace;
    }
    ROLLED for (int i = 0; i < count; i++) {
        const int y = first + i - s->top;
        uint8_t *to = workspace + i * staged_row(s);
        if (y < 0 || y >= s->height) {
            stage_padding(s, to, staged_row(s));
            continue;
        }
        stage_padding(s, to, s->left * staged_pixel(s));
        to += s->left * staged_pixel(s);
        if (s->staged_channels == s->channels) {
            stage_run(s, to, input + y * row, (ptrdiff_t)s->width * s->channels);
        } else {
            ROLLED for (int x = 0; x < s->width; x++)
                stage_run(s, to + x * staged_pixel(s), input + y * row + x * pixel, s->staged_channels);
        }
        stage_padding(s, to + s->width * staged_pixel(s), right * staged_pixel(s));
    }
    return workspace;
}

#endif
