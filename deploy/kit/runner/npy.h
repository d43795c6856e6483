/* NumPy's .npy format. */
#ifndef OFFRAMP_NPY_H
#define OFFRAMP_NPY_H

#include <stdio.h>

#include "offramp.h"

/* Fills `tensor->data` from a file of the tensor's own dtype and shape. Returns 0, or -1 with the last
 * error set. `path` is for messages. */
int npy_read(FILE *file, const char *path, const offramp_tensor *tensor);
/* A failure shows in the stream's error flag, or when it is flushed. */
void npy_write(FILE *file, const offramp_tensor *tensor);

#endif
