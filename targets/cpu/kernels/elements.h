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

/* Of each pair of 8-bit codes, the larger, or else the smaller. */
INLINE u32v pick_bytes(enum element type, int larger, u32v a, u32v b) {
    const u32v above = type == INT8 ? (u32v)((i8v)a > (i8v)b) : (u32v)((u8v)a > (u8v)b);
    return larger ? (above & a) | (~above & b) : (above & b) | (~above & a);
}

/* How many of `count` elements fall in vector number `vector`. */
INLINE int lanes_of(int vector, int count) { return min(LANES, count - vector * LANES); }

#define BLOCK_VECTORS 4 /* as many as narrow to one vector of bytes */
#define BLOCK (BLOCK_VECTORS * LANES)

/* 2 * LANES codes in 16-bit lanes, as two vectors. */
INLINE void widen_halves(u32v halves, int is_signed, u32v *lanes) {
    typedef int32_t pair __attribute__((vector_size(2 * VECTOR_BYTES)));
    const pair wide =
        is_signed ? __builtin_convertvector((i16v)halves, pair) : __builtin_convertvector((u16v)halves, pair);
    copy_bytes(lanes, &wide, sizeof wide);
}

/* `count` elements, as `load_lanes` gives them. With four lanes, widening by halves takes fewer steps;
 * `in_order` keeps the compiler from merging them into something worse. */
INLINE void load_block(enum element type, const uint8_t *from, int count, u32v *lanes) {
    const ptrdiff_t size = size_of(type);
    UNROLL for (int vector = 0; vector < ceil_div(count, LANES); vector++) {
        const uint8_t *first = from + vector * LANES * size;
        if (LANES > 4 || size == 4 || (vector | 1) >= count / LANES)
            lanes[vector] = load_lanes(type, first, lanes_of(vector, count));
        else if (vector % 2 == 0)
            widen_halves(in_order(load_halves(type, first, 2 * LANES)), type != UINT16, lanes + vector);
    }
}

/* Loaded lanes as floats, in steps from the zero point. */
INLINE f32v centre(const struct encoding *encoding, u32v lanes) {
    return encoding->type == FLOAT32 ? (f32v)lanes : to_float(lanes - (uint32_t)encoding->zero_point);
}

#endif
