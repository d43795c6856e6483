/* The AMX instructions that the kernels use, in plain C: for CPUs that lack them, and so that sanitizers see them. */
#define OFR_EMULATED_AMX
#include <stdint.h>
#include <string.h>

static struct {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} shapes;

static union {
    uint8_t bytes[16][64];
    uint32_t words[16][16];
} tiles[8];

static void emulated_dot(int is_signed, int sums, int x, int weights) {
    if (shapes.palette != 1 || shapes.rows[sums] != shapes.rows[x] || shapes.row_bytes[x] != 4 * shapes.rows[weights] ||
        shapes.row_bytes[sums] != shapes.row_bytes[weights])
        __builtin_trap();
    for (int row = 0; row < shapes.rows[sums]; row++)
        for (int lane = 0; lane < shapes.row_bytes[sums] / 4; lane++)
            for (int at = 0; at < shapes.row_bytes[x]; at++) {
                const int code = is_signed ? (int8_t)tiles[x].bytes[row][at] : tiles[x].bytes[row][at];
                tiles[sums].words[row][lane] += code * (int8_t)tiles[weights].bytes[at / 4][4 * lane + at % 4];
            }
}

#define TILE_CONFIGURE(config) memcpy(&shapes, &config, sizeof shapes)
#define TILE_RELEASE() memset(&shapes, 0, sizeof shapes)
#define EACH_ROW(tile) for (int row = 0; row < shapes.rows[tile]; row++)
#define TILE_LOAD(tile, from, pitch)                                                                                   \
    EACH_ROW(tile) memcpy(tiles[tile].bytes[row], (const uint8_t *)(from) + row * (pitch), shapes.row_bytes[tile])
#define TILE_STORE(tile, to, pitch)                                                                                    \
    EACH_ROW(tile) memcpy((uint8_t *)(to) + row * (pitch), tiles[tile].bytes[row], shapes.row_bytes[tile])
#define TILE_DOT emulated_dot
