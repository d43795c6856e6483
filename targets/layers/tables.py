"""Finds runs of elementwise layers that together are a function of one byte, and so one table."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from offramp.ir import Array, Function, Node, Value, interpret
from offramp.ir.ops import OPS
from offramp.targets.layers.arithmetic import all_codes
from offramp.targets.layers.definitions import Table
from offramp.targets.layers.lowering import is_layer_tensor, run_layer

_MAX_NODES = 8  # a pre-quantized hard swish or GELU, spelled out, has fewer


@dataclass(frozen=True)
class TableChain:
    """`layer` gives what `nodes` give, bit for bit, since it is made by running them on every code."""

    source: Value
    nodes: tuple[Node, ...]
    layer: Table
    private: bool  # whether nothing else needs the source


def _is_pointwise(node: Node) -> bool:
    if OPS[node.op].kind != "elementwise" or node.op == "bitcast" or not is_layer_tensor(node.output.type):
        return False
    return all(value.size == 1 if value.is_constant else value.shape == node.output.shape for value in node.inputs)


def _is_read_only_by(function: Function, value: Value, nodes: list[Node]) -> bool:
    return not function.is_result(value) and set(function.users[value]).issubset(nodes)


def find_table(function: Function, last: Node, most_nodes: int = _MAX_NODES) -> TableChain | None:
    """The longest such run that ends in `last`, and whose other results nothing outside it needs."""
    nodes: list[Node] = []
    frontier, found = {last.output}, None
    while len(nodes) < most_nodes:
        value = max(frontier, key=lambda item: item.serial)
        node = value.node
        if not node or not _is_pointwise(node) or (nodes and not _is_read_only_by(function, value, nodes)):
            break
        nodes = [node, *nodes]
        frontier = (frontier - {value}) | {operand for operand in node.inputs if not operand.is_constant}
        source, *others = frontier
        if not others and source.quant and source.quant.bits == 8 and is_layer_tensor(source.type):
            found = source, nodes
    if not found:
        return None
    source, nodes = found
    return TableChain(source, tuple(nodes), _tabulate(source, nodes), _is_read_only_by(function, source, nodes))


def _tabulate(source: Value, nodes: list[Node]) -> Table:
    assert source.quant

    def step(node: Node, operands: Sequence[Array]) -> list[Array]:
        return run_layer(node, [np.squeeze(operand) for operand in operands])  # the constants are single numbers

    return Table(source.type, dict(interpret(nodes, {source: all_codes(source.quant)}, step))[nodes[-1].output])
