/* The threads behind `ofr_context.parallel`. */
#ifndef OFFRAMP_POOL_H
#define OFFRAMP_POOL_H

#include <stdbool.h>

#include "routine.h"

struct ofr_pool;

/* Neighbouring cache lines are prefetched together, so what different threads write is kept this far apart. */
#define OFR_CACHE_LINE_PAIR 128

/* Starts `threads` - 1 workers: the caller is the first thread. Their workspaces lie `stride` bytes apart. */
struct ofr_pool *ofr_start_pool(int threads, uint8_t *workspaces, size_t stride);
void ofr_share_out(struct ofr_pool *pool, ofr_task task, const void *closure, int count);
/* A forked child has the pool's memory without its threads, and says so with `orphaned`. NULL is allowed. */
void ofr_free_pool(struct ofr_pool *pool, bool orphaned);

#endif
