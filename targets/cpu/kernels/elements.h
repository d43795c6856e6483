/* Tensor elements in memory, and loading them into 32-bit lanes. */
#ifndef OFFRAMP_ELEMENTS_H
#define OFFRAMP_ELEMENTS_H

#include "vector.h"

enum element { FLOAT32, UINT8, INT8, UINT16, INT16, INT32 };

/* How a tensor stores reals. Floats have a scale of 1 and a zero point of 0. */
struct encoding {
    enum element type;
    float scale;
    int zero_point;
};

INLINE ptrdiff_t size_of(enum element type) {
    return type == UINT8 || type == INT8 ? 1 : type == UINT16 || type == INT16 ? 2 : 4;
}

INLINE int load_code(enum element type, const uint8_t *from, ptrdiff_t index) {
    switch (type) {
    case UINT8: return from[index];
    case INT8: return ((const int8_t *)from)[index];
    case UINT16: return ((const uint16_t *)from)[index];
    case INT16: return ((const int16_t *)from)[index];
    default: return (int)load_word(from + 4 * index);
    }
}

#define RETURN_WIDENED(narrow, wide, lanes)                                                                            \
    do {                                                                                                               \
        narrow __attribute__((vector_size(sizeof(narrow) * (lanes)))) x = {0};                                         \
        copy_bytes(&x, from, sizeof(narrow) * (size_t)count);                                                          \
        return (u32v) __builtin_convertvector(x, wide);                                                                \
    } while (0)

/* `count` elements, at most LANES: codes as integers, floats as their bits. The other lanes are zero. */
INLINE u32v load_lanes(enum element type, const uint8_t *from, int count) {
    switch (type) {
    case UINT8: RETURN_WIDENED(uint8_t, i32v, LANES);
    case INT8: RETURN_WIDENED(int8_t, i32v, LANES);
    case UINT16: RETURN_WIDENED(uint16_t, i32v, LANES);
    case INT16: RETURN_WIDENED(int16_t, i32v, LANES);
    default: RETURN_WIDENED(int32_t, i32v, LANES);
    }
}

/* The same, for elements that lie `stride` apart. With no stride, every lane holds the one element. */
INLINE u32v load_strided(enum element type, const uint8_t *from, ptrdiff_t stride, int count) {
    if (stride == 1) return load_lanes(type, from, count);
    u32v x = {0};
    if (stride == 0) return x + (uint32_t)load_code(type, from, 0);
    UNROLL for (int lane = 0; lane < count; lane++)
        x[lane] = (uint32_t)load_code(type, from, lane * stride);
    return x;
}

/* `count` codes, at most 2 * LANES, in 16-bit lanes. */
INLINE u32v load_halves(enum element type, const uint8_t *from, int count) {
    switch (type) {
    case UINT8: RETURN_WIDENED(uint8_t, i16v, 2 * LANES);
    case INT8: RETURN_WIDENED(int8_t, i16v, 2 * LANES);
    default: RETURN_WIDENED(int16_t, i16v, 2 * LANES);
    }
}

/* How many of `count` elements fall in vector number `vector`. */
INLINE int lanes_of(int vector, int count) { return min(LANES, count - vector * LANES); }

#define BLOCK_VECTORS 4 /* as many as one vector of bytes widens to */
#define BLOCK (BLOCK_VECTORS * LANES)

#define WIDEN_BLOCK(narrow)                                                                                            \
    do {                                                                                                               \
        narrow __attribute__((vector_size(sizeof(narrow) * BLOCK))) x;                                                 \
        copy_bytes(&x, from, sizeof x);                                                                                \
        const i32_block wide = __builtin_convertvector(x, i32_block);                                                  \
        copy_bytes(lanes, &wide, sizeof wide);                                                                         \
    } while (0)

/* `count` elements, at most BLOCK, as `load_lanes` gives them. Widening a whole block takes Arm fewer steps. */
INLINE void load_block(enum element type, const uint8_t *from, int count, u32v *lanes) {
    typedef int32_t i32_block __attribute__((vector_size(4 * BLOCK)));
    if (count < BLOCK || size_of(type) == 4) {
        UNROLL for (int vector = 0; vector < ceil_div(count, LANES); vector++)
            lanes[vector] = load_lanes(type, from + vector * LANES * size_of(type), lanes_of(vector, count));
    } else if (type == UINT8) WIDEN_BLOCK(uint8_t);
    else if (type == INT8) WIDEN_BLOCK(int8_t);
    else if (type == UINT16) WIDEN_BLOCK(uint16_t);
    else WIDEN_BLOCK(int16_t);
}

/* Loaded lanes as floats, in steps from the zero point. */
INLINE f32v centre(const struct encoding *encoding, u32v lanes) {
    return encoding->type == FLOAT32 ? (f32v)lanes : to_float(lanes - (uint32_t)encoding->zero_point);
}

#endif
