"""Operators that rearrange a tensor in a way that is fixed at compile time."""

import math
from collections.abc import Callable
from functools import partial

from offramp.frontends.onnx.registry import Integers, NodeInfo, choice, converts, integers
from offramp.ir import Value, constant
from offramp.ir import builder as b
from offramp.ir.compose import indexing
from offramp.ir.compose.arithmetic import along, iota
from offramp.ir.ops.elementwise import broadcast_shape

_TO_THE_END = (2**31 - 1, 2**63 - 1)

converts("Identity")(lambda x: x)
converts("Concat")(lambda *parts, axis: b.concat(parts, axis))
converts("Transpose")(lambda x, *, perm=None: b.transpose(x, range(x.rank)[::-1] if perm is None else perm))
converts("Tile")(lambda x, repeats: indexing.tile(x, integers(repeats, "repeats")))
converts("Expand")(lambda x, shape: b.broadcast(x, broadcast_shape(x.shape, tuple(integers(shape, "shape")))))


@converts("Reshape")
def reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    extents = integers(shape, "shape")
    return b.reshape(x, [extent if extent or allowzero else x.shape[axis] for axis, extent in enumerate(extents)])


@converts("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    at = axis if axis == x.rank else b.axis_of(x, axis)
    return b.reshape(x, (math.prod(x.shape[:at]), math.prod(x.shape[at:])))


@converts("Squeeze")
def squeeze(x: Value, axes: Integers | None = None) -> Value:
    listed = [] if axes is None else integers(axes, "axes")
    return b.squeeze(x, listed or [axis for axis, extent in enumerate(x.shape) if extent == 1])


@converts("Unsqueeze")
def unsqueeze(x: Value, axes: Integers) -> Value:
    listed, shape = integers(axes, "axes"), list(x.shape)
    for axis in sorted(b.axis_of(x, axis, extra=len(listed)) for axis in listed):
        shape.insert(axis, 1)
    return b.reshape(x, shape)


@converts("Split")
def split(
    x: Value, split: Integers | None = None, *, node: NodeInfo, axis: int = 0, num_outputs: int | None = None
) -> list[Value]:
    if split is not None and (sizes := integers(split, "split")):
        return indexing.split(x, sizes, axis)
    if num_outputs not in (None, node.outputs):
        raise ValueError(f"num_outputs is {num_outputs}, but it has {node.outputs} outputs")
    size = -(-x.shape[b.axis_of(x, axis)] // node.outputs)
    return [b.slice_axis(x, axis, part * size, (part + 1) * size) for part in range(node.outputs)]


@converts("Slice", note="with live bounds, the result is bounded unless its size is known")
def strided_slice(
    x: Value, starts: Integers, ends: Integers, axes: Integers | None = None, steps: Integers | None = None
) -> Value:
    firsts, lasts = integers(starts, "starts"), integers(ends, "ends")
    listed = range(len(firsts)) if axes is None else integers(axes, "axes")
    strides = [1] * len(firsts) if steps is None else integers(steps, "steps")
    slices = [slice(None)] * x.rank
    for axis, start, end, step in zip(listed, firsts, lasts, strides, strict=True):
        at = b.axis_of(x, axis)
        slices[at] = slice(max(start, -x.shape[at]), None if end in _TO_THE_END else end, step)
    return b.strided_slice(x, slices)


@converts("Pad", note="constant counts, or ones made from bounded lengths")
def pad(
    x: Value,
    pads: Integers,
    fill: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
    value: float = 0.0,
) -> Value:
    counts, pairs = integers(pads, "pads"), [(0, 0)] * x.rank
    listed = range(x.rank) if axes is None else integers(axes, "axes")
    if len(counts) != 2 * len(listed):
        raise ValueError(f"{len(counts)} pads do not fit {len(listed)} axes")
    for position, axis in enumerate(listed):
        pairs[b.axis_of(x, axis)] = (counts[position], counts[position + len(listed)])
    return indexing.pad(x, pairs, mode, fill if fill is not None and fill.size else constant(value))


def _in_blocks(move: Callable[[Value, int, bool], Value], x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    return b.move_axis(move(b.move_axis(x, 1, 3), blocksize, choice("mode", mode, "DCR", "CRD") == "CRD"), 3, 1)


converts("DepthToSpace")(partial(_in_blocks, indexing.depth_to_space))
converts("SpaceToDepth")(partial(_in_blocks, indexing.space_to_depth))


@converts("Trilu")
def trilu(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    diagonal = along(iota(x.shape[-1]), 1, 2) - along(iota(x.shape[-2]), 0, 2)
    offset = 0 if k is None else b.reshape(k, ())
    return b.where(diagonal >= offset if upper else diagonal <= offset, x, 0)
