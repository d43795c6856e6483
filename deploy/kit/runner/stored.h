/* Converts the table of a library with ABI version 1 or 2, as far as the runner reads it. */
#ifndef OFFRAMP_STORED_H
#define OFFRAMP_STORED_H

#include "core/program.h"
#include "posix/system.h"

struct stored_node {
    const char *name;
    const void *unread_pointers[2];
    int device, unread_counts[2];
    const void *unread_operands;
    size_t unread_sizes[3];
    int unread_edges[2];
    const void *unread_successors;
    int layer_count;
    const struct ofr_layer *layers;
};

struct stored_program {
    const char *unread_names[3];
    int input_count, output_count, unread_counts[2], node_count, unread_operands;
    const offramp_tensor *ports;
    const void *unread_tables[2];
    const struct stored_node *nodes;
    const void *unread_weights;
    size_t unread_sizes[4];
    /* Version 1 ends here. */
    const void *const *defaults, *unread_lengths;
    int overflow, unread_label_count;
    const void *unread_roles[3];
    const offramp_frame_format *frame;
};

/* The result lasts as long as the process. NULL if memory runs out. */
static const struct ofr_program *convert_program(const struct stored_program *stored, int version) {
    static struct ofr_entry entry;
    static struct ofr_program program = {.entry_count = 1, .entries = &entry};
    struct ofr_node *nodes = ofr_allocate(stored->node_count * sizeof *nodes);
    for (int i = 0; nodes && i < stored->node_count; i++) {
        const struct stored_node *old = &stored->nodes[i];
        nodes[i] = (struct ofr_node){
            .name = old->name, .device = old->device, .layer_count = old->layer_count, .layers = old->layers};
    }
    entry = (struct ofr_entry){stored->ports, stored->node_count, nodes};
    program.input_count = stored->input_count;
    program.output_count = stored->output_count;
    program.defaults = version > 1 ? stored->defaults : ofr_allocate(stored->input_count * sizeof(void *));
    program.overflow = version > 1 ? stored->overflow : -1;
    program.frame = version > 1 ? stored->frame : NULL;
    return nodes && (program.defaults || !program.input_count) ? &program : NULL;
}

#endif
