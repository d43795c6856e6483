/* The contract between generated code and whatever runs it. */
#ifndef OFFRAMP_ROUTINE_H
#define OFFRAMP_ROUTINE_H

#include <stddef.h>
#include <stdint.h>

/* Weights, scratch and workspaces start on this boundary. Tensors are aligned only to their element size. */
#define OFR_ALIGNMENT 64

/* A library that is one translation unit defines this as `static`, so that several can be linked together. */
#ifndef OFR_INTERNAL
#define OFR_INTERNAL
#endif

/* Does items [begin, end) of a parallel loop. `workspace` is the task's own until it returns. */
typedef void (*ofr_task)(const void *closure, int begin, int end, void *workspace);

struct ofr_context {
    /* Covers [0, count) in contiguous pieces, and waits. One thread may do several: none may wait for another. */
    void (*parallel)(struct ofr_context *context, ofr_task task, const void *closure, int count);
    /* The workspace of the thread that runs the routine, for work too small to share. */
    void *workspace;
    /* Called after each step with that step's outputs. Null unless someone is profiling or comparing. */
    void (*step_done)(struct ofr_context *context, int step, void *const *outputs);
    /* Generated code that meets bad data points this at a static message, stays inside its buffers, and returns. */
    const char *volatile error;
};

#define OFR_INDEX_MESSAGE "an index is out of range for the tensor that it addresses"
#define OFR_NAN_MESSAGE "NaN reached an integer layer, which has no code for it"

/* `parallel` for a context with one thread. */
static inline void ofr_run_serially(struct ofr_context *context, ofr_task task, const void *closure, int count) {
    if (count > 0) task(closure, 0, count, context->workspace);
}

/* `tensors` holds the inputs and then the outputs. Nothing is read or written outside them, and none overlap,
 * but for the state of rows_in_place.h. */
typedef void ofr_routine(struct ofr_context *context, void *const *tensors, const uint8_t *weights, uint8_t *scratch);

/* A routine's arguments as one value, which generated code hands to its tasks and helpers. */
struct ofr_frame {
    struct ofr_context *context;
    void *const *tensors;
    const uint8_t *weights;
    uint8_t *scratch;
};

#define OFR_DEFINE_ROUTINE(name)                                                                                       \
    void name(struct ofr_context *context, void *const *tensors, const uint8_t *weights, uint8_t *scratch)
#define OFR_FRAME                                                                                                      \
    const struct ofr_frame *frame = &(struct ofr_frame) { context, tensors, weights, scratch }

#endif
