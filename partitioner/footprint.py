"""Estimates the memory that a partition needs on the SoC."""

from collections.abc import Iterable

from offramp.ir import Node, Value
from offramp.partitioner.pipeline import Partition


def weight_bytes(parts: Partition) -> int:
    """All constants. Biases, which are vectors, stay 32 bits wide."""
    readers = {value: node for node in parts.source.main.walk() for value in node.inputs if value.is_constant}
    return sum(_size(parts, value, [node]) if value.rank > 1 else value.type.nbytes for value, node in readers.items())


def live_bytes(parts: Partition) -> dict[Node, int]:
    """For each node, the size of all the tensors that are alive while it runs."""
    main, found = parts.source.main, {}
    alive = {value: value.type.nbytes for value in main.params}
    unread = {value: len(users) + main.is_result(value) for value, users in main.users.items()}
    total = sum(alive.values())
    for node in sorted(main.nodes, key=lambda node: parts.segments[node]):
        for value in node.outputs:
            alive[value] = (
                value.type.nbytes if main.is_result(value) else _size(parts, value, [node, *main.users[value]])
            )
            total += alive[value]
        found[node] = total
        for value in alive.keys() & node.inputs:
            unread[value] -= 1
            total -= 0 if unread[value] else alive.pop(value)
    return found


def _size(parts: Partition, value: Value, nodes: Iterable[Node]) -> int:
    """A float tensor that only offloaded nodes touch will be quantized."""
    narrowed = not value.quant and value.dtype == "float32" and all(node in parts.subgraph_of for node in nodes)
    return value.size * (2 if parts.bits == 16 else 1) if narrowed else value.type.nbytes
