/* A bundle that stands in for its whole source model, inside another runtime. */
#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64

#include <stdlib.h>

#include "adapters/code.c"
#include "posix/error.c"
#include "posix/files.c"
#include "posix/library.h"
#include "posix/system.c"
#include "posix/tensor.c"

#define MOST_AXES 32
#define OTHER_MODEL "it was not compiled from this model; compile this very file, and package it again"

struct hosted {
    char folder[PATH_MAX];
    struct code code;
    const struct ofr_program *program;
    const struct ofr_source *source;
    __typeof__(offramp_run) *run;
    __typeof__(offramp_outputs_for) *outputs_for;
};

/* The last error, as the host's user should see it. */
static const char *refusal(const struct hosted *hosted) {
    static _Thread_local char text[PATH_MAX + 2 * OFR_ERROR_BYTES];
    snprintf(text, sizeof text, "Offramp's bundle %s: %s", hosted->folder, offramp_last_error());
    return text;
}

/* The bundle's library has a last error of its own. */
static int pass_on_error(const struct hosted *hosted) {
    return ofr_fail("%s", SYMBOL(hosted->code, offramp_last_error)());
}

static int load_hosted(struct hosted *hosted, const char *format) {
    struct ofr_seal seal;
    struct ofr_file library;
    if (!*hosted->folder) return ofr_fail("give its folder as the option `bundle`");
    if (ofr_check_code(hosted->folder, &seal) ||
        map_checked(hosted->folder, OFR_LIBRARY_FILE, seal.build_id, seal.library, &library))
        return -1;
    int failure = load_code(&hosted->code, library);
    ofr_unmap_file(&library);
    if (failure) return -1;
    __typeof__(ofr_abi_version) *version = SYMBOL(hosted->code, ofr_abi_version);
    if (!version || version() != OFR_ABI_VERSION)
        return ofr_fail("it comes from another version of Offramp; compile and package it with one");
    hosted->program = SYMBOL(hosted->code, ofr_table);
    hosted->source = SYMBOL(hosted->code, ofr_source);
    hosted->run = SYMBOL(hosted->code, offramp_run);
    hosted->outputs_for = SYMBOL(hosted->code, offramp_outputs_for);
    if (!hosted->source || strcmp(hosted->source->format, format))
        return ofr_fail("it was not compiled from a whole %s file", format);
    if (hosted->program->state_count || hosted->program->frame)
        return ofr_fail("it keeps state or takes camera frames, so it cannot stand in for the model; use offramp.h");
    return 0;
}

static offramp_model *open_hosted(const struct hosted *hosted, int threads) {
    offramp_model *model = SYMBOL(hosted->code, offramp_open)(hosted->folder, threads);
    if (!model) pass_on_error(hosted);
    return model;
}

static void close_hosted(const struct hosted *hosted, offramp_model *model) {
    if (model) SYMBOL(hosted->code, offramp_close)(model);
}

static bool is_source_file(const struct ofr_source_file *expected, struct ofr_file file) {
    return file.bytes == expected->bytes && checksum(file.data, file.bytes) == expected->crc;
}

/* One run. A host's own struct begins with this. */
struct call {
    offramp_tensor *inputs; /* in the bundle's order, with no name for one that the host does not give */
    const int *wanted;      /* for each of the bundle's outputs, the host's number for it, or -1 */
    /* Points `output->data` at the host's buffer, made for that shape. */
    int (*allocate)(struct call *call, int host_number, offramp_tensor *output);
};

/* A host gives no input that the model does not read. Such a one is zeros, in a shape that suits the others. */
static const offramp_tensor *ports_that_suit(const struct ofr_program *program, const offramp_tensor *inputs) {
    for (int entry = 0; entry < program->entry_count; entry++) {
        const offramp_tensor *ports = program->entries[entry].ports;
        int i = 0;
        while (i < program->input_count && (!inputs[i].name || ofr_same_shape(&inputs[i], &ports[i]))) i++;
        if (i == program->input_count) return ports;
    }
    return program->entries->ports;
}

/* Fills `owned` with the buffers that it makes, for those inputs and for any that is not aligned. */
static int complete_inputs(const struct ofr_program *program, offramp_tensor *inputs, void **owned) {
    const offramp_tensor *ports = ports_that_suit(program, inputs);
    for (int i = 0; i < program->input_count; i++) {
        const void *given = inputs[i].name ? inputs[i].data : program->defaults[i];
        if (!inputs[i].name) inputs[i] = ports[i];
        inputs[i].data = (void *)given;
        if (given && (uintptr_t)given % ofr_dtypes[ports[i].dtype].bytes == 0) continue;
        if (!(inputs[i].data = owned[i] = ofr_allocate(inputs[i].bytes))) return -1;
        if (given) memcpy(owned[i], given, inputs[i].bytes);
    }
    return 0;
}

/* Gives the host an output without its padding. */
static int hand_over(struct call *call, int number, offramp_tensor padded, int axis, int64_t length) {
    int64_t shape[padded.rank], blocks = 1;
    offramp_tensor output = padded;
    output.shape = memcpy(shape, padded.shape, sizeof shape);
    shape[axis] = length;
    output.bytes = ofr_bytes_of(&output);
    if (call->allocate(call, number, &output)) return -1;
    for (int outer = 0; outer < axis; outer++) blocks *= shape[outer];
    for (int64_t block = 0; block < blocks && output.bytes; block++)
        memcpy((uint8_t *)output.data + output.bytes / blocks * block,
               (uint8_t *)padded.data + padded.bytes / blocks * block, output.bytes / blocks);
    return 0;
}

/* Outputs go straight to the host's buffers, but for those whose shape is known only after the run. */
static int run_into(const struct hosted *hosted, offramp_model *model, struct call *call, void **owned) {
    const struct ofr_program *program = hosted->program;
    const offramp_tensor *described = hosted->outputs_for(model, call->inputs, program->input_count);
    if (!described) return pass_on_error(hosted);
    offramp_tensor outputs[program->output_count];
    bool any_padded = false;
    for (int i = 0; i < program->output_count; i++) any_padded |= call->wanted[i] >= 0 && program->lengths[i].axis >= 0;
    for (int i = 0; i < program->output_count; i++) {
        outputs[i] = described[i];
        if (call->wanted[i] >= 0 && program->lengths[i].axis < 0) {
            if (call->allocate(call, call->wanted[i], &outputs[i])) return -1;
        } else if (any_padded && !(outputs[i].data = owned[i] = ofr_allocate(outputs[i].bytes))) return -1;
    }
    if (hosted->run(model, call->inputs, program->input_count, outputs, program->output_count))
        return pass_on_error(hosted);
    if (any_padded && program->overflow >= 0 && *(int32_t *)outputs[program->overflow].data)
        return ofr_fail("an output does not fit its bound; compile with a larger --max-length");
    for (int i = 0; i < program->output_count; i++) {
        const struct ofr_length *length = &program->lengths[i];
        if (call->wanted[i] >= 0 && length->axis >= 0 &&
            hand_over(call, call->wanted[i], outputs[i], length->axis, *(int32_t *)outputs[length->output].data))
            return -1;
    }
    return 0;
}

static int run_hosted(const struct hosted *hosted, offramp_model *model, struct call *call) {
    const int inputs = hosted->program->input_count, ports = inputs + hosted->program->output_count;
    void *owned[ports];
    memset(owned, 0, sizeof owned);
    int failure =
        complete_inputs(hosted->program, call->inputs, owned) || run_into(hosted, model, call, owned + inputs);
    for (int i = 0; i < ports; i++) free(owned[i]);
    return failure;
}
