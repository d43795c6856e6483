/* The dataflow executor behind `ofr_submit`. */
#ifndef OFFRAMP_PIPELINE_H
#define OFFRAMP_PIPELINE_H

#include "posix/pool.h"
#include "posix/system.h"

struct ofr_pipeline;

struct ofr_pipeline *ofr_start_pipeline(struct ofr_instance *instance, int threads);
offramp_job *ofr_enqueue(struct ofr_pipeline *pipeline, const struct ofr_entry *entry, void *const *ports);
void ofr_drain_pipeline(struct ofr_pipeline *pipeline);
/* Finishes the pending requests first, unless `orphaned`. NULL is allowed. */
void ofr_free_pipeline(struct ofr_pipeline *pipeline, bool orphaned);

#endif
