"""Builds calls, branches and loops. A body may read any value around it; those reads become operands."""

from collections.abc import Callable, Iterable, Sequence

from offramp.errors import GraphError
from offramp.ir.builder import convert, reshape
from offramp.ir.graph import Function, Node, Value, next_serial, nodes_behind
from offramp.ir.make import apply_all, parameter
from offramp.ir.ops.control import Device
from offramp.ir.rewrite import replay


def outline(name: str, nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]) -> Function:
    """A copy of `nodes` as a function of `inputs`, which must hold every live value that they read from outside."""
    params = [parameter(value.type) for value in inputs]
    for param, value in zip(params, inputs, strict=True):
        param.label = value.label
    new = replay(nodes, dict(zip(inputs, params, strict=True)))
    return Function(name, params, [new.get(value, value) for value in outputs])


def free_values(nodes: Sequence[Node], results: Iterable[Value] = ()) -> list[Value]:
    """What `nodes` and `results` read from outside, constants aside, in order of first use."""
    inside = set(nodes)
    read = [*(value for node in nodes for value in node.inputs), *results]
    return list(dict.fromkeys(value for value in read if not value.is_constant and value.node not in inside))


def call(function: Function, arguments: Sequence[Value], device: Device = "cpu") -> tuple[Value, ...]:
    return apply_all("call", arguments, {"function": function, "device": device})


def _close(mark: int, own: Sequence[Value], **bodies: Sequence[Value]) -> tuple[list[Value], dict[str, Function]]:
    """Functions that return `bodies`, over `own` and then what they capture from before `mark`."""
    nodes = {name: nodes_behind(results, mark) for name, results in bodies.items()}
    free = (value for name, results in bodies.items() for value in free_values(nodes[name], results))
    captured = [value for value in dict.fromkeys(free) if value not in own]
    return captured, {name: outline(name, nodes[name], [*own, *captured], results) for name, results in bodies.items()}


def cond(flag: Value, then: Callable[[], Sequence[Value]], otherwise: Callable[[], Sequence[Value]]) -> list[Value]:
    """A flag that is known at compile time builds only its own branch."""
    flag = reshape(flag, ())
    if flag.is_constant:
        return list(then() if flag.array else otherwise())
    mark = next_serial()
    first, second = list(then()), list(otherwise())
    for slot, (a, b) in enumerate(zip(first, second, strict=False)):
        if a.quant != b.quant and a.dtype == b.dtype:
            first[slot], second[slot] = convert(a, None), convert(b, None)
    captured, branches = _close(mark, (), then=first, otherwise=second)
    return list(apply_all("if", [flag, *captured], branches))


def while_loop(
    condition: Callable[..., Value], body: Callable[..., Sequence[Value]], initial: Sequence[Value]
) -> list[Value]:
    """Both callables take the carried values. They are traced once."""
    mark = next_serial()
    carried = [parameter(value.type) for value in initial]
    flag, updated = reshape(condition(*carried), ()), body(*carried)
    if len(updated) != len(carried):
        raise GraphError(f"while: the body returns {len(updated)} values, but the loop carries {len(carried)}")
    results = [
        convert(new, old.quant) if new.dtype == old.dtype else new for new, old in zip(updated, carried, strict=True)
    ]
    captured, functions = _close(mark, carried, condition=[flag], body=results)
    return list(apply_all("while", [*initial, *captured], functions))
