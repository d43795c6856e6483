"""Gathers the IR's nodes into the layers that the model's author knows."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence

from offramp.analysis.report.model import Layer, LayerError
from offramp.ir import Module, Node
from offramp.ir.cost import macs
from offramp.ir.traits import computes
from offramp.partitioner import Partition
from offramp.partitioner.advice import CHOICES, fallback_costs
from offramp.partitioner.footprint import live_bytes
from offramp.targets.mma import timing

Key = tuple[str, str | None]  # a source node's name, and a subgraph's


def group_nodes(parts: Partition) -> list[list[Node]]:
    """The nodes that come from one source node and share a device, in the order in which they run."""
    groups: dict[Hashable, list[Node]] = {}
    for node in sorted(parts.source.main.nodes, key=lambda node: parts.segments[node]):
        groups.setdefault((node.origins[0], parts.segments[node]) if node.origins else node, []).append(node)
    return list(groups.values())


def describe_layers(
    parts: Partition, groups: Sequence[Sequence[Node]], widened: Module | None, errors: Iterable[LayerError]
) -> tuple[Layer, ...]:
    """`widened` is the quantized module, if it has layers that are wider than the partitioner assumed."""
    index_of = {node: index for index, nodes in enumerate(groups) for node in nodes}
    costs, errors_by_name = fallback_costs(parts), {error.layer: error for error in errors}
    live, timed = live_bytes(parts), parts.soc.can_estimate
    slowdowns = _slowdowns(parts, widened) if widened else {}

    def describe(index: int, nodes: Sequence[Node]) -> Layer:
        subgraph = parts.subgraph_of.get(nodes[0])
        times = parts.problem.on_accelerator if subgraph else parts.problem.on_cpu
        main = max(nodes, key=lambda node: (computes(node), macs(node), times[node]))
        slowdown, wide = slowdowns.get((main.name, subgraph), (1.0, False))
        label = next((value.label for value in nodes[-1].outputs if value.label), None)
        sources = list(dict.fromkeys(origin.name for node in nodes for origin in node.origins))
        known = [errors_by_name[name] for name in (*sources, label.name if label else "") if name in errors_by_name]
        refused = [node for node in nodes if not subgraph and parts.fallbacks[node].rule not in CHOICES]
        fallback = None if subgraph else parts.fallbacks[max(refused or [main], key=lambda node: times[node])]
        read = {index_of[value.node] for node in nodes for value in node.inputs if value.node}
        return Layer(
            name=sources[0] if sources else label.name if label else f"{main.op}_{index}",
            op_type=main.origins[0].op_type if main.origins else main.op,
            fused=tuple(sources[1:]),
            device="accelerator" if subgraph else "cpu",
            subgraph=subgraph,
            shape=label.shape if label else nodes[-1].outputs[0].shape,
            bits=16 if wide else _bits(main, parts.bits if subgraph else None),
            macs=sum(map(macs, nodes)),
            computes=any(map(parts.is_work, nodes)),
            estimated_ms=slowdown * sum(times[node] for node in nodes) if timed else None,
            estimated_live_bytes=max(live[node] for node in nodes),
            reads=tuple(sorted(read - {index})),
            rule=fallback.rule if fallback else None,
            reason=fallback.reason if fallback else None,
            remedy=fallback.remedy or None if fallback else None,
            estimated_fallback_ms=sum(costs.get(node, 0.0) for node in nodes) if timed and not subgraph else None,
            rewritten=next((parts.rewritten[node].reason for node in nodes if node in parts.rewritten), None),
            sqnr_db=float(known[-1].sqnr_db) if known else None,
            added_db=min((float(error.added_db) for error in known if error.added_db is not None), default=None),
        )

    return tuple(describe(index, nodes) for index, nodes in enumerate(groups))


def _bits(node: Node, offloaded_bits: int | None) -> int:
    operand = next((value for value in node.inputs if not value.is_constant), node.outputs[0])
    if operand.quant or not offloaded_bits:
        return 8 * operand.type.with_shape(()).nbytes
    return offloaded_bits


def _slowdowns(parts: Partition, widened: Module) -> Mapping[Key, tuple[float, bool]]:
    """For each offloaded layer, its time as a multiple of what was assumed, and whether it has 16-bit operands."""
    before, after, wide = Counter[Key](), Counter[Key](), set()
    for module, totals in ((parts.module, before), (widened, after)):
        times = timing.estimate(module, parts.soc, parts.bits).layers
        for call in timing.subgraph_calls(module):
            for node in call.attrs["function"].nodes:
                key = (node.name, call.attrs["function"].name)
                totals[key] += round(1e9 * times[node])
                if module is widened and times[node] and timing.operand_bytes(node, parts.bits) == 2:
                    wide.add(key)
    return {key: (after[key] / before[key], key in wide) for key in before if before[key]}
