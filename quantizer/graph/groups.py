"""How offloaded tensors are stored: which stay float, which share a format, and what the SoC's rules ask of each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import networkx as nx

from offramp.ir import Function, Node, Value
from offramp.ir.probes import rearranges
from offramp.ir.traits import MATRIX_PRODUCTS, copies
from offramp.quantizer.formats import Range
from offramp.quantizer.graph.gated_form import activation_of
from offramp.quantizer.graph.network import Network
from offramp.targets.soc import Numerics
from offramp.targets.soc.numerics import BOUNDED, CONSTANT, INPUT, layer_kind, lists

_RAMPS = ("silu", "hard_swish", "gelu", "gelu_tanh", "mish")  # these tend to the identity for large inputs
_LARGEST_STRETCH = 2.0  # a tensor with other readers shares the format of a concat if that costs it at most one bit


@dataclass(eq=False)
class Group:
    """Tensors with one format. Each of `rounded` is rounded to it, and the other `members` are copies."""

    members: list[Value] = field(default_factory=list)
    rounded: list[Value] = field(default_factory=list)
    readers: list[Node] = field(default_factory=list)
    bits: int = 8
    weight_bits: int = 16  # the most that the weights of the layers which read it may have
    symmetric: bool = False  # a layer that writes or reads it takes no zero point
    signed: bool = False  # a layer that writes or reads it takes no unsigned codes
    fixed: tuple[float, float] | None = None  # the range that the SoC prescribes
    linked: list["Group"] = field(default_factory=list, repr=False)  # the groups that must be as wide, itself included

    @property
    def layers(self) -> list[Node]:
        return [node for node in self.readers if node.op in MATRIX_PRODUCTS]

    def widen(self) -> None:
        for group in self.linked:
            group.bits = 16

    def conform(self, span: Range) -> Range:
        """The range nearest to `span` that the SoC's rules allow for this group."""
        if self.fixed:
            low, high = self.fixed
            low = -high if self.symmetric or self.bits == 16 else low
            # The codes stop one step short of `high`, which makes the step a power of two.
            return Range(low, high - (high - low) / 2**self.bits, self.bits, self.symmetric)
        low = -span.high if self.signed and span.low >= 0 else span.low
        return replace(span, low=low, bits=self.bits, symmetric=span.symmetric or self.symmetric)


def _float_results(function: Function, numerics: Numerics) -> set[Value]:
    """What stays float on its way out of a subgraph, so that unlike results need not share a scale."""
    leaving: set[Value] = set()
    for node in reversed(function.nodes):
        users = function.users[node.output]
        if all(user.op == "convert" and user.output.quant for user in users) or all(
            rearranges(user) and user.output in leaving for user in users
        ):
            leaving.add(node.output)
    floats: set[Value] = set()
    for node in function.nodes:
        joins_parts = node.op == "concat" or node.inputs[0] in floats
        stays_float = numerics.results == "float" or (numerics.results == "parts" and joins_parts)
        if node.output in leaving and not node.output.quant and (stays_float or not function.users[node.output]):
            floats.add(node.output)
    return floats


def find_sources(network: Network, numerics: Numerics) -> dict[Value, Value]:
    """Each tensor that is to be quantized, and the one whose format it has: itself, unless it is a copy."""
    sources: dict[Value, Value] = {}
    for function in network.subgraphs:
        leaving = _float_results(function, numerics)
        arriving = {value for value in function.params if not value.quant}
        for node in function.nodes:
            value, operand = node.output, node.inputs[0]
            if node.op == "transpose" and operand in arriving:
                arriving.add(value)
            elif value.dtype == "float32" and not value.quant and value not in leaving:
                keeps_format = copies(node) or (len(node.inputs) == 1 and lists(numerics.format_keeping_layers, node))
                inherits = keeps_format and node.op != "convert" and (operand in sources or operand.quant)
                sources[value] = sources.get(operand, operand) if inherits else value
    return sources


def find_groups(network: Network, numerics: Numerics, bits: int, extent: Callable[[Value], float]) -> list[Group]:
    """`extent` gives the width of a tensor's observed range."""
    sources = _calibrated_sources(network, numerics)
    return _make_groups(network, numerics, sources, _share_formats(network, numerics, sources, extent), bits)


def conform_ranges(network: Network, numerics: Numerics, ranges: Mapping[Value, Range]) -> dict[Value, Range]:
    """Makes ranges that may have been edited by hand obey the SoC's rules."""
    sources = _calibrated_sources(network, numerics)
    groups = _make_groups(network, numerics, sources, {source: source for source in sources.values()}, 8)
    group_of = {value: group for group in groups for value in group.members}
    for value, span in ranges.items():
        if span.bits > group_of[value].bits:
            group_of[value].widen()
    return {value: group_of[value].conform(span) for value, span in ranges.items()}


