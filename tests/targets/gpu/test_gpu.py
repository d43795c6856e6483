"""OpenCL runs, on PoCL where there is no GPU. CUDA is compiled, and also runs where there is a GPU."""

import functools
import importlib.util
import itertools
import os
import random
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from offramp import OfframpError, te
from offramp.errors import GraphError
from offramp.ir.loops.statements import BINDINGS
from offramp.ir.ops import OPS
from offramp.ir.te import algebra
from offramp.ir.te.interpreter import interpret
from offramp.ir.types import DTYPES, INTEGERS
from offramp.targets.gpu.arrays import open_device
from support.native_cases import edges
from support.random_expressions import formula, random_tensor
from support.tools import require

N = te.size("n")


@functools.cache
def has_device(target):
    try:
        return bool(open_device(target))
    except OfframpError:
        return False


@pytest.fixture(autouse=True)
def tools():
    require(has_device("opencl"), "pyopencl and an OpenCL driver")
    require(importlib.util.find_spec("cuda"), "the cuda extra")


def runnable(arguments, schedule=None):
    """Builds for both targets, and returns the functions that this machine can run."""
    built = [te.build(arguments, schedule, target=target) for target in ("opencl", "cuda")]
    return [function for function in built if has_device(function.target)]


def given(data):
    """A placeholder that also holds its data, for the interpreter."""
    tensor = te.placeholder(data.shape, data.dtype)
    tensor.data = data
    return tensor


def assert_as_interpreted(inputs, outputs, tolerances=None, cpu=False):
    for function in runnable([*inputs, *outputs]) + ([te.build([*inputs, *outputs])] if cpu else []):
        results = [np.zeros(x.shape, x.dtype) for x in outputs]
        function(*(x.data for x in inputs), *results)
        for x, result in zip(outputs, results, strict=True):
            rtol = (tolerances or {}).get(x, 0)
            check = functools.partial(np.testing.assert_allclose, rtol=rtol, atol=rtol * 1e-2)
            (check if rtol else np.testing.assert_array_equal)(result, interpret(x), err_msg=f"{function} {x}")


