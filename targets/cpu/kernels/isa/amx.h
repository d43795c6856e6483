/* Intel's Advanced Matrix Extensions, beside AVX-512 with VNNI.
 *
 * There are eight matrix registers of up to 16 rows of 64 bytes. Here 0 to 3 hold the sums of two strips of pixels by
 * two vectors of filters, 4 and 5 the strips' inputs, and 6 and 7 the vectors' weights. */
#include "avx512_vnni.h"

#define MATRIX_ROWS 16
#define MATRIX_STEPS 16

struct tile_config {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
};

/* GCC's intrinsics do not say which memory they touch. Tests on other CPUs supply these five from an emulation. */
#ifndef OFR_EMULATED_AMX
#define TILE_CONFIGURE(config) __asm__ volatile("ldtilecfg %0" : : "m"(config))
#define TILE_RELEASE() __asm__ volatile("tilerelease")
#define TILE_LOAD(tile, from, pitch)                                                                                   \
    __asm__ volatile("tileloadd (%0,%1), %%tmm" #tile : : "r"(from), "r"((ptrdiff_t)(pitch)) : "memory")
#define TILE_STORE(tile, to, pitch)                                                                                    \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1)" : : "r"(to), "r"((ptrdiff_t)(pitch)) : "memory")
#define TILE_DOT(is_signed, sums, x, weights)                                                                          \
    do {                                                                                                               \
        if (is_signed) __asm__ volatile("tdpbssd %tmm" #weights ", %tmm" #x ", %tmm" #sums);                           \
        else __asm__ volatile("tdpbusd %tmm" #weights ", %tmm" #x ", %tmm" #sums);                                     \
    } while (0)
#endif

/* Until `matrix_end`, a strip has this many rows, and a product takes this many steps. */
INLINE void matrix_begin(int rows, int steps) {
    struct tile_config config = {.palette = 1};
    UNROLL for (int tile = 0; tile < 8; tile++) {
        config.rows[tile] = (uint8_t)(tile < 6 ? rows : steps);
        config.row_bytes[tile] = (uint16_t)(tile == 4 || tile == 5 ? 4 * steps : VECTOR_BYTES);
    }
    TILE_CONFIGURE(config);
}

/* Spares the thread from saving the registers at each context switch. */
INLINE void matrix_end(void) { TILE_RELEASE(); }

/* Every row of sums starts as these `nv` vectors. */
INLINE void matrix_fill(int nv, const uint8_t *bias) {
    TILE_LOAD(0, bias, 0);
    if (nv > 1) TILE_LOAD(1, bias + VECTOR_BYTES, 0);
    TILE_LOAD(2, bias, 0);
    if (nv > 1) TILE_LOAD(3, bias + VECTOR_BYTES, 0);
}

/* Adds one product to both strips, whose rows are `pitch` bytes apart. Weights are [step, vector]. */
INLINE void matrix_multiply(int is_signed, int nv, const uint8_t *first, const uint8_t *second, ptrdiff_t pitch,
                            const uint8_t *weights) {
    TILE_LOAD(4, first, pitch);
    TILE_LOAD(6, weights, nv * VECTOR_BYTES);
    TILE_DOT(is_signed, 0, 4, 6);
    if (nv > 1) {
        TILE_LOAD(7, weights + VECTOR_BYTES, nv * VECTOR_BYTES);
        TILE_DOT(is_signed, 1, 4, 7);
    }
    TILE_LOAD(5, second, pitch);
    TILE_DOT(is_signed, 2, 5, 6);
    if (nv > 1) TILE_DOT(is_signed, 3, 5, 7);
}

/* As [strip, MATRIX_ROWS, nv]. */
INLINE void matrix_store(int nv, u32v *sums) {
    TILE_STORE(0, sums, nv * VECTOR_BYTES);
    if (nv > 1) TILE_STORE(1, sums + 1, nv * VECTOR_BYTES);
    TILE_STORE(2, sums + MATRIX_ROWS * nv, nv * VECTOR_BYTES);
    if (nv > 1) TILE_STORE(3, sums + MATRIX_ROWS * nv + 1, nv * VECTOR_BYTES);
}
