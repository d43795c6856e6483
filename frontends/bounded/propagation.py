"""Carries bounds through the IR's primitives, so that a converter needs no second form for padded operands.

A converter runs as if the padding were data. Each node that it made is then built again by its rule here, which masks
what it must and says which axis of the result is padded. A node that would mix padding into valid elements is refused.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from offramp.errors import GraphError
from offramp.frontends.bounded.extents import Extent
from offramp.frontends.bounded.table import Bound, Bounds, broadcast_length, refusal, same_length, valid
from offramp.ir import Node, Value
from offramp.ir import builder as b
from offramp.ir.compose.arithmetic import iota
from offramp.ir.graph import nodes_behind
from offramp.ir.ops import OPS
from offramp.ir.refusals import Unsupported
from offramp.ir.rewrite import clone, replay
from offramp.ir.types import FLOATS

Operands = tuple[Value, ...]
Rule = Callable[[Bounds, Node, Operands], Value]
_RULES: dict[str, Rule] = {}


def follow(bounds: Bounds, convert: Callable[[], Sequence[Any]], operands: Sequence[Any] = ()) -> list[Any]:
    """The results of a converter, with bounds carried through the nodes that it made since it last settled them."""
    bounds.settle()
    start = bounds.settled
    try:
        results = list(convert())
    except GraphError as error:  # the valid lengths may fit where the bounds do not
        bounds.require_fixed(operands, f"{error}, with")
        raise
    if not bounds:
        return results
    values = [value for item in results for value in _values_in(item)]
    nodes = nodes_behind(values, bounds.settled)
    if not any(map(bounds.get, [*values, *(value for node in nodes for value in node.inputs)])):
        if bounds.settled == start:
            bounds.require_fixed(operands, "it takes only the shape of")
        return results

    stand_ins = _stand_ins(bounds, nodes, operands)

    def rule(node: Node, inputs: Operands) -> Value | None:
        if not any(map(bounds.get, inputs)):
            return None
        is_stand_in = [old in stand_ins and not bounds.get(x) for old, x in zip(node.inputs, inputs, strict=True)]
        if any(is_stand_in) and _pairs_with_padding(bounds, node, inputs):
            raise _mixes()
        if OPS[node.op].kind == "elementwise" or node.op == "matmul":
            inputs = _broadcast_together(bounds, node, inputs, is_stand_in)
        general = _elementwise if OPS[node.op].kind == "elementwise" else _refuse
        return _RULES.get(node.op, general)(bounds, node, inputs)

    new = replay(nodes, {}, rule)
    if any(value in new and value in stand_ins and not bounds.get(new[value]) for value in values):
        bounds.require_fixed(operands, "its shape follows that of")
    bounds.settle()

    def rebuilt(item: Any) -> Any:
        if isinstance(item, tuple):
            return type(item)(map(rebuilt, item))
        return new.get(item, item) if isinstance(item, Value) else item

    return list(map(rebuilt, results))


def _stand_ins(bounds: Bounds, nodes: Sequence[Node], operands: Sequence[Any]) -> set[Value]:
    """What a converter made to fit an operand's shape, such as a table of positions. Its extents may count padding."""
    # A constant operand may be as long as the padded axis. What was folded from it then cannot be told from a stand-in.
    rooms = {x.shape[bound.axis] for x in operands if (bound := bounds.get(x))}
    stated = any(isinstance(x, Value) and x.is_constant and rooms & set(x.shape) for x in operands)
    found = {x for node in nodes for x in node.inputs if x.is_constant and x.size > 1 and not (stated or x in operands)}
    for node in nodes:
        shaping = node.inputs[1:] if node.op in ("gather", "gather_elements") else node.inputs
        follows = OPS[node.op].kind in ("elementwise", "movement") and not found.isdisjoint(shaping)
        if follows or node.op == "broadcast":
            found.update(node.outputs)
    return found


def _pairs_with_padding(bounds: Bounds, node: Node, inputs: Operands) -> bool:
    """Whether the other operand decides which elements of the padded axis are read, or how they are weighed."""
    first, second = (_aligned(bounds, x, 0) for x in (inputs[0], inputs[-1]))
    if node.op == "matmul":
        return (first is not None and first.axis == -1) or (second is not None and second.axis == -2)
    along = first is not None and first.axis + inputs[0].rank == node.attrs.get("axis")
    return (node.op == "gather" and along) or (node.op == "gather_elements" and first is not None)


