"""What each fallback costs, and which change to the model would gain most. All of it is estimated."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from offramp.ir import Node
from offramp.partitioner import search
from offramp.partitioner.pipeline import UNLIMITED, Partition
from offramp.partitioner.regions import connected
from offramp.targets.mma import timing
from offramp.targets.mma.accelerator import Resource

CHOICES = ("no-offload", "cost", "no-compute")  # rules under which nothing is wrong with the layer itself
# Rules under which the layers share one cause, whatever their types.
WIDESPREAD = ("calibration", "pre-quantized", "max-subgraphs", "mask", "exact-values", "dynamic-range")

Cause = tuple[str, str]  # a rule, and the type of the layers that break it

# A what-if partitions the model again, so a large model gets fewer of them.
_WHAT_IFS_TIMES_NODES, _FEWEST_WHAT_IFS, _MOST_WHAT_IFS = 4000, 3, 10
_SMALLEST_GAIN = 0.01  # of the whole time
_SMALLEST_SLOW_LAYER = 0.1  # of the whole time
_SYNERGY = 1.1  # changes are advised together if that gains this many times the sum of their separate gains
_MOST_NAMED = 3  # causes in one piece of advice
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
        refused = _to_blame(parts, island)
        received = {value for node in island for value in node.inputs if value.node in offloaded}
        made = (value for node in island for value in node.outputs)
        sent = {value for value in made if any(user in offloaded for user in problem.function.users[value])}
        splits_a_subgraph = received and sent
        handovers = (
            problem.dispatch + sum(map(problem.crossing.__getitem__, received | sent)) if splits_a_subgraph else 0
        )
        for node in refused:
            costs[node] = max(problem.on_cpu[node] - _offloaded_ms(node, parts), 0) + handovers / len(refused)
    return costs


def best_changes(parts: Partition) -> list[Change]:
    """The changes that are worth a mention, the best first."""
    nothing_refused = all(why.rule in CHOICES for why in parts.fallbacks.values())
    if not parts.soc.can_estimate or (nothing_refused and not parts.problem.on_accelerator):
        return []
    now = timing.estimate(parts.module, parts.soc, parts.bits).total_ms
    best = search.fastest(parts.problem).ms if parts.policy == "coverage" else now
    changes = [Change('use policy "latency", which offloads only what pays', (), now - best), *_remedies(parts, best)]
    gainful = [change for change in changes if (change.gain_ms or 0) >= _SMALLEST_GAIN * now]
    return [*sorted(gainful, key=lambda change: -(change.gain_ms or 0)), *_slowest_layer(parts, now)]


def _remedies(parts: Partition, best_ms: float) -> Iterator[Change]:
    """Partitions again as if a cause of fallbacks were gone, or several that sit side by side and only pay together."""
    costs = fallback_costs(parts)
    nodes_of: dict[Cause, list[Node]] = {}
    for node in parts.source.main.nodes:
        if node in costs:
            nodes_of.setdefault(_cause(parts, node), []).append(node)
    cost_of = {cause: sum(costs[node] for node in nodes) for cause, nodes in nodes_of.items()}

    gains: dict[tuple[Cause, ...], float] = {}
    count = min(max(_WHAT_IFS_TIMES_NODES // len(parts.segments), _FEWEST_WHAT_IFS), _MOST_WHAT_IFS)
    for causes in _what_ifs(parts, cost_of)[:count]:
        gains[causes] = best_ms - _ms_without(parts, [node for cause in causes for node in nodes_of[cause]])

    for causes, gain in gains.items():
        apart = sum(gains.get((cause,), 0) for cause in causes)
        fewer = max((other for subset, other in gains.items() if set(subset) < set(causes)), default=0)
        if len(causes) == 1 or gain > _SYNERGY * max(apart, fewer):
            groups = [nodes_of[cause] for cause in causes]
            yield Change(_wording(parts, groups), [node for nodes in groups for node in nodes], gain)


def _what_ifs(parts: Partition, cost_of: Mapping[Cause, float]) -> list[tuple[Cause, ...]]:
    """Each cause alone, and the causes of each island together, the costliest first."""
    ranked = sorted(cost_of, key=lambda cause: -cost_of[cause])
    together = ({_cause(parts, node) for node in _to_blame(parts, island)} for island in _islands(parts))
    found = [*((cause,) for cause in ranked), *(tuple(filter(causes.__contains__, ranked)) for causes in together)]
    return sorted(filter(None, dict.fromkeys(found)), key=lambda causes: -sum(cost_of[cause] for cause in causes))


def _ms_without(parts: Partition, refused: Sequence[Node]) -> float:
    """The best estimate if these nodes, and the views that are refused beside them, could be offloaded."""
    rules = {parts.fallbacks[node].rule for node in refused}
    views = [node for node, why in parts.fallbacks.items() if why.rule in rules and not parts.problem.on_cpu[node]]
    allowed = {node: _offloaded_ms(node, parts) for node in (*refused, *views)}
    relaxed = replace(parts.problem, on_accelerator={**allowed, **parts.problem.on_accelerator})
    if "max-subgraphs" in rules:
        relaxed = replace(relaxed, max_subgraphs=parts.soc.limits.subgraphs or UNLIMITED)
    return search.fastest(relaxed).ms


def _to_blame(parts: Partition, island: Sequence[Node]) -> list[Node]:
    """An island's refused nodes. A view takes no time, so it is to blame only if nothing else is."""
    refused = [node for node in island if parts.fallbacks[node].rule not in CHOICES]
    return [node for node in refused if parts.problem.on_cpu[node]] or refused


