/* An executor with threads and memory of its own. */
#ifndef OFFRAMP_THREADED_H
#define OFFRAMP_THREADED_H

#include "core/executor.h"
#include "posix/pool.h"
#include "posix/system.h"

struct ofr_threaded_executor {
    struct ofr_executor core; /* first, so that its context's callbacks can find the pool */
    struct ofr_pool *pool;
    struct ofr_region memory; /* the scratch and then the workspaces, so that they can share a huge page */
};

/* Starts from zeroed memory, and leaves it so if it fails. */
int ofr_start_executor(struct ofr_threaded_executor *executor, const struct ofr_program *program, int threads);
void ofr_free_executor(struct ofr_threaded_executor *executor, bool orphaned);

#endif
