"""The names by which a description refers to operators and activations."""

from typing import Annotated

from offramp.ir import Node, Value
from offramp.ir.activation import FORMULAS
from offramp.ir.traits import FUNCTIONS, INDEXED
from offramp.targets.soc.schema import one_of

# The operators that the simulator has integer layers for. A description may leave some out, but cannot add one.
SIMULATED_OPERATORS = (
    *("conv2d", "conv2d_transpose", "dense", "matmul", "max_pool2d", "avg_pool2d", "resize2d"),
    *("add", "sub", "mul", "div", "minimum", "maximum", "prelu", "activation", "softmax", "normalize"),
    *FUNCTIONS,
    *("reduce_sum", "reduce_mean", "reduce_min", "reduce_max", "argmax", "argmin", "top_k"),
    *("masked_softmax", "grid_sample", *INDEXED),
    *("concat", "slice", "pad", "reshape", "transpose", "broadcast"),
)
ACTIVATIONS = tuple(FORMULAS)

OperatorName = Annotated[str, one_of(*SIMULATED_OPERATORS)]
ActivationName = Annotated[str, one_of(*ACTIVATIONS)]
LayerName = Annotated[str, one_of(*SIMULATED_OPERATORS, *ACTIVATIONS)]


def operator_name(node: Node) -> str:
    """The IR's name, except that each kind of reduction has its own, and that the nodes of a TopK share one."""
    if node.op == "argsort" or (node.op == "gather_elements" and _ranks(node.inputs[1], node.inputs[0])):
        return "top_k"
    if node.op == "arg_reduce":
        return f"arg{node.attrs['kind']}"
    return f"reduce_{node.attrs['kind']}" if node.op == "reduce" else node.op


def _ranks(indices: Value, x: Value) -> bool:
    """Whether the indices are the first ones in a sorted order of `x`."""
    sort = behind_views(indices).producer("argsort")
    return sort is not None and behind_views(sort.inputs[0]) is behind_views(x)


def behind_views(value: Value) -> Value:
    """The tensor of which this one is a reshape, transpose or slice."""
    while view := value.producer("reshape", "transpose", "slice"):
        value = view.inputs[0]
    return value


def is_depthwise(node: Node) -> bool:
    return node.op in ("conv2d", "conv2d_transpose") and node.attrs["groups"] > 1 and node.inputs[1].shape[3] == 1
