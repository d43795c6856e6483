"""A node of the graph as a tensor expression, from what its operands store to what it stores."""

import functools
from collections.abc import Sequence

import numpy as np

from offramp.ir.graph import Node
from offramp.ir.ops import OPS
from offramp.ir.te.algebra import bitcast
from offramp.ir.te.primitives import RULES, activate, elementwise
from offramp.ir.te.storage import decode, encode
from offramp.ir.te.tensor import Tensor, View, mapped, reshaped
from offramp.ir.types import FLOATS

_REMARKS = ("rounding", "expanded", "failure")  # attributes that leave the real result as it is


def moves_codes(node: Node) -> bool:
    """Whether the node only picks among stored elements, which then need no decoding."""
    picks = OPS[node.op].keeps_quant and node.op != "resize2d"
    stored_alike = all(value.quant == node.output.quant for value in node.inputs if value.dtype in FLOATS)
    return picks and stored_alike


def is_alias(node: Node) -> bool:
    """Whether the result has the very bytes of the operand."""
    return node.op == "bitcast" or (node.op == "reshape" and moves_codes(node))


def _precision(node: Node) -> str:
    """The evaluator's, except that float16 is computed as float32 and rounded once."""
    quant = node.output.quant
    wide = quant and quant.bits > 16 and any(value.quant for value in node.inputs)
    return "float64" if wide or any(value.dtype == "float64" for value in node.inputs) else "float32"


def express(node: Node, operands: Sequence[Tensor]) -> Tensor:
    type, attrs = node.output.type, {name: attr for name, attr in node.attrs.items() if name not in _REMARKS}
    if node.op == "bitcast":
        return mapped(operands[0], type.storage, lambda element: bitcast(element, type.storage))
    if is_alias(node):
        return reshaped(operands[0], type.shape)
    rule = RULES.get(node.op) or functools.partial(elementwise, node.op)
    if moves_codes(node):
        if node.op == "pad" and type.quant:
            attrs["value"] = type.quant.encode(np.array(attrs["value"], np.float32)).item()
        return View(type.shape, type.storage, rule(*operands, **attrs))
    precision = _precision(node)
    operands = [
        decode(operand, value, precision) if value.dtype in FLOATS else operand
        for operand, value in zip(operands, node.inputs, strict=True)
    ]
    activation = attrs.pop("activation", None)
    element = rule(*operands, **attrs)
    return View(type.shape, type.storage, lambda *at: encode(activate(element(*at), activation), type))
