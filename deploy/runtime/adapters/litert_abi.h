/* The little that the delegate needs of LiteRT's C structs, as they have been since TensorFlow Lite 2.14. */
#ifndef OFFRAMP_LITERT_ABI_H
#define OFFRAMP_LITERT_ABI_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { LITE_OK, LITE_ERROR };
enum { LITE_DYNAMIC = 4 }; /* where a tensor's memory is */
enum { LITE_ALLOWS_DYNAMIC_TENSORS = 1 };

struct lite_ints {
    int count, items[];
};

struct lite_tensor {
    int type;
    void *data;
    struct lite_ints *shape;
    int32_t unused_quantization[2];
    int memory;
    size_t bytes;
    const void *unused_allocation;
    const char *name;
    void *unused_delegate;
    int32_t unused_flags[3];
    void *unused_tables[3];
};

/* A node, a partition and a context go on beyond what we read. */
struct lite_node {
    struct lite_ints *inputs, *outputs, *unused[2];
    void *user;
};

struct lite_partition {
    struct lite_delegate *delegate;
};

struct lite_context;

/* This is passed by value. On a 64-bit machine, a host that expects a shorter or a longer one gets it all the same. */
struct lite_kernel {
    void *(*create)(struct lite_context *, const struct lite_partition *, size_t unused);
    void (*release)(struct lite_context *, void *user);
    int (*prepare)(struct lite_context *, struct lite_node *);
    int (*invoke)(struct lite_context *, struct lite_node *);
    void *unused_profiling;
    int32_t unused_code;
    const char *name;
    int version;
    void *unused_forms[2];
    uint64_t room[sizeof(void *) == 8 ? 8 : 1];
};

struct lite_context {
    size_t tensor_count;
    int (*plan)(struct lite_context *, struct lite_ints **nodes);
    struct lite_tensor *tensors;
    void *unused_interpreter;
    int (*resize)(struct lite_context *, struct lite_tensor *, struct lite_ints *shape_to_free);
    void (*report)(struct lite_context *, const char *format, ...);
    void *unused_add_tensors;
    int (*node)(struct lite_context *, int index, struct lite_node **, struct lite_kernel **);
    int (*replace)(struct lite_context *, struct lite_kernel, const struct lite_ints *nodes, struct lite_delegate *);
    int threads;
};

struct lite_delegate {
    void *unused_data;
    int (*claim)(struct lite_context *, struct lite_delegate *);
    void *unused_buffer_functions[3];
    int64_t flags;
    void *room[8];
};

#endif