def _calibrated_sources(network: Network, numerics: Numerics) -> dict[Value, Value]:
    """Without the copies of pre-quantized tensors, whose format is given."""
    return {value: source for value, source in find_sources(network, numerics).items() if not source.quant}


def _fixed_range(value: Value, numerics: Numerics) -> tuple[float, float] | None:
    kind = layer_kind(value.node) if value.node else ""
    return BOUNDED[kind] if kind in numerics.fixed_scale_layers else None


def _share_formats(
    network: Network, numerics: Numerics, sources: Mapping[Value, Value], extent: Callable[[Value], float]
) -> dict[Value, Value]:
    """For each source, the one whose format it takes.

    A concat's operands take the concat's, so that it only copies. The operand of a SiLU or its like takes the result's
    if both are symmetric, so that large values are not rounded twice. State goes out in the format that it comes in
    with, so that it is not rounded again at each step, and an export can feed its codes back.
    """
    leaders = {value: value for value in sources.values()}
    for node in reversed(network.offloaded):
        operand = node.inputs[0]
        if operand in leaders and node.output in leaders and network.users[operand] == [node]:
            activation = activation_of(node)
            if activation and activation.kind in _RAMPS and not numerics.allows_zero_point(node):
                leaders[operand] = leaders[node.output]
        if node.op == "concat" and node.output in sources:
            for part in filter(sources.__contains__, node.inputs):
                source = sources[part]
                fits = network.users[source] == [node] or extent(node.output) <= _LARGEST_STRETCH * extent(source)
                if fits and leaders[source] is source and not _fixed_range(source, numerics):
                    leaders[source] = leaders[sources[node.output]]
    for pair in network.state_pairs:
        ends = {leaders[sources[value]] for value in _stored_forms(network, *pair) if value in sources}
        # The first in the graph leads, unless the SoC prescribes another's range.
        ordered = sorted((value for value in leaders if value in ends), key=lambda v: not _fixed_range(v, numerics))
        shared = [v for v in ordered if _fixed_range(v, numerics) in (None, _fixed_range(ordered[0], numerics))]
        leaders = {value: ordered[0] if leader in shared else leader for value, leader in leaders.items()}
    return leaders


def _stored_forms(network: Network, entering: Value, leaving: Value) -> list[Value]:
    """The conversions of an item of state on its way in, and the copies of it on its way out."""
    forms = [entering]
    for value in forms:
        forms += [user.output for user in network.users[value] if copies(user) and not value.producer("convert")]
    forms.append(leaving)
    while (node := forms[-1].node) and copies(node):
        forms.append(network.operands(node)[0])
    return forms


def _make_groups(
    network: Network, numerics: Numerics, sources: Mapping[Value, Value], leaders: Mapping[Value, Value], bits: int
) -> list[Group]:
    groups = {leader: Group(bits=bits, fixed=_fixed_range(leader, numerics)) for leader in leaders.values()}
    group_of = {value: groups[leaders[source]] for value, source in sources.items()}
    for value, group in group_of.items():
        group.members.append(value)
        group.readers += network.users[value]
        joined = value.producer("concat")
        if sources[value] is value and not (joined and all(group_of.get(part) is group for part in joined.inputs)):
            group.rounded.append(value)
    _apply_layer_rules(network, numerics, group_of)
    return list(groups.values())


def _apply_layer_rules(network: Network, numerics: Numerics, group_of: Mapping[Value, Group]) -> None:
    """Passes each layer's rules on to the groups that it reads and writes."""
    same_width: nx.Graph[Group] = nx.Graph()
    same_width.add_nodes_from(group_of.values())
    for node in network.offloaded:
        operands = [group_of[value] for value in node.inputs if value in group_of]
        result = [group_of[node.output]] if node.output in group_of else []
        if rearranges(node) and not result:
            continue  # it is part of the conversion of a result to floats
        kind = INPUT if node.op == "convert" and not operands else layer_kind(node)
        joins_constant = kind == "concat" and any(value.is_constant for value in node.inputs)  # it takes their format
        for group in operands + result:
            group.symmetric |= not numerics.allows_zero_point(CONSTANT if joins_constant else kind)
        for group in operands:
            group.signed |= lists(numerics.signed_operand_layers, kind)
        for group in result:
            group.signed |= lists(numerics.signed_result_layers, kind)
        # A dense layer that changes width is written as a convolution: see `adapters.as_convolutions`.
        if not any(lists(numerics.width_changing_layers, one) for one in (kind, kind.replace("dense", "conv2d"))):
            nx.add_path(same_width, operands + result)
    order = {group: place for place, group in enumerate(same_width)}
    for component in nx.connected_components(same_width):
        linked = sorted(component, key=order.__getitem__)
        for group in linked:
            group.linked = linked
