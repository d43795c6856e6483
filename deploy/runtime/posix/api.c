/* The public calls that check the caller's tensors against the model's. */
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#include "core/error.h"
#include "posix/entries.h"
#include "posix/model.h"
#include "posix/tensor.h"

int offramp_abi_version(void) { return OFFRAMP_ABI_VERSION; }

int ofr_abi_version(void) { return OFR_ABI_VERSION; }

const char *offramp_build_id(const offramp_model *model) {
    if (model) return ofr_program_of(model)->stamp + strlen(OFR_STAMP_PREFIX);
    return ofr_fail("the model is null"), NULL;
}

static offramp_tensor *with_buffers(const offramp_tensor *described, int count) {
    size_t first = ofr_round_up(count * sizeof(offramp_tensor), OFR_ALIGNMENT), bytes = first;
    for (int i = 0; i < count; i++) bytes += ofr_round_up(described[i].bytes, OFR_ALIGNMENT);
    offramp_tensor *outputs = ofr_allocate(bytes);
    if (!outputs) return NULL;
    uint8_t *data = (uint8_t *)outputs + first;
    for (int i = 0; i < count; i++) {
        outputs[i] = described[i];
        outputs[i].data = data;
        data += ofr_round_up(outputs[i].bytes, OFR_ALIGNMENT);
    }
    return outputs;
}

offramp_tensor *offramp_new_outputs(const offramp_model *model) {
    if (!model) return ofr_fail("the model is null"), NULL;
    return with_buffers(offramp_output(model, 0), offramp_output_count(model));
}

static int check_description(const char *role, const offramp_tensor *given, const offramp_tensor *port) {
    if (given->dtype != port->dtype)
        return ofr_fail("%s '%s' has dtype %s, and the model needs %s", role, port->name,
                        (unsigned)given->dtype < OFR_DTYPES ? ofr_dtypes[given->dtype].name : "unknown",
                        ofr_dtypes[port->dtype].name);
    return given->rank > 0 && !given->shape ? ofr_fail("%s '%s' has a null shape", role, port->name) : 0;
}

/* The tensor's dtype and shape have been checked. */
static int check_data(const char *role, const offramp_tensor *given, const char *name) {
    size_t bytes = ofr_bytes_of(given);
    if (given->bytes < bytes)
        return ofr_fail("%s '%s' has %zu bytes, and the model needs %zu", role, name, given->bytes, bytes);
    if (bytes && !given->data) return ofr_fail("%s '%s' has null data", role, name);
    if ((uintptr_t)given->data % ofr_dtypes[given->dtype].bytes)
        return ofr_fail("%s '%s' is not aligned to %zu bytes", role, name, ofr_dtypes[given->dtype].bytes);
    return 0;
}

static int find_named(const offramp_tensor *tensors, int count, const char *name) {
    for (int i = 0; i < count && name; i++)
        if (tensors[i].name && !strcmp(tensors[i].name, name)) return i;
    return -1;
}

static int refuse_name(const struct ofr_program *program, const char *name) {
    char known[OFR_ERROR_BYTES / 2] = "";
    size_t used = 0;
    for (int i = 0; i < program->input_count && used < sizeof known; i++)
        used += snprintf(known + used, sizeof known - used, "%s'%s'", i ? ", " : "", program->entries->ports[i].name);
    return ofr_fail("the model has no input '%s'; its inputs are %s", name ? name : "", known);
}

/* Puts the inputs in the model's order, with defaults for those left out. Returns the entry that takes them. */
static int order_inputs(const offramp_model *model, const offramp_tensor *inputs, int count, bool exact,
                        offramp_tensor *ordered) {
    if (!model) return ofr_fail("the model is null");
    const struct ofr_program *program = ofr_program_of(model);
    const offramp_tensor *ports = program->entries->ports;
    if (!inputs) count = 0;
    for (int i = 0; i < count; i++) {
        if (find_named(ports, program->input_count, inputs[i].name) < 0) return refuse_name(program, inputs[i].name);
        if (find_named(inputs, i, inputs[i].name) >= 0) return ofr_fail("input '%s' is given twice", inputs[i].name);
    }
    for (int i = 0; i < program->input_count; i++) {
        int given = find_named(inputs, count, ports[i].name);
        if (given >= 0 && (inputs[given].data || !program->defaults[i])) {
            ordered[i] = inputs[given];
            if (check_description("input", &ordered[i], &ports[i])) return -1;
        } else if (program->defaults[i]) {
            ordered[i] = ports[i];
            ordered[i].data = (void *)program->defaults[i];
        } else return ofr_fail("input '%s' is missing", ports[i].name);
    }
    return ofr_choose_entry(program, ordered, exact);
}

