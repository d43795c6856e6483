/* A routine's arguments as one value, which generated code hands to its tasks and helpers. */
#ifndef OFFRAMP_FRAME_H
#define OFFRAMP_FRAME_H

#include "routine.h"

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
