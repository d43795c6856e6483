"""A convolution reads its input from what a concat or a slice of channels would have copied."""

import numpy as np
import pytest

from offramp import ir
from offramp.ir import builder as b
from offramp.ir.passes.small_weights import shrink_weights
from offramp.targets.cpu.target import find_target
from offramp.targets.cpu.tuned import KernelOptions, tuned_kernels
from offramp.targets.layers.lowering import simulate
from support.native import compile_all
from support.random_layers import Draw


def joined_convolution(kind, side, axis=3, seed=0):
    draw = Draw(seed)
    quant = draw.quant("uint8", "int8") if kind == "codes" else None
    wide, narrow = draw.live((2, 7, 9, 48), quant), draw.live((2, 7, 9, 48 if axis < 3 else 12), quant)
    parts = [b.slice_axis(wide, 3, 28, 48), narrow, b.slice_axis(wide, 3, 0, 4)] if axis == 3 else [wide, narrow]
    x, window = b.concat(parts, axis), ir.Window((side, side), pads=((1, 1), (1, 0)))
    y = draw.node(
        "conv2d", x, *draw.filters(x, (40, side, side, x.shape[3]), "int8"), window=window, groups=1, quant=quant
    )
    y = draw.node("add", y, draw.live(y.shape, quant), quant=quant)
    module = ir.Module(ir.Function("main", draw.params, [y]), ("a", "b", "c"), ("y",))
    function = (shrink_weights(module, 8) if kind == "small" else module).main
    return function, [draw.data(value.type) for value in draw.params]


def kernel_count(function, **options):
    return len(tuned_kernels(function, find_target("host"), KernelOptions(**options)))


def test_one_kernel_reads_the_pieces_and_equals_the_definition():
    cases = [joined_convolution(kind, side, seed=side) for kind in ("codes", "floats", "small") for side in (1, 3)]
    for native, (function, arguments) in zip(compile_all([case[0] for case in cases]), cases, strict=True):
        assert kernel_count(function) == 1
        tolerance = 0 if function.results[0].quant else 1e-3
        np.testing.assert_allclose(native(*arguments)[0], simulate(function, arguments)[0], 0, tolerance)


@pytest.mark.parametrize(("axis", "tap_all", "kernels"), [(1, False, 2), (2, False, 2), (3, True, 3)])
def test_the_concat_is_stored_if_it_joins_pixels_or_must_be_seen(axis, tap_all, kernels):
    assert kernel_count(joined_convolution("codes", 1, axis)[0], tap_all=tap_all) == kernels
