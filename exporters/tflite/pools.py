"""Pools in TFLite's terms: no dilation, only VALID or SAME padding, and an average that never counts its padding."""

import itertools
import math
from dataclasses import replace

import numpy as np

from offramp.exporters.tflite.codes import stored_as
from offramp.exporters.tflite.operators import padding_of
from offramp.ir import Node, Shape, Value, Window
from offramp.ir import builder as b
from offramp.ir.ops.layers import pool_divisors
from offramp.ir.rewrite import clone
from offramp.ir.window import NO_PADS, Pads

# Within these, a global average is a MEAN that Vela takes at either width.
_LONGEST_MEAN, _LARGEST_MEAN = 4095, 2**16


def padded(x: Value, pads: Pads, value: float = 0) -> Value:
    return x if pads == NO_PADS else stored_as(x.quant, "pad", x, pads=((0, 0), *pads, (0, 0)), value=value)


def _taps(x: Value, node: Node) -> list[Value]:
    """What each tap of the node's window reads, from a map that is padded already."""
    window, (_, height, width, _) = node.attrs["window"], node.output.shape

    def along(axis: int, tap: int, count: int) -> slice:
        first, stride = tap * window.dilations[axis], window.strides[axis]
        return slice(first, first + (count - 1) * stride + 1, stride)

    return [b.strided_slice(x, [slice(None), along(0, r, height), along(1, c, width)]) for r, c in window.positions()]


def max_pool(node: Node) -> Value | None:
    (x,), window = node.inputs, node.attrs["window"]
    if x.dtype != "float32":
        return b.cast(b.max_pool2d(b.cast(x, "float32"), window), x.dtype) if x.type.nbytes == x.size else None
    if window.dilations == (1, 1) and padding_of(window, x):
        return None
    x = padded(x, window.pads, float(x.quant.decode(np.array(x.quant.limits[0]))) if x.quant else -math.inf)
    if window.dilations == (1, 1):
        return clone(node, [x], window=replace(window, pads=NO_PADS))[0]
    largest, *others = _taps(x, node)
    for other in others:
        largest = stored_as(x.quant, "maximum", largest, other)
    return largest


def average_pool(node: Node) -> Value | None:
    """Each result is rounded once. Padding with zeros and scaling the edges up would scale up their rounding too."""
    (x,), window, counted = node.inputs, node.attrs["window"], node.attrs["counted_pads"]
    if window.covers(*x.shape[1:3]):
        return _global_average(node)
    divisors = pool_divisors(window, x.shape[1], x.shape[2], counted)
    if window.dilations != (1, 1):
        first, *others = _taps(padded(x, window.pads), node)
        return sum(others, first) / divisors
    if (divisors != pool_divisors(window, x.shape[1], x.shape[2], NO_PADS)).any():
        rest = replace(window, pads=np.maximum(np.subtract(window.pads, counted), 0).tolist())
        zeros = replace(window, pads=np.minimum(window.pads, counted).tolist()).pads
        return _average(padded(x, zeros), rest)
    if padding_of(window, x):
        return None
    return _from_every_position(x, window, node.output.shape) or _by_regions(x, window)


def _average(x: Value, window: Window) -> Value:
    return stored_as(x.quant, "avg_pool2d", x, window=window, counted_pads=NO_PADS)


def _global_average(node: Node) -> Value | None:
    """XNNPACK has a MEAN of codes but no such pool, which would send the graph back to LiteRT's plain kernels."""
    (x,), quant, (batch, height, width, channels) = node.inputs, node.output.quant, node.inputs[0].shape
    if not (x.quant or quant):
        return None
    if batch == 1 and max(height, width) <= _LONGEST_MEAN and height * width <= _LARGEST_MEAN:
        return stored_as(quant, "reduce", x, kind="mean", axes=(1, 2))
    if x.quant != quant and height * width <= _LONGEST_MEAN:
        return stored_as(quant, "reduce", x, kind="mean", axes=(1, 2))
    row = b.reshape(x, (batch, 1, -1, channels))  # Vela limits a window's height, and not its width
    return None if row is x else clone(node, [row], window=Window((1, height * width)))[0]


def _from_every_position(x: Value, window: Window, shape: Shape) -> Value | None:
    """An average pool as a slice of the one with stride 1 and SAME padding, if that has all its windows."""
    rows, columns = (((extent - 1) // 2, extent // 2) for extent in window.kernel)
    everywhere, slices = Window(window.kernel, pads=(rows, columns)), [slice(None)]
    for axis, stride in enumerate(window.strides):
        first = everywhere.pads[axis][0] - window.pads[axis][0]
        last = first + (shape[1 + axis] - 1) * stride
        if first < 0 or last >= x.shape[1 + axis]:
            return None
        slices.append(slice(first, last + 1, stride))
    return b.strided_slice(_average(x, everywhere), slices)


def _by_regions(x: Value, window: Window) -> Value:
    """The windows that lie inside the map make one pool, and those that an edge cuts short make smaller ones."""
    (rows, row_pads), (columns, column_pads) = (_regions(x, window, axis) for axis in (0, 1))

    def pool(down: tuple[slice, int], across: tuple[slice, int]) -> Value:
        part = b.strided_slice(x, [slice(None), down[0], across[0]])
        return _average(part, Window((down[1], across[1]), window.strides))

    whole = b.concat([b.concat([pool(down, across) for across in columns], 2) for down in rows], 1)
    return padded(whole, (row_pads, column_pads))


def _regions(x: Value, window: Window, axis: int) -> tuple[list[tuple[slice, int]], tuple[int, int]]:
    """Along one axis: the cells and the kernel of each pool, and how many windows at each end miss the map."""
    extent, kernel = x.shape[1 + axis], window.kernel[axis]
    starts = np.arange(window.output_size(*x.shape[1:3])[axis]) * window.strides[axis] - window.pads[axis][0]
    spans = [(max(at, 0), min(at + kernel, extent)) for at in starts.tolist() if -kernel < at < extent]
    regions = []
    for is_inside, group in itertools.groupby(spans, lambda span: span[1] - span[0] == kernel):
        run = list(group)
        regions += [(slice(run[0][0], run[-1][1]), kernel)] if is_inside else [(slice(*s), s[1] - s[0]) for s in run]
    return regions, (int((starts <= -kernel).sum()), int((starts >= extent).sum()))
