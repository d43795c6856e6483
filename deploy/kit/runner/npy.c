/* NumPy's .npy format. */
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/error.h"
#include "posix/tensor.h"

#define MAGIC "\x93NUMPY"
#define NPY_MOST_AXES 32
#define MOST_HEADER_BYTES 4096

struct header {
    char descr[16];
    bool column_major;
    int rank;
    int64_t shape[NPY_MOST_AXES];
};

static const char *value_of(const char *text, const char *key) {
    const char *found = strstr(text, key);
    return found ? found + strlen(key) + strspn(found + strlen(key), ": ") : "";
}

static bool read_header(FILE *file, struct header *header) {
    unsigned char start[8];
    uint32_t length = 0;
    char text[MOST_HEADER_BYTES] = "";
    if (!fread(start, sizeof start, 1, file) || memcmp(start, MAGIC, 6)) return false;
    if (!fread(&length, start[6] == 1 ? 2 : 4, 1, file) || length >= sizeof text || !fread(text, length, 1, file))
        return false;
    if (sscanf(value_of(text, "'descr'"), "'%15[^']", header->descr) != 1) return false;
    header->column_major = *value_of(text, "'fortran_order'") == 'T';
    const char *at = value_of(text, "'shape'");
    if (*at++ != '(') return false;
    for (header->rank = 0; *at != ')'; at += strspn(at, ", ")) {
        char *end;
        if (header->rank == NPY_MOST_AXES) return false;
        header->shape[header->rank++] = strtoll(at, &end, 10);
        if (end == at) return false;
        at = end;
    }
    return true;
}

static const char *dtype_name(const char *descr) {
    for (const struct ofr_dtype *dtype = ofr_dtypes; dtype < ofr_dtypes + OFR_DTYPES; dtype++)
        if (strchr("<|=", descr[0]) && descr[1] == dtype->kind && strtoul(descr + 2, NULL, 10) == dtype->bytes)
            return dtype->name;
    return descr;
}

/* NumPy saves a transposed array with its first axis varying fastest. */
static bool read_column_major(FILE *file, const offramp_tensor *tensor) {
    size_t element = ofr_dtypes[tensor->dtype].bytes;
    for (size_t index = 0; index < tensor->bytes / element; index++) {
        size_t rest = index, position = 0;
        for (int axis = 0; axis < tensor->rank; rest /= tensor->shape[axis++])
            position = position * tensor->shape[axis] + rest % tensor->shape[axis];
        if (!fread((char *)tensor->data + position * element, element, 1, file)) return false;
    }
    return true;
}

/* Reads a file of the tensor's dtype into its data, which has room for `capacity` bytes. The tensor takes the file's
 * shape, which is kept in `shape`. `path` is for messages. */
int npy_read(FILE *file, const char *path, offramp_tensor *tensor, size_t capacity, int64_t shape[NPY_MOST_AXES]) {
    struct header header = {0};
    if (!read_header(file, &header))
        return ofr_fail("%s is not an .npy file of numbers; write it with numpy.save", path);
    const char *found = dtype_name(header.descr), *wanted = ofr_dtypes[tensor->dtype].name;
    if (strcmp(found, wanted))
        return ofr_fail("%s has dtype %s, and input '%s' needs %s", path, found, tensor->name, wanted);
    tensor->rank = header.rank;
    tensor->shape = memcpy(shape, header.shape, sizeof header.shape);
    if ((tensor->bytes = ofr_bytes_of(tensor)) > capacity)
        return ofr_fail("%s has shape %s, which is more than input '%s' takes; run with no inputs to list them", path,
                        ofr_shape_text(tensor).text, tensor->name);
    bool whole = header.column_major ? read_column_major(file, tensor)
                                     : fread(tensor->data, 1, tensor->bytes, file) == tensor->bytes;
    return whole ? 0 : ofr_fail("%s is truncated", path);
}

/* A failure shows in the stream's error flag, or when it is flushed. */
void npy_write(FILE *file, const offramp_tensor *tensor) {
    const struct ofr_dtype *dtype = &ofr_dtypes[tensor->dtype];
    char text[512];
    int length = snprintf(text, sizeof text, "{'descr': '<%c%zu', 'fortran_order': False, 'shape': %s}", dtype->kind,
                          dtype->bytes, ofr_shape_text(tensor).text);
    int padded = (10 + length + 1 + 63) / 64 * 64 - 10; /* the data starts on a 64-byte boundary */
    fprintf(file, MAGIC "%c%c%c%c%-*s\n", 1, 0, padded & 255, padded >> 8, padded - 1, text);
    if (tensor->bytes) fwrite(tensor->data, 1, tensor->bytes, file);
}
