"""Rewrites of a softmax, norm or reduction that works along an axis which the accelerator does not take."""

import math

import numpy as np

from offramp.ir import Node, Value
from offramp.ir import builder as b
from offramp.ir.rewrite import clone
from offramp.partitioner.allowlist.axes import working_axes
from offramp.partitioner.legalize.movement import pieces
from offramp.targets.layers.definitions import split_at
from offramp.targets.soc import Limits
from offramp.targets.soc.operators import operator_name


def move_axes_last(node: Node, limits: Limits) -> Value | None:
    """The layer runs between two transposes."""
    if len(node.inputs) > 1:
        return None
    (x,), axes = node.inputs, working_axes(node)
    order = [*(axis for axis in range(x.rank) if axis not in axes), *axes]
    moved = _along(node, b.transpose(x, order), tuple(range(x.rank - len(axes), x.rank)))
    return b.transpose(moved, np.argsort(order).tolist())


def view_along_allowed_axis(node: Node, limits: Limits) -> Value | None:
    """The layer runs on a reshape of its input, in which its axes have become the W, H or C that it may work along."""
    if len(node.inputs) > 1:
        return None
    (x,), axes = node.inputs, working_axes(node)
    first, last = min(axes), max(axes)
    outer, length, inner = split_at(x.type, first, last)
    allowed = (limits.axes or {})[operator_name(node)]
    if last - first >= len(axes) or (allowed == ("W",) and inner > 1):
        return move_axes_last(node, limits)
    views = {"W": ((outer, length), 1), "H": ((1, outer, length, inner), 2), "C": ((outer, length, inner, 1), 1)}
    for name, (shape, axis) in views.items():
        if name in allowed and math.prod(shape) == x.size:
            return b.reshape(_along(node, b.reshape(x, shape), (axis,)), node.output.shape)
    return None


def softmax_in_pieces(node: Node, limits: Limits) -> Value:
    """Each piece has as many rows as the limit allows."""
    assert limits.softmax_rows
    rows = b.reshape(node.inputs[0], (-1, node.output.shape[-1]))
    parts = [_along(node, part, (1,)) for part in pieces(rows, 0, limits.softmax_rows)]
    return b.reshape(b.concat(parts, 0), node.output.shape)


def _along(node: Node, x: Value, axes: tuple[int, ...]) -> Value:
    return (clone(node, [x], axes=axes) if "axes" in node.attrs else clone(node, [x], axis=axes[0]))[0]
