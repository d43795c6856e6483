/* The public calls that check the caller's tensors against the model's. */
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#include "core/error.h"
#include "posix/model.h"
#include "posix/tensor.h"

int offramp_abi_version(void) { return OFFRAMP_ABI_VERSION; }

int ofr_abi_version(void) { return OFR_ABI_VERSION; }

offramp_tensor *offramp_new_outputs(const offramp_model *model) {
    if (!model) return ofr_fail("the model is null"), NULL;
    int count = offramp_output_count(model);
    size_t first = ofr_round_up(count * sizeof(offramp_tensor), OFR_ALIGNMENT), bytes = first;
    for (int i = 0; i < count; i++) bytes += ofr_round_up(offramp_output(model, i)->bytes, OFR_ALIGNMENT);
    offramp_tensor *outputs = ofr_allocate(bytes);
    if (!outputs) return NULL;
    uint8_t *data = (uint8_t *)outputs + first;
    for (int i = 0; i < count; i++) {
        outputs[i] = *offramp_output(model, i);
        outputs[i].data = data;
        data += ofr_round_up(outputs[i].bytes, OFR_ALIGNMENT);
    }
    return outputs;
}

static int check_tensor(const char *role, const offramp_tensor *given, const offramp_tensor *port) {
    if (given->dtype != port->dtype)
        return ofr_fail("%s '%s' has dtype %s, and the model needs %s", role, port->name,
                        (unsigned)given->dtype < OFR_DTYPES ? ofr_dtypes[given->dtype].name : "unknown",
                        ofr_dtypes[port->dtype].name);
    if (given->rank > 0 && !given->shape) return ofr_fail("%s '%s' has a null shape", role, port->name);
    if (!ofr_same_shape(given, port))
        return ofr_fail("%s '%s' has shape %s, and the model needs %s", role, port->name, ofr_shape_text(given).text,
                        ofr_shape_text(port).text);
    if (given->bytes < port->bytes)
        return ofr_fail("%s '%s' has %zu bytes, and the model needs %zu", role, port->name, given->bytes, port->bytes);
    if (port->bytes && !given->data) return ofr_fail("%s '%s' has null data", role, port->name);
    if ((uintptr_t)given->data % ofr_dtypes[port->dtype].bytes)
        return ofr_fail("%s '%s' is not aligned to %zu bytes", role, port->name, ofr_dtypes[port->dtype].bytes);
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

static int gather_inputs(const struct ofr_program *program, const offramp_tensor *inputs, int count, void **buffers) {
    for (int i = 0; i < count; i++) {
        if (find_named(program->entries->ports, program->input_count, inputs[i].name) < 0)
            return refuse_name(program, inputs[i].name);
        if (find_named(inputs, i, inputs[i].name) >= 0) return ofr_fail("input '%s' is given twice", inputs[i].name);
    }
    for (int i = 0; i < program->input_count; i++) {
        const offramp_tensor *port = &program->entries->ports[i];
        int given = find_named(inputs, count, port->name);
        if (given >= 0 && (inputs[given].data || !program->defaults[i])) {
            if (check_tensor("input", &inputs[given], port)) return -1;
            buffers[i] = inputs[given].data;
        } else if (program->defaults[i]) buffers[i] = (void *)program->defaults[i];
        else return ofr_fail("input '%s' is missing", port->name);
    }
    return 0;
}

static bool overlap(const struct ofr_program *program, void *const *buffers, int a, int b) {
    uintptr_t start_a = (uintptr_t)buffers[a], start_b = (uintptr_t)buffers[b];
    size_t bytes_a = program->entries->ports[a].bytes, bytes_b = program->entries->ports[b].bytes;
    return bytes_a && bytes_b && start_a < start_b + bytes_b && start_b < start_a + bytes_a;
}

static int gather_outputs(const struct ofr_program *program, const offramp_tensor *outputs, int count, void **buffers) {
    if (count != program->output_count)
        return ofr_fail("%d outputs are given, and the model has %d", count, program->output_count);
    for (int i = 0; i < count; i++) {
        int slot = program->input_count + i;
        const offramp_tensor *port = &program->entries->ports[slot];
        if (outputs[i].name && strcmp(outputs[i].name, port->name))
            return ofr_fail("output %d is '%s', not '%s'", i, port->name, outputs[i].name);
        if (check_tensor("output", &outputs[i], port)) return -1;
        buffers[slot] = outputs[i].data;
        for (int other = 0; other < slot; other++)
            if (overlap(program, buffers, slot, other))
                return ofr_fail("output '%s' overlaps '%s'; give each output a buffer of its own", port->name,
                                program->entries->ports[other].name);
    }
    return 0;
}

static int gather(const offramp_model *model, const offramp_tensor *inputs, int input_count,
                  const offramp_tensor *outputs, int output_count, void **buffers) {
    if (!model) return ofr_fail("the model is null");
    if (gather_inputs(ofr_program_of(model), inputs, inputs ? input_count : 0, buffers)) return -1;
    return gather_outputs(ofr_program_of(model), outputs, outputs ? output_count : 0, buffers);
}

int offramp_run(offramp_model *model, const offramp_tensor *inputs, int input_count, const offramp_tensor *outputs,
                int output_count) {
    void *buffers[offramp_input_count(model) + offramp_output_count(model) + 1];
    return gather(model, inputs, input_count, outputs, output_count, buffers) ? -1 : ofr_run(model, buffers, 0);
}

offramp_job *offramp_submit(offramp_model *model, const offramp_tensor *inputs, int input_count,
                            const offramp_tensor *outputs, int output_count) {
    void *buffers[offramp_input_count(model) + offramp_output_count(model) + 1];
    return gather(model, inputs, input_count, outputs, output_count, buffers) ? NULL : ofr_submit(model, buffers, 0);
}
