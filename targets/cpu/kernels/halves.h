/* Exact sums from x86's vpmaddubsw, whose results have 16 bits.
 *
 * Widening each result costs as much as its multiplication. So a tile keeps its sums in 16-bit halves for a run of
 * steps, and widens them once. No half can pass the length of its codes times the length of its weights (Cauchy and
 * Schwarz), and a network's codes are mostly small. Marking compares their squares with limits that tuned/halves.py
 * finds from the weights, and ends each run before it could overflow. A step that could do so alone is wide: it is
 * multiplied as 16-bit values. */
#ifndef OFFRAMP_HALVES_H
#define OFFRAMP_HALVES_H

#include "packing.h"
#include "rows.h"

#define SQUARE_SHIFT 6 /* squares are kept in units that let a vector of them add up in 16 bits */
#define RUN_LEVELS (__builtin_ctz(LANES) + 1) /* a run is 1, 2, 4 ... LANES steps, and starts at a multiple of that */
#define STEPS_PER_MARKS 64

struct halves {
    int limits;   /* if set, where the weights have them, as [segment, vector of steps, level] */
    int centre;   /* the packed code from which sizes are measured; the sums are of the codes less this */
    int marks;    /* where the workspace has a band's */
    int prefixes; /* and with a centre, a panel's running sums of its products, before each step and after all */
};

/* A bit for each step. */
struct marks {
    uint64_t ends, wide;
};

/* How far a tile has come in its marks, and in the panel's prefixes. */
struct run_cursor {
    const struct marks *marks;
    const u32v *prefixes;
};

INLINE u32v every_byte(int value) { return (u32v)((u8v){0} + (uint8_t)value); }

/* Each half's two bytes squared and added, rounded up. */
INLINE u32v squares_of(u32v sizes) {
    const u16v even = (u16v)sizes & 0xFF, odd = (u16v)sizes >> 8;
    const uint16_t up = (1 << SQUARE_SHIFT) - 1;
    return (u32v)(((even * even + up) >> SQUARE_SHIFT) + ((odd * odd + up) >> SQUARE_SHIFT));
}

/* Up to LANES steps. Taking the largest code of all the rows makes runs a little shorter, and marking much cheaper. */
INLINE struct marks mark_vector(const struct halves *s, int lowest, int mr, const uint8_t *const *inputs,
                                ptrdiff_t offset, int steps, const uint8_t *limits) {
    const u32v centre = every_byte(s->centre);
    u32v most = centre, least = centre;
    UNROLL for (int row = 0; row < mr; row++) {
        u32v codes = centre;
        copy_bytes(&codes, inputs[row] + offset, 4 * (size_t)steps);
        most = pick_bytes(UINT8, 1, most, codes), least = pick_bytes(UINT8, 0, least, codes);
    }
    u32v squares = squares_of(pick_bytes(UINT8, 1, most - centre, centre - least));
    u32v over = (u32v)((i16v)squares > (i16v)load_vector(limits));
    if (lowest) over |= (u32v)((u8v)most >= (uint8_t)lowest); /* a code below 0, which has wrapped */
    const unsigned wide = nonzero_lanes(over);
    unsigned ends = wide | wide >> 1 | 1 << (steps - 1);
    UNROLL for (int level = 1; level < RUN_LEVELS; level++) {
        const int half = 1 << (level - 1);
        const unsigned middles = ((1 << LANES) - 1) / ((1 << 2 * half) - 1) << (half - 1);
        squares += (u32v)swap_lanes((f32v)squares, half);
        ends |= middles & nonzero_lanes((u32v)((i16v)squares > (i16v)load_vector(limits + level * VECTOR_BYTES)));
    }
    return (struct marks){ends & ((1 << steps) - 1), wide};
}

INLINE ptrdiff_t limits_size(int steps) { return (ptrdiff_t)ceil_div(steps, LANES) * RUN_LEVELS * VECTOR_BYTES; }

/* Marks one segment of a tile, and returns the end of its marks. */
INLINE struct marks *mark_runs(const struct halves *s, int lowest, int mr, const uint8_t *const *inputs,
                               ptrdiff_t offset, int steps, const uint8_t *limits, struct marks *marks) {
    ROLLED for (int first = 0; first < steps; first += STEPS_PER_MARKS) {
        struct marks all = {0};
        ROLLED for (int step = first; step < min(first + STEPS_PER_MARKS, steps); step += LANES) {
            const uint8_t *own = limits + limits_size(step);
            const struct marks some = steps % LANES && step + LANES > steps
                                          ? mark_vector(s, lowest, mr, inputs, offset + 4 * step, steps % LANES, own)
                                          : mark_vector(s, lowest, mr, inputs, offset + 4 * step, LANES, own);
            all.ends |= some.ends << (step - first), all.wide |= some.wide << (step - first);
        }
        *marks++ = all;
    }
    return marks;
}