def _values_in(item: Any) -> list[Value]:
    return [value for value in (item if isinstance(item, tuple) else (item,)) if isinstance(value, Value)]


def _rule(*ops: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def _mixes() -> Unsupported:
    return refusal("it works along an axis")


def _refuse(bounds: Bounds, node: Node, inputs: Operands) -> Value:
    raise refusal("it cannot take a tensor")


def _bound(bounds: Bounds, x: Value) -> Bound:
    bound = bounds.get(x)
    assert bound is not None
    return bound


def _rebuilt(bounds: Bounds, node: Node, inputs: Sequence[Value], *found: Bound | None) -> Value:
    """`found` is where each operand's padding ends up."""
    padded = [bound for bound in found if bound]
    if len({bound.axis for bound in padded}) > 1:
        raise refusal("its result has two axes")
    (result,) = clone(node, inputs)
    return (
        bounds.record(result, Bound(padded[0].axis, same_length(bound.length for bound in padded)))
        if padded
        else result
    )


def _aligned(bounds: Bounds, x: Value, rank: int) -> Bound | None:
    """Where broadcasting to `rank` puts the padded axis."""
    bound = bounds.get(x)
    return bound and Bound(bound.axis + rank - x.rank, bound.length)


def _broadcast_together(bounds: Bounds, node: Node, inputs: Operands, is_stand_in: Sequence[bool]) -> Operands:
    """A padded axis whose length turns out to be 1 broadcasts, as any axis of 1 does."""
    rank = node.output.rank
    axes = {bound.axis for x in inputs if (bound := _aligned(bounds, x, rank))}
    if len(axes) > 1 or (node.op == "matmul" and min(axes) >= rank - 2):
        return inputs
    axis = min(axes) - rank
    lengths = {
        x: bounds.shape(x)[axis] for x, skip in zip(inputs, is_stand_in, strict=True) if x.rank >= -axis and not skip
    }
    common = broadcast_length(lengths.values())
    return tuple(
        bounds.sized(bounds.stretched(x, x.rank + axis, lengths[x], common), x.rank + axis, common)
        if bounds.get(x) and lengths[x] != common
        else x
        for x in inputs
    )


@_rule("broadcast")
def _elementwise(bounds: Bounds, node: Node, inputs: Operands) -> Value:
    return _rebuilt(bounds, node, inputs, *(_aligned(bounds, x, node.output.rank) for x in inputs))


@_rule("transpose")
def _transpose(bounds: Bounds, node: Node, inputs: Operands) -> Value:
    axis, length = _bound(bounds, inputs[0])
    return _rebuilt(bounds, node, inputs, Bound(node.attrs["axes"].index(axis), length))


@_rule("reshape")
def _reshape(bounds: Bounds, node: Node, inputs: Operands) -> Value:
    """The padded axis may take in those after it, since its padding then still lies at the end."""
    (axis, length), old, new = _bound(bounds, inputs[0]), inputs[0].shape, node.output.shape
    for at, extent in enumerate(new):
        if math.prod(new[:at]) == math.prod(old[:axis]) and extent % old[axis] == 0:
            return _rebuilt(bounds, node, inputs, Bound(at, length * (extent // old[axis])))
    raise _mixes()


@_rule("slice", "pad", "normalize", "dense", "conv2d", "conv2d_transpose", "max_pool2d", "avg_pool2d", "resize2d")
def _across(bounds: Bounds, node: Node, inputs: Operands) -> Value:
    """These must leave the padded axis alone."""
    bounds.require_fixed(inputs[1:], "its weights are")
    (x, *_), attrs, bound = inputs, node.attrs, _bound(bounds, inputs[0])
    match node.op:
        case "slice" | "pad":
            alone = node.output.shape[bound.axis] == x.shape[bound.axis] and attrs.get("steps", x.shape)[bound.axis] > 0
        case "normalize":
            alone = bound.axis not in attrs["axes"]
        case "dense":
            alone = bound.axis < x.rank - 1
        case _:
            alone = bound.axis == 0
    if not alone:
        raise _mixes()
    return _rebuilt(bounds, node, inputs, bound)


@_rule("matmul")
def _matmul(bounds: Bounds, node: Node, inputs: Operands) -> Value:
    rank, operands, found = node.output.rank, [], []
    for x, summed in zip(inputs, (rank - 1, rank - 2), strict=True):
        bound = _aligned(bounds, x, rank)
        is_summed = bound is not None and bound.axis == summed
        operands.append(bounds.masked(x, 0) if is_summed else x)
        found.append(None if is_summed else bound)
    return _rebuilt(bounds, node, operands, *found)


def neutral(kind: str, dtype: str) -> Any:
    """The padding that changes no reduction of that kind."""
    if kind not in ("min", "max"):
        return int(kind == "prod")
    if dtype in FLOATS:
        return math.inf if kind == "min" else -math.inf
    return kind == "min" if dtype == "bool" else getattr(np.iinfo(dtype), "max" if kind == "min" else "min")


@_rule("reduce", "arg_reduce")
def _reduce(bounds: Bounds, node: Node, inputs: Operands) -> Value:
    (x,), kind, bound = inputs, node.attrs["kind"], _bound(bounds, inputs[0])
    axes = node.attrs["axes"] if node.op == "reduce" else (node.attrs["axis"],)
    if bound.axis not in axes:
        return _rebuilt(bounds, node, inputs, bound)
    result = _rebuilt(bounds, node, [bounds.masked(x, neutral(kind, x.dtype))])
    return (
        result * (x.shape[bound.axis] / b.cast(bound.length.at_least(1).value, x.dtype)) if kind == "mean" else result
    )


@_rule("softmax", "argsort", "cumulate")
def _along(bounds: Bounds, node: Node, inputs: Operands) -> Value:
    """A sort is stable, so padding that ties with an element stays behind it."""
    (x,), bound = inputs, _bound(bounds, inputs[0])
    if bound.axis == node.attrs["axis"] and node.op != "cumulate":
        x = bounds.masked(x, neutral("max" if node.attrs.get("descending", True) else "min", x.dtype))
    return _rebuilt(bounds, node, [x], bound)


@_rule("concat")
def _concat(bounds: Bounds, node: Node, inputs: Operands) -> Value:
    """Along the padded axis, each part moves up against the valid end of the one before."""
    axis, found = node.attrs["axis"], [bounds.get(x) for x in inputs]
    if not any(bound and bound.axis == axis for bound in found):
        return _rebuilt(bounds, node, inputs, *found)
    if any(bound and bound.axis != axis for bound in found):
        raise refusal("its result has two axes")
    joined, total = _rebuilt(bounds, node, inputs), Extent(0)
    positions = sources = iota(joined.shape[axis])
    for x in inputs:
        total += (length := bounds.shape(x)[axis])
        sources = sources + b.where(positions >= total.value, x.shape[axis] - length.value, 0)
    return bounds.sized(b.gather(joined, b.minimum(sources, positions.size - 1), axis), axis, total)


def _resolved(bounds: Bounds, indices: Value, length: Extent, room: int, spare: int = 0) -> Value:
    """Indices into `length` valid elements, from the start. One past them still fails the run; padding is `spare`."""
    at = b.cast(bounds.plain(indices), "int64")
    if not length.is_fixed or spare:
        at = b.where(at < 0, at + length.value, at)
        at = b.where((at < 0) | (at >= length.value), room, at)
    return b.where(valid(indices, bound), at, spare) if (bound := bounds.get(indices)) else at


@_rule("gather", "gather_elements")
def _gather(bounds: Bounds, node: Node, inputs: Operands) -> Value:
    (x, indices), axis = inputs, node.attrs["axis"]
    kept, picked = bounds.get(x), bounds.get(indices)
    if kept and kept.axis == axis:
        kept = None
    if node.op == "gather":
        kept = kept and Bound(kept.axis + (indices.rank - 1 if kept.axis > axis else 0), kept.length)
        picked = picked and Bound(picked.axis + axis, picked.length)
    else:  # the result has the shape of the indices
        kept = None
    return _rebuilt(bounds, node, [x, _resolved(bounds, indices, bounds.shape(x)[axis], x.shape[axis])], kept, picked)


@_rule("scatter")
def _scatter(bounds: Bounds, node: Node, inputs: Operands) -> Value:
    """Updates that are padding go to a spare row."""
    (x, indices, updates), rows = inputs, inputs[0].shape[0]
    at = _resolved(bounds, indices, bounds.shape(x)[0], rows + 1, spare=rows)
    roomy = b.pad(x, [(0, int(axis == 0)) for axis in range(x.rank)])
    result = b.slice_axis(b.scatter(roomy, at, updates, node.attrs["reduction"]), 0, 0, rows)
    return bounds.record(result, bound) if (bound := bounds.get(x)) else result
