/* Two bundles linked into one program, and running at the same time. FIRST and SECOND are their library names.
 *
 *     cc two_models.c -DFIRST=faces -DSECOND=signs -L. -lfaces -lsigns -Wl,-rpath,'$ORIGIN' -o two_models
 *     ./two_models faces frame.raw signs frame.raw
 *
 * Each bundle's folder is followed by a file that holds the bytes of its first input. */
#include <stdio.h>
#include <stdlib.h>

#include "offramp.h"
#include "printable.h"

/* With real names, write OFFRAMP_DECLARE_BUNDLE(faces) and offramp_bundle_faces(). These expand FIRST and SECOND. */
#define DECLARE(name) OFFRAMP_DECLARE_BUNDLE(name)
#define JOIN(prefix, name) prefix##name
#define BUNDLE(name) JOIN(offramp_bundle_, name)()

DECLARE(FIRST);
DECLARE(SECOND);

struct network {
    offramp_model *model;
    offramp_tensor input, *outputs;
    offramp_job *job;
};

static void fail(const char *message) {
    fputs("two_models: ", stderr);
    print_text(stderr, message);
    fputs("\n", stderr);
    exit(1);
}

static struct network start(const offramp_bundle *bundle, const char *folder, const char *path) {
    offramp_model *model = offramp_open_bundle(bundle, folder, 1);
    if (!model || !offramp_input(model, 0)) fail(offramp_last_error());
    offramp_tensor input = *offramp_input(model, 0), *outputs = offramp_new_outputs(model);
    if (!outputs || !(input.data = malloc(input.bytes + 1))) fail("out of memory");

    FILE *file = fopen(path, "rb");
    if (!file || fread(input.data, 1, input.bytes + 1, file) != input.bytes) {
        fprintf(stderr, "two_models: %s must be a file of %zu bytes\n", path, input.bytes);
        exit(1);
    }
    fclose(file);

    struct network network = {model, input, outputs,
                              offramp_submit(model, &input, 1, outputs, offramp_output_count(model))};
    if (!network.job) fail(offramp_last_error());
    return network;
}

static void finish(struct network *network) {
    if (offramp_wait(network->job)) fail(offramp_last_error());
    const offramp_tensor *output = &network->outputs[0];
    int detections = offramp_detections(network->model, network->outputs, NULL, 0);
    print_text(stdout, output->name);
    if (detections >= 0) printf(": %d detections\n", detections);
    else if (output->dtype == OFFRAMP_FLOAT32 && output->bytes) printf("[0] = %.9g\n", *(float *)output->data);
    else printf(" has %zu bytes\n", output->bytes);
    free(network->input.data);
    free(network->outputs);
    offramp_close(network->model);
}

int main(int argc, char **argv) {
    if (argc != 5) fail("give the first bundle's folder and input file, and then the second's");
    struct network first = start(BUNDLE(FIRST), argv[1], argv[2]);
    struct network second = start(BUNDLE(SECOND), argv[3], argv[4]);
    finish(&first);
    finish(&second);
    return 0;
}
