/* The little that the provider needs of ONNX Runtime's C ABI, at version 23. Later versions only add to it. */
#ifndef OFFRAMP_ONNXRUNTIME_ABI_H
#define OFFRAMP_ONNXRUNTIME_ABI_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { ORT_VERSION = 23, ORT_INVALID_ARGUMENT = 2, ORT_CPU_DEVICE = 0 };
enum { ORT_ROOM = 64 }; /* null pointers at the end of our tables, for the optional functions that we lack */

typedef struct ort_status *ort_status; /* null for success */

/* The host's API is a table of functions. Each line is a function's place there, and its type. */
#define ORT_FUNCTIONS(F)                                                                                               \
    F(0, ort_status, create_status, int code, const char *message)                                                     \
    F(2, const char *, status_message, ort_status)                                                                     \
    F(51, ort_status, tensor_data, const void *value, void **data)                                                     \
    F(60, ort_status, element_type, const void *type, int *code)                                                       \
    F(61, ort_status, rank, const void *type, size_t *rank)                                                            \
    F(62, ort_status, shape, const void *type, int64_t *shape, size_t rank)                                            \
    F(65, ort_status, tensor_type, const void *value, void **type)                                                     \
    F(90, ort_status, kernel_input, const void *kernel, size_t index, const void **value)                              \
    F(91, ort_status, kernel_output, void *kernel, size_t index, const int64_t *shape, size_t rank, void **value)      \
    F(93, void, release_status, ort_status)                                                                            \
    F(99, void, release_type, void *type)                                                                              \
    F(238, ort_status, session_option, const void *options, const char *key, char *text, size_t *size)                 \
    F(274, ort_status, parallel_for, const void *kernel, void (*work)(void *, size_t), size_t, size_t, void *user)     \
    F(289, ort_status, value_name, const void *info, const char **name)                                                \
    F(307, int, device_type, const void *device)                                                                       \
    F(317, const struct ort_provider_api *, provider_api, void)                                                        \
    F(318, ort_status, tensor_bytes, const void *value, size_t *bytes)                                                 \
    F(326, ort_status, initializer_value, const void *info, const void **value)                                        \
    F(334, ort_status, model_path, const void *graph, const char **path)                                               \
    F(342, ort_status, initializer_count, const void *graph, size_t *count)                                            \
    F(343, ort_status, initializers, const void *graph, const void **infos, size_t count)                              \
    F(344, ort_status, node_count, const void *graph, size_t *count)                                                   \
    F(345, ort_status, nodes, const void *graph, const void **nodes, size_t count)                                     \
    F(346, ort_status, parent_node, const void *graph, const void **node)                                              \
    F(353, ort_status, input_count, const void *node, size_t *count)                                                   \
    F(354, ort_status, inputs, const void *node, const void **infos, size_t count)                                     \
    F(355, ort_status, output_count, const void *node, size_t *count)                                                  \
    F(356, ort_status, outputs, const void *node, const void **infos, size_t count)

struct ort_api_base {
    void *const *(*api)(uint32_t version); /* null for a version that is too new */
    const char *(*version)(void);
};

struct ort_fusion_options {
    uint32_t version;
    bool drops_constants;
};

struct ort_provider_api {
    ort_status (*create_device)(void *factory, const void *hardware, const void *metadata, const void *options,
                                void **device);
    void *unused;
    ort_status (*fuse_nodes)(void *claims, const void *const *nodes, size_t count, const struct ort_fusion_options *);
};

/* What we give the host: OrtEpFactory, OrtEp and OrtNodeComputeInfo. */

struct ort_kernel {
    uint32_t version;
    ort_status (*create_state)(struct ort_kernel *, void *context, void **state);
    ort_status (*compute)(struct ort_kernel *, void *state, void *kernel);
    void (*release_state)(struct ort_kernel *, void *state);
    void *room[ORT_ROOM];
};

struct ort_provider {
    uint32_t version;
    const char *(*name)(const void *);
    ort_status (*claim)(struct ort_provider *, const void *graph, void *claims);
    ort_status (*compile)(struct ort_provider *, const void **graphs, const void **fused_nodes, size_t count,
                          struct ort_kernel **kernels, void **context_nodes);
    void (*release_kernels)(struct ort_provider *, struct ort_kernel **kernels, size_t count);
    void *room[ORT_ROOM];
};

struct ort_factory {
    uint32_t version;
    const char *(*name)(const void *);
    const char *(*vendor)(const void *);
    ort_status (*devices)(struct ort_factory *, const void *const *hardware, size_t hardware_count, void **devices,
                          size_t most, size_t *count);
    ort_status (*create)(struct ort_factory *, const void *hardware, const void *metadata, size_t device_count,
                         const void *options, const void *logger, struct ort_provider **provider);
    void (*release)(struct ort_factory *, struct ort_provider *provider);
    uint32_t (*vendor_id)(const void *);
    const char *(*provider_version)(const void *);
    void *unused_validation;
    ort_status (*create_allocator)(struct ort_factory *, const void *memory, const void *options, void **allocator);
    void *unused_release_allocator;
    ort_status (*create_transfer)(struct ort_factory *, void **transfer);
    bool (*has_streams)(const void *);
    void *room[ORT_ROOM];
};

#endif
