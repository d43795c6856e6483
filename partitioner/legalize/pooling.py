"""Rewrites of pools whose windows the accelerator does not take."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from offramp.ir import Node, Quant, Value, Window, apply_all, constant
from offramp.ir import builder as b
from offramp.ir.ops.layers import pool_divisors
from offramp.ir.rewrite import clone
from offramp.ir.window import NO_PADS
from offramp.partitioner.legalize.movement import fitted, subsampled
from offramp.targets.layers.definitions import split_at
from offramp.targets.soc import Limits
from offramp.targets.soc.operators import operator_name


class _Pass(NamedTuple):
    """One axis of a window."""

    kernel: int = 1
    stride: int = 1
    pads: tuple[int, int] = (0, 0)


def split_window(node: Node, limits: Limits) -> Value | None:
    """A max pool becomes a chain of small ones. An average becomes global pools over tiles, or a convolution."""
    window, size = node.attrs["window"], node.output.shape[1:3]
    if node.op == "max_pool2d":
        return _max_in_a_chain(node, limits)
    tiled = all(
        count == 1 or stride == kernel
        for count, stride, kernel in zip(size, window.strides, window.kernel, strict=True)
    )
    return _average_of_tiles(node) if tiled and not window.padded else _average_by_convolution(node, limits)


def separate_window(node: Node, limits: Limits) -> Value:
    """A max pool becomes one down the columns and one along the rows. An average becomes a convolution."""
    if node.op == "avg_pool2d":
        return _average_by_convolution(node, limits)
    window = node.attrs["window"]
    down, across = (_Pass(window.kernel[axis], window.strides[axis], window.pads[axis]) for axis in (0, 1))
    return _max_pool(_max_pool(node.inputs[0], down, _Pass()), _Pass(), across)


def pad_beforehand(node: Node, limits: Limits) -> Value:
    """An average's padding becomes a layer of its own. Windows that must not count it are scaled up afterwards."""
    (x,), window, quant = node.inputs, node.attrs["window"], node.output.quant
    padded, unpadded = b.pad(x, ((0, 0), *window.pads, (0, 0))), replace(window, pads=NO_PADS)
    (means,) = clone(node, [padded], window=unpadded, counted_pads=NO_PADS)
    factors = window.taps / pool_divisors(window, x.shape[1], x.shape[2], node.attrs["counted_pads"])
    return means if (factors == 1).all() else _scaled(means, factors, quant)


