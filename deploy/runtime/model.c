/* An instance's life: opening, taking turns, surviving a fork, closing. */
#include "model.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cpu.h"
#include "error.h"

#define MOST_THREADS 1024

static void free_threads(offramp_model *model, bool orphaned) {
    ofr_free_pipeline(model->pipeline, orphaned);
    model->pipeline = NULL;
    ofr_free_lane(&model->lane, orphaned);
}

/* A forked child inherits neither the threads nor a usable lock. Comparing process ids notices that without a
 * pthread_atfork handler, which would outlive this library once it is unloaded. */
static void lock_model(offramp_model *model) {
    int self = getpid();
    for (int owner; (owner = model->process) != self;) {
        if (owner == -self || !atomic_compare_exchange_strong(&model->process, &owner, -self)) {
            sched_yield();
            continue;
        }
        pthread_mutex_init(&model->lock, NULL);
        if (!model->closed) free_threads(model, true);
        model->process = self;
    }
    pthread_mutex_lock(&model->lock);
}

/* Takes the lock, unless it fails. */
static int take_turn(offramp_model *model) {
    if (!model) return ofr_fail("the model is null");
    lock_model(model);
    if (!model->closed) return 0;
    pthread_mutex_unlock(&model->lock);
    return ofr_fail("the model is closed; load the bundle again");
}

/* Frames that were submitted earlier have their turn at the state first. */
static void settle_state(offramp_model *model) {
    if (model->pipeline && ofr_program.state_count) ofr_drain_pipeline(model->pipeline);
}

static int start_lane(offramp_model *model) {
    if (model->lane.pool || !ofr_make_lane(&model->lane, model->threads)) return 0;
    ofr_free_lane(&model->lane, false);
    return -1;
}

static int prepare(offramp_model *model, const char *folder) {
    struct ofr_seal seal;
    if (ofr_check_code(folder, &seal)) return -1;
    if (strcmp(seal.build_id, ofr_program.stamp + strlen(OFR_STAMP_PREFIX)))
        return ofr_fail("%s and the " OFR_LIBRARY_FILE " that this process has loaded come from different compiles; "
                        "load the library of that folder",
                        folder);
    if (ofr_map_params(folder, &seal, &model->params)) return -1;
    model->instance.params = model->params.data;
    for (int copy = 0; copy < 2; copy++)
        if (ofr_reserve(&model->instance.state[copy], ofr_program.state_bytes)) return -1;
    return ofr_make_frame(&model->frame) || start_lane(model) || offramp_reset(model);
}

offramp_model *offramp_open(const char *folder, int threads) {
    if (!folder) return ofr_fail("the bundle's folder is null"), NULL;
    if (threads < 1 || threads > MOST_THREADS)
        return ofr_fail("threads must be from 1 to %d, not %d", MOST_THREADS, threads), NULL;
    offramp_model *model = ofr_check_cpu(ofr_program.target, ofr_program.features) ? NULL : ofr_allocate(sizeof *model);
    if (!model) return NULL;
    model->process = getpid();
    model->threads = threads;
    pthread_mutex_init(&model->lock, NULL);
    if (!prepare(model, folder)) return model;
    offramp_close(model);
    return NULL;
}

int offramp_reset(offramp_model *model) {
    if (take_turn(model)) return -1;
    settle_state(model);
    uint8_t *current = model->instance.state[model->instance.current_state].data;
    for (int i = 0; i < ofr_program.state_count; i++) {
        const struct ofr_state *state = &ofr_program.states[i];
        memcpy(current + state->offset, model->params.data + state->initial_offset, state->bytes);
    }
    pthread_mutex_unlock(&model->lock);
    return 0;
}

int ofr_run_observed(offramp_model *model, void *const *buffers, struct ofr_observer *observer) {
    if (take_turn(model)) return -1;
    settle_state(model);
    ofr_bind_ports(&model->frame, buffers);
    int failure = start_lane(model) ? -1 : ofr_run_frame(&model->instance, &model->frame, &model->lane, observer);
    pthread_mutex_unlock(&model->lock);
    return failure;
}

int ofr_run(offramp_model *model, void *const *buffers) { return ofr_run_observed(model, buffers, NULL); }

struct ofr_job *ofr_submit(offramp_model *model, void *const *buffers) {
    if (take_turn(model)) return NULL;
    if (!model->pipeline) model->pipeline = ofr_start_pipeline(&model->instance, model->threads);
    struct ofr_job *job = model->pipeline ? ofr_enqueue(model->pipeline, buffers) : NULL;
    pthread_mutex_unlock(&model->lock);
    return job;
}

void ofr_shut_down(offramp_model *model) {
    lock_model(model);
    if (!model->closed) {
        model->closed = true;
        free_threads(model, false);
        ofr_free_frame(&model->frame);
        ofr_release(&model->instance.state[0]);
        ofr_release(&model->instance.state[1]);
        ofr_unmap_file(&model->params);
    }
    pthread_mutex_unlock(&model->lock);
}

void offramp_close(offramp_model *model) {
    if (!model) return;
    ofr_shut_down(model);
    free(model);
}
