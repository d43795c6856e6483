"""Finds the arithmetic after a model's last layer that 8 bits would coarsen, such as the decoding of boxes.

A detector predicts small offsets, scales them by each level's stride and adds a grid of anchors. The result spans the
picture, so its step is several pixels, which no signal-to-noise ratio shows and every small box does. Such arithmetic
costs the CPU next to nothing.
"""

import itertools

import numpy as np

from offramp.ir import Node, Value
from offramp.ir.traits import MATRIX_PRODUCTS
from offramp.quantizer.dynamic_range import NeedsFloat
from offramp.quantizer.network import Network, Samples
from offramp.quantizer.observer import Statistics, observe
from offramp.quantizer.options import Progress

_SAMPLES = 4
_LARGEST_COARSENING = 3.0  # a detector's strides span a factor of 4 or more
_REASON = "it decodes the last layer's results, and would lose their resolution in 8 bits"


def refuse_coarse_decoding(network: Network, samples: Samples, progress: Progress) -> None:
    """Raises `NeedsFloat` for the layers that coarsen, and all that follow them."""
    candidates = [node for node in _tail(network) if _has_varying_constant(node)]
    if not candidates:
        return
    values = [value for node in candidates for value in (*node.inputs, node.output) if not value.is_constant]
    statistics = observe(network, list(itertools.islice(samples, _SAMPLES)), values, progress)
    decoded = {node.output for node in candidates if _coarsens(node, statistics)}
    for node in network.nodes:
        if not decoded.isdisjoint(network.operands(node)):
            decoded.update(node.outputs)
    if decoded and not any(value.quant for value in decoded):  # else the model itself rounds them
        raise NeedsFloat({node.name: _REASON for node in network.offloaded if node.output in decoded})


def _tail(network: Network) -> list[Node]:
    """The offloaded nodes that come after a matrix product, and before none."""
    after: set[Value] = set()
    before: set[Value] = set()
    for node in network.nodes:
        if node.op in MATRIX_PRODUCTS or not after.isdisjoint(network.operands(node)):
            after.update(node.outputs)
    for node in reversed(network.nodes):
        if node.op in MATRIX_PRODUCTS or not before.isdisjoint(node.outputs):
            before.update(network.operands(node))
    return [node for node in network.offloaded if node.output in after and node.output not in before]


def _has_varying_constant(node: Node) -> bool:
    if node.op not in ("add", "sub", "mul") or node.output.quant:
        return False
    return any(value.is_constant and np.ptp(value.array) > 0 for value in node.inputs)


def _coarsens(node: Node, statistics: Statistics) -> bool:
    """Whether the result's step is much larger than the operand's step is once it has been through the node."""
    live, constant = sorted(node.inputs, key=lambda value: value.is_constant)
    if node.op != "mul":
        return statistics[node.output].extent > _LARGEST_COARSENING * statistics[live].extent
    factors = np.abs(constant.array[constant.array != 0])
    return bool(factors.max() > _LARGEST_COARSENING * factors.min())
