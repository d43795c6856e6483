/* The TensorFlow operator OfframpCall, written against TensorFlow's stable C API.
 *
 * Its first inputs are the bytes of a bundle's three files, or of one exported function, so a SavedModel carries its
 * own code. Then come the shape of each output, and the arguments. */
#define _GNU_SOURCE

#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>

/* TensorFlow's ops.h leaves these out when it is read as C. */
typedef struct TF_DimensionHandle TF_DimensionHandle;
typedef struct TF_OpDefinitionBuilder TF_OpDefinitionBuilder;
typedef struct TF_ShapeHandle TF_ShapeHandle;
typedef struct TF_ShapeInferenceContext TF_ShapeInferenceContext;

#include "tensorflow/c/kernels.h"
#include "tensorflow/c/ops.h"

#include "adapters/code.c"
#include "posix/cpu.c"
#include "posix/error.c"
#include "posix/files.c"
#include "offramp_te.h"
#include "posix/tensor.c"

#define OP_NAME "OfframpCall"
#define OP_VERSION 1
#define MOST_AXES 32
#define MOST_OUTPUT_BYTES ((size_t)1 << 46)

enum { LIBRARY, GRAPH, PARAMS, FILES };
static const char *const file_names[FILES] = {OFR_LIBRARY_FILE, OFR_GRAPH_FILE, OFR_PARAMS_FILE};

static const TF_DataType tf_dtypes[OFR_DTYPES] = {
    [OFFRAMP_FLOAT16] = TF_HALF,  [OFFRAMP_FLOAT32] = TF_FLOAT, [OFFRAMP_FLOAT64] = TF_DOUBLE,
    [OFFRAMP_BOOL] = TF_BOOL,     [OFFRAMP_INT8] = TF_INT8,     [OFFRAMP_INT16] = TF_INT16,
    [OFFRAMP_INT32] = TF_INT32,   [OFFRAMP_INT64] = TF_INT64,   [OFFRAMP_UINT8] = TF_UINT8,
    [OFFRAMP_UINT16] = TF_UINT16, [OFFRAMP_UINT32] = TF_UINT32, [OFFRAMP_UINT64] = TF_UINT64,
};

struct kernel {
    int64_t version, threads, checksum;
    char target[64], features[256];
    int32_t argument_count, *is_output;
    pthread_mutex_t loading;
    struct code code;
    offramp_model *model; /* null for an exported function */
};

static int check_status(TF_Status *status) {
    return TF_GetCode(status) == TF_OK ? 0 : ofr_fail("%s", TF_Message(status));
}

static struct ofr_file bytes_of(const TF_Tensor *file) {
    return (struct ofr_file){TF_TensorData(file), TF_TensorByteSize(file)};
}

