/* Running one node: a frame says where its tensors are, and a lane gives it threads and scratch memory. */
#ifndef OFFRAMP_EXECUTOR_H
#define OFFRAMP_EXECUTOR_H

#include "pool.h"
#include "program.h"
#include "system.h"

/* What all the frames of one instance have in common. */
struct ofr_instance {
    const uint8_t *params;
    /* A frame reads one copy of the state and writes the other, so a frame that fails leaves the state as it was. */
    struct ofr_region state[2];
    int current_state;
};

struct ofr_frame {
    void **buffers;
    struct ofr_region arena;
};

struct ofr_observer {
    void (*node_starts)(struct ofr_observer *observer, int node);
    void (*layer_done)(struct ofr_observer *observer, int layer, void *const *outputs);
    void (*node_done)(struct ofr_observer *observer);
};

struct ofr_lane {
    struct ofr_context context; /* first, so that its callbacks can find the lane */
    struct ofr_pool *pool;
    struct ofr_observer *observer;
    void **tensors;
    struct ofr_region scratch; /* followed by the workspaces, so that they can share a huge page */
};

/* Both start from zeroed memory, and can be freed after a failure. */
int ofr_make_frame(struct ofr_frame *frame);
void ofr_free_frame(struct ofr_frame *frame);
int ofr_make_lane(struct ofr_lane *lane, int threads);
void ofr_free_lane(struct ofr_lane *lane, bool orphaned);

void ofr_bind_ports(struct ofr_frame *frame, void *const *buffers);
void ofr_bind_state(struct ofr_frame *frame, const struct ofr_instance *instance);

/* The calling thread must be in the models' float mode. */
int ofr_run_node(const struct ofr_node *node, const struct ofr_instance *instance, const struct ofr_frame *frame,
                 struct ofr_lane *lane);
/* Runs every node in order, and advances the state. */
int ofr_run_frame(struct ofr_instance *instance, struct ofr_frame *frame, struct ofr_lane *lane,
                  struct ofr_observer *observer);

/* Turns what a routine left in `context->error` into the last error. */
int ofr_node_result(const struct ofr_node *node, struct ofr_context *context);

#endif
