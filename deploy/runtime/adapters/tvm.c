/* The nodes as TVM's graph executor, and so Neo-AI-DLR, calls them: on one thread, with the caller owning all memory.
 * Every argument is a pointer to a DLTensor. */
#include <stdatomic.h>
#include <string.h>

#include "core/error.h"
#include "core/executor.h"
#include "posix/cpu.h"
#include "posix/files.h"
#include "posix/library.h"
#include "posix/system.h"
#include "posix/tensor.h"

struct dl_tensor {
    uint8_t *data;
    int32_t device_type, device_id, rank;
    uint8_t type_code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
};

/* TVM fills this in when it loads the library. */
OFFRAMP_API void (*__TVMAPISetLastError)(const char *message);

static uint8_t *data_of(const void *argument) {
    const struct dl_tensor *tensor = argument;
    return tensor->data + tensor->byte_offset;
}

static int report_to_tvm(int failure) {
    if (failure && __TVMAPISetLastError) __TVMAPISetLastError(offramp_last_error());
    return failure;
}

/* CPUID is slow in a virtual machine. */
static int check_cpu_once(void) {
    static atomic_bool passed;
    if (!passed) passed = !ofr_check_cpu(ofr_table.target, ofr_table.features);
    return passed ? 0 : -1;
}

static int check_stamp(const void *argument) {
    if (!strcmp((const char *)data_of(argument), ofr_table.stamp)) return 0;
    return ofr_fail(OFR_LIBRARY_FILE " and " OFR_PARAMS_FILE " come from different compiles");
}

static int check_call(const char *name, void *const *arguments, int count, int expected) {
    if (count != expected) return ofr_fail("%s takes %d arguments, not %d", name, expected, count);
    return check_cpu_once() || check_stamp(arguments[0]) ? -1 : 0;
}

/* Only the inputs that this node reads are at hand. */
static int blame_input(const struct ofr_node *node, void *const *tensors) {
    void *ports[ofr_table.input_count + ofr_table.output_count];
    memset(ports, 0, sizeof ports);
    for (int i = 0; i < node->input_count; i++)
        if (node->operands[i].place == OFR_PORT) ports[node->operands[i].at] = tensors[i];
    return ofr_blame_input(ofr_table.entries->ports, ports, ofr_table.input_count);
}

/* The arguments are the stamp, the weights, the inputs, the outputs and the scratch. */
int ofr_call_from_tvm(int index, void *const *arguments, int count) {
    const struct ofr_node *node = &ofr_table.entries->nodes[index];
    const int operands = node->input_count + node->output_count;
    if (check_call(node->name, arguments, count, operands + 3)) return report_to_tvm(-1);
    uint8_t *weights = data_of(arguments[1]), *scratch = data_of(arguments[2 + operands]);
    if (((uintptr_t)weights | (uintptr_t)scratch) % OFR_ALIGNMENT)
        return report_to_tvm(
            ofr_fail("%s needs its weights and scratch aligned to %d bytes", node->name, OFR_ALIGNMENT));
    void *tensors[operands + 1];
    for (int i = 0; i < operands; i++) tensors[i] = data_of(arguments[2 + i]);

    uint8_t *workspace = scratch + ofr_round_up(node->scratch_bytes, OFR_ALIGNMENT);
    struct ofr_executor executor = {{.parallel = ofr_run_serially, .workspace = workspace}, scratch};
    uint64_t callers_mode = ofr_enter_float_mode();
    int failure = ofr_call_routine(node, tensors, weights, &executor);
    ofr_set_float_mode(callers_mode);
    return failure ? report_to_tvm(blame_input(node, tensors)) : 0;
}

/* The graph's first node, whose outputs keep the state between runs. The arguments are the stamp, the weights, a param
 * that is zero until the state has its initial values, and those outputs. */
OFFRAMP_API int offramp_start_state(void *const *arguments, int *type_codes, int count) {
    (void)type_codes;
    if (check_call("start_state", arguments, count, 3 + ofr_table.state_count)) return report_to_tvm(-1);
    uint8_t *started = data_of(arguments[2]);
    for (int i = 0; i < ofr_table.state_count && !*started; i++)
        ofr_start_state(&ofr_table.states[i], data_of(arguments[1]), data_of(arguments[3 + i]));
    *started = 1;
    return 0;
}

/* The graph's last node: each next state, and then the storage that the next run reads each from. */
OFFRAMP_API int offramp_update_state(void *const *arguments, int *type_codes, int count) {
    (void)type_codes;
    int states = ofr_table.state_count;
    if (count != 2 * states) return report_to_tvm(ofr_fail("the model has %d states, not %d", states, count / 2));
    for (int i = 0; i < states; i++)
        memcpy(data_of(arguments[states + i]), data_of(arguments[i]), ofr_table.states[i].bytes);
    return 0;
}
