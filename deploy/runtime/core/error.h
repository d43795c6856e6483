#ifndef OFFRAMP_ERROR_H
#define OFFRAMP_ERROR_H

#include "routine.h"

#define OFR_ERROR_BYTES 2048

/* Reports a failure, and returns -1. The layer around the core defines it: posix/error.c keeps each thread's last. */
OFR_INTERNAL int ofr_fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

#endif
