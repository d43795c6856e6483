/* Elementwise arithmetic and every rearrangement, as loops over strided views.
 *
 * The output is covered by one or more parts (a concat has one per input). A part is a nest of outer axes around
 * runs, and each run is computed a few vectors at a time. */
#ifndef OFFRAMP_MAP_H
#define OFFRAMP_MAP_H

#include "operands.h"
#include "rows.h"
#include "transpose.h"

#define MAX_AXES 6
#define MAX_OPERANDS 3
#define MAX_PARTS 8
#define MAX_INTERLEAVED 8
#define INTERLEAVED_RUN 256
#define LOOKED_UP_AT_ONCE (LANES > 4 ? 1 : 4) /* vectors; wide ones take the table straight from memory */
#define MIN_LOOKED_UP 8                       /* fewer bytes are looked up sooner one by one than as a vector */

enum arithmetic { ADD, SUB, MUL, DIV, MINIMUM, MAXIMUM, PRELU };

/* How a part makes its results. */
enum method {
    COPY,
    TRANSPOSE, /* copies in tiles, since the input is contiguous along `across` */
    LOOK_UP,   /* from byte to byte, in a table among the weights */
    CONVERT,   /* divides by `divisor`, and rounds before the zero point is added, as the IR does */
    AFFINE,    /* a sum of two codes, each times its scale, and `offset` */
    EVALUATE,  /* applies `steps` to the operands' scaled values */
};

/* Strides count elements. */
struct view {
    struct operand operand;
    int outer[MAX_AXES], along, across;
};

struct map_part {
    int axes, outer[MAX_AXES];
    int length, run; /* of the vectorized axis, and of the pieces that it is cut into */
    int across;      /* an axis that is done with each run: a short one that is interleaved, or a transpose's other */
    int columns;     /* elements at once */
    int operands;
    struct view inputs[MAX_OPERANDS], to;
    enum method method;
    enum arithmetic steps[MAX_OPERANDS - 1];
    int table; /* in bytes */
    float divisor, multiplier, offset, scales[MAX_OPERANDS];
    int may_be_nan;  /* codes can make one too, as 0 / 0, and that is the lowest code */
    int rejects_nan; /* it turns floats into codes */
};

struct map {
    struct output output;
    int items, count;
    const struct map_part *parts;
};

