/* The nodes as TVM's graph executor, and so Neo-AI-DLR, calls them: on one thread, with the caller owning all memory.
 * Every argument is a pointer to a DLTensor. */
#include <string.h>

#include "cpu.h"
#include "error.h"
#include "executor.h"
#include "files.h"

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
    if (!passed) passed = !ofr_check_cpu(ofr_program.target, ofr_program.features);
    return passed ? 0 : -1;
}

static int check_stamp(const void *argument) {
    if (!strcmp((const char *)data_of(argument), ofr_program.stamp)) return 0;
    return ofr_fail(OFR_LIBRARY_FILE " and " OFR_PARAMS_FILE " come from different compiles");
}

static void run_serially(struct ofr_context *context, ofr_task task, const void *closure, int count) {
    if (count > 0) task(closure, 0, count, context->workspace);
}

/* The arguments are the stamp, the inputs, the weights if they are in the params file, the outputs and the scratch. */
int ofr_call_from_tvm(int index, void *const *arguments, int count) {
    const struct ofr_node *node = &ofr_program.nodes[index];
    if (check_cpu_once() || check_stamp(*arguments++)) return report_to_tvm(-1);
    bool weights_passed = node->device == OFR_CPU && node->weight_bytes;
    int expected = node->input_count + weights_passed + node->output_count + 2;
    if (count != expected) return report_to_tvm(ofr_fail("%s takes %d arguments, not %d", node->name, expected, count));

    void *tensors[node->input_count + node->output_count + 1], **tensor = tensors;
    for (int i = 0; i < node->input_count; i++) *tensor++ = data_of(*arguments++);
    const uint8_t *weights = weights_passed ? data_of(*arguments++) : ofr_program.weights + node->weights_offset;
    for (int i = 0; i < node->output_count; i++) *tensor++ = data_of(*arguments++);
    uint8_t *scratch = data_of(*arguments);
    if (((uintptr_t)weights | (uintptr_t)scratch) % OFR_ALIGNMENT)
        return report_to_tvm(
            ofr_fail("%s needs its weights and scratch aligned to %d bytes", node->name, OFR_ALIGNMENT));

    struct ofr_context context = {.parallel = run_serially,
                                  .workspace = scratch + ofr_round_up(node->scratch_bytes, OFR_ALIGNMENT)};
    uint64_t callers_mode = ofr_enter_float_mode();
    node->routine(&context, tensors, weights, scratch);
    ofr_set_float_mode(callers_mode);
    return report_to_tvm(ofr_node_result(node, &context));
}

/* The graph's last node: each next state, and then the storage that the next run reads each from. */
OFFRAMP_API int offramp_update_state(void *const *arguments, int *type_codes, int count) {
    (void)type_codes;
    int states = ofr_program.state_count;
    if (count != 2 * states) return report_to_tvm(ofr_fail("the model has %d states, not %d", states, count / 2));
    for (int i = 0; i < states; i++)
        memcpy(data_of(arguments[states + i]), data_of(arguments[i]), ofr_program.states[i].bytes);
    return 0;
}
