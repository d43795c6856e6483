/* A plugin execution provider for ONNX Runtime. It fuses the whole graph into one node, which runs the bundle. */
#include "adapters/hosted.c"

#include "adapters/onnxruntime_abi.h"
#include "posix/cpu.h"

#define BUNDLE_OPTION "ep.offrampexecutionprovider.bundle"

#define DECLARE(place, result, name, ...) result (*name)(__VA_ARGS__);
static struct {
    ORT_FUNCTIONS(DECLARE)
} ort;

/* ONNX's codes for element types. */
static const int onnx_types[OFR_DTYPES] = {
    [OFFRAMP_FLOAT32] = 1,  [OFFRAMP_UINT8] = 2,    [OFFRAMP_INT8] = 3,    [OFFRAMP_UINT16] = 4,
    [OFFRAMP_INT16] = 5,    [OFFRAMP_INT32] = 6,    [OFFRAMP_INT64] = 7,   [OFFRAMP_BOOL] = 9,
    [OFFRAMP_FLOAT16] = 10, [OFFRAMP_FLOAT64] = 11, [OFFRAMP_UINT32] = 12, [OFFRAMP_UINT64] = 13,
};

/* An input of the fused node: one of the bundle's, or else an initializer that the model lets a run replace. */
struct operand {
    int input;
    unsigned crc;
    const void *_Atomic checked; /* where that initializer's own value was last seen */
};

struct session {
    struct ort_provider provider; /* first, so that the host's calls can find the session */
    struct ort_kernel kernel;
    struct hosted hosted;
    offramp_model *model;
    size_t operand_count;
    struct operand *operands;
    int *wanted;
    int cores;
    atomic_int helpers; /* how many of the host's threads have come to help */
    struct ofr_region workspaces;
    size_t stride;
};

static int check(ort_status status) {
    if (!status) return 0;
    ofr_fail("%s", ort.status_message(status));
    ort.release_status(status);
    return -1;
}

/* With some other codes, Python's InferenceSession would fall back to its CPU provider without raising. */
static ort_status status_of(const struct session *session, int failure) {
    return failure ? ort.create_status(ORT_INVALID_ARGUMENT, refusal(&session->hosted)) : NULL;
}

/* ---- Running */

struct kernel_call {
    struct call call;
    struct session *session;
    void *kernel;
};

static _Thread_local const struct kernel_call *running;

struct loop {
    struct session *session;
    pthread_t caller;
    ofr_task task;
    const void *closure;
    int count, shares;
    atomic_int next_share;
};

static void take_shares(void *argument, size_t index) {
    static _Thread_local const struct session *counted_by;
    struct loop *loop = argument;
    struct session *session = loop->session;
    if (counted_by != session && !pthread_equal(pthread_self(), loop->caller)) {
        counted_by = session;
        if (session->helpers < session->cores) session->helpers++;
    }
    uint8_t *workspace = session->workspaces.data + index * session->stride;
    uint64_t hosts_mode = ofr_enter_float_mode();
    for (int64_t share; (share = loop->next_share++) < loop->shares;)
        loop->task(loop->closure, (int)(loop->count * share / loop->shares),
                   (int)(loop->count * (share + 1) / loop->shares), workspace);
    ofr_set_float_mode(hosts_mode);
}

/* The host lends its threads, but does not say how many it has. So a loop has a share for each that has shown up. */
static void share_among_hosts_threads(struct ofr_context *context, ofr_task task, const void *closure, int count) {
    struct session *session = running->session;
    const int threads = session->helpers < session->cores ? session->helpers + 1 : session->cores;
    struct loop loop = {session, pthread_self(), task, closure, count, count < threads ? count : threads};
    if (check(ort.parallel_for(running->kernel, take_shares, session->cores, 0, &loop)))
        context->error = "ONNX Runtime's threads failed";
}

static int allocate_output(struct call *call, int number, offramp_tensor *output) {
    void *kernel = ((struct kernel_call *)call)->kernel, *value;
    return check(ort.kernel_output(kernel, number, output->shape, output->rank, &value)) ||
           check(ort.tensor_data(value, &output->data));
}

static int read_bytes(const void *value, offramp_tensor *tensor) {
    return check(ort.tensor_data(value, &tensor->data)) || check(ort.tensor_bytes(value, &tensor->bytes));
}

static int describe(const void *value, int64_t shape[MOST_AXES], offramp_tensor *tensor) {
    void *type;
    size_t rank = 0;
    int code = 0;
    if (read_bytes(value, tensor) || check(ort.tensor_type(value, &type))) return -1;
    int failure = check(ort.element_type(type, &code)) || check(ort.rank(type, &rank));
    if (!failure)
        failure = rank > MOST_AXES ? ofr_fail("an input has too many axes") : check(ort.shape(type, shape, rank));
    ort.release_type(type);
    for (tensor->dtype = 0; tensor->dtype < OFR_DTYPES && onnx_types[tensor->dtype] != code;) tensor->dtype++;
    tensor->rank = (int)rank;
    tensor->shape = shape;
    return failure;
}

