"""Constraints on the axes along which a softmax, norm or reduction works."""

import math

from offramp.ir import Node, Value
from offramp.ir.ops import OPS
from offramp.partitioner.allowlist.constraint import LISTED, by, constraint, words
from offramp.targets.soc import Limits
from offramp.targets.soc.operators import operator_name

Order = tuple[int, ...]  # a tensor's axes, in the order that a channels-first model has them

_ON_MAPS = ("conv2d", "conv2d_transpose", "max_pool2d", "avg_pool2d", "resize2d")
_CHANNELS_FIRST = (0, 3, 1, 2)


def working_axes(node: Node) -> tuple[int, ...]:
    axes: tuple[int, ...] = node.attrs.get("axes") or (node.attrs["axis"],)
    return axes


@constraint("reduce_sum", "reduce_mean", "reduce_min", "reduce_max", remedy="reduce neighbouring axes")
def adjacent_axes(node: Node, limits: Limits) -> str | None:
    """Its axes are neighbours."""
    axes = working_axes(node)
    return None if max(axes) - min(axes) < len(axes) else f"it reduces the axes {words(axes)}, which are apart"


@constraint("softmax", "masked_softmax", "normalize", remedy="move that axis to the end")
def innermost_axis(node: Node, limits: Limits) -> str | None:
    """It runs along the innermost axes. An instance norm may run over H and W."""
    is_instance_norm = (working_axes(node), node.output.rank) == ((1, 2), 4)
    return None if is_instance_norm else _not_innermost(node)


@constraint(LISTED, key="innermost_axis", remedy="move that axis to the end")
def last_axis(node: Node, limits: Limits) -> str | None:
    """It runs along the innermost axis."""
    return _not_innermost(node)


@constraint(LISTED, key="axes", remedy="transpose the tensor, so that the layer works along another axis")
def axis(node: Node, limits: Limits) -> str | None:
    """In a channels-first model, it runs along: {axes}."""
    if node.op == "gather_elements" and operator_name(node) == "top_k":  # the sort before it is what is judged
        return None
    allowed = (limits.axes or {})[operator_name(node)]
    orders = [order for order in (_source_order(node.output), _map_order(node.inputs[0])) if order]
    names = [_axis_names(working_axes(node), order) for order in orders or [tuple(range(node.output.rank))]]
    if any(name in allowed for name in names):
        return None
    return f"it runs along {names[0]}, and the accelerator's {operator_name(node)} only along {' or '.join(allowed)}"


@constraint(LISTED, key="axis_length", remedy="work along a shorter axis")
def axis_length(node: Node, limits: Limits) -> str | None:
    """It runs along at most this many elements: {axis_length}. One map's rows and columns count separately."""
    x, axes, most = node.inputs[0], working_axes(node), (limits.axis_length or {})[operator_name(node)]
    length = math.prod(x.shape[index] for index in axes)
    if (x.rank, x.shape[0], axes) == (4, 1, (1, 2)) and length <= (limits.global_pool_cells or length):
        length = max(x.shape[1:3])
    return f"it runs along {length} elements; the limit is {most}" if length > most else None


@constraint("softmax", key="softmax_rows", remedy="take the softmax of a smaller map")
def softmax_rows(node: Node, limits: Limits) -> str | None:
    """It has at most {softmax_rows} rows."""
    rows = node.output.size // node.output.shape[node.attrs["axis"]]
    return f"it has {rows} rows; the limit is {limits.softmax_rows}" if rows > (limits.softmax_rows or rows) else None


def _not_innermost(node: Node) -> str | None:
    x, axes = node.inputs[0], working_axes(node)
    if axes == tuple(range(x.rank - len(axes), x.rank)):
        return None
    return f"it runs along axis {words(axes)} of {by(x.shape)}, which is not the innermost"


def _axis_names(axes: tuple[int, ...], order: Order) -> str:
    """Such as "HW". The last three axes are C, H and W, and any before them N."""
    letters = ("N" * len(order) + "CHW")[-len(order) :]
    return "".join(letter for index, letter in zip(order, letters, strict=True) if index in axes)


def _source_order(value: Value) -> Order | None:
    """The order that the source model has the axes in, if the value is a tensor of that model, transposed."""
    label = value.label
    return label.axes if label and tuple(value.shape[index] for index in label.axes) == label.shape else None


def _map_order(value: Value) -> Order | None:
    """The order, if the value comes from a convolution or pool. A channels-last model's own order does not tell."""
    stored: Order = (0, 1, 2, 3)  # where each of its axes is in the tensor that the walk has reached
    while value.rank == 4 and (node := value.node):
        if node.op in _ON_MAPS:
            return tuple(map(stored.index, _CHANNELS_FIRST))
        if node.op == "transpose":
            stored = tuple(node.attrs["axes"][index] for index in stored)
        elif node.op != "concat" and OPS[node.op].kind not in ("elementwise", "reduction"):
            break
        value = max(node.inputs, key=lambda operand: (not operand.is_constant, operand.size))
    return None
