"""Every primitive's generated code against the evaluator."""

import functools

import numpy as np
import pytest

from offramp import ir
from offramp.errors import GraphError, OfframpError
from offramp.ir import Quant, Window
from offramp.ir import builder as b
from offramp.ir.activation import FORMULAS
from offramp.ir.ops import OPS
from offramp.ir.te.primitives import RULES
from offramp.ir.types import DTYPES, INTEGERS
from offramp.targets.cpu.codegen import generator
from support.native import compile_all, trace
from support.native_cases import TRAP_UNDEFINED, Cases, edges, sample

SPECIAL = ("activation", "bitcast", "cast", "convert", "where")
SIMPLE = [name for name, op in OPS.items() if op.kind == "elementwise" and name not in SPECIAL]
ROUNDED_ONCE = ("add", "sub", "mul", "div", "sqrt", "floor", "ceil", "round", "minimum", "maximum", "mod", "fmod")


@pytest.fixture(autouse=True)
def no_tuned_kernels(monkeypatch):
    monkeypatch.setattr(generator, "tuned_kernels", lambda *_: [])


@pytest.fixture
def rng():
    return np.random.default_rng(7)


def test_every_operator_has_an_expression():
    written_in_c = {"argsort", "cached_attention", "resample_frame"}
    assert {name for name, op in OPS.items() if op.kind not in ("elementwise", "control")} - set(RULES) == written_in_c


def test_elementwise_operators_at_the_edges_of_every_dtype():
    cases = Cases()
    for dtype in DTYPES:
        left, right = (grid.ravel() for grid in np.meshgrid(edges(dtype), edges(dtype)))
        for op in SIMPLE:
            # NumPy refuses an exponent whose absolute value overflows.
            second = np.maximum(right, np.iinfo(dtype).min + 1) if op == "pow" and dtype in INTEGERS else right
            for operands in ([left], [left, second]):
                try:
                    cases.add(f"{op} {dtype}", functools.partial(ir.apply, op), *operands, exact=op in ROUNDED_ONCE)
                except GraphError:
                    continue
    cases.check()
    cases.check(flags=TRAP_UNDEFINED)


def test_casts_between_all_dtypes():
    cases = Cases()
    for source in DTYPES:
        x = edges(source)
        if source in ("float32", "float64"):
            x = np.concatenate([x, np.array([3e9, -3e9, 2.0**63, -(2.0**63), 1e30, 1 + 2**-11 + 2**-30], source)])
        cases.add(source, lambda x: [b.cast(x, dtype) for dtype in DTYPES], x, exact=True)
    cases.add("bits", lambda x: b.bitcast(b.bitcast(-x, "int32") + 1, "float32") * 2, edges("float32")[2:9], exact=True)
    cases.check(flags=TRAP_UNDEFINED)


def test_literals_keep_their_bits():
    cases = Cases()
    for dtype in ("float16", "float32", "float64", "int8", "int32", "uint32", "int64", "uint64"):
        x, ends = edges(dtype), edges(dtype)[[0, 4, -3, -2, -1]]
        formula = lambda x, ends=ends: [b.where(x < end, (end - x) * end, b.maximum(x / end, end)) for end in ends]  # noqa: E731
        cases.add(dtype, formula, x, exact=True)
    cases.check()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_activations(rng, dtype):
    cases, x = Cases(), np.concatenate([edges(dtype), 4 * sample(rng, (200,), dtype)])
    for kind in FORMULAS:
        cases.add(kind, lambda x, kind=kind: b.activate(x, kind, 0.25, 0.75), x)
    cases.add("fused", lambda x: ir.apply("add", x, x, activation=ir.RELU6), x, exact=True)
    cases.check()


