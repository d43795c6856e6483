"""Mixed precision: which tensors of an 8-bit model go to 16 bits. A layer is as wide as the tensor that it reads."""

import difflib
from collections import defaultdict
from collections.abc import Iterable, Sequence

from offramp.errors import OfframpError
from offramp.ir import Node
from offramp.quantizer.calibration import Widened
from offramp.quantizer.equalization import Gains
from offramp.quantizer.network import Network
from offramp.quantizer.noise import NoiseModel
from offramp.quantizer.storage import Group, copies
from offramp.targets.mma import timing
from offramp.targets.soc import Soc

_NEGLIGIBLE = 1e-3  # of the predicted error: not worth any time


def _names(node: Node) -> list[str]:
    return [origin.name for origin in node.origins] + ([node.output.label.name] if node.output.label else [])


def widen_by_name(network: Network, groups: Iterable[Group], names: Sequence[str]) -> list[Widened]:
    """Widens what each named layer reads and writes. A layer goes by its own name or its result's."""
    group_of = {value: group for group in groups for value in group.members}
    nodes: dict[str, list[Node]] = defaultdict(list)
    for node in network.offloaded:
        for name in _names(node) if node.op != "convert" else ():
            nodes[name].append(node)
    widened: dict[str, str] = {}
    for name in dict.fromkeys(names):
        touched = [group_of[v] for node in nodes.get(name, ()) for v in (*node.inputs, node.output) if v in group_of]
        if not touched:
            raise OfframpError(f"cannot widen {name!r}: {_why_not(network, name, nodes)}")
        for group in touched:
            group.widen()
        widened[name] = "asked for by name"
        for node in (node for group in touched for node in group.layers if node not in nodes[name]):
            widened.setdefault(node.name, f"shares a tensor with {name!r}")
    return [Widened(layer, reason) for layer, reason in widened.items()]


def _why_not(network: Network, name: str, offloaded: Iterable[str]) -> str:
    if name in offloaded:
        return "it has no tensor that calibration quantizes"
    if any(origin.name == name for node in network.nodes for origin in node.origins):
        return "it runs on the CPU"
    close = difflib.get_close_matches(name, offloaded, 3)
    return "no offloaded layer has that name" + (f"; did you mean {' or '.join(map(repr, close))}?" if close else "")


def widen_within_budget(
    network: Network, groups: Sequence[Group], model: NoiseModel, gains: Gains, soc: Soc, budget: float
) -> list[Widened]:
    """Greedily, by predicted error removed per estimated millisecond added. What is already wide is paid for first."""
    extra = {node: timing.layer_ms(node, soc, 16) - timing.layer_ms(node, soc, 8) for node in network.offloaded}

    def readers(chosen: Iterable[Group]) -> set[Node]:
        return {node for one in chosen for group in one.linked for node in group.readers if node in extra}

    def added_ms(nodes: set[Node]) -> float:
        return sum(sorted(extra[node] for node in nodes))

    wide = readers(group for group in groups if group.bits == 16)
    spare = (budget - 1) * timing.estimate(network.module, soc, 8).total_ms - added_ms(wide)
    errors = dict.fromkeys(groups, 0.0)
    for tensor in model.tensors:
        errors[tensor.group] += tensor.predict(gains.of)[0]
    for weights in model.weights:
        if weights.source:
            errors[weights.source] += weights.predict(gains.of)[0]
    total = sum(errors.values())

    widened: list[Widened] = []
    candidates = [group for group in groups if group.bits == 8 and errors[group] > _NEGLIGIBLE * total]
    while True:
        costs = {group: added_ms(readers([group]) - wide) for group in candidates}
        if not (candidates := [group for group in candidates if costs[group] <= spare]):
            return widened
        best = max(candidates, key=lambda group: sum(map(errors.__getitem__, group.linked)) / (costs[group] + 1e-6))
        best.widen()
        candidates = [group for group in candidates if group.bits == 8]
        spare -= costs[best]
        weights_too = " and weights" if best.layers else ""
        reason = (
            f"rounding its input {network.names[best.rounded[0]]!r}{weights_too} caused a "
            f"predicted {errors[best] / total:.1%} of the output error; adds an estimated {costs[best]:.3f} ms"
        )
        named = [node for group in best.linked for node in group.readers if not copies(node)] or best.readers
        widened += [Widened(name, reason) for name in dict.fromkeys(node.name for node in named if node not in wide)]
        wide |= readers([best])
