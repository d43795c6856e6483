/* A mock of NVIDIA's driver, for the launching code alone. Memory is the host's, and every kernel adds two vectors. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { INVALID_VALUE = 1, INVALID_CONTEXT = 201, INVALID_PTX = 218, NOT_FOUND = 500, MOST_THREADS = 128 };
#define IN_CONTEXT(work) (depth ? ((work), 0) : INVALID_CONTEXT)

static _Thread_local int depth;

int cuInit(unsigned flags) { return 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return !(*context = malloc(1)); }
int cuCtxPushCurrent(void *context) { return depth++, !context; }
int cuCtxPopCurrent(void **context) { return IN_CONTEXT(depth--); }
int cuMemAlloc(void **memory, size_t size) { return size ? IN_CONTEXT(*memory = malloc(size)) : INVALID_VALUE; }
int cuMemFree(void *memory) { return IN_CONTEXT(free(memory)); }
int cuMemcpyDtoH(void *to, const void *from, size_t size) { return IN_CONTEXT(memcpy(to, from, size)); }
int cuFuncGetAttribute(int *value, int attribute, void *kernel) { return *value = MOST_THREADS, attribute; }

/* As with the real driver, an upload is only staged when the call returns. */
static struct {
    void *to, *staged;
    size_t size;
} upload;

int cuStreamSynchronize(void *stream) {
    if (upload.size) memcpy(upload.to, upload.staged, upload.size);
    return IN_CONTEXT(upload.size = 0);
}

int cuMemcpyHtoD(void *to, const void *from, size_t size) {
    cuStreamSynchronize(NULL);
    upload.to = to, upload.size = size;
    return IN_CONTEXT(upload.staged = memcpy(realloc(upload.staged, size), from, size));
}

int cuModuleLoadData(char **module, const char *ptx) {
    return strstr(ptx, ".entry") ? IN_CONTEXT(*module = strdup(ptx)) : INVALID_PTX;
}

int cuModuleGetFunction(char **kernel, char *module, const char *name) {
    return (*kernel = strstr(module, name)) ? 0 : NOT_FOUND;
}

int cuLaunchKernel(void *kernel, unsigned bx, unsigned by, unsigned bz, unsigned tx, unsigned ty, unsigned tz,
                   unsigned shared, void *stream, void **arguments, void **extra) {
    if (!depth) return INVALID_CONTEXT;
    if (!(bx && by && bz && tx && ty && tz) || tx * ty * tz > MOST_THREADS || extra) return INVALID_VALUE;
    const float *a = *(float **)arguments[0], *b = *(float **)arguments[1];
    float *c = *(float **)arguments[2];
    for (int64_t i = 0; i < *(int64_t *)arguments[3]; i++) c[i] = a[i] + b[i];
    return 0;
}

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, void *status) {
    *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
    return 0;
}
