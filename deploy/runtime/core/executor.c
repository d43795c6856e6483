#include "core/executor.h"

#include <stdbool.h>

#include "core/error.h"
#include "rows_in_place.h"

void ofr_start_state(const struct ofr_state *state, const uint8_t *weights, void *data) {
    if (state->initial_offset == OFR_ZEROS) __builtin_memset(data, 0, state->bytes);
    else __builtin_memcpy(data, weights + state->initial_offset, state->bytes);
}

void ofr_reset_instance(struct ofr_instance *instance) {
    instance->current_state = 0;
    for (int i = 0; i < instance->program->state_count; i++) {
        const struct ofr_state *state = &instance->program->states[i];
        ofr_start_state(state, instance->weights, instance->state[0] + state->offset);
    }
}

int ofr_call_routine(const struct ofr_node *node, void *const *tensors, const uint8_t *weights,
                     struct ofr_executor *executor) {
    executor->context.error = NULL;
    node->routine(&executor->context, tensors, weights + node->weights_offset, executor->scratch);
    const char *error = executor->context.error;
    return error ? ofr_fail("%s: %s", node->source_names, error) : 0;
}

static void *locate(struct ofr_operand operand, const struct ofr_instance *instance,
                    const struct ofr_request *request) {
    switch (operand.place) {
    case OFR_PORT: return request->ports[operand.at];
    case OFR_ARENA: return request->arena + operand.at;
    case OFR_STATE: return instance->state[instance->current_state] + operand.at;
    case OFR_NEXT_STATE: return instance->state[!instance->current_state] + operand.at;
    default: return instance->state[0] + operand.at;
    }
}

int ofr_run_node(const struct ofr_node *node, const struct ofr_instance *instance, const struct ofr_request *request,
                 struct ofr_executor *executor) {
    void *tensors[node->input_count + node->output_count + 1];
    for (int i = 0; i < node->input_count + node->output_count; i++)
        tensors[i] = locate(node->operands[i], instance, request);
    return ofr_call_routine(node, tensors, instance->weights, executor);
}

void ofr_undo_node(const struct ofr_node *node, const struct ofr_instance *instance,
                   const struct ofr_request *request) {
    const struct ofr_operand *outputs = node->operands + node->input_count;
    if (node->output_count && outputs[0].place == OFR_STATE_IN_PLACE)
        ofr_undo_rows(locate(outputs[0], instance, request), locate(outputs[1], instance, request));
}

static void report_layer(struct ofr_context *context, int layer, void *const *outputs) {
    struct ofr_observer *observer = ((struct ofr_executor *)context)->observer;
    observer->layer_done(observer, layer, outputs);
}

static bool uses_held_inputs(const struct ofr_instance *instance, const struct ofr_request *request) {
    for (int i = 0; instance->held && i < instance->program->input_count; i++)
        if (instance->held[i] && instance->held[i] != request->ports[i]) return false;
    return instance->held;
}

int ofr_run_request(struct ofr_instance *instance, const struct ofr_request *request, struct ofr_executor *executor) {
    struct ofr_observer *observer = executor->observer;
    executor->context.step_done = observer ? report_layer : NULL;
    const bool holds = uses_held_inputs(instance, request);
    const bool skips = holds && instance->converted_for == request->entry && !observer;
    instance->converted_for = NULL;
    for (int i = 0; i < request->entry->node_count; i++) {
        const int input = request->entry->nodes[i].converted_input;
        if (skips && input >= 0 && instance->held[input]) continue;
        if (observer) observer->node_starts(observer, request->entry, i);
        if (ofr_run_node(&request->entry->nodes[i], instance, request, executor)) {
            while (i--) ofr_undo_node(&request->entry->nodes[i], instance, request);
            return -1;
        }
        if (observer && observer->node_done) observer->node_done(observer);
    }
    if (holds) instance->converted_for = request->entry;
    instance->current_state ^= 1;
    return 0;
}
