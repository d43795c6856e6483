/* Reads raw camera frames and prints what is in them. The bundle is compiled with --task detect and --frame.
 *
 *     cc detect.c bundle/deploy_lib.so -Wl,-rpath,'$ORIGIN/bundle' -o detect
 *     ./detect bundle frames.nv12 [MIN_SCORE]
 *     v4l2-ctl --stream-mmap --stream-to=- | ./detect bundle -
 *
 * Each line is: frame, x0, y0, x1, y1 in the frame's pixels, score, class and label. */
#define _FILE_OFFSET_BITS 64 /* a 32-bit program could not open a long recording otherwise */

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "offramp.h"
#include "printable.h"

enum { THREADS = 2 };

static void fail(const char *message) {
    fputs("detect: ", stderr);
    print_text(stderr, message);
    fputs("\n", stderr);
    exit(1);
}

/* Returns 0 at the end of the file. */
static int read_frame(FILE *file, const offramp_tensor *frame, const offramp_frame_format *format) {
    size_t bytes = fread(frame->data, 1, frame->bytes, file);
    if (ferror(file)) fail(strerror(errno));
    if (bytes == 0 || bytes == frame->bytes) return bytes != 0;
    fprintf(stderr, "detect: the last frame has %zu bytes, and the bundle takes %zu: %dx%d with a stride of %d\n",
            bytes, frame->bytes, format->width, format->height, format->stride);
    exit(1);
}

static void print_detection(long frame, const offramp_detection *found) {
    printf("%ld %.2f %.2f %.2f %.2f %.4f %d ", frame, found->x0, found->y0, found->x1, found->y1, found->score,
           found->class_index);
    print_text(stdout, found->label ? found->label : "-");
    printf("\n");
}

int main(int argc, char **argv) {
    if (argc != 3 && argc != 4) fail("give the bundle's folder, a file of raw frames or -, and perhaps a least score");
    offramp_model *model = offramp_open(argv[1], THREADS);
    if (!model) fail(offramp_last_error());
    const offramp_frame_format *format = offramp_frame(model);
    if (!format) fail(offramp_last_error());
    const offramp_tensor *boxes = offramp_output(model, offramp_task_output(model, "boxes"));
    if (!boxes) fail("the bundle gives no boxes; compile it with --task detect");

    /* A threshold is an optional input, so it may differ from one frame to the next. */
    offramp_tensor inputs[2] = {*offramp_input(model, 0)};
    int input_count = 1;
    float min_score;
    if (argc == 4) {
        char *end;
        min_score = strtof(argv[3], &end);
        if (*end || end == argv[3] || !(min_score >= 0 && min_score <= 1)) fail("a score is a number from 0 to 1");
        inputs[input_count] = *offramp_input(model, offramp_task_input(model, "min_score"));
        inputs[input_count++].data = &min_score;
    }

    int capacity = (int)boxes->shape[0];
    offramp_detection *found = malloc(capacity * sizeof *found);
    offramp_tensor *outputs = offramp_new_outputs(model);
    inputs[0].data = malloc(inputs[0].bytes);
    if (!found || !outputs || !inputs[0].data) fail("out of memory");

    FILE *file = strcmp(argv[2], "-") ? fopen(argv[2], "rb") : stdin;
    if (!file) return fprintf(stderr, "detect: cannot read %s: %s\n", argv[2], strerror(errno)), 1;
    for (long frame = 0; read_frame(file, &inputs[0], format); frame++) {
        if (offramp_run(model, inputs, input_count, outputs, offramp_output_count(model))) fail(offramp_last_error());
        int count = offramp_detections(model, outputs, found, capacity);
        for (int i = 0; i < count; i++) print_detection(frame, &found[i]);
        if (offramp_bound_reached(model, outputs)) fprintf(stderr, "detect: frame %ld has more than fit\n", frame);
        fflush(stdout);
    }
    fclose(file);
    free(inputs[0].data);
    free(outputs);
    free(found);
    offramp_close(model);
    return 0;
}
