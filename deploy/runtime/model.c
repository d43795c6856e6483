/* An instance's life: opening, taking turns, surviving a fork, closing. */
#include "model.h"

#include <dlfcn.h>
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
    ofr_free_executor(&model->executor, orphaned);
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

/* Requests that were submitted earlier have their turn at the state first. */
static void settle_state(offramp_model *model) {
    if (model->pipeline && ofr_program_of(model)->state_count) ofr_drain_pipeline(model->pipeline);
}

static int start_executor(offramp_model *model) {
    if (model->executor.pool || !ofr_make_executor(&model->executor, ofr_program_of(model), model->threads)) return 0;
    ofr_free_executor(&model->executor, false);
    return -1;
}

static int prepare(offramp_model *model, const char *folder) {
    const struct ofr_program *program = ofr_program_of(model);
    struct ofr_seal seal;
    if (ofr_check_code(folder, &seal)) return -1;
    if (strcmp(seal.build_id, program->stamp + strlen(OFR_STAMP_PREFIX)))
        return ofr_fail("%s and the " OFR_LIBRARY_FILE " that this process has loaded come from different compiles; "
                        "load the library of that folder or, if several are linked, use offramp_open_bundle",
                        folder);
    if (ofr_map_params(folder, &seal, &model->params)) return -1;
    model->instance.params = model->params.data;
    for (int copy = 0; copy < 2; copy++)
        if (ofr_reserve(&model->instance.state[copy], program->state_bytes)) return -1;
    return ofr_make_request(&model->request, program) || start_executor(model) || offramp_reset(model);
}

static offramp_model *open_program(const struct ofr_program *program, const char *folder, int threads) {
    if (!folder) return ofr_fail("the bundle's folder is null"), NULL;
    if (threads < 1 || threads > MOST_THREADS)
        return ofr_fail("threads must be from 1 to %d, not %d", MOST_THREADS, threads), NULL;
    offramp_model *model = ofr_check_cpu(program->target, program->features) ? NULL : ofr_allocate(sizeof *model);
    if (!model) return NULL;
    model->instance.program = program;
    model->process = getpid();
    model->threads = threads;
    pthread_mutex_init(&model->lock, NULL);
    if (!prepare(model, folder)) return model;
    offramp_close(model);
    return NULL;
}

offramp_model *offramp_open(const char *folder, int threads) { return open_program(&ofr_program, folder, threads); }

/* A program's calls all go to the first library that it links, so that one runs the others' tables. If the first is
 * too old to have this function, the later calls would still go to it. */
offramp_model *offramp_open_bundle(const offramp_bundle *bundle, const char *folder, int threads) {
    if (!bundle) return ofr_fail("the bundle is null"), NULL;
    void *executable = dlopen(NULL, RTLD_LAZY); /* RTLD_DEFAULT would look in this library first */
    const void *first_linked = executable ? dlsym(executable, "ofr_program") : NULL;
    if (executable) dlclose(executable);
    if (bundle->abi_version == OFR_ABI_VERSION && (!first_linked || first_linked == &ofr_program))
        return open_program(bundle->program, folder, threads);
    return ofr_fail("the linked bundles come from different versions of Offramp; compile them all with one"), NULL;
}

int offramp_reset(offramp_model *model) {
    if (take_turn(model)) return -1;
    settle_state(model);
    const struct ofr_program *program = ofr_program_of(model);
    uint8_t *current = model->instance.state[model->instance.current_state].data;
    for (int i = 0; i < program->state_count; i++) {
        const struct ofr_state *state = &program->states[i];
        memcpy(current + state->offset, model->params.data + state->initial_offset, state->bytes);
    }
    pthread_mutex_unlock(&model->lock);
    return 0;
}

int ofr_run_observed(offramp_model *model, void *const *buffers, struct ofr_observer *observer) {
    if (take_turn(model)) return -1;
    settle_state(model);
    ofr_bind_ports(&model->request, ofr_program_of(model), buffers);
    int failure =
        start_executor(model) ? -1 : ofr_run_request(&model->instance, &model->request, &model->executor, observer);
    pthread_mutex_unlock(&model->lock);
    return failure;
}

int ofr_run(offramp_model *model, void *const *buffers) { return ofr_run_observed(model, buffers, NULL); }

offramp_job *ofr_submit(offramp_model *model, void *const *buffers) {
    if (take_turn(model)) return NULL;
    if (!model->pipeline) model->pipeline = ofr_start_pipeline(&model->instance, model->threads);
    offramp_job *job = model->pipeline ? ofr_enqueue(model->pipeline, buffers) : NULL;
    pthread_mutex_unlock(&model->lock);
    return job;
}

void ofr_shut_down(offramp_model *model) {
    lock_model(model);
    if (!model->closed) {
        model->closed = true;
        free_threads(model, false);
        ofr_free_request(&model->request);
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
