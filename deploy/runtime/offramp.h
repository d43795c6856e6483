/* The C API that every bundle's deploy_lib.so exports. Link against the library, or dlopen it. */
#ifndef OFFRAMP_H
#define OFFRAMP_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define OFFRAMP_ABI_VERSION 1
#define OFFRAMP_API __attribute__((visibility("default")))

typedef struct offramp_model offramp_model;

typedef enum {
    OFFRAMP_FLOAT16,
    OFFRAMP_FLOAT32,
    OFFRAMP_FLOAT64,
    OFFRAMP_INT8,
    OFFRAMP_UINT8,
    OFFRAMP_INT16,
    OFFRAMP_UINT16,
    OFFRAMP_INT32,
    OFFRAMP_UINT32,
    OFFRAMP_INT64,
    OFFRAMP_UINT64,
    OFFRAMP_BOOL
} offramp_dtype;

/* A dense, row-major tensor. Copy the model's description of an input or output, and point `data` at your buffer. */
typedef struct {
    const char *name; /* UTF-8, as in the source model */
    offramp_dtype dtype;
    int rank;
    const int64_t *shape;
    size_t bytes;
    float scale; /* real = (code - zero_point) * scale; 0 unless the tensor is quantized */
    int64_t zero_point;
    void *data; /* aligned to the size of an element */
} offramp_tensor;

/* The OFFRAMP_ABI_VERSION that the library was built with. */
OFFRAMP_API int offramp_abi_version(void);

/* Checks this CPU and the files in `folder`, maps the weights and starts `threads` - 1 threads. NULL on failure. */
OFFRAMP_API offramp_model *offramp_open(const char *folder, int threads);

/* Descriptions in the source model's order, with null `data`. NULL past the end. */
OFFRAMP_API int offramp_input_count(const offramp_model *model);
OFFRAMP_API int offramp_output_count(const offramp_model *model);
OFFRAMP_API const offramp_tensor *offramp_input(const offramp_model *model, int index);
OFFRAMP_API const offramp_tensor *offramp_output(const offramp_model *model, int index);

/* Runs directly on the caller's buffers, and returns 0 on success.
 *
 * Inputs are matched by name, in any order. Outputs are in the model's order, and overlap no other buffer.
 * Calls on one model take turns; separate models run concurrently. A model stays usable in a forked child. */
OFFRAMP_API int offramp_run(offramp_model *model, const offramp_tensor *inputs, int input_count,
                            const offramp_tensor *outputs, int output_count);

/* Returns recurrent state to its initial values. 0 on success. */
OFFRAMP_API int offramp_reset(offramp_model *model);

/* Why the calling thread's last failed call failed. */
OFFRAMP_API const char *offramp_last_error(void);

/* Stops the model's threads and frees it. NULL is allowed. */
OFFRAMP_API void offramp_close(offramp_model *model);

#ifdef __cplusplus
}
#endif

#endif
