/* Capture, inference and display on three threads, so that each works on a different frame at the same time.
 *
 *     cc example.c bundle/deploy_lib.so -Wl,-rpath,'$ORIGIN/bundle' -lpthread -o example
 *     ./example bundle
 *
 * Put your camera in `capture` and your screen in `display`. */
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "offramp.h"
#include "printable.h"

#pragma weak offramp_default /* a bundle from before optional inputs lacks it */

enum { FRAMES = 8, SLOTS = 3 };

struct slot {
    offramp_tensor *inputs, *outputs;
};

/* A stage waits until the one before it has finished with a slot. Display hands slots back to capture. */
struct stage {
    void (*work)(struct slot *slot, int frame);
    struct stage *next;
    sem_t slots_ready;
    pthread_t thread;
};

static offramp_model *model;
static struct slot slots[SLOTS];

static void fail(const char *message) {
    fputs("example: ", stderr);
    print_text(stderr, message);
    fputs("\n", stderr);
    exit(1);
}

static void capture(struct slot *slot, int frame) {
    for (int i = 0; i < offramp_input_count(model); i++) {
        offramp_tensor *input = &slot->inputs[i];
        const void *usual = offramp_default ? offramp_default(model, i) : NULL;
        if (usual) memcpy(input->data, usual, input->bytes);
        else memset(input->data, 0, input->bytes);
        if (!usual && input->dtype == OFFRAMP_FLOAT32)
            for (size_t at = 0; at < input->bytes / sizeof(float); at++) ((float *)input->data)[at] = frame / 8.0f;
    }
}

static void infer(struct slot *slot, int frame) {
    (void)frame;
    if (offramp_run(model, slot->inputs, offramp_input_count(model), slot->outputs, offramp_output_count(model)))
        fail(offramp_last_error());
}

static void display(struct slot *slot, int frame) {
    const offramp_tensor *output = &slot->outputs[0];
    printf("frame %d: ", frame);
    print_text(stdout, output->name);
    if (output->dtype == OFFRAMP_FLOAT32 && output->bytes) printf("[0] = %.9g\n", *(float *)output->data);
    else printf(" has %zu bytes\n", output->bytes);
}

static void *run_stage(void *argument) {
    struct stage *stage = argument;
    for (int frame = 0; frame < FRAMES; frame++) {
        while (sem_wait(&stage->slots_ready)) continue;
        stage->work(&slots[frame % SLOTS], frame);
        sem_post(&stage->next->slots_ready);
    }
    return NULL;
}

static offramp_tensor *make_tensors(const offramp_tensor *(*describe)(const offramp_model *, int), int count) {
    offramp_tensor *tensors = calloc(count + 1, sizeof *tensors);
    if (!tensors) fail("out of memory");
    for (int i = 0; i < count; i++) {
        tensors[i] = *describe(model, i);
        if (!(tensors[i].data = malloc(tensors[i].bytes + 1))) fail("out of memory");
    }
    return tensors;
}

int main(int argc, char **argv) {
    if (argc != 2) fail("give the bundle's folder");
    if (!(model = offramp_open(argv[1], 2))) fail(offramp_last_error());
    for (int i = 0; i < SLOTS; i++) {
        slots[i].inputs = make_tensors(offramp_input, offramp_input_count(model));
        slots[i].outputs = make_tensors(offramp_output, offramp_output_count(model));
    }
    struct stage stages[3] = {{.work = capture, .next = &stages[1]},
                              {.work = infer, .next = &stages[2]},
                              {.work = display, .next = &stages[0]}};
    for (int i = 0; i < 3; i++) sem_init(&stages[i].slots_ready, 0, i == 0 ? SLOTS : 0);
    for (int i = 0; i < 3; i++)
        if (pthread_create(&stages[i].thread, NULL, run_stage, &stages[i])) fail("cannot start a thread");
    for (int i = 0; i < 3; i++) pthread_join(stages[i].thread, NULL);
    offramp_close(model);
    return 0;
}
