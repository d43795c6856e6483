/* Prints how many items of each loop a slow worker did, beside a fast caller. */
#define _GNU_SOURCE
#include <assert.h>
#include <stdio.h>

#include "posix/error.c"
#include "posix/pool.c"
#include "posix/system.c"

enum { ITEMS = 83 };

static atomic_int done[ITEMS], by_worker;

/* The worker is slow without a clock: its first piece lasts until everything that others can take is done. */
static void task(const void *pool, int begin, int end, void *workspace) {
    const struct worker *worker = ((const struct ofr_pool *)pool)->workers + 1;
    if (workspace == worker->workspace) {
        by_worker += end - begin;
        while (worker->next_piece < worker->loop.pieces) sched_yield();
    } else
        while (!by_worker) sched_yield();
    for (int item = begin; item < end; item++) done[item]++;
}

int main(void) {
    struct ofr_executor *pool = ofr_start_executor(&(struct ofr_program){.workspace_bytes = 1}, 2);
    for (int loop = 1; loop <= LOOPS_PER_TRIAL * UNEVEN + 5; loop++) {
        by_worker = 0;
        pool->context.parallel(&pool->context, task, pool, ITEMS);
        for (int item = 0; item < ITEMS; item++) assert(done[item] == loop);
        printf("%d\n", by_worker);
    }
    ofr_free_executor(pool, false);
}
