/* The whole runtime as one translation unit, which costs each compile a single look into the C compiler's cache.
 * It knows nothing of any one model, and is built for the architecture's baseline CPU. */
#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64

#include "api.c"
#include "cpu.c"
#include "error.c"
#include "executor.c"
#include "files.c"
#include "model.c"
#include "observe.c"
#include "pipeline.c"
#include "pool.c"
#include "results.c"
#include "system.c"
#include "tensor.c"
#include "tvm.c"
