"""The names by which a description refers to operators and activations."""

from typing import Annotated

from offramp.ir import Node
from offramp.ir.activation import FORMULAS

# The operators that the simulator has integer layers for. A description may leave some out, but cannot add one.
SIMULATED_OPERATORS = (
    *("conv2d", "conv2d_transpose", "dense", "matmul", "max_pool2d", "avg_pool2d", "resize2d"),
    *("add", "sub", "mul", "div", "minimum", "maximum", "prelu", "activation", "softmax", "normalize"),
    *("argmax", "argmin"),
    *("concat", "slice", "pad", "reshape", "transpose", "broadcast"),
)
ACTIVATIONS = tuple(FORMULAS)

OperatorName = Annotated[str, SIMULATED_OPERATORS]
ActivationName = Annotated[str, ACTIVATIONS]
LayerName = Annotated[str, (*SIMULATED_OPERATORS, *ACTIVATIONS)]


def operator_name(node: Node) -> str:
    """The IR's name, except that each kind of reduction has its own, since chips take some kinds and not others."""
    if node.op == "arg_reduce":
        return f"arg{node.attrs['kind']}"
    return f"reduce_{node.attrs['kind']}" if node.op == "reduce" else node.op


def is_depthwise(node: Node) -> bool:
    return node.op in ("conv2d", "conv2d_transpose") and node.attrs["groups"] > 1 and node.inputs[1].shape[3] == 1
