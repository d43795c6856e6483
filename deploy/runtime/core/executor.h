/* Runs a program in memory that the caller provides, with no allocation, files or threads.
 *
 * `ofr_program` gives the size of each block, and each starts on an OFR_ALIGNMENT boundary. Functions that can fail
 * return 0, or what `ofr_fail` does. */
#ifndef OFFRAMP_EXECUTOR_H
#define OFFRAMP_EXECUTOR_H

#include "core/program.h"

/* What lasts from one run to the next. An `offramp_model` begins with one. */
struct ofr_instance {
    const struct ofr_program *program;
    const uint8_t *weights;
    /* A run reads one copy of the state and writes the other, so one that fails leaves the state as it was. */
    uint8_t *state[2];
    int current_state;
    /* If not null, each input's buffer whose contents the caller has promised not to change, or null. */
    void *const *held;
    const struct ofr_entry *converted_for; /* the entry for which the arena has the held inputs' conversions */
};

/* One run. */
struct ofr_request {
    const struct ofr_entry *entry;
    void *const *ports;
    uint8_t *arena;
};

struct ofr_observer {
    void (*node_starts)(struct ofr_observer *observer, const struct ofr_entry *entry, int node);
    void (*layer_done)(struct ofr_observer *observer, int layer, void *const *outputs);
    void (*node_done)(struct ofr_observer *observer);
};

/* What runs one node at a time. Its context supplies the threads, or else `ofr_run_serially`. */
struct ofr_executor {
    struct ofr_context context; /* first, so that its callbacks can find the executor */
    uint8_t *scratch;
    struct ofr_observer *observer; /* may be null */
};

static inline const struct ofr_program *ofr_program_of(const offramp_model *model) {
    return ((const struct ofr_instance *)model)->program;
}

/* Writes the initial value of one item of the state. */
OFR_INTERNAL void ofr_start_state(const struct ofr_state *state, const uint8_t *weights, void *data);
OFR_INTERNAL void ofr_reset_instance(struct ofr_instance *instance);

/* Runs every node in order, and advances the state. */
OFR_INTERNAL int ofr_run_request(struct ofr_instance *instance, const struct ofr_request *request,
                                 struct ofr_executor *executor);

/* The same for a decoder, whose first input holds `count` tokens. It chooses the entries itself. */
OFR_INTERNAL int ofr_run_tokens(struct ofr_instance *instance, const struct ofr_request *request,
                                struct ofr_executor *executor, int count);

/* The parts of a run, for a layer that chooses the order of the nodes, or the places of their tensors. */
OFR_INTERNAL int ofr_run_node(const struct ofr_node *node, const struct ofr_instance *instance,
                              const struct ofr_request *request, struct ofr_executor *executor);
/* After a failure, takes back what a node that succeeded did to the state. */
OFR_INTERNAL void ofr_undo_node(const struct ofr_node *node, const struct ofr_instance *instance,
                                const struct ofr_request *request);
OFR_INTERNAL int ofr_call_routine(const struct ofr_node *node, void *const *tensors, const uint8_t *weights,
                                  struct ofr_executor *executor);

#endif
