#ifndef OFFRAMP_TENSOR_H
#define OFFRAMP_TENSOR_H

#include <stdbool.h>

#include "offramp.h"

#define OFR_DTYPES (OFFRAMP_BOOL + 1)

struct ofr_dtype {
    const char *name;
    char kind; /* as NumPy spells it */
    size_t bytes;
};

extern const struct ofr_dtype ofr_dtypes[OFR_DTYPES];

/* By its dtype and shape. SIZE_MAX if that is more than memory can hold. */
size_t ofr_bytes_of(const offramp_tensor *tensor);
bool ofr_same_shape(const offramp_tensor *a, const offramp_tensor *b);

/* For a run that has failed. If that was for a NaN, adds to the last error which of the inputs holds one. Returns -1.
 */
int ofr_blame_input(const offramp_tensor *inputs, void *const *buffers, int count);

struct ofr_text {
    char text[256];
};

/* Such as "(1, 3, 224, 224)" and "(5,)". */
struct ofr_text ofr_shape_text(const offramp_tensor *tensor);

#endif
