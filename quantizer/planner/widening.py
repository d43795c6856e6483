"""The steps that give some tensors of an 8-bit model 16 bits."""

import difflib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from offramp.errors import OfframpError
from offramp.ir import Node, Value
from offramp.ir.probes import rearranges
from offramp.ir.traits import MATRIX_PRODUCTS, computes, copies, traits_of
from offramp.quantizer.constants import FITTED
from offramp.quantizer.graph.adapters import insert_adapters
from offramp.quantizer.graph.groups import Group, find_groups
from offramp.quantizer.graph.network import Network, channels
from offramp.quantizer.job import Job
from offramp.quantizer.planner.prices import Error, Planner, Widening, may_widen
from offramp.quantizer.statistics.sensitivity import Sensitivity
from offramp.quantizer.stored.calibration import Widened
from offramp.targets.mma import timing
from offramp.targets.soc import Soc

# Errors are shares of the outputs' power.
_UNUSABLE = 0.05  # 13 dB
_NOTICEABLE = 0.02  # 17 dB
_AMPLE = 3e-4  # 35 dB: no more is worth any time
_MOST_SLOWDOWN = 1.5  # without a budget
_FEW = 8  # so many sets of tensors may be the outliers of a model,
_DOMINANT = 10  # if they cause this many times the error of the others, both one by one and together
_TINY_CELLS = 4  # up to this many cells, a tensor is a gate or a vector of logits rather than a map


def widen_small_tensors(job: Job) -> None:
    """Widens the tensors for which that costs next to no time."""
    upstream, scores = _upstream_of_layers(job.network), _find_scores(job.network)
    cheap = {group for group in job.groups if _is_cheap_to_widen(group, upstream, scores)}
    for group in job.groups:
        if cheap.issuperset(group.linked):
            group.bits = 16


def _upstream_of_layers(network: Network) -> set[Value]:
    """What a convolution or matrix product of the same subgraph depends on."""
    upstream: set[Value] = set()
    for node in reversed(network.offloaded):
        if node.op in MATRIX_PRODUCTS or node.output in upstream:
            upstream.update(node.inputs)
    return upstream


def _is_cheap_to_widen(group: Group, upstream: set[Value], scores: set[Value]) -> bool:
    """No matrix product reads it, and it is tiny, comes after the last one, or holds scores for a softmax."""

    def is_small(value: Value) -> bool:
        return value.size <= _TINY_CELLS * channels(value) or value.producer("avg_pool2d") is not None

    if group.layers:
        return False
    is_tail = upstream.isdisjoint(group.members)
    return is_tail or all(map(is_small, group.rounded)) or scores.issuperset(group.members)


def _find_scores(network: Network) -> set[Value]:
    """What only softmaxes read, through nothing but movement and additions: attention scores and logits."""
    scores: set[Value] = set()
    results = set(network.results)

    def passes(node: Node) -> bool:
        return (node.op == "add" or rearranges(node)) and "activation" not in node.attrs and node.output in scores

    for node in reversed(network.nodes):
        for value in set(node.outputs) - results:
            if network.users[value] and all(user.op == "softmax" or passes(user) for user in network.users[value]):
                scores.add(value)
    return scores


def widen_named_layers(job: Job) -> None:
    """Widens what each named layer reads and writes.

    A layer goes by its result's name, or that of any source node that was fused into it. An input's name stands for
    the layers that read it.
    """
    network, soc = job.network, job.soc
    group_of = {value: group for group in job.groups for value in group.members}
    nodes = _nodes_by_name(network)
    widened: dict[str, str] = {}
    for name in dict.fromkeys(job.options.widen):
        touched = [group_of[v] for node in nodes.get(name, ()) for v in _tensors_of(node, group_of) if v in group_of]
        if not touched:
            raise OfframpError(f"cannot widen {name!r}: {_why_not(network, name, nodes)}")
        if not all(may_widen(group, soc) for group in touched):
            raise OfframpError(
                f"cannot widen {name!r}: the {soc.name} has no 16-bit form of a layer that it would need"
            )
        for group in touched:
            group.widen()
        widened[name] = "asked for by name"
        for node in (node for group in touched for node in group.layers if node not in nodes[name]):
            widened.setdefault(node.name, f"shares a tensor with {name!r}")
    job.widened += [Widened(layer, reason) for layer, reason in widened.items()]


def _nodes_by_name(network: Network) -> dict[str, list[Node]]:
    nodes: dict[str, list[Node]] = defaultdict(list)
    for node in network.offloaded:
        names = [network.names[node.output], *(origin.name for origin in node.origins)]
        for name in dict.fromkeys(names + ([node.output.label.name] if node.output.label else [])):
            nodes[name].append(node)
    return nodes


def _tensors_of(node: Node, quantized: Collection[Value]) -> list[Value]:
    """What a node reads and writes. One that only moves a float result stands for the layers that made it."""
    found, pending = [node.output], list(node.inputs)
    while pending:
        found.append(value := pending.pop())
        if value not in quantized and value.node:
            pending += [operand for operand in value.node.inputs if operand not in found]
    return found


def _why_not(network: Network, name: str, offloaded: Iterable[str]) -> str:
    if name in offloaded:
        return "it has no tensor that calibration quantizes"
    if any(origin.name == name for node in network.nodes for origin in node.origins):
        return "it runs on the CPU"
    close = difflib.get_close_matches(name, offloaded, 3)
    return "no offloaded layer has that name" + (f"; did you mean {' or '.join(map(repr, close))}?" if close else "")


