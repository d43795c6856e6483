"""What the exporters for accelerators share, in telling their tools which nodes to take."""

from offramp.ir import Node
from offramp.ir.traits import computes

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"


def stays_float(node: Node) -> bool:
    """Whether a node of a quantized subgraph only prepares its float input, or joins its float results."""
    is_float = node.output.dtype == "float32" and not node.output.quant
    return is_float and not (computes(node) and any(value.quant for value in node.inputs))
