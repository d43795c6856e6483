/* Runs that someone watches: for the time of each layer, or for its outputs. */
#include <string.h>

#include "posix/model.h"

struct profiler {
    struct ofr_observer observer;
    struct ofr_span *node, *next_node;
    int64_t origin;
    double mark_ms;
};

static double elapsed_ms(const struct profiler *profiler) { return (ofr_nanoseconds() - profiler->origin) / 1e6; }

static void start_node_span(struct ofr_observer *observer, const struct ofr_entry *entry, int node) {
    struct profiler *profiler = (struct profiler *)observer;
    int span_count = 1 + entry->nodes[node].layer_count;
    profiler->node = memset(profiler->next_node, 0, span_count * sizeof(struct ofr_span));
    profiler->next_node += span_count;
    if (node == 0) profiler->origin = ofr_nanoseconds();
    profiler->node->start_ms = profiler->mark_ms = elapsed_ms(profiler);
}

/* A layer inside a loop ends many times: it keeps its first start, and its times add up. */
static void end_layer_span(struct ofr_observer *observer, int layer, void *const *outputs) {
    (void)outputs;
    struct profiler *profiler = (struct profiler *)observer;
    struct ofr_span *span = &profiler->node[1 + layer];
    double now = elapsed_ms(profiler);
    if (span->ms == 0) span->start_ms = profiler->mark_ms;
    span->ms += now - profiler->mark_ms;
    profiler->mark_ms = now;
}

static void end_node_span(struct ofr_observer *observer) {
    struct profiler *profiler = (struct profiler *)observer;
    profiler->node->ms = elapsed_ms(profiler) - profiler->node->start_ms;
}

int ofr_profile(offramp_model *model, void *const *buffers, struct ofr_span *spans, int entry) {
    struct profiler profiler = {.observer = {start_node_span, end_layer_span, end_node_span}, .next_node = spans};
    return ofr_run_observed(model, buffers, entry, &profiler.observer);
}

struct tapper {
    struct ofr_observer observer;
    ofr_tap_function *tap;
    void *user;
    int node;
};

static void note_node(struct ofr_observer *observer, const struct ofr_entry *entry, int node) {
    (void)entry;
    ((struct tapper *)observer)->node = node;
}

static void pass_on_outputs(struct ofr_observer *observer, int layer, void *const *outputs) {
    struct tapper *tapper = (struct tapper *)observer;
    tapper->tap(tapper->user, tapper->node, layer, outputs);
}

int ofr_tap(offramp_model *model, void *const *buffers, ofr_tap_function *tap, void *user, int entry) {
    struct tapper tapper = {.observer = {note_node, pass_on_outputs, NULL}, .tap = tap, .user = user};
    return ofr_run_observed(model, buffers, entry, &tapper.observer);
}
