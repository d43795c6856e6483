/* Each device is a thread that runs whichever of its nodes is ready, from the oldest frame first. Every frame in flight
 * has its own arena. One lock guards the bookkeeping, and is never held while a node runs. */
#include "pipeline.h"

#include <stdlib.h>
#include <string.h>

#include "cpu.h"
#include "error.h"

#define FRAMES_IN_FLIGHT 4

struct ofr_job {
    atomic_int done;
    bool failed;
    char error[OFR_ERROR_BYTES];
};

struct queue {
    int *nodes; /* room for all of them, since each is queued once in a frame */
    int head, tail;
};

struct flight {
    struct ofr_frame frame;
    struct ofr_job *job;
    int *waiting_for; /* per node, its unfinished predecessors */
    struct queue ready[OFR_DEVICES];
    int unfinished;
};

struct device {
    struct ofr_pipeline *pipeline;
    struct ofr_lane lane;
    pthread_t thread;
    bool started;
};

struct ofr_pipeline {
    struct ofr_instance *instance;
    pthread_mutex_t lock;
    pthread_cond_t node_ready, flight_retired;
    bool stopping;
    uint64_t oldest, next; /* frame numbers */
    struct flight flights[FRAMES_IN_FLIGHT];
    struct device devices[OFR_DEVICES];
};

static struct flight *flight_of(struct ofr_pipeline *pipeline, uint64_t frame) {
    return &pipeline->flights[frame % FRAMES_IN_FLIGHT];
}

static void make_ready(struct ofr_pipeline *pipeline, struct flight *flight, int node) {
    struct queue *queue = &flight->ready[ofr_program.nodes[node].device];
    queue->nodes[queue->tail++] = node;
    pthread_cond_broadcast(&pipeline->node_ready);
}

static void launch(struct ofr_pipeline *pipeline, struct flight *flight) {
    ofr_bind_state(&flight->frame, pipeline->instance);
    for (int node = 0; node < ofr_program.node_count; node++)
        if (!flight->waiting_for[node]) make_ready(pipeline, flight, node);
}

static void land(struct ofr_pipeline *pipeline, struct flight *flight) {
    if (ofr_program.state_count && !flight->job->failed) pipeline->instance->current_state ^= 1;
    atomic_int *done = &flight->job->done;
    *done = true;
    ofr_wake(done);
    while (pipeline->oldest < pipeline->next && !flight_of(pipeline, pipeline->oldest)->unfinished) pipeline->oldest++;
    /* A frame with state starts from what the one before it left. */
    if (ofr_program.state_count && pipeline->oldest < pipeline->next)
        launch(pipeline, flight_of(pipeline, pipeline->oldest));
    pthread_cond_broadcast(&pipeline->flight_retired);
}

static void run_ready_node(struct device *device, struct flight *flight, struct queue *queue) {
    struct ofr_pipeline *pipeline = device->pipeline;
    const struct ofr_node *node = &ofr_program.nodes[queue->nodes[queue->head++]];
    if (!flight->job->failed) {
        pthread_mutex_unlock(&pipeline->lock);
        int failure = ofr_run_node(node, pipeline->instance, &flight->frame, &device->lane);
        pthread_mutex_lock(&pipeline->lock);
        if (failure && !flight->job->failed) {
            flight->job->failed = true;
            strcpy(flight->job->error, offramp_last_error());
        }
    }
    for (int i = 0; i < node->successor_count; i++)
        if (!--flight->waiting_for[node->successors[i]]) make_ready(pipeline, flight, node->successors[i]);
    if (!--flight->unfinished) land(pipeline, flight);
}

static void *serve(void *argument) {
    struct device *device = argument;
    struct ofr_pipeline *pipeline = device->pipeline;
    ofr_enter_float_mode();
    pthread_mutex_lock(&pipeline->lock);
    for (uint64_t frame = pipeline->oldest; !pipeline->stopping;) {
        struct flight *flight = flight_of(pipeline, frame);
        struct queue *queue = &flight->ready[device - pipeline->devices];
        if (frame < pipeline->next && queue->head == queue->tail) {
            frame++;
            continue;
        }
        if (frame < pipeline->next) run_ready_node(device, flight, queue);
        else pthread_cond_wait(&pipeline->node_ready, &pipeline->lock);
        frame = pipeline->oldest;
    }
    pthread_mutex_unlock(&pipeline->lock);
    return NULL;
}

