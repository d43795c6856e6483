/* Drives the C API on support.programs.split_program, under the sanitizers. */
#include <assert.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "posix/library.h"

enum { SIZE = 1001, BYTES = SIZE * sizeof(float), FRAMES = 12 };

struct frame {
    offramp_tensor inputs[2], outputs[2];
    void *buffers[4];
};

static const char *folder;

static struct frame make_frame(offramp_model *model, float value) {
    struct frame frame;
    for (int i = 0; i < 2; i++) {
        frame.inputs[i] = *offramp_input(model, i);
        frame.outputs[i] = *offramp_output(model, i);
        frame.inputs[i].data = frame.buffers[i] = malloc(BYTES);
        frame.outputs[i].data = frame.buffers[2 + i] = calloc(1, BYTES);
        for (int at = 0; at < SIZE; at++) ((float *)frame.buffers[i])[at] = i ? 1 : value;
    }
    return frame;
}

/* The first factor is 0.5 and the last is 1.5. */
static void check_and_free(struct frame *frame) {
    float x = *(float *)frame->buffers[0], *total = frame->buffers[2];
    assert(isnan(x) || (total[0] == (x * 0.25f + 2.25f) * 0.25f && total[SIZE - 1] == (x * 2.25f + 0.25f) * 2.25f));
    for (int i = 0; i < 4; i++) free(frame->buffers[i]);
}

static int run(offramp_model *model, const struct frame *frame) {
    return offramp_run(model, frame->inputs, 2, frame->outputs, 2);
}

static void expect_error(int failed, const char *words) {
    if (failed && strstr(offramp_last_error(), words)) return;
    fprintf(stderr, "expected \"%s\", found \"%s\"\n", words, failed ? offramp_last_error() : "success");
    abort();
}

#define REFUSED(change, words)                                                                                         \
    do {                                                                                                               \
        struct frame wrong = frame;                                                                                    \
        wrong.change;                                                                                                  \
        expect_error(run(model, &wrong), words);                                                                       \
    } while (0)

static void check_refusals(offramp_model *model) {
    struct frame frame = make_frame(model, 3);
    REFUSED(inputs[1].name = "z", "no input 'z'; its inputs are 'x', 'y'");
    REFUSED(inputs[1].name = NULL, "no input ''");
    REFUSED(inputs[1].name = "x", "'x' is given twice");
    REFUSED(inputs[1].dtype = OFFRAMP_INT8, "'y' has dtype int8, and the model needs float32");
    REFUSED(inputs[1].shape = (int64_t[]){7}, "'y' has shape (7,), and the model needs (1001,)");
    REFUSED(inputs[1].rank = 0, "'y' has shape ()");
    REFUSED(inputs[1].shape = NULL, "null shape");
    REFUSED(inputs[0].data = NULL, "'x' has null data");
    REFUSED(inputs[0].data = (char *)frame.buffers[0] + 1, "not aligned to 4 bytes");
    REFUSED(outputs[0].bytes = 8, "'total' has 8 bytes");
    REFUSED(outputs[0].name = "left", "output 0 is 'total', not 'left'");
    REFUSED(outputs[1].data = (float *)frame.buffers[0] + SIZE - 1, "'left' overlaps 'x'");
    REFUSED(outputs[1].data = frame.buffers[2], "'left' overlaps 'total'");
    expect_error(offramp_run(model, frame.inputs, 1, frame.outputs, 2), "'y' is missing");
    expect_error(offramp_run(model, frame.inputs, 2, frame.outputs, 1), "1 outputs are given");
    expect_error(run(NULL, &frame), "null");
    expect_error(!offramp_submit(model, frame.inputs, 1, frame.outputs, 2), "'y' is missing");
    expect_error(offramp_wait(NULL), "null");
    expect_error(!offramp_frame(model), "compile it with --frame");
    expect_error(offramp_detections(model, frame.outputs, NULL, 0) < 0, "no 'boxes'");
    expect_error(!offramp_label(model, 2), "class 2 has no label");
    expect_error(!offramp_input(model, 2), "no input 2");
    expect_error(!offramp_open(folder, 0), "threads must be");
    expect_error(!offramp_open("absent", 1), "cannot read absent/deploy_graph.json");

    REFUSED(outputs[0].data = wrong.outputs[1].data = NULL, "every output has null data");

    /* An output that is not wanted is left out. */
    frame.outputs[1].data = NULL;
    assert(!offramp_wait(offramp_submit(model, frame.inputs, 2, frame.outputs, 2)));
    assert(!offramp_hold(model, frame.inputs, 1) && !run(model, &frame) && !offramp_hold(model, NULL, 0));
    assert(strlen(offramp_build_id(model)) == 32);
    offramp_tensor reordered[] = {frame.inputs[1], frame.inputs[0]};
    assert(!offramp_run(model, reordered, 2, frame.outputs, 2));
    check_and_free(&frame);
}

static void *exercise(void *model) {
    struct frame frames[FRAMES];
    offramp_job *jobs[FRAMES];
    for (int i = 0; i < FRAMES; i++) {
        frames[i] = make_frame(model, i == 5 ? NAN : i);
        assert((jobs[i] = offramp_submit(model, frames[i].inputs, 2, frames[i].outputs, 2)));
    }
    for (int i = 0; i < FRAMES; i++) {
        assert(!offramp_wait(jobs[i]) == (i != 5));
        check_and_free(&frames[i]);
        struct frame frame = make_frame(model, i);
        struct ofr_span spans[6 + 9];
        assert(i % 2 ? !run(model, &frame) : !ofr_profile(model, frame.buffers, spans, 0));
        check_and_free(&frame);
    }
    return NULL;
}

int main(int argc, char **argv) {
    assert(argc == 3 && offramp_abi_version() == OFFRAMP_ABI_VERSION);
    folder = argv[1];
    expect_error(!offramp_open(argv[2], 1), "different compiles");
    for (int threads = 1; threads <= 7; threads++) {
        offramp_model *models[] = {offramp_open(folder, threads), offramp_open(folder, threads)};
        assert(models[0] && models[1]);
        check_refusals(models[0]);
        pthread_t callers[4];
        for (int i = 0; i < 4; i++) pthread_create(&callers[i], NULL, exercise, models[i % 2]);
        for (int i = 0; i < 4; i++) pthread_join(callers[i], NULL);
        offramp_close(models[0]);
        offramp_close(models[1]);
    }
    offramp_close(NULL);
    return 0;
}
