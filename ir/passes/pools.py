"""Spells a mean or maximum over a whole map as a pool, which has tuned kernels and can be offloaded.

Before: maps are channels-last.
After: no float32 `reduce` takes the mean or maximum of exactly the rows and columns of a map.
"""

from offramp.ir.graph import Function, Node, Value
from offramp.ir.make import apply_all
from offramp.ir.passes.sweep import Uses, sweep
from offramp.ir.window import NO_PADS, Window

_POOLS = {"mean": ("avg_pool2d", NO_PADS), "max": ("max_pool2d", None)}


def make_global_pools(function: Function) -> Function:
    return sweep(function, _as_pool)


def _as_pool(node: Node, uses: Uses) -> Value | None:
    if node.op != "reduce" or node.attrs["kind"] not in _POOLS:
        return None
    (x,) = node.inputs
    if x.rank != 4 or x.dtype != "float32" or node.output.shape != (x.shape[0], 1, 1, x.shape[3]):
        return None
    op, counted_pads = _POOLS[node.attrs["kind"]]
    attrs = {"window": Window((x.shape[1], x.shape[2])), "counted_pads": counted_pads}
    return apply_all(op, [x], attrs, node.output.quant)[0]
