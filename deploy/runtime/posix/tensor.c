#include "posix/tensor.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "core/error.h"

const struct ofr_dtype ofr_dtypes[OFR_DTYPES] = {
    [OFFRAMP_FLOAT16] = {"float16", 'f', 2}, [OFFRAMP_FLOAT32] = {"float32", 'f', 4},
    [OFFRAMP_FLOAT64] = {"float64", 'f', 8}, [OFFRAMP_BOOL] = {"bool", 'b', 1},
    [OFFRAMP_INT8] = {"int8", 'i', 1},       [OFFRAMP_UINT8] = {"uint8", 'u', 1},
    [OFFRAMP_INT16] = {"int16", 'i', 2},     [OFFRAMP_UINT16] = {"uint16", 'u', 2},
    [OFFRAMP_INT32] = {"int32", 'i', 4},     [OFFRAMP_UINT32] = {"uint32", 'u', 4},
    [OFFRAMP_INT64] = {"int64", 'i', 8},     [OFFRAMP_UINT64] = {"uint64", 'u', 8},
};

size_t ofr_bytes_of(const offramp_tensor *tensor) {
    size_t bytes = ofr_dtypes[tensor->dtype].bytes;
    for (int axis = 0; axis < tensor->rank; axis++)
        if (__builtin_mul_overflow(bytes, tensor->shape[axis], &bytes)) return SIZE_MAX;
    return bytes;
}

bool ofr_same_shape(const offramp_tensor *a, const offramp_tensor *b) {
    return a->rank == b->rank && (!a->rank || !memcmp(a->shape, b->shape, a->rank * sizeof *a->shape));
}

static bool holds_nan(const offramp_tensor *tensor, const void *data) {
    for (size_t at = 0; data && at < tensor->bytes / ofr_dtypes[tensor->dtype].bytes; at++) {
        if (tensor->dtype == OFFRAMP_FLOAT16 && (((const uint16_t *)data)[at] & 0x7FFF) > 0x7C00) return true;
        if (tensor->dtype == OFFRAMP_FLOAT32 && isnan(((const float *)data)[at])) return true;
        if (tensor->dtype == OFFRAMP_FLOAT64 && isnan(((const double *)data)[at])) return true;
    }
    return false;
}

int ofr_blame_input(const offramp_tensor *inputs, void *const *buffers, int count) {
    if (!strstr(offramp_last_error(), OFR_NAN_MESSAGE)) return -1;
    char cause[OFR_ERROR_BYTES];
    strcpy(cause, offramp_last_error());
    for (int i = 0; i < count; i++)
        if (holds_nan(&inputs[i], buffers[i]))
            return ofr_fail("%s. Input '%s' holds NaN: replace it, or compile with --no-offload", cause,
                            inputs[i].name);
    return ofr_fail("%s. Correct the inputs, or keep the layer in float with --deny", cause);
}

struct ofr_text ofr_shape_text(const offramp_tensor *tensor) {
    struct ofr_text shape = {"("};
    size_t used = 1, room_for_an_axis = sizeof shape.text - 32;
    for (int axis = 0; axis < tensor->rank && used < room_for_an_axis; axis++)
        used += sprintf(shape.text + used, "%s%" PRId64, axis ? ", " : "", tensor->shape[axis]);
    sprintf(shape.text + used, "%s)", tensor->rank == 1 ? "," : "");
    return shape;
}
