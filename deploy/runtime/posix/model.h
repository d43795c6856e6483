#ifndef OFFRAMP_MODEL_H
#define OFFRAMP_MODEL_H

#include "posix/files.h"
#include "posix/library.h"
#include "posix/pipeline.h"

struct offramp_model {
    struct ofr_instance instance; /* its program is this library's, or that of another which is linked beside it */
    atomic_int process; /* the one that `lock` and the threads belong to; negative while a forked child takes over */
    pthread_mutex_t lock;
    bool closed;
    int threads;
    struct ofr_file params;
    struct ofr_region arena, state;
    void **held;
    struct ofr_executor *executor;
    struct ofr_pipeline *pipeline; /* made by the first `ofr_submit` */
};

int ofr_run_observed(offramp_model *model, void *const *buffers, int entry, struct ofr_observer *observer);

#endif
