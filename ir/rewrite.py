"""Graphs are immutable: a pass builds a new function from an old one, node by node."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from offramp.ir.graph import Function, Node, Value, set_label
from offramp.ir.make import apply_all, originating_from
from offramp.ir.ops import OPS

Rule = Callable[[Node, tuple[Value, ...]], Value | Sequence[Value] | None]


def clone(node: Node, inputs: Sequence[Value], **changes: Any) -> tuple[Value, ...]:
    """The same operation, stored the same way, on other operands and with some attributes changed."""
    quant = None if OPS[node.op].kind == "control" else node.output.quant
    return apply_all(node.op, inputs, {**node.attrs, **changes}, quant)


def replay(nodes: Sequence[Node], known: Mapping[Value, Value], rule: Rule | None = None) -> dict[Value, Value]:
    """Rebuilds `nodes` on the replacements in `known`, and returns those together with the new ones.

    `rule` gets each old node and its new operands. It returns what stands for the node's outputs, or None to keep the
    node. What it builds takes the old node's origins, and what it returns takes the old outputs' labels.
    """
    new = dict(known)
    for node in nodes:
        inputs = tuple(new.get(value, value) for value in node.inputs)
        with originating_from(*node.origins):
            built = rule(node, inputs) if rule else None
            outputs = clone(node, inputs) if built is None else [built] if isinstance(built, Value) else built
        for old, output in zip(node.outputs, outputs, strict=True):
            new[old] = set_label(output, old.label) if old.label and output.shape == old.shape else output
    return new


def inline(function: Function, arguments: Sequence[Value], rule: Rule | None = None) -> list[Value]:
    """The function's results, computed from `arguments` in the caller's graph."""
    new = replay(function.nodes, dict(zip(function.params, arguments, strict=True)), rule)
    return [new.get(value, value) for value in function.results]


def rewrite(function: Function, rule: Rule) -> Function:
    """Applies `rule` once to each node, in order. Bodies are left alone: see `map_bodies`."""
    return Function(function.name, function.params, inline(function, function.params, rule))


def map_bodies(function: Function, transform: Callable[[Function], Function]) -> Function:
    """Transforms each called function, branch and loop body that the function's own nodes hold."""

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        bodies = {name: transform(attr) for name, attr in node.attrs.items() if isinstance(attr, Function)}
        return clone(node, inputs, **bodies) if bodies else None

    return rewrite(function, rule) if any(node.bodies for node in function.nodes) else function