/* The weights stay mapped after their file is gone. */
static int open_bundle(struct kernel *kernel, TF_Tensor *const *files) {
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s/offramp-XXXXXX", getenv("TMPDIR") ?: "/tmp");
    if (!mkdtemp(folder)) return ofr_fail("cannot make %s: %s", folder, strerror(errno));
    int directory = open(folder, O_RDONLY | O_CLOEXEC), failure = 0;
    for (int i = 0; i < FILES && !failure; i++) {
        int descriptor = openat(directory, file_names[i], O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
        failure = write_all(descriptor, bytes_of(files[i]));
        close(descriptor);
    }
    if (!failure && !(kernel->model = SYMBOL(kernel->code, offramp_open)(folder, (int)kernel->threads)))
        failure = ofr_fail("%s", SYMBOL(kernel->code, offramp_last_error)());
    for (int i = 0; i < FILES; i++) unlinkat(directory, file_names[i], 0);
    close(directory);
    rmdir(folder);
    return failure;
}

static void unload(struct kernel *kernel) {
    if (kernel->model) SYMBOL(kernel->code, offramp_close)(kernel->model);
    kernel->model = NULL;
    unload_code(&kernel->code);
}

static int load(struct kernel *kernel, TF_Tensor *const *files) {
    if (kernel->version > OP_VERSION) return ofr_fail("this graph was saved by a newer Offramp; use that to run it");
    if (checksum(TF_TensorData(files[LIBRARY]), TF_TensorByteSize(files[LIBRARY])) != kernel->checksum)
        return ofr_fail("the compiled code in this graph was altered: its checksum is wrong");
    if (ofr_check_cpu(kernel->target, kernel->features) || load_code(&kernel->code, bytes_of(files[LIBRARY])))
        return -1;
    return SYMBOL(kernel->code, offramp_te_call) ? 0 : open_bundle(kernel, files);
}

static int load_once(struct kernel *kernel, TF_Tensor *const *files) {
    pthread_mutex_lock(&kernel->loading);
    int failure = kernel->code.handle ? 0 : load(kernel, files);
    if (failure) unload(kernel);
    pthread_mutex_unlock(&kernel->loading);
    return failure;
}

static int allocate_output(TF_OpKernelContext *context, int index, const TF_Tensor *shape, TF_Tensor **output,
                           TF_Status *status) {
    TF_DataType dtype = TF_ExpectedOutputDataType(context, index);
    const int64_t *extents = TF_TensorData(shape);
    int64_t rank = TF_TensorElementCount(shape);
    size_t bytes = TF_DataTypeSize(dtype);
    if (rank > MOST_AXES) return ofr_fail("the shape of output %d has too many axes", index);
    for (int axis = 0; axis < rank; axis++)
        if (extents[axis] < 0 || __builtin_mul_overflow(bytes, extents[axis], &bytes) || bytes > MOST_OUTPUT_BYTES)
            return ofr_fail("output %d cannot have the extent %lld", index, (long long)extents[axis]);
    *output = TF_AllocateOutput(context, index, dtype, extents, (int)rank, bytes, status);
    return check_status(status);
}

static int describe(const TF_Tensor *tensor, int64_t shape[MOST_AXES], offramp_tensor *described) {
    *described = (offramp_tensor){
        .rank = TF_NumDims(tensor), .shape = shape, .bytes = TF_TensorByteSize(tensor), .data = TF_TensorData(tensor)};
    while (described->dtype < OFR_DTYPES && tf_dtypes[described->dtype] != TF_TensorType(tensor)) described->dtype++;
    if (described->dtype == OFR_DTYPES || described->rank > MOST_AXES)
        return ofr_fail("a tensor's type is not one of Offramp's");
    for (int axis = 0; axis < described->rank; axis++) shape[axis] = TF_Dim(tensor, axis);
    return 0;
}

static int call_bundle(const struct kernel *kernel, offramp_tensor *arguments, int output_count) {
    int input_count = kernel->argument_count - output_count;
    for (int i = 0; i < input_count; i++) {
        const offramp_tensor *port = SYMBOL(kernel->code, offramp_input)(kernel->model, i);
        arguments[i].name = port ? port->name : NULL;
    }
    int failure =
        SYMBOL(kernel->code, offramp_run)(kernel->model, arguments, input_count, arguments + input_count, output_count);
    return failure ? ofr_fail("%s", SYMBOL(kernel->code, offramp_last_error)()) : 0;
}

static int call_function(const struct kernel *kernel, const offramp_tensor *arguments) {
    struct offramp_te_tensor tensors[kernel->argument_count];
    for (int i = 0; i < kernel->argument_count; i++)
        tensors[i] = (struct offramp_te_tensor){arguments[i].data, ofr_dtypes[arguments[i].dtype].name,
                                                arguments[i].rank, arguments[i].shape};
    char message[OFR_ERROR_BYTES];
    int failure = SYMBOL(kernel->code, offramp_te_call)(tensors, kernel->argument_count, (int)kernel->threads, message,
                                                        sizeof message);
    return failure ? ofr_fail("%s", message) : 0;
}

/* Fills `inputs` and `outputs` with handles that share TensorFlow's buffers, and which the caller deletes. */
static int run(struct kernel *kernel, TF_OpKernelContext *context, TF_Tensor **inputs, TF_Tensor **outputs,
               TF_Status *status) {
    int input_count = TF_NumInputs(context), output_count = TF_NumOutputs(context), marked = 0;
    for (int i = 0; i < kernel->argument_count; i++) marked += kernel->is_output[i] != 0;
    if (marked != output_count || input_count != FILES + kernel->argument_count)
        return ofr_fail("the operator's attributes do not fit its tensors");
    for (int i = 0; i < input_count; i++) {
        TF_GetInput(context, i, &inputs[i], status);
        if (check_status(status)) return -1;
    }
    if (load_once(kernel, inputs)) return -1;
    for (int i = 0; i < output_count; i++)
        if (allocate_output(context, i, inputs[FILES + i], &outputs[i], status)) return -1;

    offramp_tensor arguments[kernel->argument_count];
    int64_t shapes[kernel->argument_count][MOST_AXES];
    TF_Tensor **next_input = inputs + FILES + output_count, **next_output = outputs;
    for (int i = 0; i < kernel->argument_count; i++)
        if (describe(kernel->is_output[i] ? *next_output++ : *next_input++, shapes[i], &arguments[i])) return -1;
    return kernel->model ? call_bundle(kernel, arguments, output_count) : call_function(kernel, arguments);
}

static void compute(void *kernel, TF_OpKernelContext *context) {
    int count = TF_NumInputs(context) + TF_NumOutputs(context);
    TF_Tensor *tensors[count];
    memset(tensors, 0, sizeof tensors);
    TF_Status *status = TF_NewStatus();
    if (run(kernel, context, tensors, tensors + TF_NumInputs(context), status)) {
        TF_SetStatus(status, TF_INVALID_ARGUMENT, offramp_last_error());
        TF_OpKernelContext_Failure(context, status);
    }
    for (int i = 0; i < count; i++) TF_DeleteTensor(tensors[i]);
    TF_DeleteStatus(status);
}

/* TensorFlow has checked the attributes against the operator's definition, so reading them cannot fail. */
static void *create(TF_OpKernelConstruction *construction) {
    TF_Status *status = TF_NewStatus();
    int32_t count, unused;
    TF_OpKernelConstruction_GetAttrSize(construction, "is_output", &count, &unused, status);
    struct kernel *kernel = malloc(sizeof *kernel + count * sizeof(int32_t));
    if (kernel) {
        *kernel = (struct kernel){
            .argument_count = count, .is_output = (int32_t *)(kernel + 1), .loading = PTHREAD_MUTEX_INITIALIZER};
        TF_OpKernelConstruction_GetAttrInt32List(construction, "is_output", kernel->is_output, count, status);
        TF_OpKernelConstruction_GetAttrInt64(construction, "version", &kernel->version, status);
        TF_OpKernelConstruction_GetAttrInt64(construction, "threads", &kernel->threads, status);
        TF_OpKernelConstruction_GetAttrInt64(construction, "checksum", &kernel->checksum, status);
        TF_OpKernelConstruction_GetAttrString(construction, "target", kernel->target, sizeof kernel->target - 1,
                                              status);
        TF_OpKernelConstruction_GetAttrString(construction, "features", kernel->features, sizeof kernel->features - 1,
                                              status);
    } else {
        TF_SetStatus(status, TF_RESOURCE_EXHAUSTED, "out of memory");
        TF_OpKernelConstruction_Failure(construction, status);
    }
    TF_DeleteStatus(status);
    return kernel;
}

static void destroy(void *kernel) {
    if (kernel) unload(kernel);
    free(kernel);
}

__attribute__((constructor)) static void register_operator(void) {
    static const char *const inputs[] = {"library: uint8", "graph: uint8", "params: uint8", "shapes: N * int64",
                                         "arguments: Tin"};
    /* TensorFlow shares a kernel between nodes whose attributes are equal, which `digest` makes safe. */
    static const char *const attributes[] = {
        "N: int >= 1",    "Tin: list(type) >= 0", "Tout: list(type) >= 1", "is_output: list(int) >= 1",
        "version: int",   "threads: int >= 1",    "checksum: int",         "digest: string",
        "target: string", "features: string"};
    TF_OpDefinitionBuilder *op = TF_NewOpDefinitionBuilder(OP_NAME);
    for (size_t i = 0; i < sizeof inputs / sizeof *inputs; i++) TF_OpDefinitionBuilderAddInput(op, inputs[i]);
    for (size_t i = 0; i < sizeof attributes / sizeof *attributes; i++)
        TF_OpDefinitionBuilderAddAttr(op, attributes[i]);
    TF_OpDefinitionBuilderAddOutput(op, "results: Tout");
    TF_OpDefinitionBuilderSetShapeInferenceFunction(op, TF_ShapeInferenceContextSetUnknownShape);
    TF_Status *status = TF_NewStatus();
    TF_RegisterOpDefinition(op, status);
    TF_RegisterKernelBuilder(OP_NAME, TF_NewKernelBuilder(OP_NAME, "CPU", create, compute, destroy), status);
    TF_DeleteStatus(status);
}
