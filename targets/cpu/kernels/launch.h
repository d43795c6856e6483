/* Turns a kernel and its constant shape into an `ofr_routine`. */
#ifndef OFFRAMP_LAUNCH_H
#define OFFRAMP_LAUNCH_H

#include "routine.h"
#include "vector.h"

/* One thread's part of a layer: items [begin, end), in whatever unit the kernel counts. */
struct job {
    uint8_t *const *tensors;
    const uint8_t *weights;
    int begin, end;
    uint8_t *workspace;
    struct ofr_context *context; /* for its `error` */
};

struct range {
    int begin, end;
};

/* The job's part of an axis of `count` if the threads split that axis, and otherwise all of it. */
INLINE struct range share_of(const struct job *job, int is_split, int count) {
    return is_split ? (struct range){job->begin, job->end} : (struct range){0, count};
}

#define DEFINE_KERNEL(kernel, items, threaded)                                                                         \
    static __attribute__((noinline)) void KERNEL(task)(const void *closure, int begin, int end, void *workspace) {     \
        const struct job *whole = closure;                                                                             \
        kernel(&KERNEL(shape), &(struct job){whole->tensors, whole->weights, begin, end, workspace, whole->context});  \
    }                                                                                                                  \
    void KERNEL(run)(struct ofr_context * context, void *const *tensors, const uint8_t *weights, uint8_t *scratch) {   \
        const struct job whole = {(uint8_t *const *)tensors, weights, 0, items, context->workspace, context};          \
        if (threaded) context->parallel(context, KERNEL(task), &whole, items);                                         \
        else KERNEL(task)(&whole, 0, items, context->workspace);                                                       \
    }

#endif
