"""The NumPy evaluator: what a graph means. It takes and returns stored data, so codes for quantized tensors."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from offramp.ir.graph import Function, Module, Node, Value
from offramp.ir.ops import OPS
from offramp.ir.types import Array

Observer = Callable[[Value, Array], None]
Step = Callable[[Node, Sequence[Array]], Sequence[Array]]
Resolve = Callable[[Value], Value]


def evaluate_node(node: Node, operands: Sequence[Array]) -> list[Array]:
    attrs = node.attrs
    match node.op:
        case "call":
            return evaluate(attrs["function"], operands)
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


def itself(value: Value) -> Value:
    return value


def interpret(
    nodes: Sequence[Node],
    given: Mapping[Value, Array],
    step: Step = evaluate_node,
    resolve: Resolve = itself,
) -> Iterator[tuple[Value, Array]]:
    """Runs `nodes` in order on what is `given`, and yields each result. It holds a tensor only until its last reader.

    `step` is the hook: it computes a node's results from its operands, so it can watch them, or put others in their
    place. `resolve` maps an operand to the value that it stands for, in a graph whose calls were flattened.
    """
    operands = {node: [resolve(value) for value in node.inputs] for node in nodes}
    last_reader = {value: node for node in nodes for value in operands[node]}
    live = dict(given)
    for node in nodes:
        results = step(node, [live[value] if value.data is None else value.data for value in operands[node]])
        for value in operands[node]:
            if last_reader[value] is node:
                live.pop(value, None)
        for value, result in zip(node.outputs, results, strict=True):
            if value in last_reader:
                live[value] = result
            yield value, result


def evaluate(
    function: Function, arguments: Sequence[Array], observe: Observer | None = None, step: Step = evaluate_node
) -> list[Array]:
    """`observe` sees each value as it is computed. It and `step` reach into called functions, not branches or loops."""

    def enter_calls(node: Node, operands: Sequence[Array]) -> Sequence[Array]:
        return evaluate(node.attrs["function"], operands, observe, step) if node.op == "call" else step(node, operands)

    known = dict(zip(function.params, arguments, strict=True))
    for value, result in interpret(function.nodes, known, enter_calls):
        if observe:
            observe(value, result)
        if function.is_result(value):
            known[value] = result
    return [known[value] if value.data is None else value.data for value in function.results]


def step_module(
    module: Module, feed: Mapping[str, Array], observe: Observer | None = None, step: Step = evaluate_node
) -> tuple[list[Array], list[Array]]:
    """The outputs of one run from the module's state, and the next state."""
    given, count = {**module.defaults, **feed}, len(module.output_names)
    arguments = [*(np.asarray(given[name]) for name in module.input_names), *module.state]
    results = evaluate(module.main, arguments, observe, step)
    return results[:count], results[count:]


def evaluate_module(module: Module, feed: Mapping[str, Array], observe: Observer | None = None) -> list[Array]:
    """The outputs of one run from the initial state."""
    return step_module(module, feed, observe)[0]
