/* Each device is a thread that runs whichever of its nodes is ready, from the oldest request first. Every pending
 * request has its own arena. One lock guards the bookkeeping, and is never held while a node runs. */
#include "posix/pipeline.h"

#include <stdlib.h>
#include <string.h>

#include "core/error.h"
#include "posix/cpu.h"
#include "posix/entries.h"
#include "posix/library.h"
#include "posix/tensor.h"

#define MOST_PENDING 4
#define SUCCEEDED -1

struct offramp_job {
    atomic_int done;
    bool failed;
    char error[OFR_ERROR_BYTES];
};

struct queue {
    int *nodes; /* room for all of them, since each is queued once in a request */
    int head, tail;
};

/* A pending request, and how far it has come. */
struct slot {
    struct ofr_request request;
    struct ofr_region arena;
    void **ports;
    offramp_job *job;
    int *waiting_for; /* per node, its unfinished predecessors, or SUCCEEDED */
    struct queue ready[OFR_DEVICES];
    int unfinished;
};

struct device {
    struct ofr_pipeline *pipeline;
    struct ofr_executor *executor;
    pthread_t thread;
    bool started;
};

struct ofr_pipeline {
    struct ofr_instance *instance;
    const struct ofr_program *program;
    pthread_mutex_t lock;
    pthread_cond_t node_ready, slot_freed;
    bool stopping;
    uint64_t oldest, next; /* request numbers */
    struct slot slots[MOST_PENDING];
    struct device devices[OFR_DEVICES];
};

static struct slot *slot_of(struct ofr_pipeline *pipeline, uint64_t number) {
    return &pipeline->slots[number % MOST_PENDING];
}

static void make_ready(struct ofr_pipeline *pipeline, struct slot *slot, int node) {
    struct queue *queue = &slot->ready[slot->request.entry->nodes[node].device];
    queue->nodes[queue->tail++] = node;
    pthread_cond_broadcast(&pipeline->node_ready);
}

static void start_request(struct ofr_pipeline *pipeline, struct slot *slot) {
    for (int node = 0; node < slot->request.entry->node_count; node++)
        if (!slot->waiting_for[node]) make_ready(pipeline, slot, node);
}

static void finish_request(struct ofr_pipeline *pipeline, struct slot *slot) {
    for (int node = 0; slot->job->failed && node < slot->request.entry->node_count; node++)
        if (slot->waiting_for[node] == SUCCEEDED)
            ofr_undo_node(&slot->request.entry->nodes[node], pipeline->instance, &slot->request);
    if (pipeline->program->state_count && !slot->job->failed) pipeline->instance->current_state ^= 1;
    atomic_int *done = &slot->job->done;
    *done = true;
    ofr_wake(done);
    while (pipeline->oldest < pipeline->next && !slot_of(pipeline, pipeline->oldest)->unfinished) pipeline->oldest++;
    /* A request with state starts from what the one before it left. */
    if (pipeline->program->state_count && pipeline->oldest < pipeline->next)
        start_request(pipeline, slot_of(pipeline, pipeline->oldest));
    pthread_cond_broadcast(&pipeline->slot_freed);
}

static void run_ready_node(struct device *device, struct slot *slot, struct queue *queue) {
    struct ofr_pipeline *pipeline = device->pipeline;
    const struct ofr_node *node = &slot->request.entry->nodes[queue->nodes[queue->head++]];
    if (!slot->job->failed) {
        pthread_mutex_unlock(&pipeline->lock);
        int failure = ofr_run_node(node, pipeline->instance, &slot->request, device->executor);
        if (failure) ofr_blame_input(slot->request.entry->ports, slot->ports, pipeline->program->input_count);
        pthread_mutex_lock(&pipeline->lock);
        if (!failure) slot->waiting_for[node - slot->request.entry->nodes] = SUCCEEDED;
        if (failure && !slot->job->failed) {
            slot->job->failed = true;
            strcpy(slot->job->error, offramp_last_error());
        }
    }
    for (int i = 0; i < node->successor_count; i++)
        if (!--slot->waiting_for[node->successors[i]]) make_ready(pipeline, slot, node->successors[i]);
    if (!--slot->unfinished) finish_request(pipeline, slot);
}

static void *serve(void *argument) {
    struct device *device = argument;
    struct ofr_pipeline *pipeline = device->pipeline;
    ofr_enter_float_mode();
    pthread_mutex_lock(&pipeline->lock);
    for (uint64_t number = pipeline->oldest; !pipeline->stopping;) {
        struct slot *slot = slot_of(pipeline, number);
        struct queue *queue = &slot->ready[device - pipeline->devices];
        if (number < pipeline->next && queue->head == queue->tail) {
            number++;
            continue;
        }
        if (number < pipeline->next) run_ready_node(device, slot, queue);
        else pthread_cond_wait(&pipeline->node_ready, &pipeline->lock);
        number = pipeline->oldest;
    }
    pthread_mutex_unlock(&pipeline->lock);
    return NULL;
}