def _offloaded_ms(node: Node, parts: Partition) -> float:
    """What the node would take if the accelerator had a layer for it, or for each node of its bodies."""
    nodes = [inner for body in node.bodies for inner in body.walk() if not inner.bodies] if node.bodies else [node]
    return sum(timing.layer_ms(inner, parts.soc, parts.bits) for inner in nodes)


def _islands(parts: Partition) -> Iterator[list[Node]]:
    """The connected groups of CPU nodes."""
    return (sorted(island, key=lambda node: node.serial) for island in connected(parts.fallbacks))


def _cause(parts: Partition, node: Node) -> Cause:
    rule = parts.fallbacks[node].rule
    return rule, "" if rule in WIDESPREAD else _type_of(node)


def _type_of(node: Node) -> str:
    return node.origins[0].op_type if node.origins else node.op


def _wording(parts: Partition, groups: Sequence[Sequence[Node]]) -> str:
    def remedy(nodes: Sequence[Node]) -> str:
        first, others = nodes[0], len({node.name for node in nodes}) - 1
        layers = f"{first.name} ({_type_of(first)})" + (f" and {others} more" if others else "")
        return f"{layers}: {parts.fallbacks[first].remedy or 'take it out of the model'}"

    if len(groups) == 1:
        return remedy(groups[0])
    unnamed = [f"and {len(groups) - _MOST_NAMED} more causes beside them"] if groups[_MOST_NAMED:] else []
    return "these pay only together: " + "; ".join([*map(remedy, groups[:_MOST_NAMED]), *unnamed])


def _slowest_layer(parts: Partition, total_ms: float) -> Iterator[Change]:
    times = parts.problem.on_accelerator
    node = max(parts.subgraph_of, key=times.__getitem__, default=None)
    if not node or not parts.soc.accelerator or times[node] < _SMALLEST_SLOW_LAYER * total_ms:
        return
    if terms := timing.layer_terms(node, parts.soc, parts.bits):
        resource = max(terms, key=terms.__getitem__)
        relief = _RELIEF[resource].format(size=parts.soc.accelerator.matrix_size)
        slowest = f"{node.name} ({_type_of(node)}) is the slowest offloaded layer"
        yield Change(
            f"{slowest}, an estimated {times[node] / total_ms:.0%} of the time (limit: {resource}); {relief}", [node]
        )
