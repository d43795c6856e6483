"""Mixed precision: which tensors of an 8-bit model get 16 bits. A layer is as wide as the tensor that it reads."""

import difflib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from offramp.errors import OfframpError
from offramp.ir import Node, Value
from offramp.ir.traits import FUNCTIONS, SOFTMAXES, computes
from offramp.quantizer.calibration import Widened
from offramp.quantizer.network import Network
from offramp.quantizer.storage import Group, copies
from offramp.quantizer.widths import Rounding, Step, WidthPlanner, may_widen
from offramp.targets.mma import timing
from offramp.targets.soc import Soc

_RIGID = ("normalize", *SOFTMAXES, *FUNCTIONS, "div", "grid_sample")  # gains cannot even out the range at these
# Errors are shares of the outputs' power.
_UNUSABLE = 0.05  # 13 dB
_NOTICEABLE = 0.02  # 17 dB
_AMPLE = 3e-4  # 35 dB: no more is worth any time
_MOST_SLOWDOWN = 1.5  # without a budget
_FEW = 8  # so many sets of tensors may be the outliers of a model,
_DOMINANT = 10  # if they cause this many times the error of the others, both one by one and together
# The error that a step must remove to be worth doubling the time. Chosen on DINOv2-small and ViT-B,
# and higher for an accelerator, whose tools may not import 16-bit tensors and which users choose for speed.
_PRICE_ON_CPU, _PRICE_ON_ACCELERATOR = 0.03, 0.1


@dataclass(frozen=True)
class Harm:
    """What quantizing a layer is predicted to cost. `widen` and `deny` both accept the name in `layer`."""

    layer: str
    share: float  # the power of the error, over that of the outputs
    bits: int  # at 16, only keeping the layer in float can still help


def widen_by_name(network: Network, groups: Iterable[Group], names: Sequence[str], soc: Soc) -> list[Widened]:
    """Widens what each named layer reads and writes.

    A layer goes by its result's name, or that of any source node that was fused into it. An input's name stands for
    the layers that read it.
    """
    group_of = {value: group for group in groups for value in group.members}
    nodes = _nodes_by_name(network)
    widened: dict[str, str] = {}
    for name in dict.fromkeys(names):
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
    return [Widened(layer, reason) for layer, reason in widened.items()]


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


def widen_by_error(network: Network, planner: WidthPlanner, soc: Soc, budget: float | None) -> list[Widened]:
    """First what the model is unusable without, and then what `budget` times the time of that will buy.

    Both go greedily, by predicted error removed per estimated millisecond. The budget also pays for what was wide.
    """
    narrow_ms, total, owed_ms = timing.estimate(network.module, soc, 8).total_ms, planner.error, planner.added_ms
    widened: list[Widened] = []

    def spend(most_ms: float, least_rate: float, enough: float, motive: str) -> None:
        while planner.error > enough:
            affordable = (step for step in planner.steps() if planner.added_ms + step.added_ms <= most_ms)
            step = max(affordable, key=lambda step: step.rate, default=None)
            if step is None or step.rate < least_rate:
                return
            planner.take(step)
            widened.extend(_explain(network, step, total, motive, soc))

    if _needs_16_bits(planner):
        price = (_PRICE_ON_ACCELERATOR if soc.has_accelerator else _PRICE_ON_CPU) / narrow_ms
        spend((_MOST_SLOWDOWN - 1) * narrow_ms, price, _AMPLE, "the model is unusable at 8 bits throughout: ")
    if budget is not None:
        spend(budget * (narrow_ms + planner.added_ms - owed_ms) - narrow_ms, 0, 0, "")
    return widened


def _needs_16_bits(planner: WidthPlanner) -> bool:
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
    return any(node.op in _RIGID for node in group.readers) or any(value.producer(*_RIGID) for value in group.rounded)


def _explain(network: Network, step: Step, total: float, motive: str, soc: Soc) -> list[Widened]:
    """An entry for each layer that the step makes 16-bit, or else for the one whose result it widens."""
    tensor = step.groups[0].rounded[0]
    reason = (
        f"{motive}rounding {network.names[tensor]!r} caused a predicted {step.benefit / total:.1%} of the output error"
    )
    if soc.can_estimate:
        reason += f"; adds an estimated {step.added_ms:.3f} ms"
    layers = [node for node in step.readers if not copies(node)] or ([tensor.node] if tensor.node else [])
    return [Widened(name, reason) for name in dict.fromkeys(node.name for node in layers)]


def rank_layers(errors: Mapping[Group, Rounding]) -> tuple[Harm, ...]:
    """Worst first. A tensor's error goes to the layer that reads it, or else to the one that wrote it."""
    harms: dict[str, Harm] = {}
    for group, error in errors.items():
        writers = [value.node for value in group.rounded if value.node]
        layer = next((node for node in (*group.layers, *group.readers, *writers) if computes(node)), None)
        if layer and error.total > 0:
            known = harms.get(layer.name, Harm(layer.name, 0.0, group.bits))
            harms[layer.name] = Harm(layer.name, known.share + error.total, min(known.bits, group.bits))
    return tuple(sorted(harms.values(), key=lambda harm: -harm.share))
