"""Seeded 8-bit convolutions, with the layers that their kernels absorb."""

import numpy as np

from offramp import ir
from offramp.ir import Activation, Window
from offramp.ir import builder as b
from support.random_layers import ACTIVATIONS, Draw

BYTES = ("uint8", "int8")
KINDS = ("pointwise", "depthwise", "window", "depthwise")


def _geometry(draw, kind):
    """The window, the input's channels, the filters and the groups."""
    if kind == "depthwise":
        usual = Window((3, 3), (draw.size(1, 2),) * 2, pads=((draw.size(0, 1), 1),) * 2)
        channels = draw.pick(2, 4, 7, 24, 28, 70, 400)
        return draw.pick(usual, draw.window()), channels, channels, channels
    window = Window((1, 1)) if kind == "pointwise" else draw.pick(Window((3, 3), pads=((1, 1),) * 2), draw.window(3))
    return window, draw.pick(3, 12, 16, 28, 48), draw.size(1, 70), 1


def _through_table(draw, y):
    if draw.pick(True, False):
        return draw.node("activation", y, activation=draw.pick(*ACTIVATIONS[2:]), quant=draw.quant(*BYTES))
    gate = draw.node("activation", y, activation=Activation("sigmoid"), quant=draw.quant(*BYTES, span=1))
    return draw.node("mul", y, gate, quant=draw.quant(*BYTES))


def random_convolution(seed):
    """A function and arguments for it. Seeds take the kinds in turn."""
    draw, kind = Draw(seed), KINDS[seed % len(KINDS)]
    window, channels, filters, groups = _geometry(draw, kind)
    x = draw.map(window, channels, draw.quant(*BYTES), extra=draw.pick(3, 35) if kind == "depthwise" else 12)
    return _with_tail(draw, f"{kind}_{seed}", x, window, filters, groups)


def random_wide_convolution(seed):
    """The same for a matrix unit: sums of many steps, groups, and maps of one strip to several across."""
    draw = Draw(seed)
    window = draw.pick(Window((1, 1)), Window((3, 3), pads=((1, 1),) * 2), draw.window(3), draw.window())
    groups = draw.pick(1, 1, 1, 2)
    x = draw.map(window, groups * draw.pick(3, 16, 30, 64, 96), draw.quant(*BYTES), extra=draw.pick(2, 8, 40))
    return _with_tail(draw, f"wide_{seed}", x, window, groups * draw.pick(5, 16, 40, 64, 150), groups)


def convolution_of_pieces(seed):
    """A pointwise layer on a concat and a slice, in floats or codes, which it may multiply where they lie."""
    draw = Draw(seed)
    quant = draw.quant(BYTES[seed % 2]) if seed % 4 else None
    wide, narrow = (draw.live((2, 5, 7, channels), quant) for channels in (80, 16 * draw.size(1, 3)))
    x = b.concat([narrow, b.slice_axis(wide, 3, 12, 12 + 16 * draw.size(1, 4))], 3)
    operands = draw.filters(x, (draw.size(1, 70), 1, 1, x.shape[3]), "int8")
    y = draw.node("conv2d", x, *operands, window=Window((1, 1)), groups=1, quant=quant)
    return ir.Function(f"pieces_{seed}", draw.params, [y]), [draw.data(value.type) for value in draw.params]


def convolution_near_overflow(seed):
    """Each pixel is a multiple of one filter, the worst case for sums in 16 bits, and grows from none to far too much.

    The sums themselves are the result, so that no error is lost in rounding.
    """
    draw = Draw(seed)
    window = draw.pick(Window((1, 1)), Window((1, 1)), Window((3, 3), pads=((1, 1),) * 2))
    channels, filters, dtype = draw.pick(16, 28, 64, 300), draw.size(1, 40), draw.pick(*BYTES)
    sizes = np.abs(draw.rng.normal(draw.pick(0, 60), draw.pick(10, 40, 100), channels)).clip(1, 127).round()
    taps = draw.rng.choice([-1, 1], (filters, channels), p=draw.pick((0.5, 0.5), (0, 1), (1, 0))) * sizes
    quant = ir.Quant.of(dtype, 1.0, np.iinfo(dtype).min + (0, 0, 20, 74, 128, 200, 255)[seed % 7])
    gains = np.geomspace(10, 300, 240)[:, None] * draw.rng.choice([-1, 1], (240, 1)) / np.sqrt(np.mean(sizes**2))
    codes = quant.encode(gains * taps[draw.rng.integers(filters, size=240)]).reshape(1, 4, 60, channels)
    weights = np.broadcast_to(taps[:, None, None], (filters, *window.kernel, channels))
    operands = [ir.constant(weights, quant=ir.Quant.of("int8", 1.0)), ir.constant(np.zeros(filters, "float32"))]
    y = draw.node(
        "conv2d", draw.live(codes.shape, quant), *operands, window=window, groups=1, quant=ir.Quant.of("int32", 1.0)
    )
    return ir.Function(f"near_overflow_{seed}", draw.params, [y]), [codes]


def _with_tail(draw, name, x, window, filters, groups):
    weights, bias = draw.filters(x, (filters, *window.kernel, x.shape[3] // groups), "int8")
    codes, quant = np.maximum(weights.data, -127), weights.quant
    if name.startswith(KINDS) and draw.rng.random() < 0.35:  # as in legacy models
        codes, quant = codes.astype(int) + 128, ir.Quant.of("uint8", quant.scales[0], draw.size(1, 255))
    weights = ir.constant(codes, quant=quant)
    attrs = {"window": window, "groups": groups, "activation": draw.pick(*ACTIVATIONS[:4], ACTIVATIONS[-1])}
    y = draw.node("conv2d", x, weights, bias, quant=draw.quant(*BYTES, span=draw.pick(8, 8, 0.05)), **attrs)
    if draw.pick(True, False):
        y = _through_table(draw, y)
    if draw.pick(True, False):
        operands = [y, draw.live(y.shape, draw.quant(*BYTES))][:: draw.pick(1, -1)]
        activation = draw.pick(*ACTIVATIONS[:4])
        y = draw.node(draw.pick("add", "sub"), *operands, activation=activation, quant=draw.quant(*BYTES))
    return ir.Function(name, draw.params, [y]), [draw.data(value.type) for value in draw.params]
