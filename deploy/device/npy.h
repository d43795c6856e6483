/* NumPy's .npy format. Each function returns 0, or -1 with the last error set. */
#ifndef OFFRAMP_NPY_H
#define OFFRAMP_NPY_H

#include <stdio.h>

#include "offramp.h"

/* Fills `tensor->data` from a file of the tensor's own dtype and shape. `path` is for messages. */
int npy_read(FILE *file, const char *path, const offramp_tensor *tensor);
int npy_write(FILE *file, const char *path, const offramp_tensor *tensor);

#endif
