"""Conway's Game of Life: a convolution counts neighbours, in a loop whose length is an input."""

import tempfile
from pathlib import Path

import numpy as np

import offramp

SIZE = 12
AROUND = np.float32([[1, 1, 1], [1, 0, 1], [1, 1, 1]]).reshape(1, 3, 3, 1)  # [filters, rows, columns, channels]

g = offramp.Builder()
start = g.parameter("board", (SIZE, SIZE), "bool")
generations = g.parameter("generations", (), "int32")


def live_on(state):
    left, alive = state
    neighbours = g.conv(g.cast(alive, "float32")[None, :, :, None], AROUND, padding="same")[0, :, :, 0]
    return left - 1, (neighbours == 3) | (alive & (neighbours == 2))


_, end = g.while_loop(lambda state: state[0] > 0, live_on, (generations, start))

glider = np.zeros((SIZE, SIZE), bool)
glider[:3, :3] = [[0, 1, 0], [0, 0, 1], [1, 1, 1]]
with tempfile.TemporaryDirectory() as scratch:
    bundle = Path(scratch, "life")
    offramp.compile(g.build({"final": end}), bundle, offload=False)
    life = offramp.load(bundle)
    for cells in (0, 1, 5):  # a glider moves one cell down and right in four generations
        (board,) = life.run({"board": glider, "generations": np.int32(4 * cells)})
        np.testing.assert_array_equal(board, np.roll(glider, (cells, cells), (0, 1)))

print("\n".join(" ".join("#" if cell else "." for cell in row) for row in board))
