/* Each worker has a mailbox, which the caller fills with a fixed share of the loop, so that from layer to layer a core
 * finds its own rows in its cache. A worker must claim its share: if it is asleep or has no core, the caller takes the
 * share back and does it, so more threads are never much slower than one. */
#include "posix/pool.h"

#include <sched.h>
#include <stdlib.h>

#include "posix/cpu.h"
#include "posix/system.h"

/* Neighbouring cache lines are prefetched together, so what different threads write is kept this far apart. */
#define CACHE_LINE_PAIR 128
#define PAUSES_PER_LOOK 64
#define BUSY_NANOSECONDS 50000    /* after this, a waiting thread offers its core to others */
#define AWAKE_NANOSECONDS 2000000 /* after this, a worker sleeps; long enough to bridge back-to-back runs */

enum { IDLE, POSTED, CLAIMED, ASLEEP, STOPPING };

struct worker {
    _Alignas(OFR_ALIGNMENT) atomic_int state;
    int begin, end;
    ofr_task task;
    const void *closure;
    void *workspace;
    int64_t busy_nanoseconds;
    pthread_t thread;
    char padding[CACHE_LINE_PAIR]; /* keeps the next mailbox out of this one's cache lines */
};

struct ofr_pool {
    struct ofr_executor executor; /* first, so that its context's callbacks can find the pool */
    struct ofr_region memory;     /* the scratch and then the workspaces, so that they can share a huge page */
    int worker_count;
    struct worker *workers;
};

struct waiting {
    unsigned pauses;
    int64_t since;
};

/* One turn of a spin. Returns roughly how long the wait has lasted. */
static int64_t spin(struct waiting *waiting, int64_t busy_nanoseconds) {
    ofr_pause();
    if (++waiting->pauses % PAUSES_PER_LOOK) return 0;
    int64_t now = ofr_nanoseconds();
    if (!waiting->since) waiting->since = now;
    if (now - waiting->since >= busy_nanoseconds) sched_yield();
    return now - waiting->since;
}

static bool change(atomic_int *state, int from, int to) { return atomic_compare_exchange_strong(state, &from, to); }

static void *work(void *argument) {
    struct worker *worker = argument;
    ofr_enter_float_mode();
    for (struct waiting waiting = {0};;) {
        int state = atomic_load_explicit(&worker->state, memory_order_relaxed);
        if (state == STOPPING) return NULL;
        if (state == POSTED && change(&worker->state, POSTED, CLAIMED)) {
            worker->task(worker->closure, worker->begin, worker->end, worker->workspace);
            atomic_store_explicit(&worker->state, IDLE, memory_order_release);
            waiting = (struct waiting){0};
        } else if (spin(&waiting, worker->busy_nanoseconds) > AWAKE_NANOSECONDS &&
                   change(&worker->state, IDLE, ASLEEP)) {
            while (worker->state == ASLEEP) ofr_sleep_on(&worker->state, ASLEEP);
            waiting = (struct waiting){0};
        }
    }
}

static void post(struct worker *worker, int state) {
    if (atomic_exchange(&worker->state, state) == ASLEEP) ofr_wake(&worker->state);
}

static void share_out(struct ofr_context *context, ofr_task task, const void *closure, int count) {
    struct ofr_pool *pool = (struct ofr_pool *)context;
    if (count <= 0) return;
    int shares = count <= pool->worker_count ? count : pool->worker_count + 1;
    struct worker *first = pool->workers, *last = first + shares - 1;
    for (int share = 1; share < shares; share++) {
        struct worker *worker = first + share - 1;
        worker->task = task;
        worker->closure = closure;
        worker->begin = (int)((int64_t)count * share / shares);
        worker->end = (int)((int64_t)count * (share + 1) / shares);
        post(worker, POSTED);
    }
    task(closure, 0, count / shares, context->workspace);
    for (struct worker *worker = first; worker < last; worker++)
        if (atomic_load_explicit(&worker->state, memory_order_relaxed) == POSTED &&
            change(&worker->state, POSTED, IDLE))
            task(closure, worker->begin, worker->end, worker->workspace);
    struct waiting waiting = {0};
    for (struct worker *worker = first; worker < last; worker++)
        while (atomic_load_explicit(&worker->state, memory_order_acquire) == CLAIMED)
            spin(&waiting, worker->busy_nanoseconds);
}

struct ofr_executor *ofr_start_executor(const struct ofr_program *program, int threads) {
    struct ofr_pool *pool = ofr_allocate(sizeof *pool);
    if (!pool) return NULL;
    size_t scratch_bytes = ofr_round_up(program->scratch_bytes, CACHE_LINE_PAIR);
    size_t stride = ofr_round_up(program->workspace_bytes, CACHE_LINE_PAIR);
    pool->workers = ofr_allocate((threads - 1) * sizeof *pool->workers);
    bool ready = pool->workers && !ofr_reserve(&pool->memory, scratch_bytes + threads * stride);
    uint8_t *workspaces = ready ? pool->memory.data + scratch_bytes : NULL;
    pool->executor = (struct ofr_executor){{.parallel = share_out, .workspace = workspaces}, pool->memory.data};
    while (ready && pool->worker_count < threads - 1) {
        struct worker *worker = &pool->workers[pool->worker_count];
        worker->workspace = workspaces + (pool->worker_count + 1) * stride;
        worker->busy_nanoseconds = threads > ofr_core_count() ? 0 : BUSY_NANOSECONDS;
        ready = !ofr_start_thread(&worker->thread, work, worker);
        pool->worker_count += ready;
    }
    if (ready) return &pool->executor;
    ofr_free_executor(&pool->executor, false);
    return NULL;
}

void ofr_free_executor(struct ofr_executor *executor, bool orphaned) {
    struct ofr_pool *pool = (struct ofr_pool *)executor;
    if (!pool) return;
    for (int i = 0; i < pool->worker_count && !orphaned; i++) {
        post(&pool->workers[i], STOPPING);
        pthread_join(pool->workers[i].thread, NULL);
    }
    ofr_release(&pool->memory);
    free(pool->workers);
    free(pool);
}
