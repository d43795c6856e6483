/* The public calls that describe a model's tensors and check the caller's against them. */
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#include "error.h"
#include "program.h"
#include "tensor.h"

int offramp_abi_version(void) { return OFFRAMP_ABI_VERSION; }

int offramp_input_count(const offramp_model *model) { return model ? ofr_program.input_count : 0; }

int offramp_output_count(const offramp_model *model) { return model ? ofr_program.output_count : 0; }

const offramp_tensor *offramp_input(const offramp_model *model, int index) {
    if (index >= 0 && index < offramp_input_count(model)) return &ofr_program.ports[index];
    return ofr_fail("there is no input %d", index), NULL;
}

const offramp_tensor *offramp_output(const offramp_model *model, int index) {
    if (index >= 0 && index < offramp_output_count(model)) return &ofr_program.ports[ofr_program.input_count + index];
    return ofr_fail("there is no output %d", index), NULL;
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

static int refuse_name(const char *name) {
    char known[OFR_ERROR_BYTES / 2] = "";
    size_t used = 0;
    for (int i = 0; i < ofr_program.input_count && used < sizeof known; i++)
        used += snprintf(known + used, sizeof known - used, "%s'%s'", i ? ", " : "", ofr_program.ports[i].name);
    return ofr_fail("the model has no input '%s'; its inputs are %s", name ? name : "", known);
}

static int gather_inputs(const offramp_tensor *inputs, int count, void **buffers) {
    for (int i = 0; i < count; i++) {
        if (find_named(ofr_program.ports, ofr_program.input_count, inputs[i].name) < 0)
            return refuse_name(inputs[i].name);
        if (find_named(inputs, i, inputs[i].name) >= 0) return ofr_fail("input '%s' is given twice", inputs[i].name);
    }
    for (int i = 0; i < ofr_program.input_count; i++) {
        const offramp_tensor *port = &ofr_program.ports[i];
        int given = find_named(inputs, count, port->name);
        if (given < 0) return ofr_fail("input '%s' is missing", port->name);
        if (check_tensor("input", &inputs[given], port)) return -1;
        buffers[i] = inputs[given].data;
    }
    return 0;
}

static bool overlap(void *const *buffers, int a, int b) {
    uintptr_t start_a = (uintptr_t)buffers[a], start_b = (uintptr_t)buffers[b];
    size_t bytes_a = ofr_program.ports[a].bytes, bytes_b = ofr_program.ports[b].bytes;
    return bytes_a && bytes_b && start_a < start_b + bytes_b && start_b < start_a + bytes_a;
}

static int gather_outputs(const offramp_tensor *outputs, int count, void **buffers) {
    if (count != ofr_program.output_count)
        return ofr_fail("%d outputs are given, and the model has %d", count, ofr_program.output_count);
    for (int i = 0; i < count; i++) {
        int slot = ofr_program.input_count + i;
        const offramp_tensor *port = &ofr_program.ports[slot];
        if (outputs[i].name && strcmp(outputs[i].name, port->name))
            return ofr_fail("output %d is '%s', not '%s'", i, port->name, outputs[i].name);
        if (check_tensor("output", &outputs[i], port)) return -1;
        buffers[slot] = outputs[i].data;
        for (int other = 0; other < slot; other++)
            if (overlap(buffers, slot, other))
                return ofr_fail("output '%s' overlaps '%s'; give each output a buffer of its own", port->name,
                                ofr_program.ports[other].name);
    }
    return 0;
}

int offramp_run(offramp_model *model, const offramp_tensor *inputs, int input_count, const offramp_tensor *outputs,
                int output_count) {
    void *buffers[ofr_program.input_count + ofr_program.output_count + 1];
    if (gather_inputs(inputs, inputs ? input_count : 0, buffers)) return -1;
    if (gather_outputs(outputs, outputs ? output_count : 0, buffers)) return -1;
    return ofr_run(model, buffers);
}
