#include "core/error.h"

#include <stdarg.h>
#include <stdio.h>

#include "offramp.h"

static _Thread_local char last_error[OFR_ERROR_BYTES];

int ofr_fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(last_error, sizeof last_error, format, arguments);
    va_end(arguments);
    return -1;
}

const char *offramp_last_error(void) { return last_error; }
