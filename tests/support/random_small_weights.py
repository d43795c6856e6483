"""Seeded float layers on weights of 8 or 4 bits."""

from dataclasses import replace

import numpy as np

from offramp import ir
from offramp.ir import Quant, Window
from support.random_layers import Draw

KINDS = ("dense", "conv2d", "vector", "conv2d", "unrounded", "gather")


def _weights(draw, shape, bits, dynamic=True):
    dtype, block = draw.pick("int8", "uint8"), draw.pick(0, 16, 24, 32, 128)
    low = -(1 << bits - 1) if dtype == "int8" else 0
    grid = (*shape[:-1], -(-shape[-1] // block)) if block else shape[:1]
    scales = draw.rng.uniform(0.5, 2, grid) / 2**bits / np.sqrt(np.prod(shape[1:]))
    scales = draw.pick(scales, 2 ** np.round(np.log2(scales)))
    points = low + draw.pick(1 << bits - 1, draw.rng.integers(0, 1 << bits, grid))
    signed = scales * draw.rng.choice([-1, 1], grid)
    quant = (
        Quant.in_blocks(dtype, signed, points, len(shape) - 1, block) if block else Quant.of(dtype, scales, points, 0)
    )
    codes = draw.rng.integers(low, low + (1 << bits), shape)
    codes[0] = low + (1 << bits) - 1  # with equal inputs, the largest sums that a byte product can meet
    return ir.constant(codes, quant=replace(quant, dynamic=dynamic))


def random_small_layer(seed):
    """A function and arguments for it. Seeds take the kinds in turn, and then the widths."""
    draw, kind, bits = Draw(seed), KINDS[seed % len(KINDS)], (4, 8)[seed // len(KINDS) % 2]
    if kind == "gather":
        indices = ir.parameter(ir.TensorType((2, 9), draw.pick("int32", "int64")))
        rows = ir.apply("gather", _weights(draw, (37, draw.pick(20, 64, 100)), 4), indices, axis=0)
        return ir.Function(f"gather_{seed}", [indices], [rows]), [draw.rng.integers(-37, 37, (2, 9), indices.dtype)]
    channels, attrs = draw.pick(16, 21, 64, 72, 200), {}
    if kind == "conv2d":
        window, groups = draw.pick(Window((1, 1)), draw.window(3), draw.window(3)), draw.pick(1, 1, 2)
        x, attrs = draw.map(window, groups * channels, None, extra=6), {"window": window, "groups": groups}
        shape = (groups * draw.size(32, 70), *window.kernel, channels)
    else:
        x = draw.live((1 if kind == "vector" else draw.pick(1, 3, 50, 130), channels), None)
        shape = (draw.size(32, 150) + (kind == "unrounded") * (1 << 16) // channels, channels)
    bias = ir.constant(draw.rng.standard_normal(shape[0]), "float32")
    weights = _weights(draw, shape, bits, dynamic=kind != "unrounded")
    y = draw.finished("conv2d" if attrs else "dense", x, weights, bias, **attrs)
    arguments = [draw.data(value.type) for value in draw.params]
    arguments[0].reshape(-1, x.shape[-1])[1:3] = draw.pick(0, 3, -3)
    return ir.Function(f"{kind}_{seed}", draw.params, [y]), arguments
