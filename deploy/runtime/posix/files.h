/* Checks that a bundle's three files are whole and belong together. loader/bundle.py does the same in Python. */
#ifndef OFFRAMP_FILES_H
#define OFFRAMP_FILES_H

#include <stddef.h>
#include <stdint.h>

#define OFR_FORMAT_VERSION 1
#define OFR_GRAPH_FILE "deploy_graph.json"
#define OFR_LIBRARY_FILE "deploy_lib.so"
#define OFR_PARAMS_FILE "deploy_param.params"
#define OFR_OTHER_PARAMS_FILE "deploy_params.params" /* read where the other is missing */
#define OFR_STAMP_PREFIX "offramp_build_"
#define OFR_BUILD_ID_LENGTH 32

struct ofr_file {
    const uint8_t *data;
    size_t bytes;
};

struct ofr_checksum {
    size_t bytes;
    unsigned crc;
};

/* The last lines of the graph file. */
struct ofr_seal {
    char build_id[OFR_BUILD_ID_LENGTH + 1];
    struct ofr_checksum library, params;
};

int ofr_map_file(const char *folder, const char *name, struct ofr_file *file);
void ofr_unmap_file(struct ofr_file *file);

/* Checks the graph file and the library. */
int ofr_check_code(const char *folder, struct ofr_seal *seal);
/* Checks the params file, and leaves it mapped. */
int ofr_map_params(const char *folder, const struct ofr_seal *seal, struct ofr_file *params);

#endif
