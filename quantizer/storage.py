"""Decides which offloaded tensors stay float, which share a format, and which are 16-bit at next to no cost."""

from collections.abc import Callable
from dataclasses import dataclass, field

from offramp.ir import Function, Node, Value
from offramp.ir.traits import MATRIX_PRODUCTS
from offramp.quantizer.network import Network, channels, rearranges

_TINY_CELLS = 4  # up to this many cells, a tensor is a gate or a vector of logits rather than a map
_ALIKE = 2.0  # a concat's operand that others read too gives up at most one bit to be copied as it is


@dataclass(eq=False)
class Group:
    """Tensors with one format. Each of `rounded` is rounded to it, and the other `members` are copies."""

    members: list[Value] = field(default_factory=list)
    rounded: list[Value] = field(default_factory=list)
    readers: list[Node] = field(default_factory=list)
    bits: int = 8

    @property
    def layers(self) -> list[Node]:
        return [node for node in self.readers if node.op in MATRIX_PRODUCTS]


def copies(node: Node) -> bool:
    """Whether each element of the result is one of the first operand's, or zero, so that its format will do."""
    if node.op == "resize2d":
        return all(float(at).is_integer() for axis in ("rows", "columns") for at in node.attrs[axis])
    if node.op == "pad":
        return bool(node.attrs["value"] == 0)
    return node.op == "max_pool2d" or (rearranges(node) and node.op != "concat")


def _leaving(function: Function) -> set[Value]:
    """What is only moved about on its way out. It stays float, so that unlike results never share a scale."""
    leaving: set[Value] = set()
    for node in reversed(function.nodes):
        users = function.users[node.output]
        if all(user.op == "convert" and user.output.quant for user in users) or all(
            rearranges(user) and user.output in leaving for user in users
        ):
            leaving.add(node.output)
    return {value for value in leaving if not value.quant}


def find_sources(network: Network) -> dict[Value, Value]:
    """Each tensor that is to be quantized, and the one whose format it has: itself, unless it is a copy."""
    sources: dict[Value, Value] = {}
    for function in network.subgraphs:
        leaving = _leaving(function)
        arriving = {value for value in function.params if not value.quant}
        for node in function.nodes:
            value, operand = node.output, node.inputs[0]
            if node.op == "transpose" and operand in arriving:
                arriving.add(value)
            elif value.dtype == "float32" and not value.quant and value not in leaving:
                inherits = copies(node) and node.op != "convert" and (operand in sources or operand.quant)
                sources[value] = sources.get(operand, operand) if inherits else value
    return sources


def find_groups(network: Network, bits: int, extent: Callable[[Value], float]) -> list[Group]:
    """`extent` gives the width of a tensor's observed range."""
    sources = {value: source for value, source in find_sources(network).items() if not source.quant}
    leaders = {value: value for value in sources.values()}
    for node in reversed(network.offloaded):
        if node.op == "concat" and node.output in sources:
            for part in filter(sources.__contains__, node.inputs):
                source = sources[part]
                private = network.users[source] == [node]
                if leaders[source] is source and (private or extent(node.output) <= _ALIKE * extent(source)):
                    leaders[source] = leaders[node.output]

    groups = {leader: Group() for leader in leaders.values()}
    group_of = {value: groups[leaders[source]] for value, source in sources.items()}
    for value, group in group_of.items():
        group.members.append(value)
        group.readers += network.users[value]
        joined = value.producer("concat")
        if sources[value] is value and not (joined and all(group_of.get(part) is group for part in joined.inputs)):
            group.rounded.append(value)
    upstream, scores = _upstream_of_layers(network), find_scores(network)
    for group in groups.values():
        group.bits = 16 if _is_cheap_to_widen(group, upstream, scores) else bits
    return list(groups.values())


def _upstream_of_layers(network: Network) -> set[Value]:
    """What a convolution or matrix product of the same subgraph depends on."""
    upstream: set[Value] = set()
    for node in reversed(network.offloaded):
        if node.op in MATRIX_PRODUCTS or node.output in upstream:
            upstream.update(node.inputs)
    return upstream


def _is_cheap_to_widen(group: Group, upstream: set[Value], scores: set[Value]) -> bool:
    def is_small(value: Value) -> bool:
        return value.size <= _TINY_CELLS * channels(value) or value.producer("avg_pool2d") is not None

    if group.layers:
        return False
    is_tail = upstream.isdisjoint(group.members)
    return is_tail or all(map(is_small, group.rounded)) or scores.issuperset(group.members)


def find_scores(network: Network) -> set[Value]:
    """What only softmaxes read, through nothing but movement and additions: attention scores, masks and logits."""
    scores: set[Value] = set()
    results = set(network.results)

    def passes(node: Node) -> bool:
        return (node.op == "add" or rearranges(node)) and "activation" not in node.attrs and node.output in scores

    for node in reversed(network.nodes):
        for value in set(node.outputs) - results:
            if network.users[value] and all(user.op == "softmax" or passes(user) for user in network.users[value]):
                scores.add(value)
    return scores
