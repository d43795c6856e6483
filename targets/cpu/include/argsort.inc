/* A stable sort of `lines` lines, each of `length` keys that lie `stride` apart. NaN is the largest key.
 *
 * A sort by comparisons waits for each one before it can load the next keys. So but for short lines this is
 * a radix sort, from the lowest byte up. An item has 32 bits of its key's rank above its position.
 * The workspace holds two arrays of items, and then 256 counts.
 */
#include "routine.h"

/* An unsigned number of the key's size, which orders as the keys are to be ordered. */
static inline uint64_t KERNEL(rank)(KERNEL(key) key) {
    const uint64_t sign = (uint64_t)1 << (8 * sizeof key - 1), all = sign | (sign - 1);
    const int is_float = (KERNEL(key))1 / 2 != 0, is_signed = (KERNEL(key))(0 - 1) < 0;
    uint64_t bits = 0;
    __builtin_memcpy(&bits, &key, sizeof key);
    if (is_float) bits = key != key ? all : key == 0 ? sign : bits ^ (bits & sign ? all : sign);
    else if (is_signed) bits ^= sign;
    return KERNEL(descending) ? bits ^ all : bits;
}

static void KERNEL(insert_each)(uint64_t *items) {
    for (int64_t i = 1; i < KERNEL(length); i++) {
        const uint64_t item = items[i];
        int64_t at = i;
        for (; at > 0 && items[at - 1] >> 32 > item >> 32; at--) items[at] = items[at - 1];
        items[at] = item;
    }
}

static void KERNEL(deal_by_byte)(const uint64_t *from, uint64_t *to, int shift, uint32_t *places) {
    for (int byte = 0; byte < 256; byte++) places[byte] = 0;
    for (int64_t i = 0; i < KERNEL(length); i++) places[from[i] >> shift & 255]++;
    for (uint32_t byte = 0, next = 0; byte < 256; byte++) {
        const uint32_t count = places[byte];
        places[byte] = next;
        next += count;
    }
    for (int64_t i = 0; i < KERNEL(length); i++) to[places[from[i] >> shift & 255]++] = from[i];
}

static void KERNEL(sort)(const void *closure, int begin, int end, void *workspace) {
    void *const *tensors = closure;
    uint64_t *items = workspace, *spare = items + KERNEL(length);
    uint32_t *places = (uint32_t *)(spare + KERNEL(length));
    for (int64_t line = begin; line < end; line++) {
        const int64_t first = line / KERNEL(stride) * KERNEL(stride) * KERNEL(length) + line % KERNEL(stride);
        const KERNEL(key) *keys = (const KERNEL(key) *)tensors[0] + first;
        for (unsigned done = 0; done < sizeof *keys; done += 4) {
            for (int64_t i = 0; i < KERNEL(length); i++) {
                const uint32_t position = (uint32_t)(done ? items[i] : (uint64_t)i);
                items[i] = KERNEL(rank)(keys[(int64_t)position * KERNEL(stride)]) >> 8 * done << 32 | position;
            }
            if (KERNEL(is_short)) KERNEL(insert_each)(items);
            for (unsigned byte = 0; !KERNEL(is_short) && byte < 4 && byte < sizeof *keys; byte++) {
                uint64_t *dealt = spare;
                KERNEL(deal_by_byte)(items, dealt, (int)(32 + 8 * byte), places);
                spare = items;
                items = dealt;
            }
        }
        for (int64_t i = 0; i < KERNEL(length); i++)
            ((int64_t *)tensors[1])[first + i * KERNEL(stride)] = (uint32_t)items[i];
    }
}

OFR_DEFINE_ROUTINE(KERNEL(run)) {
    if (KERNEL(lines) > 1 && KERNEL(lines) * KERNEL(length) >= 2048)
        context->parallel(context, KERNEL(sort), tensors, KERNEL(lines));
    else KERNEL(sort)(tensors, 0, KERNEL(lines), context->workspace);
}
