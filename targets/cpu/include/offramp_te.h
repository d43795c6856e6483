/* What a library written by `export_library` exports. */
#ifndef OFFRAMP_TE_H
#define OFFRAMP_TE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Dense and row-major. `dtype` is NumPy's name for it, such as "float32". */
struct offramp_te_tensor {
    void *data;
    const char *dtype;
    int rank;
    const int64_t *shape;
};

/* Checks the arguments, which come in the order given to `build`, and computes the outputs among them.
 * Returns 0, or else 1 with the cause in `message`. Any number of threads may call it at once. */
__attribute__((visibility("default"))) int offramp_te_call(const struct offramp_te_tensor *arguments, int count,
                                                           int threads, char *message, size_t capacity);

#ifdef __cplusplus
}
#endif

#endif
