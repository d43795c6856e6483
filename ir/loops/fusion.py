"""Decides which nodes are computed inside their consumers' loops, and so never reach memory."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field, replace

from offramp.ir import Function, Node, Value
from offramp.ir.ops import OPS
from offramp.ir.te.nodes import is_alias

MAX_NODES = 32  # bounds the depth of an expression
MAX_FUSED_PARTS = 8  # what follows a concatenation is compiled once for each part
_VIEWS = ("reshape", "bitcast", "transpose", "slice", "broadcast")
_READ_ONCE = ("transpose", "slice", "pad", "concat", "reduce")
_ALONE = ("argsort",)  # not a tensor expression


@dataclass(eq=False)
class Group:
    """Only the last node's result is stored. The `anchor` is the node, if any, whose loops the group runs in."""

    nodes: list[Node] = field(default_factory=list)
    anchor: Node | None = None


@dataclass(frozen=True)
class _Access:
    """How a group reads a value: in the order of `frame`'s operand, or else in that of its own result."""

    group: Group
    frame: Node | None = None
    repeated: bool = False


def fuse(function: Function, claimed: Container[Node]) -> tuple[list[Group], list[Node]]:
    """The groups of the unclaimed nodes, and the nodes that only give stored bytes another type."""
    groups, aliases = [], []
    accesses: dict[Node, _Access] = {}
    for node in reversed(function.nodes):
        if node in claimed:
            continue
        access = _common_access(function, node.output, accesses)
        if access is None or not _joins(node, access):
            if is_alias(node):
                aliases.append(node)
                continue
            access = _Access(Group())
            groups.append(access.group)
        accesses[node] = access
        access.group.nodes.insert(0, node)
        if OPS[node.op].kind != "elementwise" and node.op not in _VIEWS:
            access.group.anchor = node
    return groups[::-1], aliases[::-1]


def _common_access(function: Function, value: Value, accesses: dict[Node, _Access]) -> _Access | None:
    """Reading a value in two ways would compute it twice, and a chain of such values exponentially often."""
    found = {
        _operand_access(user, value, accesses[user]) if user in accesses else None for user in function.users[value]
    }
    return found.pop() if len(found) == 1 and not function.is_result(value) else None


def _operand_access(user: Node, value: Value, access: _Access) -> _Access | None:
    if OPS[user.op].kind == "elementwise" or user.op in ("reshape", "broadcast"):
        return access if value.size == user.output.size else replace(access, frame=user, repeated=True)
    picks_elements = user.op == "gather" and value is not user.inputs[0] and value.size == user.output.size
    if picks_elements or (user.op in _READ_ONCE and user.inputs.count(value) == 1):
        return replace(access, frame=user)
    return None


def _joins(node: Node, access: _Access) -> bool:
    if len(access.group.nodes) >= MAX_NODES or node.op in _ALONE or "failure" in node.attrs:
        return False
    if node.op in _VIEWS:
        return True
    if OPS[node.op].kind == "elementwise":
        return not access.repeated
    return access.frame is None and access.group.anchor is None and len(node.inputs) <= MAX_FUSED_PARTS
