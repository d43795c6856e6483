"""Patterns: local rewrites that need to know who reads each value. Together they make one rule for `ir/rewrite.py`."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from offramp.ir.graph import Function, Node, Value
from offramp.ir.make import originating_from
from offramp.ir.ops import OPS
from offramp.ir.rewrite import clone, inline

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


Pattern = Callable[[Node, Uses], Value | None]


def apply_patterns(function: Function, *patterns: Pattern) -> Function:
    """Offers each node, already on its new operands, to the patterns. The first value returned stands for its output.

    Control flow is not offered. If no pattern matches anywhere, the result is `function` itself.
    """
    uses, changed = Uses(function), False

    def first_match(node: Node, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
        nonlocal changed
        # After the first change every node is made again, so that nodes stay in their order.
        outputs = clone(node, inputs) if changed else node.outputs
        if OPS[node.op].kind != "control" and (current := outputs[0].node):
            uses.record(node.output, current.output)
            outputs = (next(filter(None, (pattern(current, uses) for pattern in patterns)), current.output),)
        for old, output in zip(node.outputs, outputs, strict=True):
            uses.record(old, output)
            changed |= output is not old
        return outputs

    results = inline(function, function.params, first_match)
    return Function(function.name, function.params, results) if changed else function


def merging(*nodes: Node) -> AbstractContextManager[None]:
    """Nodes made inside stand for all of `nodes`, and are named after the first."""
    origins = dict.fromkeys(origin for node in nodes for origin in node.origins)
    return originating_from(*list(origins)[:MAX_ORIGINS])
