"""What each fallback costs, and which change to the model would gain most. All of it is estimated."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import networkx

from offramp.ir import Node
from offramp.partitioner import search
from offramp.partitioner.pipeline import UNLIMITED, Partition
from offramp.partitioner.regions import producers
from offramp.targets.mma import timing
from offramp.targets.mma.accelerator import Resource

CHOICES = ("no-offload", "cost", "no-compute")  # rules under which nothing is wrong with the layer itself
WIDESPREAD = ("calibration", "pre-quantized", "max-subgraphs", "mask", "exact-values")  # one cause, whatever the type

_NODES_TO_SEARCH = 4000  # in all: a large model gets fewer what-ifs
_MOST_WHAT_IFS = 6
_SMALLEST_GAIN_MS = 0.005
_RELIEF: dict[Resource, str] = {
    "matrix unit": "give it fewer channels, in multiples of {size}, or a smaller map",
    "depthwise": "give it a smaller kernel, fewer channels or a smaller map",
    "vector unit": "give it a smaller map",
    "DDR": "give it fewer weights, or maps that fit on the chip",
}


@dataclass(frozen=True)
class Change:
    text: str
    nodes: Sequence[Node]
    gain_ms: float | None = None


def fallback_costs(parts: Partition) -> dict[Node, float]:
    """Each refused node's extra time on Arm, plus its share of the hand-overs around the CPU nodes joined to it."""
    if not parts.soc.can_estimate:
        return {}
    problem, offloaded, costs = parts.problem, parts.subgraph_of, {}
    for island in _islands(parts):
        refused = [node for node in island if parts.fallbacks[node].rule not in CHOICES]
        refused = [
            node for node in refused if problem.on_cpu[node]
        ] or refused  # a view is to blame only if it is alone
        received = {value for node in island for value in node.inputs if value.node in offloaded}
        made = (value for node in island for value in node.outputs)
        sent = {value for value in made if any(user in offloaded for user in problem.function.users[value])}
        switching = (
            sum(problem.crossing[value] for value in received | sent) + problem.dispatch if received and sent else 0
        )
        for node in refused:
            costs[node] = max(problem.on_cpu[node] - _offloaded_ms(node, parts), 0) + switching / len(refused)
    return costs


def best_changes(parts: Partition) -> list[Change]:
    """Partitions anew as if each costly cause of fallbacks were gone. The slowest offloaded layer comes last."""
    if not parts.problem.on_accelerator and all(why.rule in CHOICES for why in parts.fallbacks.values()):
        return []
    if not parts.soc.can_estimate:
        return []
    now = timing.estimate(parts.module, parts.soc, parts.bits).total_ms
    best = search.fastest(parts.problem).ms if parts.policy == "coverage" else now
    changes = [Change('use policy "latency", which offloads only what pays', (), now - best)]
    for nodes in _causes(parts)[: max(min(_NODES_TO_SEARCH // len(parts.segments), _MOST_WHAT_IFS), 1)]:
        allowed = {node: _offloaded_ms(node, parts) for node in nodes}
        relaxed = replace(parts.problem, on_accelerator={**allowed, **parts.problem.on_accelerator})
        if parts.fallbacks[nodes[0]].rule == "max-subgraphs":
            relaxed = replace(relaxed, max_subgraphs=parts.soc.limits.subgraphs or UNLIMITED)
        changes.append(Change(_remedy(parts, nodes), nodes, best - search.fastest(relaxed).ms))
    gainful = [change for change in changes if (change.gain_ms or 0) >= _SMALLEST_GAIN_MS]
    return [*sorted(gainful, key=lambda change: -(change.gain_ms or 0)), *_slowest_layer(parts, now)]


def _offloaded_ms(node: Node, parts: Partition) -> float:
    """What the node would take if the accelerator had a layer for it, or for each node of its bodies."""
    nodes = [inner for body in node.bodies for inner in body.walk() if not inner.bodies] if node.bodies else [node]
    return sum(timing.layer_ms(inner, parts.soc, parts.bits) for inner in nodes)


def _islands(parts: Partition) -> Iterator[list[Node]]:
    """The connected groups of CPU nodes."""
    graph: networkx.Graph[Node] = networkx.Graph()
    graph.add_nodes_from(parts.fallbacks)
    graph.add_edges_from((node, other) for node in parts.fallbacks for other in producers(node) if other in graph)
    return (sorted(island, key=lambda node: node.serial) for island in networkx.connected_components(graph))


def _causes(parts: Partition) -> list[list[Node]]:
    """The refused nodes that one change to the model would fix together, the costliest first."""
    costs = fallback_costs(parts)
    groups: dict[tuple[str, str], list[Node]] = {}
    for node in parts.source.main.nodes:
        if node in costs and (why := parts.fallbacks[node]).remedy:
            groups.setdefault((why.rule, "" if why.rule in WIDESPREAD else _type_of(node)), []).append(node)
    return sorted(groups.values(), key=lambda nodes: -sum(costs[node] for node in nodes))


def _type_of(node: Node) -> str:
    return node.origins[0].op_type if node.origins else node.op


def _remedy(parts: Partition, nodes: Sequence[Node]) -> str:
    first, why = nodes[0], parts.fallbacks[nodes[0]]
    others = len({node.name for node in nodes}) - 1
    return f"{first.name} ({_type_of(first)}){f' and {others} more' * bool(others)}: {why.remedy}"


def _slowest_layer(parts: Partition, total_ms: float) -> Iterator[Change]:
    node = max(parts.subgraph_of, key=lambda node: parts.problem.on_accelerator[node], default=None)
    if node and parts.soc.accelerator and (terms := timing.layer_terms(node, parts.soc, parts.bits)):
        bound, share = max(terms, key=lambda bound: terms[bound]), parts.problem.on_accelerator[node] / total_ms
        relief = _RELIEF[bound].format(size=parts.soc.accelerator.matrix_size)
        slowest = f"{node.name} ({_type_of(node)}) is the slowest offloaded layer, an estimated {share:.0%} of the time"
        yield Change(f"{slowest} (limit: {bound}); {relief}", [node])
