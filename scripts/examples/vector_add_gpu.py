"""Adds two vectors on a GPU: split, bind, build, print, export, load and check. Needs the `opencl` and `cuda` extras.

The OpenCL function runs on any OpenCL device. The CUDA one is built and exported, which needs no GPU.
"""

import tempfile
from pathlib import Path

import numpy as np

from offramp import te

n = te.size("n")
a = te.placeholder(n, name="a")
b = te.placeholder(n, name="b")
c = te.compute(n, lambda i: a[i] + b[i], name="c")

schedule = te.Schedule()
blocks, threads = schedule[c].split(c.axes[0], 64)
schedule[c].bind(blocks, "blockIdx.x")
schedule[c].bind(threads, "threadIdx.x")

loaded = {}
with tempfile.TemporaryDirectory() as folder:
    for target in ("opencl", "cuda"):
        add = te.build([a, b, c], schedule, target=target, name="vector_add")
        add.export_library(Path(folder, f"vector_add.{target}"))
        loaded[target] = te.load(Path(folder, f"vector_add.{target}"))
print(loaded["opencl"].get_source())

rng = np.random.default_rng(0)
for length in (0, 1, 1000, 100_003):
    x, y = rng.standard_normal((2, length), np.float32)
    total = np.full(length, np.nan, np.float32)
    loaded["opencl"](x, y, total)
    np.testing.assert_array_equal(total, x + y)

    resident = [te.to_device(array, "opencl") for array in (x, y, np.zeros_like(x))]
    loaded["opencl"](*resident)
    np.testing.assert_array_equal(resident[2].numpy(), x + y)
print(f"{loaded['opencl']} equals NumPy; {loaded['cuda']} was built and not run")
