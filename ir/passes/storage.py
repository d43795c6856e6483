"""Lets operators read quantized values as they are stored.

After: a value is turned into floats, or into bare codes, only for a reader that needs exactly that: a result, control
flow, or arithmetic on the codes.
"""

from offramp.ir import builder as b
from offramp.ir.graph import Function, Node, Value
from offramp.ir.make import apply
from offramp.ir.passes.matching import unwrapping
from offramp.ir.passes.patterns import Uses, apply_patterns, merging
from offramp.ir.rewrite import clone

_PICKING = ("reshape", "transpose", "slice", "broadcast", "concat", "pad", "max_pool2d")


def keep_values_quantized(function: Function) -> Function:
    return apply_patterns(function, _merge_bitcasts, _pick_before_unwrapping, _read_codes)


def _merge_bitcasts(node: Node, uses: Uses) -> Value | None:
    if node.op != "bitcast" or not node.inputs[0].producer("bitcast"):
        return None
    return b.bitcast(node.inputs[0], node.output.quant or node.output.dtype)


def _pick_before_unwrapping(node: Node, uses: Uses) -> Value | None:
    if node.op not in _PICKING or node.output.quant:
        return None
    steps = [step for value in node.inputs if (step := unwrapping(value))]
    if len(steps) < len(node.inputs) or len({step.inputs[0].quant for step in steps}) > 1:
        return None
    attrs, quant = dict(node.attrs), steps[0].inputs[0].quant
    if node.op == "pad":
        if not quant or attrs["value"] != (quant.zero_point if steps[0].op == "bitcast" else 0):
            return None
        attrs["value"] = 0
    picked = apply(node.op, *(step.inputs[0] for step in steps), **attrs)
    with merging(*steps):
        return clone(steps[0], [picked])[0]


def _read_codes(node: Node, uses: Uses) -> Value | None:
    if node.op == "bitcast":
        return None
    steps = {value: step for value in node.inputs if (step := value.producer("convert")) and not value.quant}
    return clone(node, [steps[x].inputs[0] if x in steps else x for x in node.inputs])[0] if steps else None