static int check_initializer(struct operand *operand, const void *value) {
    offramp_tensor tensor;
    if (read_bytes(value, &tensor)) return -1;
    if (tensor.data != operand->checked && checksum(tensor.data, tensor.bytes) != operand->crc)
        return ofr_fail("this run replaces one of the model's initializers, which the bundle has as a constant");
    operand->checked = tensor.data;
    return 0;
}

static ort_status compute(struct ort_kernel *unused, void *state, void *kernel) {
    struct session *session = state;
    const struct ofr_program *program = session->hosted.program;
    offramp_tensor inputs[program->input_count + 1];
    int64_t shapes[program->input_count + 1][MOST_AXES];
    memset(inputs, 0, sizeof inputs);
    for (size_t i = 0; i < session->operand_count; i++) {
        const int input = session->operands[i].input;
        const void *value;
        if (check(ort.kernel_input(kernel, i, &value)) || (input < 0 ? check_initializer(&session->operands[i], value)
                                                                     : describe(value, shapes[input], &inputs[input])))
            return status_of(session, -1);
        if (input >= 0) inputs[input].name = program->entries->ports[input].name;
    }
    struct kernel_call call = {{inputs, session->wanted, allocate_output}, session, kernel};
    running = &call;
    return status_of(session, run_hosted(&session->hosted, session->model, &call.call));
}

/* ---- Making a session */

/* The host has optimized the graph before we see it, so only the model's files can show which model it is. */
static int check_model(const struct hosted *hosted, const void *graph) {
    const char *path;
    if (check(ort.model_path(graph, &path))) return -1;
    if (!*path) return ofr_fail("a model that is given as bytes cannot be compared with it; give the model's path");
    char folder[PATH_MAX];
    const char *slash = strrchr(path, '/');
    snprintf(folder, sizeof folder, "%.*s", slash ? (int)(slash - path) : 1, slash ? path : ".");
    for (int i = 0; i < hosted->source->file_count; i++) {
        const struct ofr_source_file *expected = &hosted->source->files[i];
        struct ofr_file file;
        if (ofr_map_file(folder, i ? expected->name : slash ? slash + 1 : path, &file)) return -1;
        bool is_same = is_source_file(expected, file);
        ofr_unmap_file(&file);
        if (!is_same) return ofr_fail(OTHER_MODEL);
    }
    return 0;
}

static int find_port(const offramp_tensor *ports, int count, const char *name) {
    while (count-- && strcmp(ports[count].name, name)) continue;
    return count;
}

static int note_initializer(const void *const *infos, size_t count, const char *name, struct operand *operand) {
    for (size_t i = 0; i < count; i++) {
        const char *own;
        const void *value;
        offramp_tensor tensor;
        if (check(ort.value_name(infos[i], &own))) return -1;
        if (strcmp(own, name)) continue;
        if (check(ort.initializer_value(infos[i], &value)) || read_bytes(value, &tensor)) return -1;
        operand->crc = checksum(tensor.data, tensor.bytes);
        return 0;
    }
    return ofr_fail("it lacks the model's input '%s'; compile the model with all its inputs and outputs", name);
}

/* `infos` has room for the node's inputs, its outputs and the graph's initializers. */
static int match_ports(struct session *session, const void *graph, const void *node, const void **infos, size_t outputs,
                       size_t initializers) {
    const struct ofr_program *program = session->hosted.program;
    const offramp_tensor *ports = program->entries->ports;
    const size_t inputs = session->operand_count;
    if (check(ort.inputs(node, infos, inputs)) || check(ort.outputs(node, infos + inputs, outputs)) ||
        check(ort.initializers(graph, infos + inputs + outputs, initializers)))
        return -1;
    memset(session->wanted, -1, program->output_count * sizeof *session->wanted);
    for (size_t i = 0; i < inputs + outputs; i++) {
        const char *name;
        if (check(ort.value_name(infos[i], &name))) return -1;
        if (i < inputs) {
            struct operand *operand = &session->operands[i];
            operand->input = find_port(ports, program->input_count, name);
            if (operand->input < 0 && note_initializer(infos + inputs + outputs, initializers, name, operand))
                return -1;
        } else {
            int output = find_port(ports + program->input_count, program->output_count, name);
            if (output < 0) return ofr_fail("it lacks the model's output '%s'; compile it without --outputs", name);
            session->wanted[output] = (int)(i - inputs);
        }
    }
    return 0;
}

static int prepare(struct session *session, const void *graph, const void *node) {
    struct hosted *hosted = &session->hosted;
    size_t outputs, initializers;
    if (load_hosted(hosted, "ONNX") || check_model(hosted, graph) || !(session->model = open_hosted(hosted, 1)) ||
        check(ort.input_count(node, &session->operand_count)) || check(ort.output_count(node, &outputs)) ||
        check(ort.initializer_count(graph, &initializers)))
        return -1;
    session->cores = ofr_core_count();
    session->stride = ofr_round_up(hosted->program->workspace_bytes, OFR_ALIGNMENT);
    SYMBOL(hosted->code, ofr_context_of)(session->model)->parallel = share_among_hosts_threads;
    const void **infos = ofr_allocate((session->operand_count + outputs + initializers) * sizeof *infos);
    session->operands = ofr_allocate(session->operand_count * sizeof *session->operands);
    session->wanted = ofr_allocate(hosted->program->output_count * sizeof *session->wanted);
    int failure = !infos || !session->operands || !session->wanted ||
                  ofr_reserve(&session->workspaces, session->cores * session->stride) ||
                  match_ports(session, graph, node, infos, outputs, initializers);
    free(infos);
    return failure;
}

