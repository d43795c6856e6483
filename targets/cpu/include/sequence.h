/* Runs kernels from tables: in order, as a branch or in a loop. Tables compile far sooner than the calls would. */
#ifndef OFFRAMP_SEQUENCE_H
#define OFFRAMP_SEQUENCE_H

#include "routine.h"

#define OFR_RUNNER static __attribute__((noinline, unused))

/* A routine, and where its weights and scratch start among its caller's. */
struct ofr_callee {
    ofr_routine *run;
    size_t weights, scratch;
};

/* It takes the next `inputs + outputs` slots. A step with no routine ends the table. */
struct ofr_step {
    struct ofr_callee callee;
    int inputs, outputs;
};

enum { OFR_IN_SCRATCH = -1, OFR_IN_WEIGHTS = -2 };

/* One of the caller's tensors, or a place in its scratch or weights. */
struct ofr_slot {
    int tensor;
    size_t offset;
    size_t checked_floats; /* how many to search for NaN first, for a kernel that would turn one into a code */
};

/* A value that a loop carries, and the offset in scratch of its second copy, unless the body updates it in place. */
struct ofr_carried {
    size_t bytes, spare;
    int in_place;
};

/* A routine with no weights or scratch may be given a null pointer, to which C forbids adding even zero. */
static inline uint8_t *ofr_offset(const uint8_t *base, size_t offset) { return (uint8_t *)((uintptr_t)base + offset); }

static inline void ofr_copy(void *to, const void *from, size_t bytes) {
    if (bytes) __builtin_memcpy(to, from, bytes);
}

static inline void ofr_call(const struct ofr_frame *frame, const struct ofr_callee *callee, void *const *tensors) {
    callee->run(frame->context, tensors, ofr_offset(frame->weights, callee->weights),
                ofr_offset(frame->scratch, callee->scratch));
}

OFR_RUNNER int ofr_any_nan(const float *x, size_t count) {
    int found = 0;
    for (size_t i = 0; i < count; i++) found |= x[i] != x[i];
    return found;
}

OFR_RUNNER void ofr_run_steps(const struct ofr_frame *frame, const struct ofr_step *steps, const struct ofr_slot *slot,
                              int reports) {
    struct ofr_context *context = frame->context;
    for (const struct ofr_step *step = steps; step->callee.run; step++) {
        void *tensors[step->inputs + step->outputs + 1];
        for (int i = 0; i < step->inputs + step->outputs; i++, slot++) {
            const uint8_t *base = slot->tensor == OFR_IN_SCRATCH ? frame->scratch : frame->weights;
            tensors[i] = slot->tensor < 0 ? ofr_offset(base, slot->offset) : frame->tensors[slot->tensor];
            if (slot->checked_floats && ofr_any_nan(tensors[i], slot->checked_floats)) context->error = OFR_NAN_MESSAGE;
        }
        ofr_call(frame, &step->callee, tensors);
        if (context->error) return;
        if (reports && context->step_done) context->step_done(context, (int)(step - steps), tensors + step->inputs);
    }
}

/* The first tensor is the flag, and the rest are the branches'. */
static inline void ofr_run_if(const struct ofr_frame *frame, const struct ofr_callee branches[2]) {
    ofr_call(frame, &branches[*(const uint8_t *)frame->tensors[0] ? 0 : 1], frame->tensors + 1);
}

/* Trips write to the outputs and to their spares by turns, so nothing is copied between them. */
OFR_RUNNER void ofr_run_while(const struct ofr_frame *frame, const struct ofr_callee bodies[2], int inputs,
                              const struct ofr_carried *carried, int count) {
    void *const *outputs = frame->tensors + inputs;
    void *tensors[inputs + count + 1];
    for (int i = 0; i < inputs; i++) tensors[i] = frame->tensors[i];
    for (int i = 0; i < count; i++) {
        if (!carried[i].in_place) continue;
        ofr_copy(outputs[i], tensors[i], carried[i].bytes);
        tensors[i] = outputs[i];
    }
    for (int to_spares = 0;; to_spares = !to_spares) {
        uint8_t again = 0;
        tensors[inputs] = &again;
        ofr_call(frame, &bodies[0], tensors);
        if (!again || frame->context->error) break;
        for (int i = 0; i < count; i++) {
            const int spare = to_spares && !carried[i].in_place;
            tensors[inputs + i] = spare ? ofr_offset(frame->scratch, carried[i].spare) : outputs[i];
        }
        ofr_call(frame, &bodies[1], tensors);
        if (frame->context->error) break;
        for (int i = 0; i < count; i++) tensors[i] = tensors[inputs + i];
    }
    for (int i = 0; i < count; i++)
        if (tensors[i] != outputs[i]) ofr_copy(outputs[i], tensors[i], carried[i].bytes);
}

#endif
