/* The runtime of a bundle for Linux. It is one translation unit that knows nothing of any one model, so each compile
 * finds it in the C compiler's cache with a single look. */
#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64

#include "adapters/tvm.c"
#include "core/decoder.c"
#include "core/executor.c"
#include "core/masks.c"
#include "core/results.c"
#include "posix/api.c"
#include "posix/cpu.c"
#include "posix/entries.c"
#include "posix/error.c"
#include "posix/files.c"
#include "posix/model.c"
#include "posix/observe.c"
#include "posix/pipeline.c"
#include "posix/pool.c"
#include "posix/system.c"
#include "posix/tensor.c"
