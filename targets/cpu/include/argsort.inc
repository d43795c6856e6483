/* A stable merge sort of `lines` lines, each of `length` keys that lie `stride` apart. NaN is the largest key.
 *
 * The workspace holds one line's keys and two arrays of positions: at most 16 bytes an element.
 */
#include "routine.h"

static inline int KERNEL(precedes)(KERNEL(key) a, KERNEL(key) b) {
    const KERNEL(key) low = KERNEL(descending) ? b : a, high = KERNEL(descending) ? a : b;
    return low < high || (high != high && low == low);
}

static void KERNEL(merge)(const KERNEL(key) * keys, const int32_t *from, int32_t *to, int64_t width) {
    for (int64_t start = 0; start < KERNEL(length); start += 2 * width) {
        const int64_t middle = start + width < KERNEL(length) ? start + width : KERNEL(length);
        const int64_t end = middle + width < KERNEL(length) ? middle + width : KERNEL(length);
        int64_t left = start, right = middle, out = start;
        while (left < middle && right < end) {
            const int overtakes = KERNEL(precedes)(keys[from[right]], keys[from[left]]);
            to[out++] = from[overtakes ? right : left];
            right += overtakes;
            left += !overtakes;
        }
        while (left < middle) to[out++] = from[left++];
        while (right < end) to[out++] = from[right++];
    }
}

static void KERNEL(sort)(const void *closure, int begin, int end, void *workspace) {
    void *const *tensors = closure;
    int32_t *order = workspace, *spare = order + KERNEL(length);
    KERNEL(key) *keys = (KERNEL(key) *)(spare + KERNEL(length));
    for (int64_t line = begin; line < end; line++) {
        const int64_t first = line / KERNEL(stride) * KERNEL(stride) * KERNEL(length) + line % KERNEL(stride);
        for (int64_t i = 0; i < KERNEL(length); i++) {
            keys[i] = ((const KERNEL(key) *)tensors[0])[first + i * KERNEL(stride)];
            order[i] = (int32_t)i;
        }
        for (int64_t width = 1; width < KERNEL(length); width *= 2) {
            int32_t *merged = spare;
            KERNEL(merge)(keys, order, merged, width);
            spare = order;
            order = merged;
        }
        for (int64_t i = 0; i < KERNEL(length); i++) ((int64_t *)tensors[1])[first + i * KERNEL(stride)] = order[i];
    }
}

OFR_DEFINE_ROUTINE(KERNEL(run)) {
    if (KERNEL(lines) > 1 && KERNEL(lines) * KERNEL(length) >= 2048)
        context->parallel(context, KERNEL(sort), tensors, KERNEL(lines));
    else KERNEL(sort)(tensors, 0, KERNEL(lines), context->workspace);
}
