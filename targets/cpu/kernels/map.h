/* Elementwise arithmetic and every rearrangement, as loops over strided views.
 *
 * The output is covered by one or more parts (a concat has one per input). A part is a nest of outer axes around
 * runs, and each run is computed a few vectors at a time. */
#ifndef OFFRAMP_MAP_H
#define OFFRAMP_MAP_H

#include "launch.h"
#include "output.h"

#define MAX_AXES 6
#define MAX_OPERANDS 3
#define MAX_INTERLEAVED 8
#define INTERLEAVED_RUN 256

enum arithmetic { ADD, SUB, MUL, DIV, MINIMUM, MAXIMUM, PRELU };

/* Offsets and strides count elements. */
struct view {
    int tensor; /* -1 for the weights */
    struct encoding encoding;
    int offset, outer[MAX_AXES], along, across;
};

struct map_part {
    int axes, outer[MAX_AXES];
    int length, run; /* of the vectorized axis, and of the pieces that it is cut into */
    int across;      /* a short innermost axis, interleaved into the output after its runs are computed */
    int columns;     /* elements at once */
    int operands;
    struct view inputs[MAX_OPERANDS], to;
    enum arithmetic steps[MAX_OPERANDS - 1];
    int copies;    /* whole runs, byte for byte */
    float divisor; /* if set, the value is divided by it and rounded before the zero point is added */
    float multiplier;
};

struct map {
    struct output output;
    int items, count;
    const struct map_part *parts;
};

INLINE f32v map_load(const struct view *view, const uint8_t *from, int at, int count) {
    const enum element type = view->encoding.type;
    u32v lanes = {0};
    if (view->along == 1) lanes = load_lanes(type, from + at * size_of(type), count);
    else if (view->along == 0) lanes += (uint32_t)load_code(type, from, 0);
    else {
        UNROLL for (int lane = 0; lane < count; lane++)
            lanes[lane] = (uint32_t)load_code(type, from, (ptrdiff_t)(at + lane) * view->along);
    }
    return centre(&view->encoding, lanes) * view->encoding.scale;
}

INLINE f32v map_step(enum arithmetic step, f32v a, f32v b) {
    switch (step) {
    case ADD: return a + b;
    case SUB: return a - b;
    case MUL: return a * b;
    case DIV: return a / b;
    case MINIMUM: return choose((a < b) | (a != a), a, b);
    case MAXIMUM: return choose((a > b) | (a != a), a, b);
    default: return choose(a < 0, a * b, a);
    }
}

INLINE f32v map_finish(const struct map *s, const struct map_part *part, f32v x) {
    if (part->divisor != 0) {
        x /= part->divisor;
        x = s->output.floors ? round_down(x + 0.5f) : x + 0x1.8p23f - 0x1.8p23f;
    }
    x = finish(&s->output, x, splat(part->multiplier));
    return s->output.type == FLOAT32 ? x : choose(x >= s->output.low, x, splat(s->output.low)); /* NaN has no code */
}

INLINE void map_run(const struct map *s, const struct map_part *part, const uint8_t *const *inputs, uint8_t *output) {
    ROLLED for (int block = 0; block < part->run; block += part->columns) {
        const int at = part->run % part->columns ? min(block, part->run - part->columns) : block;
        uint8_t *to = output + at * size_of(s->output.type);
        f32v values[MAX_TILE];
        UNROLL for (int vector = 0; vector < ceil_div(part->columns, LANES); vector++) {
            const int first = at + vector * LANES, count = lanes_of(vector, part->columns);
            f32v x = map_load(&part->inputs[0], inputs[0], first, count);
            if (part->operands > 1)
                x = map_step(part->steps[0], x, map_load(&part->inputs[1], inputs[1], first, count));
            if (part->operands > 2)
                x = map_step(part->steps[1], x, map_load(&part->inputs[2], inputs[2], first, count));
            values[vector] = map_finish(s, part, x);
        }
        store_rows(s->output.type, values, 1, part->columns, &to);
    }
}

#define INTERLEAVE(type)                                                                                               \
    for (int i = 0; i < part->run; i++) {                                                                              \
        UNROLL for (int plane = 0; plane < part->across; plane++)                                                      \
            ((type *)output)[i * part->across + plane] = ((const type *)planes[plane])[i];                             \
    }

INLINE void map_interleaved(const struct map *s, const struct map_part *part, const uint8_t **inputs,
                            uint8_t *restrict output) {
    u32v planes[MAX_INTERLEAVED][INTERLEAVED_RUN / LANES];
    ROLLED for (int plane = 0; plane < part->across; plane++) {
        const uint8_t *moved[MAX_OPERANDS];
        UNROLL for (int i = 0; i < part->operands; i++)
            moved[i] = inputs[i] + plane * part->inputs[i].across * size_of(part->inputs[i].encoding.type);
        map_run(s, part, moved, (uint8_t *)planes[plane]);
    }
    switch (size_of(s->output.type)) {
    case 1: INTERLEAVE(uint8_t); break;
    case 2: INTERLEAVE(uint16_t); break;
    default: INTERLEAVE(uint32_t);
    }
}

/* Where run number `index` starts. The last run of an axis steps back to stay whole. */
INLINE uint8_t *map_locate(const struct map_part *part, const struct view *view, const struct job *job,
                           unsigned index) {
    const unsigned runs = (unsigned)ceil_div(part->length, part->run);
    ptrdiff_t at =
        view->offset + (ptrdiff_t)min((int)(index % runs) * part->run, part->length - part->run) * view->along;
    index /= runs;
    UNROLL for (int i = 0; i < part->axes; i++) {
        const int axis = part->axes - 1 - i;
        at += (ptrdiff_t)(axis ? index % (unsigned)part->outer[axis] : index) * view->outer[axis];
        index /= (unsigned)part->outer[axis];
    }
    return (view->tensor < 0 ? (uint8_t *)job->weights : job->tensors[view->tensor]) +
           at * size_of(view->encoding.type);
}

/* A job's items stand for the same fraction of every part. */
INLINE void map_part(const struct map *s, const struct map_part *part, const struct job *job) {
    int64_t runs = ceil_div(part->length, part->run);
    UNROLL for (int axis = 0; axis < part->axes; axis++)
        runs *= part->outer[axis];
    const unsigned end = (unsigned)(runs * job->end / s->items);
    ROLLED for (unsigned index = (unsigned)(runs * job->begin / s->items); index < end; index++) {
        const uint8_t *inputs[MAX_OPERANDS];
        UNROLL for (int i = 0; i < part->operands; i++)
            inputs[i] = map_locate(part, &part->inputs[i], job, index);
        uint8_t *output = map_locate(part, &part->to, job, index);
        if (part->copies) copy_bytes(output, inputs[0], (size_t)(part->run * size_of(s->output.type)));
        else if (part->across > 1) map_interleaved(s, part, inputs, output);
        else map_run(s, part, inputs, output);
    }
}

/* Spelled out, not a loop, so that each part is a constant where it is inlined. */
#define MAP_PART(index)                                                                                                \
    if (s->count > (index)) map_part(s, &s->parts[index], job)

INLINE void map(const struct map *s, const struct job *job) {
    MAP_PART(0);
    MAP_PART(1);
    MAP_PART(2);
    MAP_PART(3);
    MAP_PART(4);
    MAP_PART(5);
    MAP_PART(6);
    MAP_PART(7);
}

#endif
