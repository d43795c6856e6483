"""The first placement: every node that may be offloaded, in the fewest subgraphs that cannot cycle."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import networkx

from offramp.ir import Function, Node, Value
from offramp.ir.control import free_values
from offramp.partitioner.placement import Placement, Problem, anchors, live_inputs

# A run with too many outputs may get back under the port limit, once a concat reads them. The search for a cut gives up
# when the outputs are this many times the limit.
_MOST_EXCESS = 8


def first_placement(problem: Problem) -> Placement:
    function = problem.function
    offloaded = set(problem.on_accelerator)
    offloaded -= _idle(dict.fromkeys(offloaded, 1))
    segments = _earliest_segments(function, offloaded)
    _sink_movement(function, segments)
    if idle := _idle(segments):
        segments = _earliest_segments(function, offloaded - idle)
        _sink_movement(function, segments)
    segments = _within_ports(problem, segments)
    return Placement(problem, segments | {node: segments[node] - 1 for node in _wholly_idle(segments)})


def producers(node: Node) -> list[Node]:
    return [value.node for value in node.inputs if value.node]


def consumers(function: Function, node: Node) -> list[Node]:
    return [user for value in node.outputs for user in function.users[value]]


def connected(nodes: Iterable[Node], joins: Callable[[Node, Node], bool] = lambda *_: True) -> Iterator[set[Node]]:
    """The groups that edges make among these nodes, where `joins` counts the edge."""
    graph: networkx.Graph[Node] = networkx.empty_graph(nodes)
    graph.add_edges_from([(one, p) for one in graph for p in producers(one) if p in graph and joins(one, p)])
    return networkx.connected_components(graph)


def _earliest_segments(function: Function, offloaded: Collection[Node]) -> dict[Node, int]:
    """A node's segment is the largest of its producers', plus one across a change of device."""
    segments: dict[Node, int] = {}
    for node in function.nodes:
        latest = max((segments[producer] for producer in producers(node)), default=0)
        segments[node] = latest + (latest % 2 != (node in offloaded))
    return segments


def _sink_movement(function: Function, segments: dict[Node, int]) -> None:
    """Puts a rearrangement of data that comes from outside into the first subgraph that reads it."""
    fed: set[Node] = set()
    for node in function.nodes:
        if anchors(node) or any(p in fed and segments[p] == segments[node] for p in producers(node)):
            fed.add(node)
    for node in reversed(function.nodes):
        first = min((segments[user] for user in consumers(function, node)), default=0)
        if segments[node] % 2 and first % 2 and node not in fed:
            segments[node] = first


def _idle(segments: Mapping[Node, int]) -> set[Node]:
    """The offloaded nodes that no path within their subgraph joins to a node that computes."""
    offloaded = [node for node, segment in segments.items() if segment % 2]
    groups = connected(offloaded, lambda node, other: segments[node] == segments[other])
    return {node for group in groups if not any(map(anchors, group)) for node in group}


def _wholly_idle(segments: Mapping[Node, int]) -> list[Node]:
    """The nodes of subgraphs that only move data, as splitting at the port limit can leave."""
    busy = {segment for node, segment in segments.items() if anchors(node)}
    return [node for node, segment in segments.items() if segment % 2 and segment not in busy]


def _within_ports(problem: Problem, segments: Mapping[Node, int]) -> dict[Node, int]:
    """Splits each subgraph that has too many inputs or outputs, and numbers the segments anew."""
    groups: dict[int, list[Node]] = {}
    for node in problem.function.nodes:
        groups.setdefault(segments[node], []).append(node)
    numbered: dict[Node, int] = {}
    segment = 0
    for old, nodes in sorted(groups.items()):
        for piece, offloaded in _pieces(problem, nodes) if old % 2 else [(nodes, False)]:
            segment += 1 + segment % 2 if offloaded else segment % 2  # the next odd number, or the nearest even one
            numbered.update(dict.fromkeys(piece, segment))
    return numbered


def _pieces(problem: Problem, nodes: list[Node]) -> Iterator[tuple[Sequence[Node], bool]]:
    """Runs of `nodes`, each as long as the ports allow. A node that is too wide even alone is not offloaded."""
    if max(len(free_values(nodes)), len(outputs_of(problem.function, nodes))) <= problem.max_ports:
        yield nodes, True
        return
    start = 0
    while start < len(nodes):
        stop = _furthest_cut(problem, nodes, start)
        yield nodes[start : max(stop, start + 1)], stop > start
        start = max(stop, start + 1)


def _furthest_cut(problem: Problem, nodes: Sequence[Node], start: int) -> int:
    """The end of the longest run from `start` that keeps within the port limit."""
    function, stop = problem.function, start
    inputs: set[Value] = set()
    unread: dict[Value, int] = {}  # the outputs so far, with how many readers each still has outside
    for index in range(start, len(nodes)):
        for value in live_inputs(nodes[index]):
            if value not in unread:
                inputs.add(value)
            elif (left := unread.pop(value) - 1) > 0:
                unread[value] = left
        unread.update({v: len(function.users[v]) + function.is_result(v) for v in nodes[index].outputs})
        if max(len(inputs), len(unread)) <= problem.max_ports:
            stop = index + 1
        elif len(inputs) > problem.max_ports or len(unread) > _MOST_EXCESS * problem.max_ports:
            break
    return stop


def outputs_of(function: Function, nodes: Sequence[Node]) -> list[Value]:
    """What `nodes` compute for other nodes, or as the function's results."""
    inside = set(nodes)
    values = (value for node in nodes for value in node.outputs)
    return [value for value in values if function.is_result(value) or not inside.issuperset(function.users[value])]
