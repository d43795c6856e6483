/* Each thread has a fixed share of a loop, so that from layer to layer a core finds its own rows in its cache. A worker
 * must claim its share from its mailbox: if it is asleep or has no core, the caller takes the share back and does it,
 * so more threads are never much slower than one.
 *
 * With equal shares, a little core holds up the big ones. So shares are cut into pieces, and a thread that has finished
 * its own takes pieces of the others'. A kernel repeats some set-up for each piece, so where that help is seldom
 * needed, only an occasional loop is cut, to see whether it still is not. */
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

#define PIECES 4
#define LOOPS_PER_TRIAL 17 /* a prime, so that trials visit every layer of most models */
#define UNEVEN 8           /* by this many more cut loops that needed help than not, the cores count as unequal */

struct loop {
    ofr_task task;
    const void *closure;
    int count, shares, pieces; /* `pieces` in each share */
};

enum { IDLE, POSTED, CLAIMED, ASLEEP, STOPPING };

struct worker {
    _Alignas(OFR_ALIGNMENT) atomic_int state;
    atomic_int next_piece;
    struct loop loop;
    struct ofr_pool *pool;
    void *workspace;
    int64_t busy_nanoseconds;
    pthread_t thread;
    char padding[CACHE_LINE_PAIR]; /* keeps the next mailbox out of this one's cache lines */
};

struct ofr_pool {
    struct ofr_executor executor; /* first, so that its context's callbacks can find the pool */
    struct ofr_region memory;     /* the scratch and then the workspaces, so that they can share a huge page */
    int threads;
    struct worker *workers; /* the first is the caller, which has no thread of ours */
    unsigned loops;
    int unevenness;
    atomic_bool helped; /* in this loop, a thread took over part of a share that another had begun */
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

/* Does the pieces of a share that nobody has taken. */
static void finish_share(const struct worker *self, const struct loop *loop, int share) {
    struct worker *owner = &self->pool->workers[share];
    const int64_t total = loop->shares * loop->pieces, first = share * loop->pieces;
    for (int piece, taken = 0; (piece = owner->next_piece++) < loop->pieces; taken++) {
        if (piece && !taken && owner != self) self->pool->helped = true;
        loop->task(loop->closure, (int)(loop->count * (first + piece) / total),
                   (int)(loop->count * (first + piece + 1) / total), self->workspace);
    }
}

static void take_part(const struct worker *self, const struct loop *loop) {
    const int own = (int)(self - self->pool->workers), visited = loop->pieces > 1 ? loop->shares : 1;
    for (int step = 0; step < visited; step++) finish_share(self, loop, (own + step) % loop->shares);
}

static void *work(void *argument) {
    struct worker *worker = argument;
    ofr_enter_float_mode();
    for (struct waiting waiting = {0};;) {
        int state = atomic_load_explicit(&worker->state, memory_order_relaxed);
        if (state == STOPPING) return NULL;
        if (state == POSTED && change(&worker->state, POSTED, CLAIMED)) {
            take_part(worker, &worker->loop);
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

static int pieces_for(struct ofr_pool *pool, int items_in_a_share) {
    if (pool->unevenness < UNEVEN && ++pool->loops % LOOPS_PER_TRIAL) return 1;
    return items_in_a_share < PIECES ? items_in_a_share : PIECES;
}

static void share_out(struct ofr_context *context, ofr_task task, const void *closure, int count) {
    struct ofr_pool *pool = (struct ofr_pool *)context;
    struct worker *caller = pool->workers;
    const int shares = count < pool->threads ? count : pool->threads;
    if (shares == 1) task(closure, 0, count, caller->workspace);
    if (shares <= 1) return;
    const struct loop loop = {task, closure, count, shares, pieces_for(pool, count / shares)};
    for (int share = 0; share < shares; share++)
        atomic_store_explicit(&caller[share].next_piece, 0, memory_order_relaxed);
    for (int share = 1; share < shares; share++) {
        caller[share].loop = loop;
        post(&caller[share], POSTED);
    }
    take_part(caller, &loop);
    for (int share = 1; share < shares; share++)
        if (atomic_load_explicit(&caller[share].state, memory_order_relaxed) == POSTED &&
            change(&caller[share].state, POSTED, IDLE))
            finish_share(caller, &loop, share);
    struct waiting waiting = {0};
    for (int share = 1; share < shares; share++)
        while (atomic_load_explicit(&caller[share].state, memory_order_acquire) == CLAIMED)
            spin(&waiting, caller[share].busy_nanoseconds);
    if (loop.pieces == 1) return;
    if (atomic_exchange(&pool->helped, false)) pool->unevenness += pool->unevenness < 2 * UNEVEN;
    else pool->unevenness -= pool->unevenness > 0;
}

struct ofr_executor *ofr_start_executor(const struct ofr_program *program, int threads) {
    struct ofr_pool *pool = ofr_allocate(sizeof *pool);
    if (!pool) return NULL;
    size_t scratch_bytes = ofr_round_up(program->scratch_bytes, CACHE_LINE_PAIR);
    size_t stride = ofr_round_up(program->workspace_bytes, CACHE_LINE_PAIR);
    pool->workers = ofr_allocate(threads * sizeof *pool->workers);
    bool ready = pool->workers && !ofr_reserve(&pool->memory, scratch_bytes + threads * stride);
    uint8_t *workspaces = ready ? pool->memory.data + scratch_bytes : NULL;
    pool->executor = (struct ofr_executor){{.parallel = share_out, .workspace = workspaces}, pool->memory.data};
    while (ready && pool->threads < threads) {
        struct worker *worker = &pool->workers[pool->threads];
        worker->pool = pool;
        worker->workspace = workspaces + pool->threads * stride;
        worker->busy_nanoseconds = threads > ofr_core_count() ? 0 : BUSY_NANOSECONDS;
        ready = worker == pool->workers || !ofr_start_thread(&worker->thread, work, worker);
        pool->threads += ready;
    }
    if (ready) return &pool->executor;
    ofr_free_executor(&pool->executor, false);
    return NULL;
}

void ofr_free_executor(struct ofr_executor *executor, bool orphaned) {
    struct ofr_pool *pool = (struct ofr_pool *)executor;
    if (!pool) return;
    for (int i = 1; i < pool->threads && !orphaned; i++) {
        post(&pool->workers[i], STOPPING);
        pthread_join(pool->workers[i].thread, NULL);
    }
    ofr_release(&pool->memory);
    free(pool->workers);
    free(pool);
}