const offramp_tensor *offramp_outputs_for(const offramp_model *model, const offramp_tensor *inputs, int input_count) {
    offramp_tensor ordered[offramp_input_count(model) + 1];
    int entry = order_inputs(model, inputs, input_count, false, ordered);
    return entry < 0 ? NULL : ofr_program_of(model)->entries[entry].ports + offramp_input_count(model);
}

offramp_tensor *offramp_new_outputs_for(const offramp_model *model, const offramp_tensor *inputs, int input_count) {
    const offramp_tensor *described = offramp_outputs_for(model, inputs, input_count);
    return described ? with_buffers(described, offramp_output_count(model)) : NULL;
}

int offramp_hold(offramp_model *model, const offramp_tensor *inputs, int input_count) {
    if (!model) return ofr_fail("the model is null");
    const struct ofr_program *program = ofr_program_of(model);
    void *buffers[program->input_count + 1];
    memset(buffers, 0, sizeof buffers);
    for (int i = 0; inputs && i < input_count; i++) {
        int input = find_named(program->entries->ports, program->input_count, inputs[i].name);
        if (input < 0) return refuse_name(program, inputs[i].name);
        buffers[input] = inputs[i].data;
    }
    return ofr_hold(model, buffers);
}

static bool overlap(const offramp_tensor *a, const offramp_tensor *b) {
    uintptr_t start_a = (uintptr_t)a->data, start_b = (uintptr_t)b->data;
    size_t bytes_a = a->data ? ofr_bytes_of(a) : 0, bytes_b = b->data ? ofr_bytes_of(b) : 0;
    return bytes_a && bytes_b && start_a < start_b + bytes_b && start_b < start_a + bytes_a;
}

/* `tensors` ends with the output, after the inputs and the outputs before it. */
static int check_output(const offramp_tensor *tensors, const offramp_tensor *ports, int slot, int index) {
    const offramp_tensor *given = &tensors[slot], *port = &ports[slot];
    if (given->name && strcmp(given->name, port->name))
        return ofr_fail("output %d is '%s', not '%s'", index, port->name, given->name);
    if (check_description("output", given, port)) return -1;
    if (!ofr_same_shape(given, port))
        return ofr_fail("output '%s' has shape %s, and these inputs give %s", port->name, ofr_shape_text(given).text,
                        ofr_shape_text(port).text);
    if (given->data && check_data("output", given, port->name)) return -1;
    for (int other = 0; other < slot; other++)
        if (overlap(given, &tensors[other]))
            return ofr_fail("output '%s' overlaps '%s'; give each output a buffer of its own", port->name,
                            ports[other].name);
    return 0;
}

/* Fills `buffers`, and returns the entry. */
static int gather(const offramp_model *model, const offramp_tensor *inputs, int input_count,
                  const offramp_tensor *outputs, int output_count, bool exact, void **buffers) {
    const int first_output = offramp_input_count(model), count = first_output + offramp_output_count(model);
    offramp_tensor tensors[count + 1];
    int entry = order_inputs(model, inputs, input_count, exact, tensors);
    if (entry < 0) return -1;
    const offramp_tensor *ports = ofr_program_of(model)->entries[entry].ports;
    if (!outputs || output_count != count - first_output)
        return ofr_fail("%d outputs are given, and the model has %d", outputs ? output_count : 0, count - first_output);
    memcpy(tensors + first_output, outputs, output_count * sizeof *outputs);
    bool wants_one = false;
    for (int i = 0; i < count; i++) {
        if (i < first_output ? check_data("input", &tensors[i], ports[i].name)
                             : check_output(tensors, ports, i, i - first_output))
            return -1;
        buffers[i] = tensors[i].data;
        wants_one |= i >= first_output && (buffers[i] || !ports[i].bytes);
    }
    return wants_one ? entry : ofr_fail("every output has null data; `offramp_new_outputs` gives them buffers");
}

int offramp_run(offramp_model *model, const offramp_tensor *inputs, int input_count, const offramp_tensor *outputs,
                int output_count) {
    void *buffers[offramp_input_count(model) + offramp_output_count(model) + 1];
    int entry = gather(model, inputs, input_count, outputs, output_count, false, buffers);
    if (entry < 0) return -1;
    if (!ofr_program_of(model)->context) return ofr_run(model, buffers, entry);
    const offramp_tensor *tokens = &inputs[find_named(inputs, input_count, offramp_input(model, 0)->name)];
    return ofr_decode(model, buffers, (int)tokens->shape[1]);
}

offramp_job *offramp_submit(offramp_model *model, const offramp_tensor *inputs, int input_count,
                            const offramp_tensor *outputs, int output_count) {
    void *buffers[offramp_input_count(model) + offramp_output_count(model) + 1];
    int entry = gather(model, inputs, input_count, outputs, output_count, true, buffers);
    return entry < 0 ? NULL : ofr_submit(model, buffers, entry);
}
