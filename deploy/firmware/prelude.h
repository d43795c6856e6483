/* What a library's one translation unit starts with: the compiler's settings, and the types of its own tables. */
#ifndef OFFRAMP_FIRMWARE_PRELUDE_H
#define OFFRAMP_FIRMWARE_PRELUDE_H

#if !defined(__ARM_FEATURE_DSP) || !defined(__ARM_FP)
#error "this needs the DSP extension and an FPU: name the core with -mcpu, and use -mfloat-abi=hard or softfp"
#endif
#ifdef __FAST_MATH__
#error "-ffast-math would change the model's results"
#endif

/* Results depend on these, so they do not wait for a project's flags. */
#ifdef __clang__
#pragma STDC FP_CONTRACT OFF
#else
#pragma GCC optimize("O2", "fp-contract=off", "no-strict-aliasing")
#endif
#pragma GCC diagnostic ignored "-Wmissing-braces"
#pragma GCC diagnostic ignored "-Wunused-function"
#pragma GCC diagnostic ignored "-Wunused-parameter"

/* So that several libraries link together. */
#define OFR_INTERNAL static

#include "core/program.h"

/* With Helium, Clang 22 folds a power of two into a conversion between integers and floats, and can encode the wrong
 * power. So it must not see the floats on either side of a vector's conversion, nor make vectors of its own: give it
 * -fno-vectorize and -fno-slp-vectorize too. */
#if defined(__clang__) && defined(__ARM_FEATURE_MVE)
typedef float ofr_floats __attribute__((vector_size(16)));

static inline __attribute__((always_inline)) void ofr_hide(void *floats) { __asm__("" : "+w"(*(ofr_floats *)floats)); }

#define OFR_HIDDEN(vector)                                                                                             \
    ({                                                                                                                 \
        __typeof__((vector) + 0) hidden = (vector);                                                                    \
        if (_Generic(hidden, ofr_floats: 1, default: 0)) ofr_hide(&hidden);                                            \
        hidden;                                                                                                        \
    })
#define __builtin_convertvector(vector, type) OFR_HIDDEN(__builtin_convertvector(OFR_HIDDEN(vector), type))
#endif

struct ofr_placed_step {
    struct ofr_node node;
    size_t scratch; /* in the arena; the workspace follows it */
};

struct ofr_placed_port {
    size_t offset, bytes;
    const void *initial; /* null unless it is an input with a default */
};

#endif
