/* Routines that let tests see what the runtime does. Weights begin with a count, and their floats 64 bytes later. */
#include <stdatomic.h>
#include <string.h>
#include <time.h>

#include "routine.h"

#define ROUTINE(name)                                                                                                  \
    void name(struct ofr_context *context, void *const *tensors, const uint8_t *weights, uint8_t *scratch)
#define COUNT (*(const int *)weights)

struct product {
    const float *x, *factors;
    float *y;
};

static void multiply(const void *closure, int begin, int end, void *workspace) {
    const struct product *product = closure;
    float *staged = workspace;
    for (int i = begin; i < end; i++) staged[i - begin] = product->x[i] * product->factors[i];
    memcpy(product->y + begin, staged, (end - begin) * sizeof(float));
}

static void done(struct ofr_context *context, int step, void *output) {
    if (context->step_done) context->step_done(context, step, &output);
}

/* Multiplies by its weights twice, through the scratch and every thread's workspace. */
ROUTINE(scale_twice) {
    if (((uintptr_t)weights | (uintptr_t)scratch | (uintptr_t)context->workspace) % OFR_ALIGNMENT)
        context->error = "misaligned";
    const float *factors = (const float *)(weights + 64);
    context->parallel(context, multiply, &(struct product){tensors[0], factors, (float *)scratch}, COUNT);
    done(context, 0, scratch);
    context->parallel(context, multiply, &(struct product){(float *)scratch, factors, tensors[1]}, COUNT);
    done(context, 1, tensors[1]);
}

ROUTINE(add_numbers) {
    const float *a = tensors[0], *b = tensors[1];
    float *sum = tensors[2];
    for (int i = 0; i < COUNT; i++) sum[i] = a[i] + b[i];
    if (sum[0] != sum[0]) context->error = "the sum is not a number";
    done(context, 0, sum);
}

ROUTINE(copy_bytes) {
    if (COUNT) memcpy(tensors[1], tensors[0], COUNT);
    done(context, 0, tensors[1]);
}

/* Copies, but a positive number only while another routine is here too. Arrivals pair up in order. */
ROUTINE(meet) {
    static atomic_int arrivals;
    int pair_complete = *(const float *)tensors[0] > 0 ? (arrivals++ | 1) + 1 : 0;
    for (int waited = 0; arrivals < pair_complete && waited < 10000; waited++)
        nanosleep(&(struct timespec){0, 1000000}, NULL);
    if (arrivals < pair_complete) context->error = "nobody came";
    copy_bytes(context, tensors, weights, scratch);
}
