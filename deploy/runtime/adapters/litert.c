/* An external delegate for LiteRT. It replaces all of a subgraph's nodes with one, which runs the bundle. */
#include "adapters/hosted.c"

#include "adapters/litert_abi.h"

struct delegate {
    struct lite_delegate lite; /* first, so that the host's calls can find the bundle */
    struct hosted hosted;
};

/* Several interpreters may share a delegate, and each has one of these. */
struct kernel {
    const struct hosted *hosted;
    offramp_model *model;
    int threads;
};

struct kernel_call {
    struct call call;
    struct lite_context *context;
};

static int status_of(struct lite_context *context, const struct hosted *hosted, int failure) {
    if (failure) context->report(context, "%s", refusal(hosted));
    return failure ? LITE_ERROR : LITE_OK;
}

/* ---- Running */

static int resize(struct lite_context *context, struct lite_tensor *tensor, const offramp_tensor *like) {
    struct lite_ints *shape = malloc(sizeof *shape + like->rank * sizeof(int));
    if (!shape) return ofr_fail("out of memory");
    shape->count = like->rank;
    for (int axis = 0; axis < like->rank; axis++) shape->items[axis] = (int)like->shape[axis];
    if (context->resize(context, tensor, shape) || tensor->bytes != like->bytes)
        return ofr_fail("LiteRT cannot give the output '%s' the shape %s", like->name, ofr_shape_text(like).text);
    return 0;
}

static int allocate_output(struct call *call, int number, offramp_tensor *output) {
    struct lite_context *context = ((struct kernel_call *)call)->context;
    struct lite_tensor *tensor = &context->tensors[number];
    if (tensor->memory == LITE_DYNAMIC && resize(context, tensor, output)) return -1;
    output->data = tensor->data;
    return 0;
}

/* The model is known to be the bundle's, so only the shapes can differ. */
static int describe_inputs(const struct hosted *hosted, struct lite_context *context, offramp_tensor *inputs,
                           int64_t (*shapes)[MOST_AXES]) {
    for (int i = 0; i < hosted->program->input_count; i++) {
        inputs[i] = hosted->program->entries->ports[i];
        if (hosted->source->port_tensors[i] < 0) {
            inputs[i].data = (void *)hosted->program->defaults[i];
            continue;
        }
        const struct lite_tensor *tensor = &context->tensors[hosted->source->port_tensors[i]];
        if (tensor->shape->count > MOST_AXES) return ofr_fail("an input has too many axes");
        for (int axis = 0; axis < tensor->shape->count; axis++) shapes[i][axis] = tensor->shape->items[axis];
        inputs[i].rank = tensor->shape->count;
        inputs[i].shape = shapes[i];
        inputs[i].bytes = tensor->bytes;
        inputs[i].data = tensor->data;
    }
    return 0;
}

/* An output that is an input, a constant or a repeat of another is not the node's to write. */
static void find_wanted(const struct hosted *hosted, const struct lite_node *node, int *wanted) {
    const int count = hosted->program->output_count,
              *tensors = hosted->source->port_tensors + hosted->program->input_count;
    memset(wanted, -1, count * sizeof *wanted);
    for (int slot = 0; slot < node->outputs->count; slot++) {
        int i = 0;
        while (i < count && tensors[i] != node->outputs->items[slot]) i++;
        if (i < count) wanted[i] = tensors[i];
    }
}

/* An application may change the interpreter's thread count at any time. */
static int follow_threads(struct kernel *kernel, const struct lite_context *context) {
    const int threads = context->threads > 0 ? context->threads : 1;
    if (kernel->model && kernel->threads == threads) return 0;
    close_hosted(kernel->hosted, kernel->model);
    kernel->model = open_hosted(kernel->hosted, kernel->threads = threads);
    return kernel->model ? 0 : -1;
}

static int shape_outputs(struct lite_context *context, const struct kernel *kernel, const offramp_tensor *inputs,
                         const int *wanted) {
    const struct ofr_program *program = kernel->hosted->program;
    const offramp_tensor *outputs = kernel->hosted->outputs_for(kernel->model, inputs, program->input_count);
    if (!outputs) return pass_on_error(kernel->hosted);
    for (int i = 0; i < program->output_count; i++) {
        if (wanted[i] < 0) continue;
        struct lite_tensor *tensor = &context->tensors[wanted[i]];
        if (program->lengths[i].axis >= 0 && tensor->memory != LITE_DYNAMIC) {
            tensor->memory = LITE_DYNAMIC;
            tensor->data = NULL;
        }
        if (resize(context, tensor, &outputs[i])) return -1;
    }
    return 0;
}

static int prepare_or_invoke(struct lite_context *context, struct lite_node *node, bool invokes) {
    struct kernel *kernel = node->user;
    if (!kernel) return LITE_ERROR;
    const struct hosted *hosted = kernel->hosted;
    offramp_tensor inputs[hosted->program->input_count + 1];
    int64_t shapes[hosted->program->input_count + 1][MOST_AXES];
    int wanted[hosted->program->output_count];
    find_wanted(hosted, node, wanted);
    struct kernel_call call = {{inputs, wanted, allocate_output}, context};
    int failure =
        follow_threads(kernel, context) || describe_inputs(hosted, context, inputs, shapes) ||
        (invokes ? run_hosted(hosted, kernel->model, &call.call) : shape_outputs(context, kernel, inputs, wanted));
    return status_of(context, hosted, failure);
}

