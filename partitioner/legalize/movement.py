"""Rewrites that only rearrange data, or that put a rearrangement around a layer."""

import math

import numpy as np

from offramp.ir import Node, Value, constant
from offramp.ir import builder as b
from offramp.ir.passes.views import View
from offramp.ir.rewrite import clone
from offramp.partitioner.allowlist.movement import transposed_extent
from offramp.targets.soc import Limits


def fitted(x: Value, axis: int, before: int, extent: int) -> Value:
    """`x` after `before` zeros, cropped or padded at its end to `extent` elements along the axis."""
    kept = b.slice_axis(x, axis, 0, max(extent - before, 1))
    pads = [(before, max(extent - before - kept.shape[axis], 0)) if at == axis else (0, 0) for at in range(x.rank)]
    return b.slice_axis(b.pad(kept, pads), axis, 0, extent)


def subsampled(x: Value, axis: int, step: int, count: int) -> Value:
    """The first `count` elements that lie `step` apart along an axis, without a strided slice."""
    if step == 1 or count == 1:
        return b.slice_axis(x, axis, 0, count)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    runs = b.reshape(fitted(x, axis, 0, count * step), (math.prod(before), count, step, math.prod(after)))
    return b.reshape(b.slice_axis(runs, 2, 0, 1), (*before, count, *after))


def repeated(x: Value, axis: int, times: int) -> Value:
    """Each element along an axis, `times` in a row."""
    if times == 1:
        return x
    outer, inner = math.prod(x.shape[: axis + 1]), math.prod(x.shape[axis + 1 :])
    copies = b.broadcast(b.reshape(x, (outer, 1, inner)), (outer, times, inner))
    return b.reshape(copies, (*x.shape[:axis], x.shape[axis] * times, *x.shape[axis + 1 :]))


def pieces(x: Value, axis: int, longest: int) -> list[Value]:
    """`x` cut along an axis into the fewest slices, of about equal length, that are no longer than `longest`."""
    length = math.ceil(x.shape[axis] / math.ceil(x.shape[axis] / longest))
    return [b.slice_axis(x, axis, start, start + length) for start in range(0, x.shape[axis], length)]


def unstride_slice(node: Node, limits: Limits) -> Value | None:
    """A slice with a positive step takes the first of each run of elements."""
    if min(node.attrs["steps"]) < 0:
        return None
    (x,) = node.inputs
    for axis, (start, step) in enumerate(zip(node.attrs["starts"], node.attrs["steps"], strict=True)):
        x = subsampled(b.slice_axis(x, axis, start, None), axis, step, node.output.shape[axis])
    return x


def _around(x: Value, axis: int) -> Value:
    """`x` as [1, all before the axis, the axis, all after it]."""
    return b.reshape(x, (1, math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])))


def slice_in_4d(node: Node, limits: Limits) -> Value:
    """A slice with too few axes gets more in front. One with too many cuts an axis at a time, the others merged."""
    (x,), shape = node.inputs, node.output.shape
    cuts = zip(node.attrs["starts"], node.attrs["steps"], shape, strict=True)
    slices = [slice(start, stop if (stop := start + step * count) >= 0 else None, step) for start, step, count in cuts]
    if x.rank < 4:
        grown = b.reshape(x, (1, 1, 1, *x.shape)[-4:])
        return b.reshape(b.strided_slice(grown, [slice(None)] * (4 - x.rank) + slices), shape)
    for axis, cut in enumerate(slices):
        if cut != slice(0, x.shape[axis], 1):
            part = b.strided_slice(_around(x, axis), [slice(None), slice(None), cut])
            x = b.reshape(part, (*shape[: axis + 1], *x.shape[axis + 1 :]))
    return x


def concat_in_4d(node: Node, limits: Limits) -> Value:
    parts = [_around(part, node.attrs["axis"]) for part in node.inputs]
    return b.reshape(clone(node, parts, axis=2)[0], node.output.shape)


def transpose_in_two_steps(node: Node, limits: Limits) -> Value:
    """The last axis first moves to the third place, from where it may go anywhere."""
    (x,) = node.inputs
    first = (0, 1, x.rank - 1, *range(2, x.rank - 1))
    return b.transpose(b.transpose(x, first), [first.index(axis) for axis in node.attrs["axes"]])


def transpose_in_pieces(node: Node, limits: Limits) -> Value:
    """Axes that move together are merged. If that is not enough, the longest one is cut."""
    assert limits.transpose_extent
    (x,), order = node.inputs, node.attrs["axes"]
    merged, merged_order = View.of(x.shape).transposed(order).factored()
    if len(merged) < x.rank:
        return b.reshape(b.transpose(b.reshape(x, merged), merged_order), node.output.shape)
    axis = int(np.argmax(x.shape))
    longest = max(x.shape[axis] * limits.transpose_extent // transposed_extent(node), 1)
    return b.concat([b.transpose(part, order) for part in pieces(x, axis, longest)], order.index(axis))


def pad_by_concat(node: Node, limits: Limits) -> Value:
    """Padding on the channels, or with another value than zero, is a concatenation with constants."""
    x, quant = b.convert(node.inputs[0], node.output.quant), node.output.quant

    def filler(axis: int, count: int) -> Value:
        reals = np.full((*x.shape[:axis], count, *x.shape[axis + 1 :]), node.attrs["value"], np.float32)
        return constant(quant.encode(reals) if quant else reals, quant=quant)

    for axis, (before, after) in enumerate(node.attrs["pads"]):
        x = b.concat([filler(axis, before), x, filler(axis, after)], axis)
    return x


def add_batch_axis(node: Node, limits: Limits) -> Value | None:
    """The first axis of a tensor that is no 4-D map is no batch, so it gets one in front."""
    if node.output.rank == 4:
        return None
    changes: dict[str, dict[str, object]] = {
        "concat": {"axis": 1},
        "pad": {"pads": ((0, 0), *node.attrs.get("pads", ()))},
        "slice": {
            name: (first, *node.attrs.get(name, ())) for name, first in (("starts", 0), ("steps", 1), ("shape", 1))
        },
    }
    (result,) = clone(node, [b.expand_dims(value, 0) for value in node.inputs], **changes[node.op])
    return b.squeeze(result, 0)


def merge_leading_axes(node: Node, limits: Limits) -> Value:
    """A dense layer or matmul with many leading axes runs with those merged into one."""
    leading = node.output.shape[:-2]
    count = 1 if node.op == "dense" else 2
    merged = [b.reshape(b.broadcast(x, (*leading, *x.shape[-2:])), (-1, *x.shape[-2:])) for x in node.inputs[:count]]
    return b.reshape(clone(node, [*merged, *node.inputs[count:]])[0], node.output.shape)


def resize_by_copying(node: Node, limits: Limits) -> Value | None:
    """A resize that repeats or skips whole pixels at a steady rate is a broadcast or a slice."""
    (x,) = node.inputs
    for axis, at in ((1, node.attrs["rows"]), (2, node.attrs["columns"])):
        times, step = len(at) // x.shape[axis], int(at[1] - at[0]) if len(at) > 1 else 1
        if times and np.array_equal(at, np.arange(x.shape[axis]).repeat(times)):
            x = repeated(x, axis, times)
        elif step > 0 and np.array_equal(at, int(at[0]) + step * np.arange(len(at))):
            x = subsampled(b.slice_axis(x, axis, int(at[0]), None), axis, step, len(at))
        else:
            return None
    return x