def average_of_averages(node: Node, limits: Limits) -> Value:
    """A global average over too many cells averages equal runs of them, and then those averages."""
    (x,), cells, most = node.inputs, node.attrs["window"].taps, limits.global_pool_cells
    assert most
    batch, channels = x.shape[0], x.shape[3]
    run = max(length for length in range(1, most + 1) if cells % length == 0)
    if run == 1:  # a large prime: zeros fill up the last run, and a factor makes up for them
        total = -(-cells // most) * most
        filled = fitted(b.reshape(x, (batch, cells, 1, channels)), 1, 0, total)
        return _scaled(_global_average(filled, _finer(x.quant, limits)), np.array(total / cells), node.output.quant)
    means = _global_average(b.reshape(x, (-1, 1, run, channels)), _finer(x.quant, limits))
    return _global_average(b.reshape(means, (batch, 1, -1, channels)), node.output.quant, node)


def reduction_as_pool(node: Node, limits: Limits) -> Value | None:
    """A mean or maximum over neighbouring axes between the batch and the channels is a global pool."""
    if node.op != "reduce" or node.attrs["kind"] not in ("mean", "max") or node.output.dtype != "float32":
        return None
    (x,), first, last = node.inputs, min(node.attrs["axes"]), max(node.attrs["axes"])
    if first == 0 or last == x.rank - 1 or len(node.attrs["axes"]) <= last - first:
        return None
    x = b.reshape(x, (math.prod(x.shape[:first]), 1, -1, math.prod(x.shape[last + 1 :])))
    mean = node.attrs["kind"] == "mean"
    pooled = _global_average(x, node.output.quant, node) if mean else b.max_pool2d(x, Window((1, x.shape[2])))
    return b.reshape(pooled, node.output.shape)


def reduce_in_runs(node: Node, limits: Limits) -> Value | None:
    """A mean or sum of too many elements reduces equal runs of them, and then those results."""
    x, axes = node.inputs[0], node.attrs.get("axes", ())
    if node.op != "reduce" or (x.quant and node.attrs["kind"] != "mean"):  # a sum of runs has no known scale
        return None
    outer, length, inner = split_at(x.type, min(axes), max(axes))
    most = (limits.axis_length or {})[operator_name(node)]
    run = max(count for count in range(1, most + 1) if length % count == 0)
    if run == 1:
        return None
    attrs = {**node.attrs, "axes": (2,)}
    (runs,) = apply_all("reduce", [b.reshape(x, (1, -1, run, inner))], attrs, _finer(x.quant, limits))
    return b.reshape(clone(node, [b.reshape(runs, (1, outer, -1, inner))], axes=(2,))[0], node.output.shape)


def _finer(quant: Quant | None, limits: Limits) -> Quant | None:
    """How a partial result of a pre-quantized layer is stored: in 16 bits, so that only the last rounding counts."""
    if not quant or quant.bits > 8:
        return quant
    if limits.codes_only:  # TFLite has no 16-bit codes with a zero point
        return Quant.of("int16", quant.scale / 128)
    return Quant.of(quant.dtype.replace("8", "16"), quant.scale / 256, quant.zero_point * 256)


def _global_average(x: Value, quant: Quant | None, rounded_as: Node | None = None) -> Value:
    rounding = rounded_as.attrs.get("rounding") if rounded_as else None
    attrs = {"window": Window((x.shape[1], x.shape[2])), "counted_pads": NO_PADS, "rounding": rounding}
    return apply_all("avg_pool2d", [x], attrs, quant)[0]


def _scaled(x: Value, factors: np.ndarray, quant: Quant | None) -> Value:
    return apply_all("mul", [x, constant(factors, "float32")], {}, quant)[0]


def _average_of_tiles(node: Node) -> Value:
    (x,), (height, width) = node.inputs, node.attrs["window"].kernel
    batch, rows, columns, channels = node.output.shape
    x = b.strided_slice(x, [slice(None), slice(rows * height), slice(columns * width)])
    if columns > 1:
        x = b.transpose(b.reshape(x, (batch * rows, height, columns, width * channels)), (0, 2, 1, 3))
    return b.reshape(
        _global_average(b.reshape(x, (-1, height, width, channels)), node.output.quant, node), node.output.shape
    )


def _average_by_convolution(node: Node, limits: Limits) -> Value:
    """A depthwise layer of equal weights. Windows that hang over the edge have their divisor put right afterwards."""
    (x,), window, channels = node.inputs, node.attrs["window"], node.output.shape[3]
    weights = constant(np.ones((channels, *window.kernel, 1)), quant=Quant.of("int8", 1 / window.taps))
    operands = [x, weights if x.quant else b.convert(weights, None), constant(np.zeros(channels, np.float32))]
    factors = window.taps / pool_divisors(window, x.shape[1], x.shape[2], node.attrs["counted_pads"])
    steady = (factors == 1).all()
    (means,) = apply_all(
        "conv2d",
        operands,
        {"window": window, "groups": channels},
        node.output.quant if steady else _finer(x.quant, limits),
    )
    return means if steady else _scaled(means, factors, node.output.quant)


def _max_pool(x: Value, down: _Pass, across: _Pass) -> Value:
    window = Window((down.kernel, across.kernel), (down.stride, across.stride), pads=(down.pads, across.pads))
    return b.max_pool2d(x, window)


def _max_in_a_chain(node: Node, limits: Limits) -> Value | None:
    if limits.pool_kernel == 1:
        return None
    (x,), window, size = node.inputs, node.attrs["window"], node.output.shape[1:3]
    largest = _Pass(limits.pool_kernel or max(window.kernel), limits.pool_stride or max(window.strides))
    chains = [
        list(_passes(_Pass(window.kernel[axis], window.strides[axis], window.pads[axis]), x.shape[1 + axis], largest))
        for axis in (0, 1)
    ]
    for down, across in itertools.zip_longest(*chains, fillvalue=_Pass()):
        x = _max_pool(x, down, across)
    for axis, chain in enumerate(chains):
        x = subsampled(x, 1 + axis, window.strides[axis] // math.prod(one.stride for one in chain), size[axis])
    return x


def _passes(whole: _Pass, extent: int, largest: _Pass) -> Iterator[_Pass]:
    """Small windows that make up a large one, along one axis. Their strides multiply to a factor of its stride."""
    kernel, stride, pads = whole
    halving = largest.stride >= 2
    while halving and kernel > largest.kernel and pads == (0, 0):
        if kernel == extent:
            yield _Pass(2, 2, (0, extent % 2))
            kernel = extent = -(-extent // 2)
        elif kernel % 2 == stride % 2 == 0:
            yield _Pass(2, 2)
            kernel, stride, extent = kernel // 2, stride // 2, extent // 2
        else:
            break
    growth = largest.kernel - 1  # by which each pass at stride 1 widens the window
    while kernel > largest.kernel:
        used = (min(pads[0], growth), min(pads[1], growth))
        yield _Pass(largest.kernel, 1, used)
        kernel, pads = kernel - growth, (pads[0] - used[0], pads[1] - used[1])
    yield _Pass(kernel, math.gcd(stride, 2 if halving else 1) if stride > largest.stride else stride, pads)
