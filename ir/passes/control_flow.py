"""Resolves what is known about control flow at compile time.

After, in bodies too: no `if` has a constant flag, a loop carries only values that it changes, and constants stand
inside the bodies that read them, where they can be folded and packed as weights. An earlier partition is undone. A call
on the CPU stays: it is how a user's operator is kept whole, and off the accelerator.
"""

from collections.abc import Sequence

from offramp.ir.graph import Function, Node, Value
from offramp.ir.make import apply_all, parameter
from offramp.ir.ops import OPS
from offramp.ir.rewrite import inline, rewrite


def resolve_control_flow(function: Function) -> Function:
    controlled = any(OPS[node.op].kind == "control" for node in function.nodes)
    return rewrite(function, _resolve) if controlled else function


def _resolve(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
    match node.op:
        case "call" if node.attrs["device"] == "accelerator":
            return inline(node.attrs["function"], inputs, _resolve)
        case "call":
            operands, functions = _specialize({"function": node.attrs["function"]}, inputs, carried=())
            return apply_all("call", operands, {**node.attrs, **functions})
        case "if" if inputs[0].is_constant:
            return inline(node.attrs["then" if inputs[0].array else "otherwise"], inputs[1:], _resolve)
        case "if":
            branches = {name: node.attrs[name] for name in ("then", "otherwise")}
            operands, branches = _specialize(branches, inputs[1:], carried=())
            return apply_all("if", [inputs[0], *operands], branches)
        case "while":
            return _resolve_loop(node, inputs)
    return None


def _resolve_loop(node: Node, inputs: tuple[Value, ...]) -> list[Value]:
    body = node.attrs["body"]
    carried = [slot for slot, result in enumerate(body.results) if result is not body.params[slot]]
    changes = Function(body.name, body.params, [body.results[slot] for slot in carried])
    operands, functions = _specialize({"condition": node.attrs["condition"], "body": changes}, inputs, carried)
    finals = dict(zip(carried, apply_all("while", operands, functions), strict=True))
    return [finals.get(slot, inputs[slot]) for slot in range(len(node.outputs))]


def _specialize(
    functions: dict[str, Function], arguments: Sequence[Value], carried: Sequence[int]
) -> tuple[list[Value], dict[str, Function]]:
    """The operands that are still needed, the `carried` slots first, and the functions over just those."""
    resolved = {}
    for name, function in functions.items():
        params = [
            argument if argument.is_constant and slot not in carried else _like(param)
            for slot, (argument, param) in enumerate(zip(arguments, function.params, strict=True))
        ]
        resolved[name] = Function(function.name, params, inline(function, params, _resolve))
    read = [
        slot
        for slot, argument in enumerate(arguments)
        if not argument.is_constant
        and any(f.users[f.params[slot]] or f.is_result(f.params[slot]) for f in resolved.values())
    ]
    slots = list(dict.fromkeys([*carried, *read]))
    narrowed = {name: Function(f.name, [f.params[slot] for slot in slots], f.results) for name, f in resolved.items()}
    return [arguments[slot] for slot in slots], narrowed


def _like(param: Value) -> Value:
    fresh = parameter(param.type)
    fresh.label = param.label
    return fresh
