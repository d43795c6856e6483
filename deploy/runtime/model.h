#ifndef OFFRAMP_MODEL_H
#define OFFRAMP_MODEL_H

#include "executor.h"
#include "files.h"
#include "pipeline.h"

struct offramp_model {
    atomic_int process; /* the one that `lock` and the threads belong to; negative while a forked child takes over */
    pthread_mutex_t lock;
    bool closed;
    int threads;
    struct ofr_file params;
    struct ofr_instance instance;
    struct ofr_request request;
    struct ofr_executor executor;
    struct ofr_pipeline *pipeline; /* made by the first `ofr_submit` */
};

static inline const struct ofr_program *ofr_program_of(const offramp_model *model) { return model->instance.program; }

int ofr_run_observed(offramp_model *model, void *const *buffers, struct ofr_observer *observer);

#endif