offramp_job *ofr_enqueue(struct ofr_pipeline *pipeline, const struct ofr_entry *entry, void *const *ports) {
    offramp_job *job = ofr_allocate(sizeof *job);
    if (!job) return NULL;
    pthread_mutex_lock(&pipeline->lock);
    while (pipeline->next - pipeline->oldest == MOST_PENDING) pthread_cond_wait(&pipeline->slot_freed, &pipeline->lock);
    bool first_in_line = pipeline->next == pipeline->oldest;
    struct slot *slot = slot_of(pipeline, pipeline->next++);
    slot->job = job;
    slot->unfinished = entry->node_count;
    for (int node = 0; node < entry->node_count; node++) slot->waiting_for[node] = entry->nodes[node].predecessor_count;
    for (int device = 0; device < OFR_DEVICES; device++) slot->ready[device].head = slot->ready[device].tail = 0;
    ofr_place_ports(pipeline->program, entry, ports, slot->arena.data, slot->ports);
    slot->request = (struct ofr_request){entry, slot->ports, slot->arena.data};
    if (!slot->unfinished) finish_request(pipeline, slot);
    else if (first_in_line || !pipeline->program->state_count) start_request(pipeline, slot);
    pthread_mutex_unlock(&pipeline->lock);
    return job;
}

int offramp_done(const offramp_job *job) { return !job || job->done; }

int offramp_wait(offramp_job *job) { return job ? ofr_wait(job) : ofr_fail("the job is null"); }

int ofr_wait(offramp_job *job) {
    while (!job->done) ofr_sleep_on(&job->done, false);
    int failure = job->failed ? ofr_fail("%s", job->error) : 0;
    free(job);
    return failure;
}

void ofr_drain_pipeline(struct ofr_pipeline *pipeline) {
    pthread_mutex_lock(&pipeline->lock);
    while (pipeline->oldest < pipeline->next) pthread_cond_wait(&pipeline->slot_freed, &pipeline->lock);
    pthread_mutex_unlock(&pipeline->lock);
}

static int make_slot(struct slot *slot, const struct ofr_program *program) {
    int most_nodes = 0;
    for (int i = 0; i < program->entry_count; i++)
        if (program->entries[i].node_count > most_nodes) most_nodes = program->entries[i].node_count;
    slot->waiting_for = ofr_allocate((1 + OFR_DEVICES) * most_nodes * sizeof(int));
    if (!slot->waiting_for ||
        !(slot->ports = ofr_allocate((program->input_count + program->output_count) * sizeof(void *))))
        return -1;
    for (int device = 0; device < OFR_DEVICES; device++)
        slot->ready[device].nodes = slot->waiting_for + (1 + device) * most_nodes;
    return ofr_reserve(&slot->arena, ofr_request_bytes(program));
}

static int start_devices(struct ofr_pipeline *pipeline, int threads) {
    bool used[OFR_DEVICES] = {false};
    for (int i = 0; i < pipeline->program->entry_count; i++) {
        const struct ofr_entry *entry = &pipeline->program->entries[i];
        for (int node = 0; node < entry->node_count; node++) used[entry->nodes[node].device] = true;
    }
    if (used[OFR_CPU] && used[OFR_ACCELERATOR]) threads = (threads + 1) / 2;
    for (int i = 0; i < OFR_DEVICES; i++) {
        struct device *device = &pipeline->devices[i];
        device->pipeline = pipeline;
        if (used[i] && (!(device->executor = ofr_start_executor(pipeline->program, threads)) ||
                        ofr_start_thread(&device->thread, serve, device)))
            return -1;
        device->started = used[i];
    }
    return 0;
}

struct ofr_pipeline *ofr_start_pipeline(struct ofr_instance *instance, int threads) {
    struct ofr_pipeline *pipeline = ofr_allocate(sizeof *pipeline);
    if (!pipeline) return NULL;
    pipeline->instance = instance;
    pipeline->program = instance->program;
    pthread_mutex_init(&pipeline->lock, NULL);
    pthread_cond_init(&pipeline->node_ready, NULL);
    pthread_cond_init(&pipeline->slot_freed, NULL);
    int failure = 0;
    for (int i = 0; i < MOST_PENDING && !failure; i++) failure = make_slot(&pipeline->slots[i], pipeline->program);
    if (!failure && !start_devices(pipeline, threads)) return pipeline;
    ofr_free_pipeline(pipeline, false);
    return NULL;
}

void ofr_free_pipeline(struct ofr_pipeline *pipeline, bool orphaned) {
    if (!pipeline) return;
    if (!orphaned) {
        ofr_drain_pipeline(pipeline);
        pthread_mutex_lock(&pipeline->lock);
        pipeline->stopping = true;
        pthread_cond_broadcast(&pipeline->node_ready);
        pthread_mutex_unlock(&pipeline->lock);
    }
    for (struct device *device = pipeline->devices; device < pipeline->devices + OFR_DEVICES; device++) {
        if (device->started && !orphaned) pthread_join(device->thread, NULL);
        ofr_free_executor(device->executor, orphaned);
    }
    for (int i = 0; i < MOST_PENDING; i++) {
        ofr_release(&pipeline->slots[i].arena);
        free(pipeline->slots[i].ports);
        free(pipeline->slots[i].waiting_for);
    }
    free(pipeline);
}
