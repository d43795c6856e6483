"""Applies local rules to a function in one walk, and tells them who reads each value."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from offramp.ir.graph import Function, Node, Value, set_label
from offramp.ir.make import originating_from
from offramp.ir.ops import OPS
from offramp.ir.rewrite import clone

MAX_ORIGINS = 128  # merging a chain of any length would otherwise take quadratic time


class Uses:
    """The readers of the values rebuilt so far. Readers come later, so they are still the old function's nodes."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._replaced: dict[Value, Value] = {}
        self._shared: set[Value] = set()

    def record(self, old: Value, new: Value) -> None:
        self._replaced[new] = old
        if self._function.sole_user(old) is None:
            self._shared.add(new)

    def readers(self, value: Value) -> tuple[Node, ...]:
        return self._function.users.get(self._replaced.get(value, value), ())

    def is_result(self, value: Value) -> bool:
        return self._function.is_result(self._replaced.get(value, value))

    def sole_producer(self, value: Value, *ops: str) -> Node | None:
        """The node behind `value`, if only one node needs the value. With `ops`, it must be one of them."""
        return None if value in self._shared else value.producer(*ops) if ops else value.node


Rule = Callable[[Node, Uses], Value | None]


def sweep(function: Function, *rules: Rule) -> Function:
    """Offers each node, already on its new operands, to the rules. The first value returned stands for its output.

    Control flow is not offered. If no rule applies anywhere, the result is `function` itself.
    """
    uses = Uses(function)
    new: dict[Value, Value] = {}
    for node in function.nodes:
        with originating_from(*node.origins):
            # After the first change every node is made again, so that nodes stay in their order.
            outputs = clone(node, [new.get(value, value) for value in node.inputs]) if new else node.outputs
            current = outputs[0].node if OPS[node.op].kind != "control" else None
            if current:
                uses.record(node.output, current.output)
                outputs = (next(filter(None, (rule(current, uses) for rule in rules)), current.output),)
        for old, output in zip(node.outputs, outputs, strict=True):
            uses.record(old, output)
            if output is not old:
                new[old] = set_label(output, old.label) if old.label else output
    return Function(function.name, function.params, [new.get(v, v) for v in function.results]) if new else function


def merging(*nodes: Node) -> AbstractContextManager[None]:
    """Nodes made inside stand for all of `nodes`, and are named after the first."""
    origins = dict.fromkeys(origin for node in nodes for origin in node.origins)
    return originating_from(*list(origins)[:MAX_ORIGINS])
