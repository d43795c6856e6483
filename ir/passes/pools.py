"""Spells a mean or maximum over a whole map as a pool, which has tuned kernels and can be offloaded.

Before: maps are channels-last.
After: no float32 `reduce` takes the mean or maximum of exactly the rows and columns of a map, flattened or not.
"""

from offramp.ir import builder as b
from offramp.ir.graph import Function, Node, Value
from offramp.ir.make import apply_all
from offramp.ir.passes.patterns import Uses, apply_patterns
from offramp.ir.passes.views import View, trace
from offramp.ir.window import NO_PADS, Window

_POOLS = {"mean": ("avg_pool2d", NO_PADS), "max": ("max_pool2d", None)}


def make_global_pools(function: Function) -> Function:
    return apply_patterns(function, _as_pool)


def _as_pool(node: Node, uses: Uses) -> Value | None:
    if node.op != "reduce" or node.attrs["kind"] not in _POOLS:
        return None
    source, view, _ = trace(node.inputs[0])
    x = source if view.in_order and source.rank == 4 else node.inputs[0]
    if x.rank != 4 or x.dtype != "float32":
        return None
    _, height, width, channels = x.shape
    # The same elements are combined if the reduced axes walk the same memory as the rows and columns do.
    reduced = View.of(node.inputs[0].shape).transposed(node.attrs["axes"])
    if reduced.runs != [(height * width, channels)]:
        return None
    op, counted_pads = _POOLS[node.attrs["kind"]]
    attrs = {"window": Window((height, width)), "counted_pads": counted_pads, "rounding": node.attrs.get("rounding")}
    return b.reshape(apply_all(op, [x], attrs, node.output.quant)[0], node.output.shape)
