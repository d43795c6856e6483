/* Names and labels come from a model, and may hold a terminal's control codes. */
#ifndef OFFRAMP_PRINTABLE_H
#define OFFRAMP_PRINTABLE_H

#include <stdio.h>

/* Prints UTF-8, with control codes and the marks that reorder a line written as Python would escape them. */
static inline void print_text(FILE *stream, const char *text) {
    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        unsigned two_bytes = at[0] == 0xC2 ? at[1] : 0;
        unsigned three_bytes = at[0] == 0xE2 && at[1] && at[2] ? 0x2000 | (at[1] & 0x3F) << 6 | (at[2] & 0x3F) : 0;
        if (*at < 0x20 || *at == 0x7F) {
            fprintf(stream, "\\x%02x", *at);
        } else if (two_bytes >= 0x80 && two_bytes < 0xA0) {
            fprintf(stream, "\\x%02x", two_bytes);
            at += 1;
        } else if ((three_bytes >= 0x2028 && three_bytes <= 0x202E) ||
                   (three_bytes >= 0x2066 && three_bytes <= 0x2069)) {
            fprintf(stream, "\\u%04x", three_bytes);
            at += 2;
        } else {
            fputc(*at, stream);
        }
    }
}

#endif
