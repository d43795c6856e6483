/* Operands that may be live tensors or constants. `tuned/operands.py` places them. */
#ifndef OFFRAMP_OPERANDS_H
#define OFFRAMP_OPERANDS_H

#include "elements.h"
#include "launch.h"

struct operand {
    int tensor; /* -1 for the weights */
    int offset; /* in elements */
    struct encoding encoding;
};

INLINE uint8_t *element_at(const struct operand *x, const struct job *job, ptrdiff_t index) {
    uint8_t *base = x->tensor < 0 ? (uint8_t *)job->weights : job->tensors[x->tensor];
    return base + (x->offset + index) * size_of(x->encoding.type);
}

/* A batch of matrices, each anywhere in an operand, so that broadcasts, slices and transposes cost nothing. */
struct matrices {
    struct operand operand;
    int starts; /* where the weights list the first element of each matrix */
    int row_stride, column_stride;
};

INLINE uint8_t *matrix_at(const struct matrices *x, const struct job *job, int matrix, int row, int column) {
    const ptrdiff_t start = ((const int32_t *)(job->weights + x->starts))[matrix];
    return element_at(&x->operand, job, start + (ptrdiff_t)row * x->row_stride + (ptrdiff_t)column * x->column_stride);
}

#endif
