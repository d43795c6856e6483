"""Computes each thing once.

After: no two nodes apply one operator, with equal attributes and result types, to the same operands.
"""

from collections.abc import Hashable, Sequence

from offramp.ir.graph import Function, Node, Value
from offramp.ir.passes.patterns import merging
from offramp.ir.rewrite import clone, rewrite

_COMPARED_BYTES = 4096  # larger constants are weights, which are equal only if they are the same value


def merge_subexpressions(function: Function) -> Function:
    groups: dict[Hashable, list[Node]] = {}
    first_of: dict[Value, Value] = {}

    def identity(value: Value) -> Hashable:
        if value.data is not None and value.data.nbytes <= _COMPARED_BYTES:
            return value.type, value.data.tobytes()
        return first_of.get(value, value)

    for node in function.nodes:
        types = tuple(value.type for value in node.outputs)
        group = groups.setdefault((node.op, *map(identity, node.inputs), frozenset(node.attrs.items()), types), [])
        group.append(node)
        first_of.update(zip(node.outputs, group[0].outputs, strict=True))
    equals = {node: group for group in groups.values() if len(group) > 1 for node in group}
    built: dict[Node, Sequence[Value]] = {}

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        if node not in equals:
            return None
        if node is equals[node][0]:
            with merging(*equals[node]):
                built[node] = clone(node, inputs)
        return built[equals[node][0]]

    return rewrite(function, rule) if equals else function
