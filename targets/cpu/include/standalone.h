/* What generated code tells `standalone.c` about a function that is built on its own. */
#ifndef OFFRAMP_STANDALONE_H
#define OFFRAMP_STANDALONE_H

#include "routine.h"

enum { OFR_MAX_RANK = 16, OFR_FIXED = -1 };

/* `scale * sizes[size] + offset`, or just `offset` where the size is OFR_FIXED. */
struct ofr_extent {
    int size;
    int64_t scale, offset;
};

struct ofr_declared {
    const char *name, *dtype;
    int item_size, is_output, rank;
    struct ofr_extent shape[OFR_MAX_RANK];
};

/* `tensors` lists the arguments and then the temporaries. The routine takes those, and then a pointer to each size. */
struct ofr_function {
    ofr_routine *run;
    int arguments, temporaries, sizes;
    const struct ofr_declared *tensors;
};

extern const struct ofr_function ofr_function;

#endif
