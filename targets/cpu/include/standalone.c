/* The entry point of a function that is built on its own. It keeps nothing between calls, threads included. */
#include "standalone.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "offramp_te.h"

enum { MAX_THREADS = 256, MAX_ELEMENTS = INT32_MAX, UNBOUND = -1 };

struct call {
    struct ofr_context context; /* first, so that `parallel` finds the rest */
    int threads;
    int64_t *sizes;
    char *message;
    size_t capacity;
};

struct share {
    ofr_task task;
    const void *closure;
    int begin, end, started;
    pthread_t thread;
};

static __attribute__((format(printf, 2, 3))) int fail(const struct call *call, const char *format, ...) {
    va_list values;
    va_start(values, format);
    if (call->message) vsnprintf(call->message, call->capacity, format, values);
    va_end(values);
    return 1;
}

static void *run_share(void *argument) {
    const struct share *share = argument;
    share->task(share->closure, share->begin, share->end, NULL);
    return NULL;
}

/* A share whose thread cannot be started runs on the caller's. */
static void parallel(struct ofr_context *context, ofr_task task, const void *closure, int count) {
    const int asked = ((struct call *)context)->threads, threads = asked < count ? asked : count;
    struct share shares[threads];
    for (int64_t i = 0; i < threads; i++) {
        shares[i] = (struct share){task, closure, (int)(count * i / threads), (int)(count * (i + 1) / threads)};
        shares[i].started = i > 0 && pthread_create(&shares[i].thread, NULL, run_share, &shares[i]) == 0;
    }
    for (int i = 0; i < threads; i++) {
        if (shares[i].started) pthread_join(shares[i].thread, NULL);
        else run_share(&shares[i]);
    }
}

static int64_t extent_of(const struct call *call, const struct ofr_extent *extent) {
    return extent->offset + (extent->size == OFR_FIXED ? 0 : extent->scale * call->sizes[extent->size]);
}

/* The first argument to mention a size decides it. */
static int bind(struct call *call, const struct ofr_declared *declared, const struct offramp_te_tensor *given) {
    const char *name = declared->name;
    if (strcmp(given->dtype, declared->dtype))
        return fail(call, "%s must be %s, not %s", name, declared->dtype, given->dtype);
    if (given->rank != declared->rank)
        return fail(call, "%s must have rank %d, not %d", name, declared->rank, given->rank);
    if ((uintptr_t)given->data % declared->item_size) return fail(call, "%s is not aligned to its elements", name);
    for (int axis = 0; axis < declared->rank; axis++) {
        const struct ofr_extent *extent = &declared->shape[axis];
        const int64_t found = given->shape[axis];
        if (extent->size != OFR_FIXED && call->sizes[extent->size] == UNBOUND) {
            const int64_t size = found < 0 || found > MAX_ELEMENTS ? 0 : (found - extent->offset) / extent->scale;
            call->sizes[extent->size] = size < 0 ? 0 : size > MAX_ELEMENTS ? MAX_ELEMENTS : size;
        }
        if (found != extent_of(call, extent))
            return fail(call, "axis %d of %s must have length %" PRId64 ", not %" PRId64, axis, name,
                        extent_of(call, extent), found);
    }
    return 0;
}

/* `room` counts an empty axis as one, since an index that fails its check reads position 0. */
static int measure(const struct call *call, const struct ofr_declared *declared, size_t *bytes, size_t *room) {
    int64_t elements = 1, empty = 0;
    for (int axis = 0; axis < declared->rank; axis++) {
        const int64_t extent = extent_of(call, &declared->shape[axis]);
        if (extent < 0) return fail(call, "axis %d of %s would have length %" PRId64, axis, declared->name, extent);
        if (extent > MAX_ELEMENTS / elements)
            return fail(call, "%s has more than %d elements", declared->name, MAX_ELEMENTS);
        elements *= extent ? extent : 1;
        empty |= !extent;
    }
    *room = (size_t)elements * declared->item_size;
    *bytes = empty ? 0 : *room;
    return 0;
}

/* Fills `tensors`, and `owned` with what must be freed afterwards. */
static int place(struct call *call, const struct offramp_te_tensor *arguments, void **tensors, void **owned) {
    const struct ofr_declared *declared = ofr_function.tensors;
    const int count = ofr_function.arguments + ofr_function.temporaries;
    size_t bytes[count], room = 0;
    for (int i = 0; i < count; i++) {
        if (measure(call, &declared[i], &bytes[i], &room)) return 1;
        tensors[i] = i < ofr_function.arguments && bytes[i] ? arguments[i].data : (owned[i] = calloc(room, 1));
        if (!tensors[i]) return fail(call, "there is no memory for %s", declared[i].name);
        for (int j = 0; j < i; j++) {
            const uintptr_t a = (uintptr_t)tensors[i], b = (uintptr_t)tensors[j];
            if ((declared[i].is_output || declared[j].is_output) && a < b + bytes[j] && b < a + bytes[i])
                return fail(call, "%s and %s overlap; an output needs memory of its own", declared[j].name,
                            declared[i].name);
        }
    }
    return 0;
}

int offramp_te_call(const struct offramp_te_tensor *arguments, int count, int threads, char *message, size_t capacity) {
    const int all = ofr_function.arguments + ofr_function.temporaries;
    int64_t sizes[ofr_function.sizes + 1];
    void *tensors[all + ofr_function.sizes], *owned[all];
    struct call call = {
        {.parallel = parallel}, threads < MAX_THREADS ? threads : MAX_THREADS, sizes, message, capacity};
    if (count != ofr_function.arguments) return fail(&call, "takes %d tensors, not %d", ofr_function.arguments, count);
    if (threads < 1) return fail(&call, "threads must be at least 1, not %d", threads);
    for (int i = 0; i < ofr_function.sizes; i++) {
        sizes[i] = UNBOUND;
        tensors[all + i] = &sizes[i];
    }
    for (int i = 0; i < count; i++)
        if (bind(&call, &ofr_function.tensors[i], &arguments[i])) return 1;

    memset(owned, 0, sizeof owned);
    const int failed = place(&call, arguments, tensors, owned);
    if (!failed) ofr_function.run(&call.context, tensors, NULL, NULL);
    for (int i = 0; i < all; i++) free(owned[i]);
    return failed || (call.context.error && fail(&call, "%s", call.context.error));
}
