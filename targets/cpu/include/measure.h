/* Times one run of a routine, for tuning, by the calling thread's own clock, which stops while others have the core. */
#include <time.h>

#include "routine.h"

static double seconds_now(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

extern ofr_routine *const ofr_candidates[];

__attribute__((visibility("default"))) double ofr_measure(int candidate, void *const *tensors, const uint8_t *weights,
                                                          void *workspace) {
    struct ofr_context context = {.parallel = ofr_run_serially, .workspace = workspace};
    const double start = seconds_now();
    ofr_candidates[candidate](&context, tensors, weights, NULL);
    return seconds_now() - start;
}
