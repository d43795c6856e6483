/* The table that describes one compiled model to the runtime. The bundle writer generates it, as table.c. */
#ifndef OFFRAMP_PROGRAM_H
#define OFFRAMP_PROGRAM_H

#include "offramp.h"
#include "routine.h"

/* The version of everything named ofr_* that a library exports, this file's structs and routine.h's included. Loaders
 * take every version up to their own, and runners that are already on boards check none. So a new version may only add
 * functions, and fields at the end of `ofr_program`. Version 1 has no `ofr_abi_version`. */
#define OFR_ABI_VERSION 2

enum ofr_device { OFR_CPU, OFR_ACCELERATOR, OFR_DEVICES };

/* One step of a routine. */
struct ofr_layer {
    const char *name, *op;
    int output_count;
    const offramp_tensor *outputs;
};

struct ofr_node {
    const char *name;
    const char *source_names; /* what error messages call it */
    ofr_routine *routine;
    enum ofr_device device;
    int input_count, output_count;
    const int *operands; /* buffer numbers: the inputs, then the outputs */
    /* An accelerator node's weights are in `ofr_program.weights`, and a CPU node's in the params file. */
    size_t weights_offset, weight_bytes;
    size_t scratch_bytes;
    /* A node waits for those that write what it reads, and for those that use the memory that it overwrites. */
    int predecessor_count, successor_count;
    const int *successors;
    int layer_count;
    const struct ofr_layer *layers;
};

struct ofr_state {
    size_t bytes;
    size_t offset;         /* in each of an instance's two copies of the state */
    size_t initial_offset; /* in the params file */
};

/* An output that is padded along `axis`, or -1 if it is not. The output numbered `output` holds its valid length. */
struct ofr_length {
    int axis, output;
};

/* What an input or output is to the bundle's task. A list of these ends with a null name. */
struct ofr_role {
    const char *name;
    int index;
};

/* Buffers are numbered: inputs, outputs, current state, next state, and then the arena's. */
struct ofr_program {
    const char *stamp; /* OFR_STAMP_PREFIX and the build id */
    const char *target, *features;
    int input_count, output_count, state_count, arena_count, node_count, most_operands;
    const offramp_tensor *ports; /* the inputs, then the outputs */
    const struct ofr_state *states;
    const size_t *arena_offsets;
    const struct ofr_node *nodes;
    const uint8_t *weights;
    size_t arena_bytes, state_bytes, scratch_bytes, workspace_bytes;
    /* Since version 2. */
    const void *const *defaults;      /* for each input; null unless it is optional */
    const struct ofr_length *lengths; /* for each output */
    int overflow;                     /* the output that says whether a bound was reached, or -1 */
    int label_count;
    const char *const *labels;
    const struct ofr_role *task_inputs, *task_outputs;
    const offramp_frame_format *frame;
};

struct offramp_bundle {
    int abi_version;
    const struct ofr_program *program;
};

OFFRAMP_API extern const struct ofr_program ofr_program;

/* What Offramp's own runners use beside the public API. `buffers` holds the inputs and then the outputs, unchecked. */

struct ofr_span {
    double start_ms, ms;
};
typedef void ofr_tap_function(void *user, int node, int layer, void *const *outputs);

OFFRAMP_API int ofr_abi_version(void);
OFFRAMP_API int ofr_run(offramp_model *model, void *const *buffers);
/* Fills a span for each node, followed by one for each of its layers. */
OFFRAMP_API int ofr_profile(offramp_model *model, void *const *buffers, struct ofr_span *spans);
OFFRAMP_API int ofr_tap(offramp_model *model, void *const *buffers, ofr_tap_function *tap, void *user);
/* Queues a request, waiting while too many are pending. Each job is passed to `ofr_wait` once, which frees it. */
OFFRAMP_API offramp_job *ofr_submit(offramp_model *model, void *const *buffers);
OFFRAMP_API int ofr_wait(offramp_job *job);
/* Finishes pending work and releases everything but the handle, so that calls racing with it fail cleanly. */
OFFRAMP_API void ofr_shut_down(offramp_model *model);

/* Exports a node under TVM's calling convention. Passing its address instead would take Clang quadratic time. */
int ofr_call_from_tvm(int index, void *const *arguments, int count);
#define OFR_EXPORT_NODE(function, index)                                                                               \
    OFFRAMP_API int function(void *const *arguments, int *type_codes, int count) {                                     \
        (void)type_codes;                                                                                              \
        return ofr_call_from_tvm(index, arguments, count);                                                             \
    }

/* Defines the function that OFFRAMP_DECLARE_BUNDLE declares. */
#define OFR_EXPORT_BUNDLE(name)                                                                                        \
    OFFRAMP_DECLARE_BUNDLE(name) {                                                                                     \
        static const offramp_bundle bundle = {OFR_ABI_VERSION, &ofr_program};                                          \
        return &bundle;                                                                                                \
    }

#define OFR_EMBED(symbol, file)                                                                                        \
    __asm__(".pushsection .rodata\n.balign 64\n" #symbol ":\n.incbin \"" file "\"\n.byte 0\n.popsection\n");           \
    extern const uint8_t symbol[] __attribute__((visibility("hidden")))

#endif
