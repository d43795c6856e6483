/* The vector operations that every kernel is written over.
 *
 * A kernel is an always-inlined function of a constant shape, so the compiler specialises it for each layer:
 * branches on the shape vanish, and the loops marked UNROLL become straight code on registers.
 *
 * The target's record in isa.py names its header, OFR_ISA. That header defines the operations for which it has
 * instructions, and isa/generic.h describes every operation and supplies the rest in plain C. */
#ifndef OFFRAMP_VECTOR_H
#define OFFRAMP_VECTOR_H

#include "isa/types.h"
#include OFR_ISA
#include "isa/generic.h"

#endif
