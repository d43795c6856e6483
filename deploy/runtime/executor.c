#include "executor.h"

#include <stdlib.h>
#include <string.h>

#include "cpu.h"
#include "error.h"

static int port_count(void) { return ofr_program.input_count + ofr_program.output_count; }

int ofr_make_frame(struct ofr_frame *frame) {
    int first = port_count() + 2 * ofr_program.state_count;
    frame->buffers = ofr_allocate((first + ofr_program.arena_count) * sizeof(void *));
    if (!frame->buffers || ofr_reserve(&frame->arena, ofr_program.arena_bytes)) return -1;
    for (int i = 0; i < ofr_program.arena_count; i++)
        frame->buffers[first + i] = frame->arena.data + ofr_program.arena_offsets[i];
    return 0;
}

void ofr_free_frame(struct ofr_frame *frame) {
    free(frame->buffers);
    ofr_release(&frame->arena);
}

void ofr_bind_ports(struct ofr_frame *frame, void *const *buffers) {
    memcpy(frame->buffers, buffers, port_count() * sizeof(void *));
}

void ofr_bind_state(struct ofr_frame *frame, const struct ofr_instance *instance) {
    void **current = frame->buffers + port_count(), **next = current + ofr_program.state_count;
    for (int i = 0; i < ofr_program.state_count; i++) {
        current[i] = instance->state[instance->current_state].data + ofr_program.states[i].offset;
        next[i] = instance->state[!instance->current_state].data + ofr_program.states[i].offset;
    }
}

static void share_among_pool(struct ofr_context *context, ofr_task task, const void *closure, int count) {
    ofr_share_out(((struct ofr_lane *)context)->pool, task, closure, count);
}

static void report_layer(struct ofr_context *context, int layer, void *const *outputs) {
    struct ofr_observer *observer = ((struct ofr_lane *)context)->observer;
    observer->layer_done(observer, layer, outputs);
}

int ofr_make_lane(struct ofr_lane *lane, int threads) {
    lane->tensors = ofr_allocate(ofr_program.most_operands * sizeof(void *));
    size_t scratch_bytes = ofr_round_up(ofr_program.scratch_bytes, OFR_CACHE_LINE_PAIR);
    size_t stride = ofr_round_up(ofr_program.workspace_bytes, OFR_CACHE_LINE_PAIR);
    if (!lane->tensors || ofr_reserve(&lane->scratch, scratch_bytes + threads * stride)) return -1;
    lane->context = (struct ofr_context){.parallel = share_among_pool, .workspace = lane->scratch.data + scratch_bytes};
    lane->pool = ofr_start_pool(threads, lane->context.workspace, stride);
    return lane->pool ? 0 : -1;
}

void ofr_free_lane(struct ofr_lane *lane, bool orphaned) {
    ofr_free_pool(lane->pool, orphaned);
    ofr_release(&lane->scratch);
    free(lane->tensors);
    *lane = (struct ofr_lane){0};
}

int ofr_node_result(const struct ofr_node *node, struct ofr_context *context) {
    const char *error = context->error;
    if (!error) return 0;
    context->error = NULL;
    return ofr_fail("%s: %s", node->source_names, error);
}

int ofr_run_node(const struct ofr_node *node, const struct ofr_instance *instance, const struct ofr_frame *frame,
                 struct ofr_lane *lane) {
    for (int i = 0; i < node->input_count + node->output_count; i++)
        lane->tensors[i] = frame->buffers[node->operands[i]];
    const uint8_t *weights = node->device == OFR_ACCELERATOR ? ofr_program.weights : instance->params;
    node->routine(&lane->context, lane->tensors, weights + node->weights_offset, lane->scratch.data);
    return ofr_node_result(node, &lane->context);
}

int ofr_run_frame(struct ofr_instance *instance, struct ofr_frame *frame, struct ofr_lane *lane,
                  struct ofr_observer *observer) {
    ofr_bind_state(frame, instance);
    lane->observer = observer;
    lane->context.step_done = observer ? report_layer : NULL;
    uint64_t callers_mode = ofr_enter_float_mode();
    int failure = 0;
    for (int i = 0; i < ofr_program.node_count && !failure; i++) {
        if (observer) observer->node_starts(observer, i);
        failure = ofr_run_node(&ofr_program.nodes[i], instance, frame, lane);
        if (observer && observer->node_done) observer->node_done(observer);
    }
    ofr_set_float_mode(callers_mode);
    if (!failure) instance->current_state ^= 1;
    return failure;
}
