#ifndef OFFRAMP_ERROR_H
#define OFFRAMP_ERROR_H

#define OFR_ERROR_BYTES 2048

/* Sets the calling thread's last error, and returns -1. */
int ofr_fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

#endif