def test_random_expressions_agree_on_every_target():
    rng = random.Random(0)
    inputs = [given(np.random.default_rng(0).integers(-9, 9, (5, 7)).astype(dtype)) for dtype in ("float32", "int16")]
    indices = [te.compute((3, 4, 6), lambda *at: formula(rng, 4)(at)) for _ in range(6)]
    assert_as_interpreted(inputs, [*indices, *(random_tensor(rng, inputs) for _ in range(12))], cpu=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_operation_at_the_edges_of_a_dtype(dtype):
    left, right = (grid.ravel() for grid in np.meshgrid(edges(dtype), edges(dtype)))
    # NumPy refuses an exponent whose absolute value overflows.
    a, b = given(left), given(np.maximum(right, np.iinfo(dtype).min + 1) if dtype in INTEGERS else right)
    exact, close, own_rules = [], [], ("activation", "bitcast", "cast", "convert", "where")
    for op in (name for name, op in OPS.items() if op.kind == "elementwise" and name not in own_rules):
        for operands in ([a], [a, b]):
            try:
                algebra.apply(op, *(x[0] for x in operands))
            except GraphError:
                continue
            is_exact = "float" not in dtype or op in ("add", "sub", "mul", "div", "sqrt", "round", "minimum", "mod")
            (exact if is_exact else close).append(lambda i, op=op, xs=operands: algebra.apply(op, *(x[i] for x in xs)))
    exact += [lambda i, to=to: a[i].astype(to).astype(dtype) for to in DTYPES]

    def stacked(elements):
        """One kernel for them all, since each kernel takes a while to compile."""
        return te.compute(
            (len(elements), len(left)),
            lambda row, i: functools.reduce(
                lambda rest, pair: te.where(row == pair[0], pair[1](i).astype(dtype), rest),
                enumerate(elements),
                te.const(0, dtype),
            ),
        )

    inexact = [stacked(close)] if close else []
    tolerance = {"float16": 2e-3, "float32": 2e-5}.get(dtype, 1e-12)
    assert_as_interpreted([a, b], [stacked(exact), *inexact], dict.fromkeys(inexact, tolerance))


def bind_at_random(loops, spatial, rng):
    spatial = set(spatial)
    for _ in range(rng.randrange(2, 6)):
        axis = rng.choice(loops.axes)
        parts = loops.split(axis, rng.randrange(1, 7))
        spatial |= set(parts) if axis in spatial else set()
    loops.reorder(*sorted(loops.axes, key=lambda axis: (axis not in spatial, rng.random())))
    for axis, index in zip(loops.axes, rng.sample(BINDINGS, 6), strict=False):
        if axis in spatial and rng.random() < 0.8:
            loops.bind(axis, index)
    if loops.axes[-1].length < 7:
        loops.unroll(loops.axes[-1])


@pytest.mark.parametrize("symbolic", [False, True])
def test_any_binding_gives_the_same_result(symbolic):
    rng, schedule = random.Random(symbolic), te.Schedule()
    rows, depth, columns = (N, te.size("k"), te.size("m")) if symbolic else (7, 13, 10)
    a, b, k = te.placeholder((rows, depth), "int32"), te.placeholder((depth, columns), "int32"), te.reduce_axis(depth)
    products = [te.compute((rows, columns), lambda i, j: te.sum(a[i, k] * b[k, j], k) + 1) for _ in range(6)]
    for c in products[1:]:
        bind_at_random(schedule[c], c.axes, rng)
    for function in [*runnable([a, b, *products], schedule), te.build([a, b, *products], schedule)]:
        for n, inner, m in [(7, 13, 10), *[(7, 0, 10), (0, 4, 4)] * symbolic]:
            x, y = (np.arange(p * q, dtype=np.int32).reshape(p, q) % 17 - 8 for p, q in ((n, inner), (inner, m)))
            results = np.full((len(products), n, m), 77, np.int32)
            function(x, y, *results)
            np.testing.assert_array_equal(results, np.broadcast_to(x @ y + 1, results.shape))


def test_a_loop_may_be_longer_than_any_block_and_keep_many_totals():
    x, k, schedule = te.placeholder((N, 3)), te.reduce_axis(3), te.Schedule()
    sums = te.compute((N, 256), lambda i, j: te.sum(x[i, k] * j.astype("float32"), k))
    schedule[sums].bind(sums.axes[0], "threadIdx.z")
    schedule[sums].reorder(k, sums.axes[1])
    data, result = np.arange(15_003, dtype=np.float32).reshape(-1, 3), np.zeros((5001, 256), np.float32)
    for function in runnable([x, sums], schedule):
        function(data, result)
        np.testing.assert_array_equal(result, data.sum(1, keepdims=True) * np.arange(256))


def test_temporaries_and_checked_indices():
    table, at, k = te.placeholder(N), te.placeholder(2, "int32"), te.reduce_axis(N)
    total = te.compute((), lambda: te.sum(table[k], k))
    for function in runnable([table, at, te.compute(2, lambda i: table[at[i]] / total[()])]):
        out = np.zeros(2, np.float32)
        function(np.float32([1, 3, 4]), np.int32([2, 0]), out)
        assert out.tolist() == [0.5, 0.125]
        for length, index in ((3, 3), (3, -1), (3, 2**31 - 1), (0, 0)):
            with pytest.raises(OfframpError, match="out of range"):
                function(np.zeros(length, np.float32), np.int32([0, index]), out)


def vector_add():
    a, b = te.placeholder(N, name="a"), te.placeholder(N, name="b")
    return a, b, te.compute(N, lambda i: a[i] + b[i], name="c")


def test_calls_are_checked_and_safe_from_any_thread():
    for add in runnable(vector_add()):

        def call(length, add=add):
            a, c = np.arange(length, dtype=np.float32), np.zeros(2 * length, np.float32)[::2]
            kept = te.to_device(a * 0, add.target)
            add(a, a[::-1], kept)
            add(kept, a, c)
            return np.array_equal(c, a + length - 1)

        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(call, range(0, 20_000, 997)))
        a, kept = np.ones(5, np.float32), te.to_device(np.ones(5, np.float32), add.target)
        for arguments, said in (
            ((a, a.astype(float), kept), "b must be float32, not float64"),
            ((a[None], a, kept), "a must have rank 1, not 2"),
            ((a, a[:4], kept), "axis 0 of b must have length 5, not 4"),
            ((kept, a, kept), "a and c overlap"),
            ((kept, a, a), "b and c overlap"),
        ):
            with pytest.raises(OfframpError, match=said):
                add(*arguments)


