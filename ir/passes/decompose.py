"""Spells the element-wise gathers and scatters, grid sampling and RMSNorm in simpler primitives.

`simplify` does not run this. It serves an export to a format that lacks them.
"""

from offramp.ir import builder as b
from offramp.ir.compose import indexing, sampling
from offramp.ir.graph import Function, Node, Value
from offramp.ir.rewrite import map_bodies, rewrite


def decompose_indexing(function: Function) -> Function:
    return rewrite(map_bodies(function, decompose_indexing), _decomposed)


def _decomposed(node: Node, inputs: tuple[Value, ...]) -> Value | None:
    match node.op:
        case "gather_elements":
            x, indices = inputs
            result = b.gather(b.reshape(x, (x.size,)), indexing.element_index(x, indices, node.attrs["axis"]))
        case "scatter_elements":
            x, indices, updates = inputs
            result = indexing.scatter_flat(x, indices, updates, **node.attrs)
        case "grid_sample":
            x, grid = inputs
            result = sampling.grid_sample(x, grid, "linear", "zeros", node.attrs["align_corners"])
        case "rms_normalize":
            x = b.convert(inputs[0], None)
            power = b.reduce("mean", x * x, node.attrs["axes"], keepdims=True)
            result = x / b.elementwise("sqrt", power + node.attrs["epsilon"])
        case _:
            return None
    return b.convert(result, node.output.quant)
