/* Input packing: copies rows of a map into the workspace, padded and in the form that a product takes, so that every
 * tap of every window lies at a constant offset and no im2col is needed. */
#ifndef OFFRAMP_PACKING_H
#define OFFRAMP_PACKING_H

#include "gemm.h"
#include "launch.h"

#define MAX_PIECES 8 /* as many as tuned/views.py reads through */

/* Some channels of each pixel of the input, where they lie in another tensor. All but `tensor` count elements. */
struct piece {
    int tensor, offset, pitch, channels;
};

struct packing {
    enum product product;
    enum element type;
    int height, width, channels;       /* of the input */
    int top, left;                     /* padding */
    int packed_width, packed_channels; /* with the padding; of one group */
    uint32_t offset;                   /* a word of what is added to codes, to move them to the product's range */
    int lowest;                        /* of packed bytes, which may be below the product's range, and wrap */
    uint32_t padding;                  /* a word of packed zero points */
    int in_place;                      /* the input is already in this form */
    int piece_count;                   /* if set, the input was never stored: it is these side by side */
    struct piece pieces[MAX_PIECES];
};

INLINE ptrdiff_t packed_pixel(const struct packing *s) { return s->packed_channels * operand_size(s->product); }
INLINE ptrdiff_t packed_row(const struct packing *s) { return s->packed_width * packed_pixel(s); }

/* Writes whole vectors, so it may write too far. That is safe: rows are packed left to right, and the workspace has
 * slack. */
INLINE void pack_input_padding(const struct packing *s, uint8_t *to, ptrdiff_t bytes) {
    ROLLED for (ptrdiff_t at = 0; at < bytes; at += VECTOR_BYTES)
        store_vector(to + at, (u32v){0} + s->padding);
}

INLINE u32v load_input(const struct packing *s, const uint8_t *from, ptrdiff_t at, int count) {
    from += at * size_of(s->type);
    u32v x = {0};
    if (s->product == DOT2_I16) x = load_halves(s->type, from, count);
    else copy_bytes(&x, from, (size_t)(count * size_of(s->type)));
    return (u32v)((u8v)x + (u8v)((u32v){0} + s->offset));
}

INLINE void pack_input_vector(const struct packing *s, uint8_t *to, const uint8_t *from, ptrdiff_t at, int count) {
    store_vector(to + at * operand_size(s->product), load_input(s, from, at, count));
}

INLINE void pack_input_run(const struct packing *s, uint8_t *to, const uint8_t *from, ptrdiff_t count) {
    const int whole = VECTOR_BYTES / (int)operand_size(s->product);
    if (count < whole) {
        pack_input_vector(s, to, from, 0, (int)count);
        return;
    }
    ptrdiff_t at = 0;
    ROLLED for (; at < count - 4 * whole; at += 4 * whole) {
        u32v loaded[4];
        UNROLL for (int i = 0; i < 4; i++)
            loaded[i] = load_input(s, from, at + i * whole, whole);
        UNROLL for (int i = 0; i < 4; i++)
            store_vector(to + at * operand_size(s->product) + i * VECTOR_BYTES, loaded[i]);
    }
    ROLLED for (; at < count - whole; at += whole)
        pack_input_vector(s, to, from, at, whole);
    pack_input_vector(s, to, from, count - whole, whole);
}

/* `pixel` counts through all the images. */
INLINE const uint8_t *piece_at(const struct packing *s, const struct job *job, int index, ptrdiff_t pixel) {
    const struct piece *piece = &s->pieces[index];
    return job->tensors[piece->tensor] + (piece->offset + pixel * piece->pitch) * size_of(s->type);
}

INLINE void pack_pieces(const struct packing *s, const struct job *job, ptrdiff_t pixel, uint8_t *to) {
    UNROLL for (int i = 0; i < s->piece_count; i++) {
        pack_input_run(s, to, piece_at(s, job, i, pixel), s->pieces[i].channels);
        to += s->pieces[i].channels * operand_size(s->product);
    }
}

/* Packs `count` rows of the padded map from row `first`, and returns where they are. */
INLINE const uint8_t *pack_input_rows(const struct packing *s, const struct job *job, int image, int group, int first,
                                      int count, uint8_t *workspace) {
    const ptrdiff_t pixel = s->channels * size_of(s->type), row = s->width * pixel;
    const int right = s->packed_width - s->left - s->width;
    const int whole_pixels = s->packed_channels == s->channels && !s->piece_count;
    const uint8_t *input =
        job->tensors[0] + (ptrdiff_t)image * s->height * row + group * s->packed_channels * size_of(s->type);
    if (s->in_place) return input + first * row;
    if (s->packed_width == 1 && whole_pixels && s->top == 0 && first + count <= s->height) {
        pack_input_run(s, workspace, input + first * row, (ptrdiff_t)count * s->channels);
        return workspace;
    }
    ROLLED for (int i = 0; i < count; i++) {
        const int y = first + i - s->top;
        uint8_t *to = workspace + i * packed_row(s);
        if (y < 0 || y >= s->height) {
            pack_input_padding(s, to, packed_row(s));
            continue;
        }
        pack_input_padding(s, to, s->left * packed_pixel(s));
        to += s->left * packed_pixel(s);
        if (whole_pixels) {
            pack_input_run(s, to, input + y * row, (ptrdiff_t)s->width * s->channels);
        } else {
            ROLLED for (int x = 0; x < s->width; x++) {
                if (s->piece_count)
                    pack_pieces(s, job, ((ptrdiff_t)image * s->height + y) * s->width + x, to + x * packed_pixel(s));
                else pack_input_run(s, to + x * packed_pixel(s), input + y * row + x * pixel, s->packed_channels);
            }
        }
        pack_input_padding(s, to + s->width * packed_pixel(s), right * packed_pixel(s));
    }
    return workspace;
}

#endif
