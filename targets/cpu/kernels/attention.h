/* Attention, a band of queries at a time: scores, softmax and the blend of values, each rounded as on its own.
 * Only one band's scores ever exist, and they stay in the cache. */
#ifndef OFFRAMP_ATTENTION_H
#define OFFRAMP_ATTENTION_H

#include "matmul.h"
#include "softmax.h"

struct attention {
    struct multiplication score, blend;
    struct softmax_row softmax;
    struct matrices result;
    int queries, band;
    /* Where each buffer starts in the workspace. */
    int keys, values, packed_queries, scores, powers, probabilities, packed_probabilities;
    int scores_pitch;
};

INLINE void pack_panels(const struct multiplication *s, const struct job *job, int matrix, uint8_t *panels) {
    ROLLED for (int panel = 0; panel < matmul_panels(s); panel++)
        WITH_PANEL(s->n, s->nv, panel,
                   pack_panel(s, job, matrix, first, columns, panels + (ptrdiff_t)panel * s->panel_size));
}

INLINE void multiply_panels(const struct multiplication *s, const uint8_t *rows, int count, const uint8_t *panels,
                            uint8_t *output, ptrdiff_t pitch) {
    ROLLED for (int panel = 0; panel < matmul_panels(s); panel++)
        WITH_PANEL(s->n, s->nv, panel,
                   matmul_panel(s, rows, count, panels + (ptrdiff_t)panel * s->panel_size, columns,
                                output + first * size_of(s->output.type), pitch));
}

INLINE void attend(const struct attention *s, const struct job *job, int head, int first) {
    uint8_t *const space = job->workspace, *const scores = space + s->scores;
    const ptrdiff_t pitch = s->blend.left.matrices.row_stride * size_of(s->softmax.output.type);
    const uint8_t *queries = pack_rows(&s->score, job, head, first, s->band, space + s->packed_queries);
    multiply_panels(&s->score, queries, s->band, space + s->keys, scores, s->scores_pitch);
    ROLLED for (int row = 0; row < s->band; row += SOFTMAX_ROWS) {
        const struct softmax_rows rows = {
            .matrix = head,
            .first = first + row,
            .count = min(SOFTMAX_ROWS, s->band - row),
            .input = scores + (ptrdiff_t)row * s->scores_pitch,
            .output = space + s->probabilities + row * pitch,
            .input_pitch = s->scores_pitch,
            .output_pitch = pitch,
        };
        softmax_rows(&s->softmax, job, rows, (f32v *)(space + s->powers));
    }
    ROLLED for (ptrdiff_t row = 0; row < (s->blend.row_size ? s->band : 0); row++)
        pack_row(&s->blend, space + s->probabilities + row * pitch,
                 space + s->packed_probabilities + row * s->blend.row_size);
    multiply_panels(&s->blend, space + (s->blend.row_size ? s->packed_probabilities : s->probabilities), s->band,
                    space + s->values, matrix_at(&s->result, job, head, first, 0),
                    s->result.row_stride * size_of(s->blend.output.type));
}

/* Items are the bands of each head. A head's last band steps back to stay whole. */
INLINE void attention(const struct attention *s, const struct job *job) {
    const int bands = ceil_div(s->queries, s->band);
    for (int item = job->begin; item < job->end; item++) {
        const int head = item / bands, band = item % bands;
        if (item == job->begin || band == 0) {
            pack_panels(&s->score, job, head, job->workspace + s->keys);
            pack_panels(&s->blend, job, head, job->workspace + s->values);
        }
        attend(s, job, head, min(band * s->band, s->queries - s->band));
    }
}

#endif
