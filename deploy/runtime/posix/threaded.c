#include "posix/threaded.h"

static void share_among_pool(struct ofr_context *context, ofr_task task, const void *closure, int count) {
    ofr_share_out(((struct ofr_threaded_executor *)context)->pool, task, closure, count);
}

int ofr_start_executor(struct ofr_threaded_executor *executor, const struct ofr_program *program, int threads) {
    size_t scratch_bytes = ofr_round_up(program->scratch_bytes, OFR_CACHE_LINE_PAIR);
    size_t stride = ofr_round_up(program->workspace_bytes, OFR_CACHE_LINE_PAIR);
    if (ofr_reserve(&executor->memory, scratch_bytes + threads * stride)) return -1;
    uint8_t *scratch = executor->memory.data, *workspaces = scratch + scratch_bytes;
    executor->core = (struct ofr_executor){{.parallel = share_among_pool, .workspace = workspaces}, scratch};
    if ((executor->pool = ofr_start_pool(threads, workspaces, stride))) return 0;
    ofr_free_executor(executor, false);
    return -1;
}

void ofr_free_executor(struct ofr_threaded_executor *executor, bool orphaned) {
    ofr_free_pool(executor->pool, orphaned);
    ofr_release(&executor->memory);
    *executor = (struct ofr_threaded_executor){0};
}
