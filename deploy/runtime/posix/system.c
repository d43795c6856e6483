#include "posix/system.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "core/error.h"

#define HUGE_PAGE_BYTES ((size_t)2 << 20)
/* From this size on, small pages outnumber the entries of a first-level TLB. */
#define LARGE_REGION_BYTES ((size_t)256 << 10)

static int out_of_memory(size_t bytes) { return ofr_fail("out of memory: the model needs another %zu bytes", bytes); }

void *ofr_allocate(size_t bytes) {
    void *data;
    if (posix_memalign(&data, OFR_ALIGNMENT, bytes ? bytes : 1)) {
        out_of_memory(bytes);
        return NULL;
    }
    return memset(data, 0, bytes);
}

int ofr_reserve(struct ofr_region *region, size_t bytes) {
    if (bytes < LARGE_REGION_BYTES) {
        *region = (struct ofr_region){ofr_allocate(bytes), bytes};
        return region->data ? 0 : -1;
    }
    size_t kept = ofr_round_up(bytes, HUGE_PAGE_BYTES);
    uint8_t *mapped = mmap(NULL, kept + HUGE_PAGE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) return out_of_memory(bytes);
    size_t before = -(uintptr_t)mapped % HUGE_PAGE_BYTES;
    if (before) munmap(mapped, before);
    munmap(mapped + before + kept, HUGE_PAGE_BYTES - before);
    madvise(mapped + before, kept, MADV_HUGEPAGE);
    *region = (struct ofr_region){mapped + before, kept};
    return 0;
}

void ofr_release(struct ofr_region *region) {
    if (region->bytes < LARGE_REGION_BYTES) free(region->data);
    else munmap(region->data, region->bytes);
    *region = (struct ofr_region){0};
}

int64_t ofr_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

int ofr_core_count(void) {
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof cores, &cores) ? CPU_SETSIZE : CPU_COUNT(&cores);
}

int ofr_start_thread(pthread_t *thread, void *(*main)(void *), void *argument) {
    sigset_t blocked, previous;
    sigfillset(&blocked);
    pthread_sigmask(SIG_SETMASK, &blocked, &previous);
    int failure = pthread_create(thread, NULL, main, argument);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return failure ? ofr_fail("cannot start a thread (%s); ask for fewer threads", strerror(failure)) : 0;
}

void ofr_sleep_on(atomic_int *word, int value) { syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, NULL, NULL, 0); }

void ofr_wake(atomic_int *word) { syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0); }
