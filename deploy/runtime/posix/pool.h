/* An executor with threads and memory of its own. */
#ifndef OFFRAMP_POOL_H
#define OFFRAMP_POOL_H

#include <stdbool.h>

#include "core/executor.h"

/* Starts `threads` - 1 workers: the caller is the first thread. */
struct ofr_executor *ofr_start_executor(const struct ofr_program *program, int threads);
/* A forked child has the executor's memory without its threads, and says so with `orphaned`. NULL is allowed. */
void ofr_free_executor(struct ofr_executor *executor, bool orphaned);

#endif
