/* Running nodes. A request says where one inference's tensors are, and an executor has the threads and scratch memory
 * that run its nodes. */
#ifndef OFFRAMP_EXECUTOR_H
#define OFFRAMP_EXECUTOR_H

#include "pool.h"
#include "program.h"
#include "system.h"

/* What all the requests to one open model have in common. */
struct ofr_instance {
    const struct ofr_program *program; /* this library's own, or that of another which is linked beside it */
    const uint8_t *params;
    /* A request reads one copy of the state and writes the other, so one that fails leaves the state as it was. */
    struct ofr_region state[2];
    int current_state;
};

struct ofr_request {
    void **buffers;
    struct ofr_region arena;
};

struct ofr_observer {
    void (*node_starts)(struct ofr_observer *observer, const struct ofr_program *program, int node);
    void (*layer_done)(struct ofr_observer *observer, int layer, void *const *outputs);
    void (*node_done)(struct ofr_observer *observer);
};

struct ofr_executor {
    struct ofr_context context; /* first, so that its callbacks can find the executor */
    struct ofr_pool *pool;
    struct ofr_observer *observer;
    void **tensors;
    struct ofr_region scratch; /* followed by the workspaces, so that they can share a huge page */
};

/* Both start from zeroed memory, and can be freed after a failure. */
int ofr_make_request(struct ofr_request *request, const struct ofr_program *program);
void ofr_free_request(struct ofr_request *request);
int ofr_make_executor(struct ofr_executor *executor, const struct ofr_program *program, int threads);
void ofr_free_executor(struct ofr_executor *executor, bool orphaned);

void ofr_bind_ports(struct ofr_request *request, const struct ofr_program *program, void *const *buffers);
void ofr_bind_state(struct ofr_request *request, const struct ofr_instance *instance);

/* The calling thread must be in the models' float mode. */
int ofr_run_node(const struct ofr_node *node, const struct ofr_instance *instance, const struct ofr_request *request,
                 struct ofr_executor *executor);
/* Runs every node in order, and advances the state. */
int ofr_run_request(struct ofr_instance *instance, struct ofr_request *request, struct ofr_executor *executor,
                    struct ofr_observer *observer);

/* Turns what a routine left in `context->error` into the last error. */
int ofr_node_result(const struct ofr_node *node, struct ofr_context *context);

#endif
