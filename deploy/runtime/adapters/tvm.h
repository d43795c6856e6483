#ifndef OFFRAMP_TVM_H
#define OFFRAMP_TVM_H

#include "offramp.h"

/* Exports a node of the first entry under TVM's calling convention. It goes by its number, because Clang takes
 * quadratic time over the addresses of a long table's items. */
int ofr_call_from_tvm(int index, void *const *arguments, int count);
#define OFR_EXPORT_NODE(function, index)                                                                               \
    OFFRAMP_API int function(void *const *arguments, int *type_codes, int count) {                                     \
        (void)type_codes;                                                                                              \
        return ofr_call_from_tvm(index, arguments, count);                                                             \
    }

#endif