static int prepare(struct lite_context *context, struct lite_node *node) {
    return prepare_or_invoke(context, node, false);
}
static int invoke(struct lite_context *context, struct lite_node *node) {
    return prepare_or_invoke(context, node, true);
}

static void *create(struct lite_context *context, const struct lite_partition *partition, size_t unused) {
    struct kernel *kernel = ofr_allocate(sizeof *kernel);
    if (kernel) kernel->hosted = &((struct delegate *)partition->delegate)->hosted;
    return kernel;
}

static void release(struct lite_context *context, void *user) {
    struct kernel *kernel = user;
    if (kernel) close_hosted(kernel->hosted, kernel->model);
    free(kernel);
}

/* ---- Recognising the model. frontends/fingerprint.py records what is compared here. */

/* A checksum of which tensors each node reads and writes. */
static unsigned wiring_of(struct lite_context *context, const struct lite_ints *plan) {
    uint32_t hash = 0;
    for (int i = 0; i < plan->count; i++) {
        struct lite_node *node;
        struct lite_kernel *unused;
        if (context->node(context, plan->items[i], &node, &unused)) return 0;
        for (int at = 0; at < node->inputs->count; at++) hash = hash * 31 + (uint32_t)node->inputs->items[at];
        for (int at = 0; at < node->outputs->count; at++) hash = hash * 31 + (uint32_t)node->outputs->items[at];
    }
    return hash;
}

/* The kernel reports an unreadable address as an error, where reading it ourselves would crash. */
static bool is_readable(struct ofr_file file) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC)) return false;
    bool readable = true;
    for (size_t at = 0, page = getpagesize(); readable && at < file.bytes + page; at += page)
        readable = write(ends[1], file.data + (at < file.bytes ? at : file.bytes - 1), 1) == 1 &&
                   read(ends[0], &(char){0}, 1) == 1;
    close(ends[0]);
    close(ends[1]);
    return readable;
}

/* A delegate is shown neither the model's file nor its operators' options. But a tensor's name and a constant's data
 * point into the file where it lies in memory, and we know how far into it one of them should be. */
static bool is_source_subgraph(const struct ofr_source *source, const struct lite_context *context) {
    if ((size_t)source->anchor_tensor >= context->tensor_count) return false;
    const struct lite_tensor *tensor = &context->tensors[source->anchor_tensor];
    const uintptr_t anchor = source->anchor_is_name ? (uintptr_t)tensor->name : (uintptr_t)tensor->data;
    const struct ofr_file file = {(const uint8_t *)(anchor - source->anchor_offset), source->files->bytes};
    return is_readable(file) && is_source_file(source->files, file);
}

/* The host calls this for each subgraph. Those of loops, branches and other signatures are left to it. */
static int claim(struct lite_context *context, struct lite_delegate *lite) {
    const struct hosted *hosted = &((struct delegate *)lite)->hosted;
    const struct ofr_source *source = hosted->source;
    const struct lite_kernel kernel = {create, release, prepare, invoke, .name = "OfframpDelegate", .version = 1};
    struct lite_ints *plan;
    if (context->plan(context, &plan)) return LITE_ERROR;
    const unsigned wiring = wiring_of(context, plan);
    if (wiring == source->wirings[source->subgraph] && is_source_subgraph(source, context))
        return context->replace(context, kernel, plan, lite);
    for (int other = 0; other < source->subgraph_count; other++)
        if (other != source->subgraph && wiring == source->wirings[other]) return LITE_OK;
    return status_of(context, hosted, ofr_fail(OTHER_MODEL));
}

OFFRAMP_API void tflite_plugin_destroy_delegate(struct delegate *delegate) {
    if (delegate) unload_code(&delegate->hosted.code);
    free(delegate);
}

OFFRAMP_API struct delegate *tflite_plugin_create_delegate(char *const *keys, char *const *values, size_t count,
                                                           void (*report)(const char *)) {
    struct delegate *delegate = ofr_allocate(sizeof *delegate);
    if (!delegate) return NULL;
    delegate->lite = (struct lite_delegate){.claim = claim, .flags = LITE_ALLOWS_DYNAMIC_TENSORS};
    int failure = 0;
    for (int i = 0; i < (int)count; i++) { /* Python passes the count as an int */
        if (strcmp(keys[i], "bundle")) failure = ofr_fail("`bundle` is the delegate's only option, not `%s`", keys[i]);
        else snprintf(delegate->hosted.folder, PATH_MAX, "%s", values[i]);
    }
    offramp_model *trial =
        failure || load_hosted(&delegate->hosted, "TFLite") ? NULL : open_hosted(&delegate->hosted, 1);
    close_hosted(&delegate->hosted, trial);
    if (trial) return delegate;
    if (report) report(refusal(&delegate->hosted));
    else fprintf(stderr, "%s\n", refusal(&delegate->hosted));
    tflite_plugin_destroy_delegate(delegate);
    return NULL;
}
