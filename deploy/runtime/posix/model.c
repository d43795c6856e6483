/* An instance's life: opening, taking turns, surviving a fork, closing. */
#include "posix/model.h"

#include <dlfcn.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "posix/cpu.h"
#include "posix/entries.h"
#include "posix/tensor.h"
#include "core/error.h"

#define MOST_THREADS 1024

static void free_threads(offramp_model *model, bool orphaned) {
    ofr_free_pipeline(model->pipeline, orphaned);
    model->pipeline = NULL;
    ofr_free_executor(model->executor, orphaned);
    model->executor = NULL;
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

/* A forked child starts its own. */
static int start_executor(offramp_model *model) {
    if (!model->executor) model->executor = ofr_start_executor(ofr_program_of(model), model->threads);
    return model->executor ? 0 : -1;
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
    if (ofr_reserve(&model->arena, ofr_request_bytes(program)) || ofr_reserve(&model->state, 2 * program->state_bytes))
        return -1;
    if (!(model->held = ofr_allocate(program->input_count * sizeof *model->held))) return -1;
    /* The weights end the params file. */
    model->instance.weights = model->params.data + model->params.bytes - program->weight_bytes;
    for (int copy = 0; copy < 2; copy++) model->instance.state[copy] = model->state.data + copy * program->state_bytes;
    ofr_reset_instance(&model->instance);
    return start_executor(model);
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

offramp_model *offramp_open(const char *folder, int threads) { return open_program(&ofr_table, folder, threads); }

/* An application's calls all go to the first library that it links, whose runtime then runs the others' tables. So that
 * library must be this one, and the table must be of its version. */
offramp_model *offramp_open_bundle(const offramp_bundle *bundle, const char *folder, int threads) {
    if (!bundle) return ofr_fail("the bundle is null"), NULL;
    void *executable = dlopen(NULL, RTLD_LAZY); /* RTLD_DEFAULT would look in this library first */
    const void *first_linked = executable ? dlsym(executable, "ofr_run") : NULL;
    if (executable) dlclose(executable);
    if (bundle->abi_version == OFR_ABI_VERSION && (!first_linked || first_linked == ofr_run))
        return open_program(bundle->program, folder, threads);
    return ofr_fail("the linked bundles come from different versions of Offramp; compile them all with one"), NULL;
}

int offramp_reset(offramp_model *model) {
    if (take_turn(model)) return -1;
    settle_state(model);
    ofr_reset_instance(&model->instance);
    pthread_mutex_unlock(&model->lock);
    return 0;
}

int ofr_hold(offramp_model *model, void *const *buffers) {
    if (take_turn(model)) return -1;
    model->instance.held = memcpy(model->held, buffers, ofr_program_of(model)->input_count * sizeof *buffers);
    model->instance.converted_for = NULL;
    pthread_mutex_unlock(&model->lock);
    return 0;
}

static int take_turn_at_entry(offramp_model *model, int entry) {
    if (model && (entry < 0 || entry >= ofr_program_of(model)->entry_count))
        return ofr_fail("this runner is older than the bundle; run `offramp package` again");
    return take_turn(model);
}

/* With `tokens`, a decoder takes that many. */
static int run_in_turn(offramp_model *model, void *const *buffers, int entry, int tokens,
                       struct ofr_observer *observer) {
    if (take_turn_at_entry(model, entry)) return -1;
    settle_state(model);
    int failure = start_executor(model);
    if (!failure) {
        const struct ofr_program *program = ofr_program_of(model);
        void *ports[program->input_count + program->output_count + 1];
        const struct ofr_request request = {&program->entries[entry], ports, model->arena.data};
        ofr_place_ports(program, request.entry, buffers, request.arena, ports);
        model->executor->observer = observer;
        uint64_t callers_mode = ofr_enter_float_mode();
        failure = tokens ? ofr_run_tokens(&model->instance, &request, model->executor, tokens)
                         : ofr_run_request(&model->instance, &request, model->executor);
        ofr_set_float_mode(callers_mode);
        if (failure) ofr_blame_input(request.entry->ports, buffers, program->input_count);
    }
    pthread_mutex_unlock(&model->lock);
    return failure;
}

int ofr_run_observed(offramp_model *model, void *const *buffers, int entry, struct ofr_observer *observer) {
    return run_in_turn(model, buffers, entry, 0, observer);
}

int ofr_run(offramp_model *model, void *const *buffers, int entry) {
    return run_in_turn(model, buffers, entry, 0, NULL);
}

int ofr_run_objects(offramp_model *model, const char *const *objects, int entry, int field) {
    const int count = ofr_program_of(model)->input_count + ofr_program_of(model)->output_count;
    void *buffers[count + 1];
    for (int i = 0; i < count; i++) memcpy(&buffers[i], objects[i] + field, sizeof *buffers);
    return run_in_turn(model, buffers, entry, 0, NULL);
}

int ofr_decode(offramp_model *model, void *const *buffers, int tokens) {
    return run_in_turn(model, buffers, 0, tokens, NULL);
}

offramp_job *ofr_submit(offramp_model *model, void *const *buffers, int entry) {
    if (take_turn_at_entry(model, entry)) return NULL;
    if (!model->pipeline) model->pipeline = ofr_start_pipeline(&model->instance, model->threads);
    const struct ofr_entry *chosen = &ofr_program_of(model)->entries[entry];
    offramp_job *job = model->pipeline ? ofr_enqueue(model->pipeline, chosen, buffers) : NULL;
    pthread_mutex_unlock(&model->lock);
    return job;
}

struct ofr_context *ofr_context_of(offramp_model *model) { return &model->executor->context; }

void ofr_shut_down(offramp_model *model) {
    lock_model(model);
    if (!model->closed) {
        model->closed = true;
        free_threads(model, false);
        free(model->held);
        ofr_release(&model->arena);
        ofr_release(&model->state);
        ofr_unmap_file(&model->params);
    }
    pthread_mutex_unlock(&model->lock);
}

void offramp_close(offramp_model *model) {
    if (!model) return;
    ofr_shut_down(model);
    free(model);
}
