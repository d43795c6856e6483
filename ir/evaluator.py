"""The NumPy evaluator: what a graph means. It takes and returns stored data, so codes for quantized tensors."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from offramp.ir.graph import Function, Module, Node, Value
from offramp.ir.ops import OPS
from offramp.ir.types import Array

Observer = Callable[[Value, Array], None]


def evaluate_node(node: Node, operands: Sequence[Array], observe: Observer | None = None) -> list[Array]:
    attrs = node.attrs
    match node.op:
        case "call":
            return evaluate(attrs["function"], operands, observe)
        case "if":
            return evaluate(attrs["then"] if operands[0] else attrs["otherwise"], operands[1:])
        case "while":
            carried, fixed = list(operands[: len(node.outputs)]), operands[len(node.outputs) :]
            while evaluate(attrs["condition"], [*carried, *fixed])[0]:
                carried = evaluate(attrs["body"], [*carried, *fixed])
            return carried
        case "bitcast":
            return [operands[0].view(node.output.type.storage)]
    formula, type = OPS[node.op].evaluate, node.output.type
    assert formula is not None
    # Codes wider than float32's significand need the sums that make them to be exact.
    precision = "float64" if type.quant and type.quant.bits > 16 else "float32"
    reals = [v.quant.decode(a, precision) if v.quant else a for v, a in zip(node.inputs, operands, strict=True)]
    with np.errstate(all="ignore"):
        result = np.asarray(formula(*reals, **attrs))
        return [type.quant.encode(result) if type.quant else result.astype(type.dtype, copy=False)]


def evaluate(function: Function, arguments: Sequence[Array], observe: Observer | None = None) -> list[Array]:
    """`observe` sees each value as it is computed, inside called functions too but not in branches or loops."""
    live = dict(zip(function.params, arguments, strict=True))

    def read(value: Value) -> Array:
        return live[value] if value.data is None else value.data

    for node in function.nodes:
        results = evaluate_node(node, [read(value) for value in node.inputs], observe)
        for value, result in zip(node.outputs, results, strict=True):
            live[value] = result
            if observe:
                observe(value, result)
        for value in node.inputs:
            if function.users[value][-1] is node and not function.is_result(value):
                live.pop(value, None)
    return [read(value) for value in function.results]


def evaluate_module(module: Module, feed: Mapping[str, Array], observe: Observer | None = None) -> list[Array]:
    """The outputs of one run from the initial state."""
    given = {**module.defaults, **feed}
    arguments = [*(np.asarray(given[name]) for name in module.input_names), *module.state]
    return evaluate(module.main, arguments, observe)[: len(module.output_names)]