/* Halves may wrap on the way. So a run starts from minus the centre's share, and needs room only for the rest. */
INLINE void sum_prefixes(const struct halves *s, int nv, int steps, const uint8_t *weights, u32v *prefixes) {
    u16v sums[MAX_NV] = {0};
    ROLLED for (int step = 0; step <= steps; step++, prefixes += nv, weights += nv * VECTOR_BYTES) {
        UNROLL for (int v = 0; v < nv; v++)
            prefixes[v] = (u32v)sums[v];
        if (step == steps) break;
        UNROLL for (int v = 0; v < nv; v++)
            sums[v] += (u16v)multiply_pairs(every_byte(s->centre), load_vector(weights + v * VECTOR_BYTES));
    }
}

INLINE void add_step_to_halves(int mr, int nv, u32v *halves, const uint8_t *const *inputs, ptrdiff_t offset,
                               const uint8_t **weights, struct prefetch *prefetch) {
    u32v loaded[MAX_NV];
    prefetch_steps(prefetch, 1);
    UNROLL for (int v = 0; v < nv; v++, *weights += VECTOR_BYTES)
        loaded[v] = load_vector(*weights);
    UNROLL for (int row = 0; row < mr; row++, halves += nv) {
        const u32v codes = (u32v){0} + load_word(inputs[row] + offset);
        UNROLL for (int v = 0; v < nv; v++)
            halves[v] = in_order((u32v)((u16v)halves[v] + (u16v)multiply_pairs(codes, loaded[v])));
    }
}

/* In 16 bits, the even bytes and then the odd ones. */
INLINE void add_wide_step(int lowest, int centre, int mr, int nv, volatile u32v *sums, const uint8_t *const *inputs,
                          ptrdiff_t offset, const uint8_t *weights) {
    u32v evens[MAX_NV], odds[MAX_NV];
    UNROLL for (int row = 0; row < mr; row++) {
        const u16v codes = (u16v)((u8v)((u32v){0} + load_word(inputs[row] + offset)) - (uint8_t)lowest);
        const u16v even = (codes & 0xFF) - (uint16_t)(centre - lowest),
                   odd = (codes >> 8) - (uint16_t)(centre - lowest);
        UNROLL for (int v = 0; v < nv; v++) {
            if (row == 0) {
                const u16v own = (u16v)load_vector(weights + v * VECTOR_BYTES);
                evens[v] = (u32v)((i16v)(own << 8) >> 8), odds[v] = (u32v)((i16v)own >> 8);
            }
            sums[row * nv + v] = dot2_i16(dot2_i16(sums[row * nv + v], &even, evens[v]), &odd, odds[v]);
        }
    }
}

/* `accumulate`, in runs. The sums stay in memory, which leaves the registers to the halves. */
INLINE const uint8_t *accumulate_runs(const struct halves *s, int lowest, int mr, int nv, volatile u32v *sums,
                                      const uint8_t *const *inputs, ptrdiff_t offset, int steps, const uint8_t *weights,
                                      struct run_cursor *cursor, struct prefetch *prefetch) {
    ROLLED for (int first = 0; first < steps; first += STEPS_PER_MARKS) {
        const struct marks marks = *cursor->marks++;
        ptrdiff_t step = first;
        ROLLED for (uint64_t ends = marks.ends; ends != 0; ends &= ends - 1) {
            const ptrdiff_t last = first + __builtin_ctzll(ends);
            if (__builtin_expect(marks.wide & ends & -ends, 0)) {
                add_wide_step(lowest, s->centre, mr, nv, sums, inputs, offset + 4 * step++, weights);
                weights += nv * VECTOR_BYTES;
                continue;
            }
            u32v halves[MAX_TILE];
            UNROLL for (int i = 0; i < mr * nv; i++) {
                const u16v *prefixes = (const u16v *)cursor->prefixes;
                halves[i] = (u32v){0};
                if (s->centre) halves[i] = (u32v)(prefixes[step * nv + i % nv] - prefixes[(last + 1) * nv + i % nv]);
            }
            /* The first step stands apart, since it adds to nothing. */
            add_step_to_halves(mr, nv, halves, inputs, offset + 4 * step++, &weights, prefetch);
            ROLLED while (step <= last)
                add_step_to_halves(mr, nv, halves, inputs, offset + 4 * step++, &weights, prefetch);
            UNROLL for (int i = 0; i < mr * nv; i++)
                sums[i] += add_halves(halves[i]);
        }
    }
    if (s->centre) cursor->prefixes += steps * nv;
    return weights;
}

#endif
