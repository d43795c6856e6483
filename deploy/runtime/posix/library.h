/* What a bundle's library exports for Offramp's own runners and for TVM, beside the public API. */
#ifndef OFFRAMP_LIBRARY_H
#define OFFRAMP_LIBRARY_H

#include "core/program.h"

/* The version of these functions and of core/program.h. A loader takes every version up to its own. Version 1 has no
 * `ofr_abi_version`. Versions 1 and 2 have one entry, and their functions ignore that argument. */
#define OFR_ABI_VERSION 3

struct offramp_bundle {
    int abi_version;
    const struct ofr_program *program;
};

/* Defines the function that OFFRAMP_DECLARE_BUNDLE declares. */
#define OFR_EXPORT_BUNDLE(name)                                                                                        \
    OFFRAMP_DECLARE_BUNDLE(name) {                                                                                     \
        static const offramp_bundle bundle = {OFR_ABI_VERSION, &ofr_table};                                            \
        return &bundle;                                                                                                \
    }

/* Exports a node of the first entry under TVM's calling convention. It goes by its number, because Clang takes
 * quadratic time over the addresses of a long table's items. */
int ofr_call_from_tvm(int index, void *const *arguments, int count);
#define OFR_EXPORT_NODE(function, index)                                                                               \
    OFFRAMP_API int function(void *const *arguments, int *type_codes, int count) {                                     \
        return ofr_call_from_tvm(index, arguments, count);                                                             \
    }

struct ofr_source_file {
    const char *name; /* relative to the model's folder */
    uint64_t bytes;
    unsigned crc;
};

/* The model that a bundle was compiled from, for the adapters that stand in for it. A library may lack this. */
struct ofr_source {
    const char *format; /* "ONNX" or "TFLite" */
    int file_count;
    const struct ofr_source_file *files; /* the model, and then its external data */
    /* For TFLite: see adapters/litert.c. */
    int subgraph, subgraph_count;
    const uint32_t *wirings;
    int anchor_tensor, anchor_is_name;
    size_t anchor_offset;
    const int *port_tensors; /* the subgraph's tensor for each port, or -1 */
};

OFFRAMP_API extern const struct ofr_source ofr_source;

struct ofr_span {
    double start_ms, ms;
};
typedef void ofr_tap_function(void *user, int node, int layer, void *const *outputs);

/* `buffers` holds the inputs and then the outputs, which are not checked. */
OFFRAMP_API int ofr_abi_version(void);
OFFRAMP_API int ofr_run(offramp_model *model, void *const *buffers, int entry);

/* The same for objects, such as NumPy's arrays, that each hold their buffer's address `field` bytes in. */
OFFRAMP_API int ofr_run_objects(offramp_model *model, const char *const *objects, int entry, int field);
OFFRAMP_API int ofr_decode(offramp_model *model, void *const *buffers, int tokens);
/* `buffers` holds the inputs, and null for those that are not held. */
OFFRAMP_API int ofr_hold(offramp_model *model, void *const *buffers);
/* Fills a span for each node, followed by one for each of its layers. */
OFFRAMP_API int ofr_profile(offramp_model *model, void *const *buffers, struct ofr_span *spans, int entry);
OFFRAMP_API int ofr_tap(offramp_model *model, void *const *buffers, ofr_tap_function *tap, void *user, int entry);
/* Queues a request, waiting while too many are pending. Each job is passed to `ofr_wait` once, which frees it. */
OFFRAMP_API offramp_job *ofr_submit(offramp_model *model, void *const *buffers, int entry);
OFFRAMP_API int ofr_wait(offramp_job *job);
/* For an adapter that replaces `parallel`, to run on the threads of its host. */
OFFRAMP_API struct ofr_context *ofr_context_of(offramp_model *model);
/* Finishes pending work and releases everything but the handle, so that calls racing with it fail cleanly. */
OFFRAMP_API void ofr_shut_down(offramp_model *model);

#endif
