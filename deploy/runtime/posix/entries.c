#include "posix/entries.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "core/error.h"
#include "posix/system.h"
#include "posix/tensor.h"

static int first_misfit(const struct ofr_program *program, const struct ofr_entry *entry, const offramp_tensor *inputs,
                        int from) {
    for (int i = from; i < program->input_count; i++)
        if (!ofr_same_shape(&inputs[i], &entry->ports[i])) return i;
    return -1;
}

static void append_shapes(char *text, size_t size, const struct ofr_program *program, const offramp_tensor *inputs) {
    for (int i = 0; i < program->input_count; i++) {
        size_t used = strlen(text);
        snprintf(text + used, size - used, "%s'%s' %s",
                 i      ? ", "
                 : used ? "; or "
                        : "",
                 program->entries->ports[i].name, ofr_shape_text(&inputs[i]).text);
    }
}

int ofr_choose_entry(const struct ofr_program *program, const offramp_tensor *inputs, int exact) {
    const offramp_tensor *ports = program->entries->ports;
    for (int entry = 0; entry < program->entry_count; entry++)
        if (first_misfit(program, &program->entries[entry], inputs, 0) < 0) return entry;
    const int any_width = program->context && !exact;
    if (any_width && (inputs->rank != 2 || inputs->shape[0] != 1 || inputs->shape[1] < 1 || inputs->shape[1] > INT_MAX))
        return ofr_fail("input '%s' has shape %s, and the model needs (1, n) for n tokens", ports->name,
                        ofr_shape_text(inputs).text);
    if (any_width || program->entry_count == 1) {
        int wrong = first_misfit(program, program->entries, inputs, any_width);
        if (wrong < 0) return 0;
        return ofr_fail("input '%s' has shape %s, and the model needs %s", ports[wrong].name,
                        ofr_shape_text(&inputs[wrong]).text, ofr_shape_text(&ports[wrong]).text);
    }
    char given[OFR_ERROR_BYTES / 4] = "", known[OFR_ERROR_BYTES] = "";
    append_shapes(given, sizeof given, program, inputs);
    for (int entry = 0; entry < program->entry_count; entry++)
        append_shapes(known, sizeof known, program, program->entries[entry].ports);
    return ofr_fail("the inputs have the shapes %s, and the bundle was compiled for %s", given, known);
}

size_t ofr_largest_port(const struct ofr_program *program, int port) {
    size_t most = port == 0 ? program->context * sizeof(int64_t) : 0;
    for (int entry = 0; entry < program->entry_count; entry++)
        if (program->entries[entry].ports[port].bytes > most) most = program->entries[entry].ports[port].bytes;
    return most;
}

size_t ofr_request_bytes(const struct ofr_program *program) {
    size_t bytes = program->arena_bytes;
    for (int i = 0; i < program->output_count; i++)
        bytes += ofr_round_up(ofr_largest_port(program, program->input_count + i), OFR_ALIGNMENT);
    return bytes;
}

void ofr_place_ports(const struct ofr_program *program, const struct ofr_entry *entry, void *const *given,
                     uint8_t *memory, void **placed) {
    uint8_t *spare = memory + program->arena_bytes;
    for (int i = 0; i < program->input_count + program->output_count; i++) {
        placed[i] = given[i];
        if (given[i] || i < program->input_count) continue;
        placed[i] = spare;
        spare += ofr_round_up(entry->ports[i].bytes, OFR_ALIGNMENT);
    }
}
