/* The public calls that describe a model's ports, and say what a run's outputs mean. */
#include <stdbool.h>

#include "core/error.h"
#include "core/executor.h"

int offramp_input_count(const offramp_model *model) { return model ? ofr_program_of(model)->input_count : 0; }

int offramp_output_count(const offramp_model *model) { return model ? ofr_program_of(model)->output_count : 0; }

const offramp_tensor *offramp_input(const offramp_model *model, int index) {
    if (index >= 0 && index < offramp_input_count(model)) return &ofr_program_of(model)->entries->ports[index];
    return ofr_fail("there is no input %d", index), NULL;
}

const offramp_tensor *offramp_output(const offramp_model *model, int index) {
    if (index >= 0 && index < offramp_output_count(model))
        return &ofr_program_of(model)->entries->ports[offramp_input_count(model) + index];
    return ofr_fail("there is no output %d", index), NULL;
}

int offramp_shape_count(const offramp_model *model) { return model ? ofr_program_of(model)->entry_count : 0; }

const offramp_tensor *offramp_inputs_of_shape(const offramp_model *model, int index) {
    if (index >= 0 && index < offramp_shape_count(model)) return ofr_program_of(model)->entries[index].ports;
    return ofr_fail("there is no set of shapes %d", index), NULL;
}

const void *offramp_default(const offramp_model *model, int index) {
    return offramp_input(model, index) ? ofr_program_of(model)->defaults[index] : NULL;
}

const offramp_frame_format *offramp_frame(const offramp_model *model) {
    if (model && ofr_program_of(model)->frame) return ofr_program_of(model)->frame;
    return ofr_fail("the bundle does not take camera frames; compile it with --frame"), NULL;
}

static bool same_text(const char *a, const char *b) {
    while (*a && *a == *b) a++, b++;
    return *a == *b;
}

static int find_role(const struct ofr_role *roles, const char *name) {
    for (; roles && roles->name && name; roles++)
        if (same_text(roles->name, name)) return roles->index;
    return ofr_fail("the bundle has no '%s'; it must be compiled with a --task that does", name ? name : "");
}

int offramp_task_input(const offramp_model *model, const char *role) {
    return find_role(model ? ofr_program_of(model)->task_inputs : NULL, role);
}

int offramp_task_output(const offramp_model *model, const char *role) {
    return find_role(model ? ofr_program_of(model)->task_outputs : NULL, role);
}

int offramp_label_count(const offramp_model *model) { return model ? ofr_program_of(model)->label_count : 0; }

const char *offramp_label(const offramp_model *model, int class_index) {
    if (class_index >= 0 && class_index < offramp_label_count(model)) return ofr_program_of(model)->labels[class_index];
    return ofr_fail("class %d has no label", class_index), NULL;
}

int offramp_padded_axis(const offramp_model *model, int index) {
    return offramp_output(model, index) ? ofr_program_of(model)->lengths[index].axis : -1;
}

static const void *output_data(const offramp_tensor *outputs, int index) {
    if (outputs && outputs[index].data) return outputs[index].data;
    return ofr_fail("output %d has null data; give the outputs of a run", index), NULL;
}

int64_t offramp_valid_length(const offramp_model *model, const offramp_tensor *outputs, int index) {
    const offramp_tensor *port = offramp_output(model, index);
    if (!port) return -1;
    const struct ofr_length *length = &ofr_program_of(model)->lengths[index];
    const int64_t *shape = outputs && outputs[index].shape ? outputs[index].shape : port->shape;
    if (length->axis < 0) return port->rank ? shape[0] : 1;
    const int32_t *valid = output_data(outputs, length->output);
    if (!valid) return -1;
    if (*valid >= 0 && *valid <= shape[length->axis]) return *valid;
    return ofr_fail("output '%s' has no valid length; give the outputs of a run that succeeded", port->name);
}

int offramp_bound_reached(const offramp_model *model, const offramp_tensor *outputs) {
    if (!model) return ofr_fail("the model is null");
    if (ofr_program_of(model)->overflow < 0) return 0;
    const int32_t *overflow = output_data(outputs, ofr_program_of(model)->overflow);
    return overflow ? *overflow != 0 : -1;
}

static bool has_shape(const offramp_tensor *given, const offramp_tensor *port) {
    for (int axis = 0; given->shape && axis < port->rank; axis++)
        if (given->rank != port->rank || given->shape[axis] != port->shape[axis]) return false;
    return true;
}

/* The entry that gives such outputs, or else the first. */
const struct ofr_entry *ofr_entry_of(const offramp_model *model, const offramp_tensor *outputs) {
    const struct ofr_program *program = ofr_program_of(model);
    for (const struct ofr_entry *entry = program->entries; entry < program->entries + program->entry_count; entry++) {
        int alike = 0;
        for (int i = 0; i < program->output_count; i++)
            alike += has_shape(&outputs[i], &entry->ports[program->input_count + i]);
        if (alike == program->output_count) return entry;
    }
    return program->entries;
}

const void *ofr_role_data(const offramp_model *model, const offramp_tensor *outputs, const char *role) {
    int index = offramp_task_output(model, role);
    return index < 0 ? NULL : output_data(outputs, index);
}

int offramp_detections(const offramp_model *model, const offramp_tensor *outputs, offramp_detection *found,
                       int capacity) {
    const float *boxes = ofr_role_data(model, outputs, "boxes");
    const float *scores = boxes ? ofr_role_data(model, outputs, "scores") : NULL;
    const int32_t *classes = scores ? ofr_role_data(model, outputs, "classes") : NULL;
    if (!classes) return -1;
    int count = (int)offramp_valid_length(model, outputs, offramp_task_output(model, "boxes"));
    if (!found) return count;
    if (count > capacity) count = capacity > 0 ? capacity : 0;
    for (int i = 0; i < count; i++, boxes += 4) {
        const char *label = offramp_label(model, classes[i]);
        found[i] = (offramp_detection){boxes[0], boxes[1], boxes[2], boxes[3], scores[i], classes[i], label};
    }
    return count;
}

const void *offramp_detection_data(const offramp_model *model, const offramp_tensor *outputs, const char *role,
                                   int detection) {
    const uint8_t *data = ofr_role_data(model, outputs, role);
    const int count = data ? offramp_detections(model, outputs, NULL, 0) : -1;
    if (count < 0) return NULL;
    if (detection < 0 || detection >= count) return ofr_fail("there is no detection %d", detection), NULL;
    const int index = offramp_input_count(model) + offramp_task_output(model, role);
    const offramp_tensor *port = &ofr_entry_of(model, outputs)->ports[index];
    return data + port->bytes / (size_t)port->shape[0] * detection;
}