@pytest.mark.parametrize(
    ("steps", "said"),
    [
        (lambda s, i, j, k: s.bind(k, "threadIdx.x"), "cannot share the reduction axis"),
        (lambda s, i, j, k: s.bind(i, "warp"), "bound to one of blockIdx.x"),
        (lambda s, i, j, k: (s.bind(i, "blockIdx.x"), s.bind(j, "blockIdx.x")), "already has a loop"),
        (lambda s, i, j, k: (s.bind(i, "blockIdx.x"), s.vectorize(i)), "cannot be both"),
        (lambda s, i, j, k: (s.parallel(i), s.bind(j, "threadIdx.x")), "parallel or bound"),
        (lambda s, i, j, k: (s.bind(j, "threadIdx.x"), s.reorder(k, j)), "outside the reduction"),
        (lambda s, i, j, k: s.reorder(k, j), "more than 256 running totals"),
    ],
)
def test_illegal_bindings_are_refused(steps, said):
    x, k, schedule = te.placeholder((N, 9)), te.reduce_axis(9), te.Schedule()
    y = te.compute((N, 300), lambda i, j: te.sum(x[i, k] + j.astype("float32"), k))
    with pytest.raises(OfframpError, match=said):
        steps(schedule[y], *y.axes, k)
        te.build([x, y], schedule, target="opencl")


def python(code, folder, **variables):
    prelude = (
        "import numpy as np, sys\nfrom offramp import te\nx, out = np.arange(999, dtype='f'), np.zeros(999, 'f')\n"
    )
    return subprocess.run(
        [sys.executable, "-c", prelude + code], cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )


def test_what_is_missing_is_named(tmp_path):
    cases = [
        ("opencl", "sys.modules['pyopencl'] = None", {}, "`opencl` extra"),
        ("opencl", "", {"PYOPENCL_CTX": "no such platform"}, "no OpenCL device"),
        ("cuda", "sys.modules['cuda'] = None", {}, "`cuda` extra"),
        ("cuda", "", {"CUDA_VISIBLE_DEVICES": ""}, "NVIDIA"),
    ]
    for target, group in itertools.groupby(cases, lambda case: case[0]):
        te.build(vector_add(), target=target).export_library(tmp_path / "add")
        for _, sabotage, variables, said in group:
            last = python(f"{sabotage}\nte.load('add')(x, x, out)", tmp_path, **variables).stderr.splitlines()[-1]
            assert "OfframpError" in last and said in last


def test_the_ptx_asks_for_no_newer_driver_than_its_gpu_does(tmp_path):
    te.build(vector_add(), target="cuda").export_library(tmp_path / "add")
    found = re.search(rb"\.version (\S+?)\\n.target (sm_\d+)", (tmp_path / "add").read_bytes())
    assert found.groups() in ((b"4.0", b"sm_50"), (b"6.3", b"sm_75"))  # of CUDA 12 and 13


def test_cuda_is_launched_and_shares_memory_on_a_mock_of_the_driver(tmp_path):
    require(shutil.which("gcc"), "gcc")
    mock = Path(__file__).with_name("mock_libcuda.c")
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["gcc", *flags, mock, "-o", tmp_path / "libcuda.so.1", "-ldl"], check=True)
    te.build(vector_add(), target="cuda").export_library(tmp_path / "add")
    code = """
from concurrent.futures import ThreadPoolExecutor
from offramp.targets.gpu import dlpack

class Foreign:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

sys.modules["cuda.bindings.nvrtc"] = None
add, kept = te.load("add"), te.to_device(out, "cuda")
add(x, Foreign(te.to_device(x, "cuda")), Foreign(kept))
ThreadPoolExecutor(1).submit(add, kept, x, out).result()
uploaded = dlpack.describe(te.to_device(5 * x, "cuda"))  # the mock's memory is the host's, so it can be read
print(np.array_equal(out, 3 * x), np.array_equal(uploaded, 5 * x), kept.__dlpack_device__())
add(Foreign(kept), x, kept)
"""
    done = python(code, tmp_path, LD_LIBRARY_PATH=str(tmp_path))
    assert done.stdout == "True True (2, 0)\n", done.stderr
    assert "a and c overlap" in done.stderr