struct ofr_job *ofr_enqueue(struct ofr_pipeline *pipeline, void *const *buffers) {
    struct ofr_job *job = ofr_allocate(sizeof *job);
    if (!job) return NULL;
    pthread_mutex_lock(&pipeline->lock);
    while (pipeline->next - pipeline->oldest == FRAMES_IN_FLIGHT)
        pthread_cond_wait(&pipeline->flight_retired, &pipeline->lock);
    bool first_in_line = pipeline->next == pipeline->oldest;
    struct flight *flight = flight_of(pipeline, pipeline->next++);
    flight->job = job;
    flight->unfinished = ofr_program.node_count;
    for (int node = 0; node < ofr_program.node_count; node++)
        flight->waiting_for[node] = ofr_program.nodes[node].predecessor_count;
    for (int device = 0; device < OFR_DEVICES; device++) flight->ready[device].head = flight->ready[device].tail = 0;
    ofr_bind_ports(&flight->frame, buffers);
    if (!flight->unfinished) land(pipeline, flight);
    else if (first_in_line || !ofr_program.state_count) launch(pipeline, flight);
    pthread_mutex_unlock(&pipeline->lock);
    return job;
}

int ofr_wait(struct ofr_job *job) {
    while (!job->done) ofr_sleep_on(&job->done, false);
    int failure = job->failed ? ofr_fail("%s", job->error) : 0;
    free(job);
    return failure;
}

void ofr_drain_pipeline(struct ofr_pipeline *pipeline) {
    pthread_mutex_lock(&pipeline->lock);
    while (pipeline->oldest < pipeline->next) pthread_cond_wait(&pipeline->flight_retired, &pipeline->lock);
    pthread_mutex_unlock(&pipeline->lock);
}

static int make_flight(struct flight *flight) {
    flight->waiting_for = ofr_allocate((1 + OFR_DEVICES) * ofr_program.node_count * sizeof(int));
    if (!flight->waiting_for) return -1;
    for (int device = 0; device < OFR_DEVICES; device++)
        flight->ready[device].nodes = flight->waiting_for + (1 + device) * ofr_program.node_count;
    return ofr_make_frame(&flight->frame);
}

static int start_devices(struct ofr_pipeline *pipeline, int threads) {
    bool used[OFR_DEVICES] = {false};
    for (int node = 0; node < ofr_program.node_count; node++) used[ofr_program.nodes[node].device] = true;
    if (used[OFR_CPU] && used[OFR_ACCELERATOR]) threads = (threads + 1) / 2;
    for (int i = 0; i < OFR_DEVICES; i++) {
        struct device *device = &pipeline->devices[i];
        device->pipeline = pipeline;
        if (used[i] && (ofr_make_lane(&device->lane, threads) || ofr_start_thread(&device->thread, serve, device)))
            return -1;
        device->started = used[i];
    }
    return 0;
}

struct ofr_pipeline *ofr_start_pipeline(struct ofr_instance *instance, int threads) {
    struct ofr_pipeline *pipeline = ofr_allocate(sizeof *pipeline);
    if (!pipeline) return NULL;
    pipeline->instance = instance;
    pthread_mutex_init(&pipeline->lock, NULL);
    pthread_cond_init(&pipeline->node_ready, NULL);
    pthread_cond_init(&pipeline->flight_retired, NULL);
    int failure = 0;
    for (int i = 0; i < FRAMES_IN_FLIGHT && !failure; i++) failure = make_flight(&pipeline->flights[i]);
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
        ofr_free_lane(&device->lane, orphaned);
    }
    for (int i = 0; i < FRAMES_IN_FLIGHT; i++) {
        ofr_free_frame(&pipeline->flights[i].frame);
        free(pipeline->flights[i].waiting_for);
    }
    free(pipeline);
}
