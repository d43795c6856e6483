"""Chooses the order of axes for operators that work in any, so that the transposes around them cancel.

Such operators form regions. Each region in turn takes the order that leaves the least to transpose on its border.

Before: chains of reshapes and transposes are merged.
After: a region that changed is wrapped in transposes, which `merge_rearrangements` cancels against their neighbours.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import networkx as nx

from offramp.ir import builder as b
from offramp.ir.graph import Function, Node, Value
from offramp.ir.ops import OPS
from offramp.ir.passes.matching import keeps_storage, unwrapping
from offramp.ir.passes.views import REARRANGING, Order, View, inverse, permuted, trace
from offramp.ir.rewrite import clone, rewrite
from offramp.ir.traits import SOFTMAXES
from offramp.ir.types import Shape

_PER_AXIS = ("starts", "steps", "shape", "pads")
_ANY_ORDER = ("broadcast", "concat", "pad", "slice")
_ON_MAPS = ("conv2d", "conv2d_transpose", "max_pool2d", "avg_pool2d", "resize2d", "grid_sample")

# What a transpose costs per element. It costs most next to a layer, where it blocks fusion. It costs a little less
# after a region than before it, so that each round moves it towards the outputs, until it cancels against another.
_BESIDE_LAYER, _BEFORE, _AFTER = 40, 5, 4


@dataclass(frozen=True)
class _Border:
    """A region's tensor of `shape` is `far.reshape(split).transpose(order)`, reshaped, for a tensor `far` outside."""

    shape: Shape
    far_shape: Shape
    far_region: Node | None
    split: Shape
    order: Order
    weight: int

    def stored(self, orders: dict[Node, Order]) -> tuple[Shape, View | None]:
        """The far tensor's shape in memory, and the region's tensor as a view of that memory."""
        held = self.far_region and orders.get(self.far_region)
        held = held or tuple(range(len(self.far_shape)))
        shape = permuted(self.far_shape, held)
        view = View.of(shape).transposed(inverse(held)).reshaped(self.split)
        return shape, view and view.transposed(self.order).reshaped(self.shape)


def choose_layouts(function: Function) -> Function:
    regions = _find_regions(function)
    borders: dict[Node, dict[Any, _Border]] = defaultdict(dict)
    for region, key, border in _find_borders(function, regions):
        borders[region][key] = border
    orders: dict[Node, Order] = {}
    for region in dict.fromkeys(regions.values()):
        if order := _better_order(region, list(borders[region].values()), orders):
            orders[region] = order

    def rule(node: Node, inputs: tuple[Value, ...]) -> Value | None:
        order = orders.get(regions[node]) if node in regions else None
        return _reordered(node, inputs, order) if order else None

    return rewrite(function, rule) if orders else function


def _is_flexible(node: Node) -> bool:
    flexible = OPS[node.op].kind in ("elementwise", "reduction") or node.op in _ANY_ORDER
    return flexible and node.output.rank > 1 and all(x.size for x in node.inputs) and not unwrapping(node.output)


def _needs_last_axis(node: Node) -> bool:
    """These are fast, and can be offloaded, along the innermost axis. One that works there must stay there."""
    axes = node.attrs.get("axes", (node.attrs.get("axis"),))
    return node.op in (*SOFTMAXES, "normalize", "rms_normalize", "arg_reduce") and axes == (node.output.rank - 1,)


def _find_regions(function: Function) -> dict[Node, Node]:
    """Each flexible node's region, named by its first node. One that needs its last axis is a region of its own."""
    flexible = [node for node in function.nodes if _is_flexible(node)]
    regions = nx.utils.UnionFind(flexible)
    joinable = {node for node in flexible if not _needs_last_axis(node)}
    for node in joinable:
        regions.union(node, *(x.node for x in node.inputs if x.node in joinable and x.rank == node.output.rank))
    names: dict[Node, Node] = {}
    return {node: names.setdefault(regions[node], node) for node in flexible}


def _reads(function: Function) -> Iterator[tuple[Value, Node | None]]:
    """Each live value with each node that needs it for more than rearranging, or with None if it is a result."""
    for node in function.nodes:
        if node.op not in REARRANGING or not keeps_storage(node):
            yield from ((value, node) for value in node.inputs if not value.is_constant)
    yield from ((value, None) for value in function.results)


def _find_borders(function: Function, regions: dict[Node, Node]) -> Iterator[tuple[Node, Any, _Border]]:
    """Regions and their borders. Borders with one key share one transpose."""
    for value, reader in _reads(function):
        if value.size <= 1:
            continue
        source, view, _ = trace(value)
        writer = source.node
        before, after = (regions.get(node) if node else None for node in (writer, reader))
        if before is after:
            continue
        split, order = view.factored()
        shape = _with_rank(value.shape, after.output.rank) if after else value.shape
        if after:
            weight = _BESIDE_LAYER if writer and writer.op in _ON_MAPS else _BEFORE
            yield after, value, _Border(shape, source.shape, before, split, order, weight)
        if before:
            weight = _BESIDE_LAYER if reader and reader.op in _ON_MAPS else _AFTER
            back = _Border(source.shape, shape, after, permuted(split, order), inverse(order), weight)
            yield before, (value, after, weight), back


def _better_order(region: Node, borders: list[_Border], orders: dict[Node, Order]) -> Order | None:
    views = [(border.weight, shape, view) for border in borders for shape, view in [border.stored(orders)] if view]

    def cost(order: Order) -> tuple[int, int]:
        """Elements transposed, then reshapes."""
        moved = reshapes = 0
        for weight, shape, view in views:
            wanted = view.transposed(order)
            moved += 0 if wanted.in_order else weight * math.prod(shape)
            reshapes += weight * (wanted.in_order and wanted.shape != shape)
        return moved, reshapes

    present = tuple(range(region.output.rank))
    candidates = dict.fromkeys([present, *(view.memory_order(shape) for _, shape, view in views)])
    allowed = [order for order in candidates if order[-1] == present[-1] or not _needs_last_axis(region)]
    best = min(allowed, key=cost) if len(allowed) > 1 else present
    return None if best == present else best


def _with_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def _reordered(node: Node, inputs: tuple[Value, ...], order: Order) -> Value:
    place = inverse(order)
    changes: dict[str, Any] = {name: permuted(node.attrs[name], order) for name in _PER_AXIS if name in node.attrs}
    if "axis" in node.attrs:
        changes["axis"] = place[node.attrs["axis"]]
    if "axes" in node.attrs:
        changes["axes"] = tuple(sorted(place[axis] for axis in node.attrs["axes"]))
    operands = [x if x.size == 1 else b.transpose(b.reshape(x, _with_rank(x.shape, len(order))), order) for x in inputs]
    return b.transpose(clone(node, operands, **changes)[0], place)