/* The host only logs a failure here, and goes on without us. So the bundle is checked later, by `compile`. */
static ort_status claim(struct ort_provider *provider, const void *graph, void *claims) {
    const struct session *session = (struct session *)provider;
    const void *parent, **nodes = NULL;
    size_t count;
    int failure = check(ort.parent_node(graph, &parent)) || check(ort.node_count(graph, &count));
    if (!failure && !parent && count && !session->model)
        failure = !(nodes = ofr_allocate(count * sizeof *nodes)) || check(ort.nodes(graph, nodes, count)) ||
                  check(ort.provider_api()->fuse_nodes(claims, nodes, count,
                                                       &(struct ort_fusion_options){ORT_VERSION, true}));
    free(nodes);
    return status_of(session, failure);
}

static ort_status compile(struct ort_provider *provider, const void **graphs, const void **fused_nodes, size_t count,
                          struct ort_kernel **kernels, void **context_nodes) {
    struct session *session = (struct session *)provider;
    if (count != 1 || session->model)
        return status_of(session, ofr_fail("it must have the whole graph; add it as the first provider"));
    kernels[0] = &session->kernel;
    return status_of(session, prepare(session, graphs[0], fused_nodes[0]));
}

static ort_status create_state(struct ort_kernel *kernel, void *context, void **state) {
    *state = (char *)kernel - offsetof(struct session, kernel);
    return NULL;
}

static void release_state(struct ort_kernel *kernel, void *state) {}
static void release_kernels(struct ort_provider *provider, struct ort_kernel **kernels, size_t count) {}
static const char *name(const void *self) { return "OfframpExecutionProvider"; }
static const char *vendor(const void *self) { return "Offramp"; }
static uint32_t vendor_id(const void *self) { return 0; }
static const char *provider_version(const void *self) { return "1.0.0"; }

/* The bundle works in the host's own memory. */
static bool has_streams(const void *self) { return false; }
static ort_status create_transfer(struct ort_factory *factory, void **transfer) { return *transfer = NULL; }
static ort_status create_allocator(struct ort_factory *factory, const void *memory, const void *options, void **made) {
    return *made = NULL;
}

static ort_status create(struct ort_factory *factory, const void *hardware, const void *metadata, size_t device_count,
                         const void *options, const void *logger, struct ort_provider **provider) {
    struct session *session = ofr_allocate(sizeof *session);
    if (!session) return ort.create_status(ORT_INVALID_ARGUMENT, offramp_last_error());
    session->provider = (struct ort_provider){ORT_VERSION, name, claim, compile, release_kernels};
    session->kernel = (struct ort_kernel){ORT_VERSION, create_state, compute, release_state};
    check(ort.session_option(options, BUNDLE_OPTION, session->hosted.folder, &(size_t){PATH_MAX})); /* or it is empty */
    *provider = &session->provider;
    return NULL;
}

static void release(struct ort_factory *factory, struct ort_provider *provider) {
    struct session *session = (struct session *)provider;
    close_hosted(&session->hosted, session->model);
    unload_code(&session->hosted.code);
    ofr_release(&session->workspaces);
    free(session->operands);
    free(session->wanted);
    free(session);
}

static ort_status devices(struct ort_factory *factory, const void *const *hardware, size_t hardware_count, void **made,
                          size_t most, size_t *count) {
    for (size_t i = *count = 0; i < hardware_count && most; i++)
        if (ort.device_type(hardware[i]) == ORT_CPU_DEVICE)
            return *count = 1, ort.provider_api()->create_device(factory, hardware[i], NULL, NULL, made);
    return NULL;
}

OFFRAMP_API ort_status CreateEpFactories(const char *registered_name, const struct ort_api_base *base,
                                         const void *logger, struct ort_factory **factories, size_t most,
                                         size_t *count) {
    static struct ort_factory factory = {
        ORT_VERSION,      name, vendor,           devices, create,          release,    vendor_id,
        provider_version, NULL, create_allocator, NULL,    create_transfer, has_streams};
    void *const *api = base->api(ORT_VERSION);
    if (!api || !most) {
        ort.create_status = base->api(1)[0];
        return ort.create_status(ORT_INVALID_ARGUMENT, "Offramp's provider needs ONNX Runtime 1.23 or later");
    }
#define FIND(place, result, name, ...) ort.name = api[place];
    ORT_FUNCTIONS(FIND)
    factories[0] = &factory;
    *count = 1;
    return NULL;
}

OFFRAMP_API ort_status ReleaseEpFactory(struct ort_factory *factory) { return NULL; }