def test_quantized_loads_and_stores_are_exact(rng):
    cases, plain = Cases(), Quant.of("int8", 0.3, -4)
    reals = np.concatenate(
        [edges("float32")[:-1], np.arange(-600, 600, dtype=np.float32) / 8, 1e9 * sample(rng, (50,))]
    )
    for dtype in ("uint8", "int8", "uint16", "int16", "int32", "uint32"):
        for quant in (Quant.of(dtype, 0.25, 3), Quant.of(dtype, 0.0173, 100), Quant.of(dtype, 0.5, 0, None, "half_up")):
            codes, small = (sample(rng, (3, 37), dtype), quant), (sample(rng, (3, 37), "int8"), plain)
            cases.add(f"encode {quant}", lambda x, q=quant: b.convert(x, q), reals, exact=True)
            mixed = lambda x, y, q=quant: [b.convert(x, None), b.convert(y, q), b.convert(x * y, plain)]  # noqa: E731
            cases.add(f"convert {quant}", mixed, codes, small, exact=True)
        moved = lambda x, y: [b.pad(b.transpose(x, (1, 0)), [(1, 0), (0, 2)]), b.concat([x, y], 1)]  # noqa: E731
        cases.add(f"move {dtype}", moved, codes, small, exact=True)
    rows = ir.constant(sample(rng, (5, 7), "int8"), quant=Quant.of("int8", rng.random(5) + 0.1, np.arange(5), 0))
    cases.add("per axis", lambda i: b.gather(rows, i), np.array([4, 0, -2]), exact=True)
    cases.check()


def test_reductions(rng):
    cases = Cases()
    for dtype in ("float32", "int8", "int64", "bool"):
        for shape, axes in (((3, 301), 1), ((19, 37), 0), ((3, 5, 18), (0, 2)), ((4, 3), None)):
            kinds = ("sum", "prod", "min", "max", *["mean"] * (dtype == "float32"))
            build = lambda x, kinds=kinds, axes=axes: [b.reduce(kind, x, axes) for kind in kinds]  # noqa: E731
            cases.add(f"reduce {dtype} {shape}", build, sample(rng, shape, dtype))
    ties = rng.integers(-3, 3, (5, 41, 3)).astype(np.float32)
    holes = np.where(rng.random(ties.shape) < 0.03, np.float32(np.nan), ties)
    for x in (holes, ties.astype(np.int64), ties > 0, ties.astype(np.float16), np.ones((1, 2, 1), np.float64)):
        for axis in range(3):

            def along(x, axis=axis):
                picks = [b.arg_reduce("max", x, axis), b.arg_reduce("min", x, axis), b.reduce("max", x, axis)]
                return [*picks, b.argsort(x, axis, descending=axis != 1), b.cumulate("sum", x, axis)]

            cases.add(f"{x.dtype} along {axis}", along, x, exact=True)
    cases.add("long sort", lambda x: [b.argsort(x), b.argsort(x, descending=True)], np.tile(holes.ravel(), (4, 3)))
    for axis in range(3):
        build = lambda x, axis=axis: [b.softmax(x, axis), b.normalize(x, list({axis, 1}), 1e-5)]  # noqa: E731
        cases.add(f"softmax {axis}", build, 5 * sample(rng, (3, 70, 35)))
    mask = np.where(rng.random((9, 3)) < 0.6, -np.inf, 0).astype(np.float32)
    for zeroes in (False, True):
        masked = functools.partial(ir.apply, "masked_softmax", axis=2, zeroes_empty_rows=zeroes)
        cases.add(f"masked softmax {zeroes}", masked, sample(rng, (2, 9, 3)), mask)
    cases.add("large", lambda x: [b.softmax(x), b.reduce("mean", x, 0)], sample(rng, (301, 999)))
    cases.check()


def test_a_long_sum_does_not_drift():
    x = np.full((300_000, 3), 0.1, np.float32)
    (means,) = compile_all([trace(lambda x: b.reduce("mean", x, 0), x)])[0](x)
    np.testing.assert_allclose(means, 0.1, rtol=1e-6)


