/* Feeds any number of tokens to a decoder, whose entries each take a fixed number. */
#include "core/error.h"
#include "core/executor.h"

static int64_t width_of(const struct ofr_entry *entry) { return entry->ports[0].shape[1]; }

/* A decoder's first item of state counts the tokens in its cache. */
static int32_t *tokens_held(const struct ofr_instance *instance) {
    return (int32_t *)(instance->state[instance->current_state] + instance->program->states[0].offset);
}

/* One entry takes a single token, so there is always one. */
static const struct ofr_entry *widest_entry(const struct ofr_program *program, int64_t most) {
    const struct ofr_entry *best = NULL;
    for (const struct ofr_entry *entry = program->entries; entry < program->entries + program->entry_count; entry++)
        if (width_of(entry) <= most && (!best || width_of(entry) > width_of(best))) best = entry;
    return best;
}

int ofr_run_tokens(struct ofr_instance *instance, const struct ofr_request *request, struct ofr_executor *executor,
                   int count) {
    const struct ofr_program *program = instance->program;
    const int32_t held = *tokens_held(instance);
    if (count > program->context - held)
        return ofr_fail("the cache holds %d of %d tokens, and %d more do not fit; call reset() or compile with a "
                        "larger --context",
                        (int)held, program->context, count);
    void *ports[program->input_count + program->output_count];
    __builtin_memcpy(ports, request->ports, sizeof ports);
    for (struct ofr_request part = {NULL, ports, request->arena}; count; count -= width_of(part.entry)) {
        part.entry = widest_entry(program, count);
        if (ofr_run_request(instance, &part, executor)) {
            *tokens_held(instance) = held; /* the rows that earlier parts wrote now lie past the end, unread */
            return -1;
        }
        ports[0] = (uint8_t *)ports[0] + part.entry->ports[0].bytes;
    }
    return 0;
}