def widen_by_error(job: Job) -> None:
    """First what the model is unusable without, and then what the latency budget will buy.

    Both go greedily, by predicted error removed per estimated millisecond. The budget is a multiple of the time
    without it, so it also pays for the small tensors that it widened.
    """
    planner, soc, budget = Planner(job), job.soc, job.options.latency_budget
    narrow_ms, total, owed_ms = timing.estimate(job.network.module, soc, 8).total_ms, planner.error, planner.added_ms

    def spend(most_ms: float, least_rate: float, enough: float, motive: str) -> None:
        while planner.error > enough:
            affordable = (one for one in planner.widenings() if planner.added_ms + one.added_ms <= most_ms)
            best = max(affordable, key=lambda one: one.rate, default=None)
            if best is None or best.rate < least_rate:
                return
            planner.take(best)
            job.widened += _explain(job.network, best, total, motive, soc)
            job.classes = None

    if _needs_16_bits(planner):
        price = (FITTED.price_on_accelerator if soc.has_accelerator else FITTED.price_on_cpu) / narrow_ms
        spend((_MOST_SLOWDOWN - 1) * narrow_ms, price, _AMPLE, "the model is unusable at 8 bits throughout: ")
    if budget is not None:
        spend(budget * (narrow_ms + planner.added_ms - owed_ms) - narrow_ms, 0, 0, "")
    job.harms = _rank_layers(planner.errors)
    if adapted := planner.adapted_values:
        _add_adapters(job, adapted)


def _add_adapters(job: Job, values: list[Value]) -> None:
    """Moves the job to the network with adapters after `values`. An adapter is an identity, so no sample is read."""
    network, old_of = insert_adapters(job.network, values)
    statistics = {new: job.statistics[old] for new, old in old_of.items() if old in job.statistics}
    job.sensitivity = Sensitivity(
        {new: job.sensitivity.tensors[old_of[new]] for new in statistics},
        {new: job.sensitivity.sums[old] for new, old in zip(network.layers, job.network.layers, strict=True)},
        {new: job.sensitivity.inexact[old_of[new]] for new in statistics},
    )
    old_groups = {value: group for group in job.groups for value in group.members}
    job.groups = find_groups(network, job.numerics, 8, lambda value: statistics[value].extent)
    for group in job.groups:
        value, old = group.rounded[0], old_groups[old_of[group.rounded[0]]]
        is_adapter = (node := value.producer("mul")) and old_of.get(node.inputs[0]) is old_of[value]
        group.bits, group.weight_bits = 8 if is_adapter else old.bits, old.weight_bits
        if old in job.pixels:
            job.pixels[group] = job.pixels.pop(old)
    job.adapters = tuple(job.network.names[value] for value in values)
    job.network, job.statistics = network, job.statistics | statistics
    del job.noise


def _needs_16_bits(planner: Planner) -> bool:
    """Whether the error is of a kind that neither equalization nor fitting will mend.

    That is so when a few tensors spoil a model that is otherwise sound, or when the error enters at norms, softmaxes
    and the like. The error of a hard convolutional network is spread over all its layers.
    """
    errors = {group: error.total for group, error in planner.errors.items()}
    by_set = sorted((sum(map(errors.__getitem__, g.linked)) for g in errors if g is g.linked[0]), reverse=True)
    for count in range(1, min(_FEW, len(by_set) - 1) + 1):
        outliers, rest = sum(by_set[:count]), sum(by_set[count:])
        if (
            rest < _UNUSABLE
            and outliers > max(_NOTICEABLE, _DOMINANT * rest)
            and by_set[count - 1] > _DOMINANT * by_set[count]
        ):
            return True
    return sum(error for group, error in errors.items() if _meets_rigid_operator(group)) > _UNUSABLE


def _meets_rigid_operator(group: Group) -> bool:
    return any(node and traits_of(node).rigid for node in (*group.readers, *(value.node for value in group.rounded)))


def _explain(network: Network, widening: Widening, total: float, motive: str, soc: Soc) -> list[Widened]:
    """An entry for each layer that becomes 16-bit, or else for the one whose result it widens."""
    tensor = widening.groups[0].rounded[0]
    share = widening.benefit / total
    reason = f"{motive}rounding {network.names[tensor]!r} caused a predicted {share:.1%} of the output error"
    if soc.can_estimate:
        reason += f"; adds an estimated {widening.added_ms:.3f} ms"
    layers = [node for node in widening.readers if not copies(node)] or ([tensor.node] if tensor.node else [])
    return [Widened(name, reason) for name in dict.fromkeys(node.name for node in layers)]


def _rank_layers(errors: Mapping[Group, Error]) -> dict[str, float]:
    """Worst first. A tensor's error goes to the layer that reads it, or else to the one that wrote it."""
    harms: dict[str, float] = defaultdict(float)
    for group, error in errors.items():
        writers = [value.node for value in group.rounded if value.node]
        layer = next((node for node in (*group.layers, *group.readers, *writers) if computes(node)), None)
        if layer and error.total > 0:
            harms[layer.name] += error.total
    return dict(sorted(harms.items(), key=lambda harm: -harm[1]))
