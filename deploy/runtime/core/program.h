/* A compiled model as constant tables: its entries, their routines, and their places in one pool of weights.
 * deploy/formats/table.py generates them. */
#ifndef OFFRAMP_PROGRAM_H
#define OFFRAMP_PROGRAM_H

#include "offramp.h"
#include "routine.h"

enum ofr_device { OFR_CPU, OFR_ACCELERATOR, OFR_DEVICES };

/* Where a node finds a tensor. `at` is the number of a port, and otherwise an offset in bytes.
 *
 * State that is updated in place has one copy. The node that does so has it as its first output, and a journal of the
 * rows that it replaced as its second. */
struct ofr_operand {
    enum { OFR_PORT, OFR_ARENA, OFR_STATE, OFR_NEXT_STATE, OFR_STATE_IN_PLACE } place;
    size_t at;
};

/* One step of a routine. */
struct ofr_layer {
    const char *name, *op;
    int output_count;
    const offramp_tensor *outputs;
};

/* One call of a routine. */
struct ofr_node {
    const char *name;
    const char *source_names; /* what error messages call it */
    ofr_routine *routine;
    enum ofr_device device;
    int input_count, output_count;
    const struct ofr_operand *operands; /* the inputs, then the outputs */
    size_t weights_offset, scratch_bytes;
    int converted_input; /* the one input that it reads, if its outputs keep their place between runs; or -1 */
    /* A node waits for those that write what it reads, and for those that use the memory that it overwrites. */
    int predecessor_count, successor_count;
    const int *successors;
    int layer_count;
    const struct ofr_layer *layers;
};

/* The model at one set of shapes. Entries differ in their ports' shapes, and share the weights, state and arena. */
struct ofr_entry {
    const offramp_tensor *ports; /* the inputs, then the outputs */
    int node_count;
    const struct ofr_node *nodes;      /* in an order that can run */
    int picture_width, picture_height; /* of the upright frame, or else of a task's image input; otherwise 0 */
};

#define OFR_ZEROS SIZE_MAX

struct ofr_state {
    size_t bytes;
    size_t offset;         /* in each of an instance's two copies of the state */
    size_t initial_offset; /* in the weights, or OFR_ZEROS */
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

struct ofr_program {
    const char *stamp; /* OFR_STAMP_PREFIX and the build id */
    const char *target, *features;
    int input_count, output_count, entry_count, state_count;
    const struct ofr_entry *entries;
    const struct ofr_state *states;
    size_t weight_bytes, arena_bytes, state_bytes, scratch_bytes, workspace_bytes;

    const void *const *defaults;      /* for each input; null unless it is optional */
    const struct ofr_length *lengths; /* for each output */
    int overflow;                     /* the output that says whether a bound was reached, or -1 */
    int label_count;
    const char *const *labels;
    const struct ofr_role *task_inputs, *task_outputs;
    const offramp_frame_format *frame;
    int context; /* the tokens that a decoder's cache can hold; 0 for any other model */
};

OFFRAMP_API extern const struct ofr_program ofr_table;

#endif