INLINE void map_load(const struct view *view, const uint8_t *from, int at, int columns, u32v *lanes) {
    const enum element type = view->operand.encoding.type;
    if (view->along == 1) return load_block(type, from + at * size_of(type), columns, lanes);
    EACH_VECTOR(columns) {
        const ptrdiff_t first = (ptrdiff_t)(at + vector * LANES) * view->along;
        lanes[vector] = load_strided(type, from + first * size_of(type), view->along, lanes_of(vector, columns));
    }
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

INLINE f32v map_scaled(const struct map_part *part, int operand, u32v lanes) {
    return centre(&part->inputs[operand].operand.encoding, lanes) * part->scales[operand];
}

INLINE f32v map_value(const struct map *s, const struct map_part *part, u32v a, u32v b, u32v c, i32v *nan) {
    if (part->method == AFFINE) {
        const f32v second = vfma(to_float(b), splat(part->scales[1]), splat(part->offset));
        return rescale(&s->output, vfma(to_float(a), splat(part->scales[0]), second), splat(1));
    }
    f32v x = map_scaled(part, 0, a);
    if (part->operands > 1) x = map_step(part->steps[0], x, map_scaled(part, 1, b));
    if (part->operands > 2) x = map_step(part->steps[1], x, map_scaled(part, 2, c));
    if (part->rejects_nan) *nan |= x != x;
    if (part->method == CONVERT && s->output.type != FLOAT32)
        x = s->output.floors ? round_down(x / part->divisor + 0.5f) : round_to_whole(x / part->divisor);
    x = finish(&s->output, x, splat(part->multiplier));
    return part->may_be_nan ? choose(x >= s->output.low, x, splat(s->output.low)) : x;
}

INLINE void map_block(const struct map *s, const struct map_part *part, const uint8_t *const *inputs, uint8_t *output,
                      int at, i32v *nan) {
    uint8_t *to = output + at * size_of(s->output.type);
    u32v a[BLOCK_VECTORS], b[BLOCK_VECTORS] = {0}, c[BLOCK_VECTORS] = {0};
    f32v values[BLOCK_VECTORS];
    map_load(&part->inputs[0], inputs[0], at, part->columns, a);
    if (part->operands > 1) map_load(&part->inputs[1], inputs[1], at, part->columns, b);
    if (part->operands > 2) map_load(&part->inputs[2], inputs[2], at, part->columns, c);
    EACH_VECTOR(part->columns) values[vector] = map_value(s, part, a[vector], b[vector], c[vector], nan);
    store_rows(s->output.type, values, 1, part->columns, &to);
}

INLINE void map_run(const struct map *s, const struct map_part *part, const uint8_t *weights,
                    const uint8_t *const *inputs, uint8_t *restrict output, i32v *nan) {
    const ptrdiff_t size = size_of(s->output.type), along = part->inputs[0].along;
    if (part->method == COPY && along == 1) copy_bytes(output, inputs[0], (size_t)(part->run * size));
    else if (part->method == COPY) {
        for (ptrdiff_t i = 0; i < part->run; i++)
            copy_bytes(output + i * size, inputs[0] + i * along * size, (size_t)size);
    } else if (part->method == LOOK_UP && along == 1 && part->run >= MIN_LOOKED_UP) {
        /* Several vectors share one load of the table. */
        const int bytes = min(part->run, VECTOR_BYTES), vectors = min(part->run / bytes, LOOKED_UP_AT_ONCE),
                  count = vectors * bytes;
        ROLLED for (int block = 0; block < part->run; block += count) {
            const int at = part->run % count ? min(block, part->run - count) : block;
            u32v codes[LOOKED_UP_AT_ONCE] = {0};
            UNROLL for (int v = 0; v < vectors; v++) {
                copy_bytes(&codes[v], inputs[0] + at + v * bytes, (size_t)bytes);
                codes[v] = look_up(weights + part->table, codes[v]);
            }
            UNROLL for (int v = 0; v < vectors; v++)
                copy_bytes(output + at + v * bytes, &codes[v], (size_t)bytes);
        }
    } else if (part->method == LOOK_UP) {
        for (ptrdiff_t i = 0; i < part->run; i++) output[i] = weights[part->table + inputs[0][i * along]];
    } else {
        ROLLED for (int block = 0; block < part->run; block += part->columns)
            map_block(s, part, inputs, output,
                      part->run % part->columns ? min(block, part->run - part->columns) : block, nan);
    }
}

#define INTERLEAVE(type)                                                                                               \
    for (int i = 0; i < part->run; i++) {                                                                              \
        UNROLL for (int plane = 0; plane < part->across; plane++)                                                      \
            ((type *)output)[i * part->across + plane] = ((const type *)planes[plane])[i];                             \
    }

INLINE void map_interleaved(const struct map *s, const struct map_part *part, const uint8_t *weights,
                            const uint8_t **inputs, uint8_t *restrict output, i32v *nan) {
    u32v planes[MAX_INTERLEAVED][INTERLEAVED_RUN / LANES];
    ROLLED for (int plane = 0; plane < part->across; plane++) {
        const uint8_t *moved[MAX_OPERANDS];
        UNROLL for (int i = 0; i < part->operands; i++)
            moved[i] = inputs[i] + plane * part->inputs[i].across * size_of(part->inputs[i].operand.encoding.type);
        map_run(s, part, weights, moved, (uint8_t *)planes[plane], nan);
    }
    switch (size_of(s->output.type)) {
    case 1: INTERLEAVE(uint8_t); break;
    case 2: INTERLEAVE(uint16_t); break;
    default: INTERLEAVE(uint32_t);
    }
}

INLINE void map_transposed(const struct map *s, const struct map_part *part, const uint8_t *input, uint8_t *output) {
    const int size = (int)size_of(s->output.type), side = TILE_BYTES / size;
    const ptrdiff_t from_pitch = (ptrdiff_t)part->inputs[0].along * size, to_pitch = (ptrdiff_t)part->to.across * size;
    ROLLED for (int rows = 0; rows < part->across; rows += side) {
        const ptrdiff_t row = min(rows, part->across - side);
        ROLLED for (int columns = 0; columns < part->run; columns += side) {
            const ptrdiff_t column = min(columns, part->run - side);
            transpose_tile(input + column * from_pitch + row * size, from_pitch,
                           output + row * to_pitch + column * size, to_pitch, size);
        }
    }
}

/* Where run number `index` starts. The last run of an axis steps back to stay whole. */
INLINE uint8_t *map_locate(const struct map_part *part, const struct view *view, const struct job *job,
                           unsigned index) {
    const unsigned runs = (unsigned)ceil_div(part->length, part->run);
    ptrdiff_t at = (ptrdiff_t)min((int)(index % runs) * part->run, part->length - part->run) * view->along;
    index /= runs;
    UNROLL for (int i = 0; i < part->axes; i++) {
        const int axis = part->axes - 1 - i;
        at += (ptrdiff_t)(axis ? index % (unsigned)part->outer[axis] : index) * view->outer[axis];
        index /= (unsigned)part->outer[axis];
    }
    return element_at(&view->operand, job, at);
}

/* A job's items stand for the same fraction of every part. */
INLINE void map_part(const struct map *s, const struct map_part *part, const struct job *job) {
    int64_t runs = ceil_div(part->length, part->run);
    UNROLL for (int axis = 0; axis < part->axes; axis++)
        runs *= part->outer[axis];
    i32v nan = {0};
    const unsigned end = (unsigned)(runs * job->end / s->items);
    ROLLED for (unsigned index = (unsigned)(runs * job->begin / s->items); index < end; index++) {
        const uint8_t *inputs[MAX_OPERANDS];
        UNROLL for (int i = 0; i < part->operands; i++)
            inputs[i] = map_locate(part, &part->inputs[i], job, index);
        uint8_t *output = map_locate(part, &part->to, job, index);
        if (part->method == TRANSPOSE) map_transposed(s, part, inputs[0], output);
        else if (part->across > 1) map_interleaved(s, part, job->weights, inputs, output, &nan);
        else map_run(s, part, job->weights, inputs, output, &nan);
    }
    for (int lane = 0; lane < LANES; lane++)
        if (nan[lane]) job->context->error = OFR_NAN_MESSAGE;
}

/* Spelled out, not a loop, so that each part is a constant where it is inlined. */
#define MAP_PART(index)                                                                                                \
    if (s->count > (index)) map_part(s, &s->parts[index], job)

INLINE void map(const struct map *s, const struct job *job) {
    _Static_assert(MAX_PARTS == 8, "each part needs its line below");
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
