#include "executor.h"

#include <stdlib.h>
#include <string.h>

#include "cpu.h"
#include "error.h"

static int port_count(const struct ofr_program *program) { return program->input_count + program->output_count; }

int ofr_make_request(struct ofr_request *request, const struct ofr_program *program) {
    int first = port_count(program) + 2 * program->state_count;
    request->buffers = ofr_allocate((first + program->arena_count) * sizeof(void *));
    if (!request->buffers || ofr_reserve(&request->arena, program->arena_bytes)) return -1;
    for (int i = 0; i < program->arena_count; i++)
        request->buffers[first + i] = request->arena.data + program->arena_offsets[i];
    return 0;
}

void ofr_free_request(struct ofr_request *request) {
    free(request->buffers);
    ofr_release(&request->arena);
}

void ofr_bind_ports(struct ofr_request *request, const struct ofr_program *program, void *const *buffers) {
    memcpy(request->buffers, buffers, port_count(program) * sizeof(void *));
}

void ofr_bind_state(struct ofr_request *request, const struct ofr_instance *instance) {
    const struct ofr_program *program = instance->program;
    void **current = request->buffers + port_count(program), **next = current + program->state_count;
    for (int i = 0; i < program->state_count; i++) {
        current[i] = instance->state[instance->current_state].data + program->states[i].offset;
        next[i] = instance->state[!instance->current_state].data + program->states[i].offset;
    }
}

static void share_among_pool(struct ofr_context *context, ofr_task task, const void *closure, int count) {
    ofr_share_out(((struct ofr_executor *)context)->pool, task, closure, count);
}

static void report_layer(struct ofr_context *context, int layer, void *const *outputs) {
    struct ofr_observer *observer = ((struct ofr_executor *)context)->observer;
    observer->layer_done(observer, layer, outputs);
}

int ofr_make_executor(struct ofr_executor *executor, const struct ofr_program *program, int threads) {
    executor->tensors = ofr_allocate(program->most_operands * sizeof(void *));
    size_t scratch_bytes = ofr_round_up(program->scratch_bytes, OFR_CACHE_LINE_PAIR);
    size_t stride = ofr_round_up(program->workspace_bytes, OFR_CACHE_LINE_PAIR);
    if (!executor->tensors || ofr_reserve(&executor->scratch, scratch_bytes + threads * stride)) return -1;
    executor->context =
        (struct ofr_context){.parallel = share_among_pool, .workspace = executor->scratch.data + scratch_bytes};
    executor->pool = ofr_start_pool(threads, executor->context.workspace, stride);
    return executor->pool ? 0 : -1;
}

void ofr_free_executor(struct ofr_executor *executor, bool orphaned) {
    ofr_free_pool(executor->pool, orphaned);
    ofr_release(&executor->scratch);
    free(executor->tensors);
    *executor = (struct ofr_executor){0};
}

int ofr_node_result(const struct ofr_node *node, struct ofr_context *context) {
    const char *error = context->error;
    if (!error) return 0;
    context->error = NULL;
    return ofr_fail("%s: %s", node->source_names, error);
}

int ofr_run_node(const struct ofr_node *node, const struct ofr_instance *instance, const struct ofr_request *request,
                 struct ofr_executor *executor) {
    for (int i = 0; i < node->input_count + node->output_count; i++)
        executor->tensors[i] = request->buffers[node->operands[i]];
    const uint8_t *weights = node->device == OFR_ACCELERATOR ? instance->program->weights : instance->params;
    node->routine(&executor->context, executor->tensors, weights + node->weights_offset, executor->scratch.data);
    return ofr_node_result(node, &executor->context);
}

int ofr_run_request(struct ofr_instance *instance, struct ofr_request *request, struct ofr_executor *executor,
                    struct ofr_observer *observer) {
    const struct ofr_program *program = instance->program;
    ofr_bind_state(request, instance);
    executor->observer = observer;
    executor->context.step_done = observer ? report_layer : NULL;
    uint64_t callers_mode = ofr_enter_float_mode();
    int failure = 0;
    for (int i = 0; i < program->node_count && !failure; i++) {
        if (observer) observer->node_starts(observer, program, i);
        failure = ofr_run_node(&program->nodes[i], instance, request, executor);
        if (observer && observer->node_done) observer->node_done(observer);
    }
    ofr_set_float_mode(callers_mode);
    if (!failure) instance->current_state ^= 1;
    return failure;
}
