/* The functions of a library's header, over the runtime's core. sources.py defines, before this file:
 *
 *   OFR_NAME          the library's name, as a string
 *   OFR_INPUTS, OFR_OUTPUTS, OFR_STEPS
 *   OFR_STATE_AT      where two copies of the state lie in the arena. A word follows, which says which is current.
 *   ofr_weights, ofr_firmware, ofr_steps, ofr_ports */
#include "core/executor.c"

/* The user's name reaches only the linker, so it cannot clash with an identifier of the kernels. */
void ofr_library_reset(void *arena) __asm__(OFR_NAME "_reset");
void *ofr_library_input(void *arena, int index) __asm__(OFR_NAME "_input");
const void *ofr_library_output(void *arena, int index) __asm__(OFR_NAME "_output");
int ofr_library_run(void *arena) __asm__(OFR_NAME "_run");
int ofr_library_run_step(void *arena, int step) __asm__(OFR_NAME "_run_step");

/* There is nowhere to keep a message. The caller gets the number of the step. */
int ofr_fail(const char *format, ...) { return -1; }

static int *ofr_current_state(uint8_t *arena) { return (int *)(arena + OFR_STATE_AT + 2 * ofr_firmware.state_bytes); }

static struct ofr_instance ofr_instance_in(uint8_t *arena) {
    uint8_t *state = arena + OFR_STATE_AT;
    return (struct ofr_instance){.program = &ofr_firmware,
                                 .weights = (const uint8_t *)ofr_weights,
                                 .state = {state, state + ofr_firmware.state_bytes},
                                 .current_state = ofr_firmware.state_count ? *ofr_current_state(arena) : 0};
}

void ofr_library_reset(void *arena) {
    if (ofr_firmware.state_count) {
        struct ofr_instance instance = ofr_instance_in(arena);
        ofr_reset_instance(&instance);
        *ofr_current_state(arena) = instance.current_state;
    }
    for (int i = 0; i < OFR_INPUTS; i++)
        if (ofr_ports[i].initial)
            __builtin_memcpy(ofr_library_input(arena, i), ofr_ports[i].initial, ofr_ports[i].bytes);
}

void *ofr_library_input(void *arena, int index) {
    return index >= 0 && index < OFR_INPUTS ? (uint8_t *)arena + ofr_ports[index].offset : NULL;
}

const void *ofr_library_output(void *arena, int index) {
    return index >= 0 && index < OFR_OUTPUTS ? (uint8_t *)arena + ofr_ports[OFR_INPUTS + index].offset : NULL;
}

/* Models round to nearest and flush denormals, as on every other target, whatever mode the firmware has chosen. */
#define OFR_FPSCR_MODE (0x1Fu << 22) /* the format of halves, default NaN, flush to zero, and two bits of rounding */
#define OFR_FPSCR_FLUSH (1u << 24)

static __attribute__((noinline)) int ofr_run_steps_of(uint8_t *arena, int step, int end) {
    const struct ofr_instance instance = ofr_instance_in(arena);
    const struct ofr_request request = {.arena = arena};
    struct ofr_executor executor = {.context.parallel = ofr_run_serially};
    uint32_t callers_mode;
    __asm__ volatile("vmrs %0, fpscr" : "=r"(callers_mode));
    __asm__ volatile("vmsr fpscr, %0" : : "r"((callers_mode & ~OFR_FPSCR_MODE) | OFR_FPSCR_FLUSH) : "memory");
    for (; step < end; step++) {
        executor.scratch = arena + ofr_steps[step].scratch;
        executor.context.workspace = executor.scratch + ofr_steps[step].node.scratch_bytes;
        if (ofr_run_node(&ofr_steps[step].node, &instance, &request, &executor)) break;
    }
    __asm__ volatile("vmsr fpscr, %0" : : "r"(callers_mode) : "memory");
    if (ofr_firmware.state_count && step == OFR_STEPS) *ofr_current_state(arena) ^= 1;
    return step < end ? step + 1 : 0;
}

int ofr_library_run(void *arena) { return (uintptr_t)arena % 16 ? -1 : ofr_run_steps_of(arena, 0, OFR_STEPS); }

int ofr_library_run_step(void *arena, int step) {
    return (uintptr_t)arena % 16 || step < 0 || step >= OFR_STEPS ? -1 : ofr_run_steps_of(arena, step, step + 1);
}
