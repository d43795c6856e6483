"""Estimates how long a model takes on a SoC. Nothing here is measured: docs/socs.md compares it with real boards.

The estimate is a sum of terms that each depend on one layer, tensor or subgraph, so the partitioner can minimise it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from offramp.ir import Function, Module, Node, Value
from offramp.ir.traits import WEIGHTED
from offramp.targets.mma import accelerator, arm
from offramp.targets.soc import Soc


@dataclass(frozen=True)
class Estimate:
    """Milliseconds for each node of `main` and of its subgraphs. A subgraph's call holds only its hand-over."""

    layers: Mapping[Node, float]
    accelerator_ms: float
    handover_ms: float
    arm_ms: float

    @property
    def total_ms(self) -> float:
        return self.accelerator_ms + self.handover_ms + self.arm_ms


def estimate(module: Module, soc: Soc, bits: int = 8) -> Estimate:
    """One run of a partitioned module. `bits` is the width of the offloaded layers that are not quantized yet."""
    offloaded, handovers = {}, {}
    for call in subgraph_calls(module):
        offloaded.update(_subgraph_ms(call.attrs["function"], soc, bits))
        crossings = sum(crossing_ms(value, soc) for value in (*call.inputs, *call.outputs))
        handovers[call] = dispatch_ms(soc) + crossings
    on_arm = {node: arm_ms(node, soc) for node in module.main.nodes if node not in handovers}
    return Estimate(
        offloaded | handovers | on_arm, *(math.fsum(part.values()) for part in (offloaded, handovers, on_arm))
    )


def subgraph_calls(module: Module) -> list[Node]:
    return [node for node in module.main.nodes if node.attrs.get("device") == "accelerator"]


def _subgraph_ms(function: Function, soc: Soc, bits: int) -> dict[Node, float]:
    """In a quantized subgraph, scaling or padding a float tensor is free: it is done while that tensor is converted."""
    quantized = any(node.output.quant for node in function.nodes)

    def absorbed(node: Node) -> bool:
        live = [value for value in node.inputs if not value.is_constant]
        return quantized and node.op in ("mul", "add", "pad") and len(live) == 1 and not live[0].quant

    return {node: 0.0 if absorbed(node) else layer_ms(node, soc, bits) for node in function.nodes}


def dispatch_ms(soc: Soc) -> float:
    """Handing a subgraph over and getting it back, apart from its tensors."""
    return soc.accelerator.dispatch_ms if soc.accelerator else 0.0


def crossing_ms(value: Value, soc: Soc) -> float:
    """Moving one tensor into or out of a subgraph. It is converted, and on its way to an accelerator passes DDR."""
    if not soc.accelerator:
        return arm.conversion_ms(value, soc.arm or arm.NOMINAL)
    return accelerator.ddr_ms(value.type.nbytes, soc)


def layer_ms(node: Node, soc: Soc, bits: int = 8) -> float:
    """One offloaded layer. An accelerator's DMA runs beside its arithmetic, so the slower of the two counts."""
    if not soc.accelerator:
        return arm.node_ms(node, soc.arm or arm.NOMINAL, operand_bytes(node, bits))
    terms = layer_terms(node, soc, bits)
    ms = soc.accelerator.layer_setup_us / 1e3 + max(terms.values()) if terms else 0.0
    if not soc.numerics.fuses(node):
        ms += accelerator.activation_ms(node, soc.accelerator, operand_bytes(node, bits))
    return ms


def layer_terms(node: Node, soc: Soc, bits: int = 8) -> dict[accelerator.Resource, float]:
    """The milliseconds for which a layer keeps each part of the accelerator busy."""
    return accelerator.busy_ms(node, soc, operand_bytes(node, bits)) if soc.accelerator else {}


def arm_ms(node: Node, soc: Soc) -> float:
    """One node that is in no subgraph."""
    return arm.node_ms(node, soc.arm or arm.NOMINAL)


def operand_bytes(node: Node, bits: int) -> int:
    """Bytes per operand. The accelerator has no float mode, so a subgraph kept in float is priced as 8-bit."""
    live = [value.quant.bits for value in node.inputs if value.quant and not value.is_constant]
    weights = node.inputs[1].quant if live and node.op in WEIGHTED else None
    return 2 if 16 in (live or [bits]) or (weights and weights.bits == 16) else 1
