"""Adds two vectors of any length: write the expression, schedule it, read its C, export it and load it again."""

import tempfile
from pathlib import Path

import numpy as np

from offramp import te

n = te.size("n")
a = te.placeholder(n, name="a")
b = te.placeholder(n, name="b")
c = te.compute(n, lambda i: a[i] + b[i], name="c")

schedule = te.Schedule()
blocks, within = schedule[c].split(c.axes[0], 1024)
schedule[c].parallel(blocks)
schedule[c].vectorize(within)

add = te.build([a, b, c], schedule, name="vector_add")
print(add.get_source())

with tempfile.TemporaryDirectory() as folder:
    add.export_library(Path(folder, "vector_add.so"))
    loaded = te.load(Path(folder, "vector_add.so"))

rng = np.random.default_rng(0)
for length in (0, 1, 1000, 100_003):
    x, y = rng.standard_normal((2, length), np.float32)
    for function in (add, loaded):
        total = np.full(length, np.nan, np.float32)
        function(x, y, total, threads=2)
        np.testing.assert_array_equal(total, x + y)
print(f"{loaded} equals NumPy")
