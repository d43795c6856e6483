/* What the loops printed from tensor expressions need. */
#ifndef OFFRAMP_EXPRESSION_H
#define OFFRAMP_EXPRESSION_H

#include "routine.h"
#include "scalar.h"

#ifdef __clang__
/* A loop that cannot be vectorized is still right. */
#pragma clang diagnostic ignored "-Wpass-failed"
/* This would let Clang reorder a float reduction, so it is never put on a loop that carries one. */
#define OFR_VECTORIZE _Pragma("clang loop vectorize(enable) interleave_count(1)")
#define OFR_UNROLL _Pragma("clang loop unroll(full)")
/* Clang unrolls a short inner loop first, and would then vectorize the outer one with gathers and scatters. */
#define OFR_AROUND_VECTORS _Pragma("clang loop vectorize(disable)")
#else
#define OFR_AROUND_VECTORS
#define OFR_VECTORIZE
#define OFR_UNROLL
#endif

OFR_SCALAR void ofr_report(const struct ofr_frame *frame, int failed, const char *message) {
    if (failed) frame->context->error = message;
}

OFR_SCALAR void ofr_share(const struct ofr_frame *frame, ofr_task task, int64_t count) {
    if (count > 0) frame->context->parallel(frame->context, task, frame, (int)count);
}

#endif
