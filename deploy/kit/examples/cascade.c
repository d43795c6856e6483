/* A detector finds things in a camera's frame, and a second model looks at each of them, in the same buffer.
 * Both bundles are compiled with one --frame. FIRST and SECOND are their library names.
 *
 *     cc cascade.c -DFIRST=faces -DSECOND=moods -L. -lfaces -lmoods -Wl,-rpath,'$ORIGIN' -o cascade
 *     ./cascade faces moods frames.nv12
 *
 * Each line is: frame, x0, y0, x1, y1, and the second model's best class for that box, with its score and label. */
#define _FILE_OFFSET_BITS 64

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "offramp.h"
#include "printable.h"

/* With real names, write OFFRAMP_DECLARE_BUNDLE(faces) and offramp_bundle_faces(). These expand FIRST and SECOND. */
#define DECLARE(name) OFFRAMP_DECLARE_BUNDLE(name)
#define JOIN(prefix, name) prefix##name
#define BUNDLE(name) JOIN(offramp_bundle_, name)()

DECLARE(FIRST);
DECLARE(SECOND);

enum { THREADS = 2, MOST_BOXES = 32 };

static void fail(const char *message) {
    fputs("cascade: ", stderr);
    print_text(stderr, message);
    fputs("\n", stderr);
    exit(1);
}

static offramp_tensor region_input(const offramp_model *model) {
    for (int i = 0; i < offramp_input_count(model); i++)
        if (!strcmp(offramp_input(model, i)->name, "frame_region")) return *offramp_input(model, i);
    fail("the second bundle takes no region; compile it with --frame");
    return (offramp_tensor){0};
}

static float score_of(const offramp_tensor *scores, int at) {
    if (scores->dtype == OFFRAMP_FLOAT32) return ((const float *)scores->data)[at];
    int code = scores->dtype == OFFRAMP_INT8 ? ((const int8_t *)scores->data)[at] : ((const uint8_t *)scores->data)[at];
    return (float)(code - scores->zero_point) * (scores->scale ? scores->scale : 1);
}

static void print_best_class(const offramp_model *model, const offramp_tensor *scores) {
    int best = 0, count = (int)(scores->bytes / (scores->dtype == OFFRAMP_FLOAT32 ? sizeof(float) : 1));
    for (int at = 1; at < count; at++)
        if (score_of(scores, at) > score_of(scores, best)) best = at;
    printf("%d %.4f ", best, score_of(scores, best));
    print_text(stdout, offramp_label(model, best) ? offramp_label(model, best) : "-");
    printf("\n");
}

int main(int argc, char **argv) {
    if (argc != 4) fail("give the detector's folder, the second bundle's, and a file of raw frames");
    offramp_model *detector = offramp_open_bundle(BUNDLE(FIRST), argv[1], THREADS);
    offramp_model *second = detector ? offramp_open_bundle(BUNDLE(SECOND), argv[2], THREADS) : NULL;
    if (!second) fail(offramp_last_error());

    float region[5] = {0}; /* the centre, the size and an angle */
    offramp_tensor frame = *offramp_input(detector, 0), inputs[] = {*offramp_input(second, 0), region_input(second)};
    offramp_tensor *found = offramp_new_outputs(detector), *scores = offramp_new_outputs(second);
    if (!found || !scores || !(frame.data = malloc(frame.bytes))) fail("out of memory");
    if (scores->dtype != OFFRAMP_FLOAT32 && scores->dtype != OFFRAMP_INT8 && scores->dtype != OFFRAMP_UINT8)
        fail("the second bundle's first output must be scores, as floats or bytes");
    inputs[0].data = frame.data;
    inputs[0].bytes = frame.bytes;
    inputs[1].data = region;
    found[0].data = NULL; /* the detector's raw output is not wanted */

    FILE *file = fopen(argv[3], "rb");
    if (!file) fail("cannot read the frames");
    size_t bytes;
    for (long number = 0; (bytes = fread(frame.data, 1, frame.bytes, file)) == frame.bytes; number++) {
        offramp_detection boxes[MOST_BOXES];
        if (offramp_run(detector, &frame, 1, found, offramp_output_count(detector))) fail(offramp_last_error());
        int count = offramp_detections(detector, found, boxes, MOST_BOXES);
        if (count < 0) fail(offramp_last_error());
        for (const offramp_detection *box = boxes; box < boxes + count; box++) {
            region[0] = (box->x0 + box->x1) / 2, region[2] = box->x1 - box->x0;
            region[1] = (box->y0 + box->y1) / 2, region[3] = box->y1 - box->y0;
            if (region[2] <= 0 || region[3] <= 0) continue; /* it lay outside the frame */
            if (offramp_run(second, inputs, 2, scores, offramp_output_count(second))) fail(offramp_last_error());
            printf("%ld %.2f %.2f %.2f %.2f ", number, box->x0, box->y0, box->x1, box->y1);
            print_best_class(second, scores);
        }
    }
    if (bytes || ferror(file)) fail("the file does not hold whole frames of the bundles' format and size");
    fclose(file);
    free(frame.data);
    free(found);
    free(scores);
    offramp_close(second);
    offramp_close(detector);
    return 0;
}
