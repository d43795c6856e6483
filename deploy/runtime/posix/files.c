#include "posix/files.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/error.h"

#define REMEDY "; copy all three files from one compile again"
#define CRC_STRIDE 16

/* zlib's CRC-32, sixteen bytes at a time. */
static unsigned checksum(const uint8_t *data, size_t bytes) {
    uint32_t table[CRC_STRIDE][256];
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int slice = 0; slice < CRC_STRIDE; slice++) {
            for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1) * 0xEDB88320u;
            table[slice][byte] = crc;
        }
    }
    uint32_t crc = ~0u;
    for (; bytes >= CRC_STRIDE; bytes -= CRC_STRIDE, data += CRC_STRIDE) {
        uint32_t next = 0;
#pragma GCC unroll 16
        for (int i = CRC_STRIDE - 1; i >= 0; i--)
            next ^= table[CRC_STRIDE - 1 - i][(uint8_t)(i < 4 ? data[i] ^ crc >> 8 * i : data[i])];
        crc = next;
    }
    while (bytes--) crc = crc >> 8 ^ table[0][(uint8_t)(crc ^ *data++)];
    return ~crc;
}

int ofr_map_file(const char *folder, const char *name, struct ofr_file *file) {
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/%s", folder, name) >= PATH_MAX)
        return ofr_fail("the bundle's path is too long");
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return ofr_fail("cannot read %s: %s", path, strerror(errno));
    struct stat status = {0};
    void *data = fstat(descriptor, &status) ? MAP_FAILED : "";
    if (status.st_size) data = mmap(NULL, status.st_size, PROT_READ, MAP_PRIVATE | MAP_POPULATE, descriptor, 0);
    int failure = data == MAP_FAILED ? ofr_fail("cannot read %s: %s", path, strerror(errno)) : 0;
    close(descriptor);
    if (!failure) *file = (struct ofr_file){data, status.st_size};
    return failure;
}

void ofr_unmap_file(struct ofr_file *file) {
    if (file->bytes) munmap((void *)file->data, file->bytes);
    *file = (struct ofr_file){0};
}

static const uint8_t *find_last(struct ofr_file file, const char *text) {
    size_t length = strlen(text);
    for (size_t end = file.bytes; end >= length; end--)
        if (!memcmp(file.data + end - length, text, length)) return file.data + end - length;
    return NULL;
}

static int read_seal(const char *folder, struct ofr_file graph, struct ofr_seal *seal) {
    char text[512] = "";
    const uint8_t *start = find_last(graph, "\"format_version\"");
    size_t length = start ? (size_t)(graph.data + graph.bytes - start) : 0;
    if (start) memcpy(text, start, length < sizeof text ? length : sizeof text - 1);

    int version = 0, sealed = 0, end = 0;
    unsigned crc = 0;
    sscanf(text,
           "\"format_version\" : %9d, \"build_id\": \"%32[0-9a-f]\", \"checksums\": {"
           " \"" OFR_LIBRARY_FILE "\": [%zu, %u], \"" OFR_PARAMS_FILE "\": [%zu, %u], %n\"" OFR_GRAPH_FILE
           "\": %u}}}%n",
           &version, seal->build_id, &seal->library.bytes, &seal->library.crc, &seal->params.bytes, &seal->params.crc,
           &sealed, &crc, &end);
    if (version > OFR_FORMAT_VERSION)
        return ofr_fail("%s has format version %d, and this runtime reads up to %d; use a newer Offramp", folder,
                        version, OFR_FORMAT_VERSION);
    if (!end) return ofr_fail("%s/" OFR_GRAPH_FILE " is truncated, altered or not from Offramp" REMEDY, folder);
    if ((size_t)end + 1 != length || text[end] != '\n' || checksum(graph.data, start - graph.data + sealed) != crc)
        return ofr_fail("%s/" OFR_GRAPH_FILE " was altered: its checksum is wrong" REMEDY, folder);
    return 0;
}

static bool has_other_stamp(struct ofr_file file, const char *build_id) {
    const uint8_t *at = file.data, *end = file.data + file.bytes;
    size_t prefix = strlen(OFR_STAMP_PREFIX);
    while ((at = memmem(at, end - at, OFR_STAMP_PREFIX, prefix)) &&
           (size_t)(end - at) >= prefix + OFR_BUILD_ID_LENGTH) {
        char id[OFR_BUILD_ID_LENGTH + 1] = "";
        memcpy(id, at += prefix, OFR_BUILD_ID_LENGTH);
        if (strspn(id, "0123456789abcdef") == OFR_BUILD_ID_LENGTH) return strcmp(id, build_id) != 0;
    }
    return false;
}

static int map_checked(const char *folder, const char *name, const char *build_id, struct ofr_checksum expected,
                       struct ofr_file *file) {
    if (ofr_map_file(folder, name, file)) return -1;
    if (file->bytes == expected.bytes && checksum(file->data, file->bytes) == expected.crc) return 0;
    if (has_other_stamp(*file, build_id))
        ofr_fail("%s/%s and " OFR_GRAPH_FILE " come from different compiles" REMEDY, folder, name);
    else if (file->bytes < expected.bytes)
        ofr_fail("%s/%s is truncated: it has %zu of %zu bytes" REMEDY, folder, name, file->bytes, expected.bytes);
    else ofr_fail("%s/%s was altered: its checksum is wrong" REMEDY, folder, name);
    ofr_unmap_file(file);
    return -1;
}

int ofr_check_code(const char *folder, struct ofr_seal *seal) {
    struct ofr_file file;
    if (ofr_map_file(folder, OFR_GRAPH_FILE, &file)) return -1;
    int failure = read_seal(folder, file, seal);
    ofr_unmap_file(&file);
    if (failure || map_checked(folder, OFR_LIBRARY_FILE, seal->build_id, seal->library, &file)) return -1;
    ofr_unmap_file(&file);
    return 0;
}

static bool has_file(const char *folder, const char *name) {
    char path[PATH_MAX];
    return snprintf(path, sizeof path, "%s/%s", folder, name) < PATH_MAX && !access(path, F_OK);
}

int ofr_map_params(const char *folder, const struct ofr_seal *seal, struct ofr_file *params) {
    bool renamed = !has_file(folder, OFR_PARAMS_FILE) && has_file(folder, OFR_OTHER_PARAMS_FILE);
    return map_checked(folder, renamed ? OFR_OTHER_PARAMS_FILE : OFR_PARAMS_FILE, seal->build_id, seal->params, params);
}
