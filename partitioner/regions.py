"""The first plan: every node that may be offloaded, in the fewest subgraphs that cannot cycle."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from offramp.ir import Function, Node, Value
from offramp.ir.control import free_values
from offramp.ir.traits import computes
from offramp.partitioner.plan import Plan, Problem, live_inputs

_LOOKAHEAD = 8  # times the port limit: how far past it a cut is still looked for


def first_plan(problem: Problem) -> Plan:
    function = problem.function
    offloaded = set(problem.on_accelerator)
    offloaded -= _idle(function, dict.fromkeys(offloaded, 1))
    stages = _earliest_stages(function, offloaded)
    _sink_movement(function, stages)
    if idle := _idle(function, stages):
        stages = _earliest_stages(function, offloaded - idle)
        _sink_movement(function, stages)
    stages = _within_ports(problem, stages)
    return Plan(problem, stages | {node: stages[node] - 1 for node in _wholly_idle(stages)})


def producers(node: Node) -> list[Node]:
    return [value.node for value in node.inputs if value.node]


def consumers(function: Function, node: Node) -> list[Node]:
    return [user for value in node.outputs for user in function.users[value]]


def _earliest_stages(function: Function, offloaded: Collection[Node]) -> dict[Node, int]:
    """A node's stage is the largest of its producers', plus one across a change of device."""
    stages: dict[Node, int] = {}
    for node in function.nodes:
        latest = max((stages[producer] for producer in producers(node)), default=0)
        stages[node] = latest + (latest % 2 != (node in offloaded))
    return stages


def _sink_movement(function: Function, stages: dict[Node, int]) -> None:
    """Puts a rearrangement of data that comes from outside into the first subgraph that reads it."""
    fed: set[Node] = set()
    for node in function.nodes:
        if computes(node) or any(p in fed and stages[p] == stages[node] for p in producers(node)):
            fed.add(node)
    for node in reversed(function.nodes):
        first = min((stages[user] for user in consumers(function, node)), default=0)
        if stages[node] % 2 and first % 2 and node not in fed:
            stages[node] = first


def _idle(function: Function, stages: Mapping[Node, int]) -> set[Node]:
    """The offloaded nodes that no path within their subgraph joins to a node that computes."""
    idle = {node for node, stage in stages.items() if stage % 2 and not computes(node)}
    pending = [node for node, stage in stages.items() if stage % 2 and computes(node)]
    while pending:
        node = pending.pop()
        for neighbour in (*producers(node), *consumers(function, node)):
            if neighbour in idle and stages[neighbour] == stages[node]:
                idle.remove(neighbour)
                pending.append(neighbour)
    return idle


def _wholly_idle(stages: Mapping[Node, int]) -> list[Node]:
    busy = {stage for node, stage in stages.items() if computes(node)}
    return [node for node, stage in stages.items() if stage % 2 and stage not in busy]


def _within_ports(problem: Problem, stages: Mapping[Node, int]) -> dict[Node, int]:
    """Splits each subgraph that has too many inputs and outputs, and numbers the stages anew."""
    groups: dict[int, list[Node]] = {}
    for node in problem.function.nodes:
        groups.setdefault(stages[node], []).append(node)
    numbered: dict[Node, int] = {}
    stage = 0
    for old, nodes in sorted(groups.items()):
        for piece, offloaded in _pieces(problem, nodes) if old % 2 else [(nodes, False)]:
            stage += 1 + stage % 2 if offloaded else stage % 2
            numbered.update(dict.fromkeys(piece, stage))
    return numbered


def _pieces(problem: Problem, nodes: list[Node]) -> Iterator[tuple[Sequence[Node], bool]]:
    """Runs of `nodes`, each as long as the ports allow. A node that is too wide even alone is not offloaded."""
    if len(free_values(nodes)) + len(outputs_of(problem.function, nodes)) <= problem.max_ports:
        yield nodes, True
        return
    start = 0
    while start < len(nodes):
        stop = _furthest_cut(problem, nodes, start)
        yield nodes[start : max(stop, start + 1)], stop > start
        start = max(stop, start + 1)


def _furthest_cut(problem: Problem, nodes: Sequence[Node], start: int) -> int:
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
        if len(inputs) + len(unread) <= problem.max_ports:
            stop = index + 1
        elif len(inputs) >= problem.max_ports or len(unread) > _LOOKAHEAD * problem.max_ports:
            break
    return stop


def outputs_of(function: Function, nodes: Sequence[Node]) -> list[Value]:
    """What `nodes` compute for other nodes, or as the function's results."""
    inside = set(nodes)
    values = (value for node in nodes for value in node.outputs)
    return [value for value in values if function.is_result(value) or not inside.issuperset(function.users[value])]