def test_layers(rng):
    cases = Cases()
    for trial in range(6):
        dtype, groups = ("float32", "float64")[trial % 2], (1, 2, 6)[trial % 3]
        window = Window(*(tuple(rng.integers(1, top, 2)) for top in (4, 3, 3)), rng.integers(0, 2, (2, 2)))
        x, weights = sample(rng, (2, 7, 6, 6), dtype), sample(rng, (6, *window.kernel, 6 // groups), dtype)

        def layers(x, weights, bias, window=window, groups=groups):
            extended = Window(window.kernel, window.strides, window.dilations, ((1, -1), window.pads[1]))
            return [
                b.activate(b.conv2d(x, weights, bias, window, groups), ir.RELU),
                b.conv2d_transpose(x, weights, bias, extended, groups),
                b.max_pool2d(x, window),
                b.avg_pool2d(x, window, (window.pads[0], (0, 0))),
            ]

        cases.add(f"{window} in {groups} groups", layers, x, weights, sample(rng, (6,), dtype))
    x = sample(rng, (1, 4, 5, 9))
    cases.add("resize", lambda x: [b.resize2d(x, [0, 0.5, 2.25, 3], [4, 1.5]), b.resize2d(x, [0, 0, 3], [1, 1])], x)
    cases.add(
        "int pool", lambda x: b.max_pool2d(x, Window((2, 2), pads=((1, 1), (1, 1)))), sample(rng, x.shape, "int8")
    )
    cases.add("dense", b.dense, sample(rng, (2, 3, 45)), sample(rng, (7, 45)), sample(rng, (7,)))
    for dtype in ("float32", "int32", "bool"):
        cases.add(f"matmul {dtype}", b.matmul, sample(rng, (2, 1, 5, 9), dtype), sample(rng, (3, 9, 37), dtype))
    cases.add("empty matmul", b.matmul, sample(rng, (2, 0)), sample(rng, (0, 3)))
    cases.add("empty pad", lambda x: b.pad(x, [(1, 0), (1, 1)], 2), sample(rng, (2, 0)))
    wide, unit = Quant.of("int32", 1), Quant.of("uint8", 1, 0)
    codes = (np.full((2, 3001), 255, np.uint8), unit), (np.full((3001, 2), 253, np.uint8), unit)
    cases.add("exact sums", lambda x, y: ir.apply_all("matmul", [x, y], {}, wide), *codes, exact=True)
    cases.check()


def test_gather_and_scatter(rng):
    cases, x = Cases(), sample(rng, (6, 5, 3))
    for dtype in ("int8", "int32", "int64"):
        at = rng.integers(-3, 3, (2, 4)).astype(dtype)
        cases.add(f"gather {dtype}", lambda x, at: [b.gather(x, at, axis) for axis in range(3)], x, at, exact=True)
    rows = np.array([1, -1, 1, 0, 5, 1])
    for how in ("replace", "add", "mul", "min", "max"):
        for data in (x, sample(rng, (6,), "int16")):
            cases.add(how, lambda x, at, how=how: b.scatter(x, at, -x, how), data, rows, exact=True)
            cases.add(how, lambda x, how=how: b.scatter(x, np.broadcast_to(2, 6), -x, how) + x, data, exact=True)
    cases.check()


def test_indexing_by_elements_and_by_a_grid(rng):
    cases, quant = Cases(), Quant.of("int8", 0.1, 3)
    x, at = sample(rng, (4, 5, 3)), rng.integers(-3, 3, (3, 3, 2))
    for axis, how in enumerate(("replace", "add", "max")):

        def moved(x, at, axis=axis, how=how):
            picked = b.gather_elements(x, at, axis)
            return [picked, b.convert(b.scatter_elements(x, at, picked * 3, axis, how), x.quant)]

        cases.add(f"floats along {axis}", moved, x, at, exact=True)
        cases.add(f"codes along {axis}", moved, (sample(rng, x.shape, "int8"), quant), at, exact=True)
    grid = sample(rng, (2, 3, 6, 2))
    grid[0, 0, :3, 0] = np.nan, np.inf, -1e30
    cases.add("grid", lambda x, g: [b.grid_sample(x, g), b.grid_sample(x, g, True)], sample(rng, (2, 4, 5, 3)), grid)
    cases.check()


def test_an_index_out_of_range_fails_the_run_inside_its_buffers():
    builds = [b.gather, lambda x, at: b.scatter(x, at, b.gather(x, [0, 0])), lambda x, at: b.gather(x * 0 + 1, at + 0)]
    shapes = [(build, (rows, 3)) for build in builds for rows in (1, 4)] + [(b.gather, (0, 3))]
    functions = [trace(build, np.zeros(shape, np.float32), np.zeros(2, np.int64)) for build, shape in shapes]
    for native, (_, shape) in zip(compile_all(functions), shapes, strict=True):
        for index in (shape[0], -shape[0] - 1, 2**62, -(2**63)):
            with pytest.raises(OfframpError, match="out of range"):
                native(np.zeros(shape, np.float32), np.array([0, index]))
