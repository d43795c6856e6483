"""Removes operators that do nothing, and spells a few others more cheaply.

After: no node returns its operand unchanged, a square is a product, a resize of one pixel is a broadcast, and no
elementwise operator reads a broadcast that it could do itself.
"""

import math

import numpy as np

from offramp.ir import builder as b
from offramp.ir.graph import Function, Node, Value
from offramp.ir.make import apply_all
from offramp.ir.ops import OPS
from offramp.ir.passes.matching import moving_producer, scalar_of, split_constant
from offramp.ir.passes.patterns import Uses, apply_patterns
from offramp.ir.rewrite import clone

_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1, "prelu": 1, "maximum": -math.inf, "minimum": math.inf}
_COMMUTATIVE = ("add", "mul", "maximum", "minimum")


def remove_identities(function: Function) -> Function:
    return apply_patterns(function, _skip, _square, _spread_pixel, _absorb_broadcast)


def _skip(node: Node, uses: Uses) -> Value | None:
    x = _unchanged_operand(node)
    if x is None or (x.shape, x.dtype) != (node.output.shape, node.output.dtype):
        return None
    return b.convert(x, node.output.quant)


def _unchanged_operand(node: Node) -> Value | None:
    """The operand whose values the node returns, provided that their shapes and dtypes agree."""
    x, attrs = node.inputs[0], node.attrs
    match node.op:
        case "reshape" | "broadcast" | "pad" | "cast" | "reduce":
            same = True
        case "convert" | "bitcast":
            same = x.type == node.output.type
        case "concat":
            same = len(node.inputs) == 1
        case "slice":
            same = all(step == 1 for step in attrs["steps"])
        case "max_pool2d" | "avg_pool2d":
            same = attrs["window"].taps == 1 and not attrs["window"].padded
        case "resize2d":
            same = (attrs["rows"], attrs["columns"]) == (tuple(range(x.shape[1])), tuple(range(x.shape[2])))
        case "activation":
            low, high = x.quant.decode(np.array(x.quant.limits)) if x.quant else (-math.inf, math.inf)
            clip = attrs["activation"]
            same = clip.kind == "clip" and clip.alpha <= low and high <= clip.beta
        case "where" if (flag := scalar_of(x)) is not None:
            return node.inputs[1 if flag else 2]
        case op if op in _NEUTRAL and "activation" not in attrs and (operands := split_constant(node)):
            same = (op in _COMMUTATIVE or operands[0] is x) and scalar_of(operands[1]) == _NEUTRAL[op]
            x = operands[0]
        case _:
            same = False
    return x if same else None


def _square(node: Node, uses: Uses) -> Value | None:
    if node.op != "pow" or scalar_of(node.inputs[1]) != 2 or node.inputs[0].shape != node.output.shape:
        return None
    return apply_all("mul", [node.inputs[0]] * 2, {}, node.output.quant)[0]


def _spread_pixel(node: Node, uses: Uses) -> Value | None:
    if node.op != "resize2d" or node.inputs[0].shape[1:3] != (1, 1):
        return None
    return apply_all("broadcast", node.inputs, {"shape": node.output.shape}, node.output.quant)[0]


def _absorb_broadcast(node: Node, uses: Uses) -> Value | None:
    if OPS[node.op].kind != "elementwise":
        return None
    for slot, value in enumerate(node.inputs):
        if broadcast := moving_producer(value, "broadcast"):
            operands = [*node.inputs[:slot], broadcast.inputs[0], *node.inputs[slot + 1 :]]
            if np.broadcast_shapes(*(operand.shape for operand in operands)) == node.output.shape:
                return clone(node, operands)[0]
    return None
