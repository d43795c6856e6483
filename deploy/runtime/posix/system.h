/* Memory, time and threads, as Linux provides them. */
#ifndef OFFRAMP_SYSTEM_H
#define OFFRAMP_SYSTEM_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>

#include "routine.h"

struct ofr_region {
    uint8_t *data;
    size_t bytes;
};

static inline size_t ofr_round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

/* Zeroed memory on an OFR_ALIGNMENT boundary. Like the other functions here, it sets the last error if it fails. */
void *ofr_allocate(size_t bytes);

/* The same for tensors, on huge pages where they are large. Releasing an empty region does nothing. */
int ofr_reserve(struct ofr_region *region, size_t bytes);
void ofr_release(struct ofr_region *region);

int64_t ofr_nanoseconds(void);
int ofr_core_count(void);

/* The new thread takes none of the application's signals. */
int ofr_start_thread(pthread_t *thread, void *(*main)(void *), void *argument);

/* Sleeps if `*word` is `value`, until woken. It may also return early. */
void ofr_sleep_on(atomic_int *word, int value);
void ofr_wake(atomic_int *word);

#endif
