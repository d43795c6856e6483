/* Finds the entry that takes a caller's shapes, and the memory for its ports. */
#ifndef OFFRAMP_ENTRIES_H
#define OFFRAMP_ENTRIES_H

#include "core/program.h"

/* The number of the entry for `inputs`, which are in the model's order, or -1 with an error that lists the shapes. A
 * decoder takes any number of tokens unless the shapes must be `exact`. */
int ofr_choose_entry(const struct ofr_program *program, const offramp_tensor *inputs, int exact);

/* The most bytes that a port has in any entry. */
size_t ofr_largest_port(const struct ofr_program *program, int port);

/* A run's memory is the arena, and after it room for the outputs that the caller leaves out. */
size_t ofr_request_bytes(const struct ofr_program *program);
/* Copies the caller's pointers to `placed`, with a place in that memory for each output that is null. */
void ofr_place_ports(const struct ofr_program *program, const struct ofr_entry *entry, void *const *given,
                     uint8_t *memory, void **placed);

#endif
