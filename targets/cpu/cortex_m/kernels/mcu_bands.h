/* Runs several layers a band of rows at a time, so that the tensors between them are never whole.
 *
 * Each stage but the last writes to a buffer in scratch, which holds a stretch of its output. Before it writes more,
 * what its readers still need slides to the buffer's start. So nothing is computed twice. bands.py makes the schedule.
 */
#ifndef OFFRAMP_MCU_BANDS_H
#define OFFRAMP_MCU_BANDS_H

#include "mcu_kernel.h"

#define MCU_MOST_STAGES 16

struct mcu_stage {
    ofr_routine *run;
    int weights, buffer; /* places in the weights and in scratch */
    int input_count;
    int inputs[2]; /* an earlier stage's number, or the complement of a tensor's */
};

/* One stage's turn: it goes on to item `end`. Its buffer then starts at byte `first` of its output, with `kept` bytes
 * that it had before. Both are multiples of 16. */
struct mcu_turn {
    unsigned stage : 4, end : 28;
    int first, kept;
};

struct mcu_bands {
    const struct mcu_stage *stages;
    const struct mcu_turn *turns;
    int stage_count, turn_count;
    int output;  /* the tensor that the last stage writes */
    int scratch; /* where the stages' own starts, after the buffers */
};

static __attribute__((noinline, unused)) void mcu_bands(const struct mcu_bands *b, const struct ofr_frame *frame) {
    struct {
        uintptr_t origin; /* where byte 0 of the stage's output would be */
        int done;
    } states[b->stage_count];
    MCU_ROLLED for (int i = 0; i < b->stage_count; i++) states[i].origin = 0, states[i].done = 0;
    for (const struct mcu_turn *turn = b->turns; turn != b->turns + b->turn_count; turn++) {
        const struct mcu_stage *stage = &b->stages[turn->stage];
        const int is_last = turn->stage == b->stage_count - 1;
        uint8_t *buffer = is_last ? frame->tensors[b->output] : frame->scratch + stage->buffer;
        const uint8_t *kept = (const uint8_t *)(states[turn->stage].origin + (uintptr_t)turn->first);
        MCU_ROLLED for (int at = 0; at < turn->kept; at += 16) mcu_copy_chunk(buffer + at, kept + at, 1);
        states[turn->stage].origin = (uintptr_t)buffer - (uintptr_t)turn->first;

        struct mcu_items items = {states[turn->stage].done, turn->end};
        void *tensors[4], **next = tensors;
        MCU_ROLLED for (const int *input = stage->inputs; input != stage->inputs + stage->input_count;
                        input++) *next++ = *input < 0 ? frame->tensors[~*input] : (void *)states[*input].origin;
        next[0] = (void *)states[turn->stage].origin, next[1] = &items;
        stage->run(frame->context, tensors, frame->weights + stage->weights, frame->scratch + b->scratch);
        states[turn->stage].done = turn->end;
    }
}

#endif
