/* Runs kernels on buffers of exactly their size, so that a sanitizer sees any stray access.
 * Standard input holds each case's weights and inputs; its output is written once per way of sharing the work. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "routine.h"

struct test_case {
    ofr_routine *run;
    size_t weights, workspace;
    int inputs;
    size_t sizes[10]; /* the inputs, then the output */
};

#include "cases.inc"

static size_t workspace_size;
static int shares;

static void *junk(size_t size) {
    void *memory;
    if (posix_memalign(&memory, OFR_ALIGNMENT, size)) abort();
    return memset(memory, 0xA5, size);
}

static void *take(size_t size) {
    void *memory = junk(size);
    if (fread(memory, 1, size, stdin) != size) abort();
    return memory;
}

/* The last share goes first, so that one which leans on another's work is caught. */
static void in_shares(struct ofr_context *context, ofr_task task, const void *closure, int count) {
    for (long share = shares - 1; share >= 0; share--) {
        void *workspace = junk(workspace_size);
        task(closure, (int)(count * share / shares), (int)(count * (share + 1) / shares), workspace);
        free(workspace);
    }
}

int main(void) {
#ifdef __AMX_TILE__
    syscall(SYS_arch_prctl, 0x1023, 18); /* asks for the matrix registers */
#endif
    for (const struct test_case *test = CASES; test->run; test++) {
        void *weights = take(test->weights), *tensors[10];
        for (int i = 0; i < test->inputs; i++) tensors[i] = take(test->sizes[i]);
        workspace_size = test->workspace;
        for (shares = 1; shares <= 3; shares += 2) {
            struct ofr_context context = {.parallel = in_shares, .workspace = junk(workspace_size)};
            tensors[test->inputs] = junk(test->sizes[test->inputs]);
            test->run(&context, tensors, weights, NULL);
            fwrite(tensors[test->inputs], 1, test->sizes[test->inputs], stdout);
            free(tensors[test->inputs]);
            free(context.workspace);
        }
        for (int i = 0; i < test->inputs; i++) free(tensors[i]);
        free(weights);
    }
    return 0;
}
