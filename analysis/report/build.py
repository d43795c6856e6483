"""Makes a report from a partition, and from what a compile went on to measure."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from offramp.analysis.report.layers import describe_layers, group_nodes
from offramp.analysis.report.model import (
    Advice,
    Fidelity,
    Layer,
    LayerError,
    SmallWeightCount,
    Subgraph,
    Tensor,
    Validation,
    Widening,
)
from offramp.analysis.report.summary import Report
from offramp.ir import Module, Node, Value
from offramp.ir.cost import macs
from offramp.partitioner import Partition
from offramp.partitioner.advice import best_changes
from offramp.partitioner.estimates import NO_ENDS, Ends
from offramp.partitioner.footprint import weight_bytes
from offramp.targets.layers.small_weights import small_constants
from offramp.targets.mma import timing


def build_report(
    parts: Partition,
    *,
    model: str,
    notices: Iterable[str] = (),
    target: str | None = None,
    ends: Ends = NO_ENDS,
    quantized: Module | None = None,
    widened: Iterable[Widening] = (),
    fidelity: Fidelity | None = None,
    validation: Validation | None = None,
    layer_errors: Iterable[LayerError] = (),
    memory: Mapping[str, Any] | None = None,
    files: Mapping[str, int] | None = None,
) -> Report:
    """The estimates are the partitioner's own, as in a check, unless layers of `quantized` were `widened`."""
    widened = tuple(widened)
    mixed = quantized if widened else None
    priced = mixed or parts.module
    estimate = timing.estimate(priced, parts.soc, parts.bits)
    small = small_constants(quantized) if quantized else {}
    groups = group_nodes(parts)
    layers = describe_layers(parts, groups, mixed, layer_errors)
    index_of = {node: index for index, nodes in enumerate(groups) for node in nodes}
    source, main = parts.source, parts.source.main

    def tensor(name: str, value: Value, nodes: Iterable[Node]) -> Tensor:
        return Tensor(name, value.shape, value.type.storage, tuple(sorted({index_of[node] for node in nodes})))

    def shown(ms: float) -> float | None:
        return ms if parts.soc.can_estimate else None

    return Report(
        model=model,
        soc=parts.soc.name,
        has_accelerator=parts.soc.has_accelerator,
        target=target,
        bits=int(parts.bits),
        policy=parts.policy,
        total_macs=sum(map(macs, main.nodes)),
        offloaded_macs=sum(map(macs, parts.subgraph_of)),
        estimated_ms=shown(estimate.total_ms + sum(ends)),
        estimated_accelerator_ms=shown(estimate.accelerator_ms),
        estimated_handover_ms=shown(estimate.handover_ms),
        estimated_arm_ms=shown(estimate.arm_ms + sum(ends)),
        estimated_cpu_only_ms=shown(timing.estimate(source, parts.soc).total_ms + sum(ends)),
        estimated_frame_ms=shown(ends.frame_ms),
        estimated_head_ms=shown(ends.head_ms),
        estimated_for=parts.core,
        estimated_weight_bytes=_stored_bytes(quantized, small) if quantized and small else weight_bytes(parts),
        estimated_activation_bytes=max((layer.estimated_live_bytes for layer in layers), default=0),
        on_chip_bytes=parts.soc.on_chip_bytes,
        inputs=tuple(tensor(name, value, main.users[value]) for name, value in source.inputs.items()),
        outputs=tuple(
            tensor(name, value, [value.node] if value.node else [])
            for name, value in zip(source.output_names, source.outputs, strict=True)
        ),
        subgraphs=tuple(
            _subgraph(call, estimate if parts.soc.can_estimate else None, layers)
            for call in timing.subgraph_calls(priced)
        ),
        advice=tuple(
            Advice(
                change.text, tuple(dict.fromkeys(layers[index_of[node]].name for node in change.nodes)), change.gain_ms
            )
            for change in best_changes(parts)
            if change.gain_ms or not mixed  # widening changes which layer is the slowest
        ),
        notices=tuple(dict.fromkeys((*notices, *parts.notices, *_caveats(parts)))),
        widened=widened,
        small_weights=_counts(small),
        fidelity=fidelity,
        validation=validation,
        files=dict(files or {}),
        layers=layers,
        memory=dict(memory or {}),
    )


def _counts(small: Mapping[Value, tuple[int, bool]]) -> tuple[SmallWeightCount, ...]:
    counts: dict[int, SmallWeightCount] = {}
    for value, (bits, rounds) in small.items():
        before = counts.get(bits, SmallWeightCount(bits, 0, False))
        counts[bits] = SmallWeightCount(bits, before.weights + value.size, before.rounds_inputs or rounds)
    return tuple(counts.values())


def _stored_bytes(module: Module, small: Mapping[Value, tuple[int, bool]]) -> int:
    constants = {value for node in module.main.walk() for value in node.inputs if value.is_constant}
    return sum(value.size * small[value][0] // 8 if value in small else value.type.nbytes for value in constants)


def _subgraph(call: Node, estimate: timing.Estimate | None, layers: Sequence[Layer]) -> Subgraph:
    function = call.attrs["function"]
    own = [layer for layer in layers if layer.subgraph == function.name]
    total = sum(estimate.layers[node] for node in (call, *function.nodes)) if estimate else None
    ports, handover = (len(call.inputs), len(call.outputs)), estimate.layers[call] if estimate else None
    return Subgraph(function.name, len(own), *ports, sum(layer.macs for layer in own), total, handover)


def _caveats(parts: Partition) -> Iterable[str]:
    if parts.soc.exports == ("tflite",):
        yield (
            f"a bundle is the simulation of the {parts.soc.name}; "
            "what goes to the board is the int8.tflite that `offramp export` writes"
        )
    if not parts.soc.can_estimate:
        return
    if parts.bits == 32 and parts.subgraph_of:
        yield "the accelerator has no float mode, so the estimates are those of 8 bits"
    if parts.subgraph_of and any(node.op == "while" for node in parts.source.main.walk()):
        yield "the estimates count one trip of each loop"
