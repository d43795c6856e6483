"""Estimates how long a model takes on a SoC. Nothing here is measured: docs/socs.md compares it with real boards.

The estimate is a sum of terms that each depend on one layer, tensor or subgraph, so the partitioner can minimise it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from offramp.ir import Function, Module, Node, Value
from offramp.ir.cost import macs
from offramp.ir.traits import WEIGHTED
from offramp.targets.soc import Soc

Bound = Literal["matrix unit", "depthwise", "vector unit", "DDR"]

_VECTOR_PASSES = {"softmax": 4, "normalize": 3, "div": 3}  # over the data; other layers make one

# The Arm side. These are assumptions: only the convolution rate in the description has a published source.
_ARM_CALL_MS = 0.002
_ARM_DDR_BYTES, _ARM_CACHE_BYTES = 2, 8  # per cycle, for all cores together
_ARM_SIMPLE = ("add", "sub", "mul", "minimum", "maximum", "neg", "abs", "where", "cast", "convert", "prelu", "reduce")
_ARM_SIMPLE_CYCLES, _ARM_OTHER_CYCLES = 0.5, 4  # per element and core
_ARM_COPIES = ("concat", "slice", "pad", "broadcast")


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
        handovers[call] = soc.accelerator.dispatch_ms + crossings
    on_arm = {node: arm_ms(node, soc) for node in module.main.nodes if node not in handovers}
    return Estimate(
        offloaded | handovers | on_arm, *(math.fsum(part.values()) for part in (offloaded, handovers, on_arm))
    )


def subgraph_calls(module: Module) -> list[Node]:
    return [node for node in module.main.nodes if node.attrs.get("device") == "accelerator"]


def _subgraph_ms(function: Function, soc: Soc, bits: int) -> dict[Node, float]:
    """Once a subgraph is quantized, what still reads floats is part of its input conversion or of a requantization."""
    quantized = any(node.output.quant for node in function.nodes)

    def absorbed(node: Node) -> bool:
        live = [value for value in node.inputs if not value.is_constant]
        return quantized and node.op in ("mul", "add", "pad") and len(live) == 1 and not live[0].quant

    return {node: 0.0 if absorbed(node) else layer_ms(node, soc, bits) for node in function.nodes}


def crossing_ms(value: Value, soc: Soc) -> float:
    """Moving one tensor into or out of a subgraph: it passes through DDR, and is converted on the way."""
    return _ddr_ms(value.type.nbytes, soc)


def layer_ms(node: Node, soc: Soc, bits: int = 8) -> float:
    """One layer on the accelerator. DMA runs beside the arithmetic, so the slower of the two counts."""
    terms = layer_terms(node, soc, bits)
    return soc.accelerator.layer_setup_us / 1e3 + max(terms.values()) if terms else 0.0


def layer_terms(node: Node, soc: Soc, bits: int = 8) -> dict[Bound, float]:
    """The milliseconds for which a layer keeps each resource busy. Empty for a node that is no layer of its own."""
    # A conversion is part of a crossing or of the layer before it, and a concatenation's parts are written in place.
    if _is_view(node) or node.op in ("convert", "concat"):
        return {}
    unit, width = soc.accelerator, operand_bytes(node, bits)
    lanes = unit.vector_bytes / width
    cycles: dict[Bound, float] = {"vector unit": _vector_elements(node) / lanes / unit.vector_efficiency}
    if is_depthwise(node):
        cycles["depthwise"] = macs(node) / lanes / unit.depthwise_efficiency
    elif macs(node):
        slowdown = 1 if width == 1 else unit.matrix_size**2 / unit.macs_per_cycle_16bit
        regrouping = (node.attrs.get("groups", 1) - 1) * unit.group_setup_us * 1e3 * unit.clock_ghz
        cycles["matrix unit"] = _matrix_rows(node, unit.matrix_size) * slowdown / unit.matrix_efficiency + regrouping
    terms = {bound: count / unit.clock_ghz / 1e6 for bound, count in cycles.items()}
    return terms | {"DDR": _ddr_ms(_ddr_bytes(node, soc, width), soc)}


def operand_bytes(node: Node, bits: int) -> int:
    """Bytes per operand. The accelerator has no float mode, so a subgraph kept in float is priced as 8-bit."""
    live = [value.quant.bits for value in node.inputs if value.quant and not value.is_constant]
    weights = node.inputs[1].quant if live and node.op in WEIGHTED else None
    return 2 if 16 in (live or [bits]) or (weights and weights.bits == 16) else 1


def is_depthwise(node: Node) -> bool:
    return node.op in ("conv2d", "conv2d_transpose") and node.attrs["groups"] > 1 and node.inputs[1].shape[3] == 1


def _is_view(node: Node) -> bool:
    return node.op in ("reshape", "bitcast")


def _matrix_rows(node: Node, size: int) -> int:
    """Cycles of the matrix unit, which multiplies two tiles of `size` by `size` in `size` cycles, full or not."""
    filters, groups = node.output.shape[-1], node.attrs.get("groups", 1)
    positions = node.output.size // filters
    depth = -(-macs(node) // node.output.size)
    if node.op == "matmul":
        groups, positions = positions // node.output.shape[-2], node.output.shape[-2]
    elif groups > 1:  # narrow groups share a tile, along its diagonal
        together = min(max(size // (filters // groups), 1), groups)
        groups, filters, depth = -(-groups // together), filters // groups * together, depth * together
    tiles: int = groups * math.prod(-(-extent // size) for extent in (positions, depth, filters))
    return tiles * size


def _vector_elements(node: Node) -> int:
    """How many elements pass through the vector unit: each operand is loaded, and each result stored."""
    loaded = sum(value.size for value in node.inputs if not value.is_constant)
    if node.op in ("max_pool2d", "avg_pool2d"):
        loaded = max(loaded, node.output.size * sum(node.attrs["window"].kernel))  # rows, then columns
    elif node.op == "slice":
        loaded = node.output.size
    return (loaded + node.output.size) * _VECTOR_PASSES.get(node.op, 1)


def _ddr_bytes(node: Node, soc: Soc, width: int) -> float:
    """Weights always come from DDR. So does the part of a layer's maps that on-chip memory cannot hold."""
    weights = sum(value.size for value in node.inputs if value.is_constant) * width
    maps = sum(value.size for value in (*node.inputs, *node.outputs) if not value.is_constant) * width
    return weights + max(maps - soc.memory.on_chip_bytes, 0)


def _ddr_ms(count: float, soc: Soc) -> float:
    return count / min(soc.memory.ddr_gb_per_s, soc.accelerator.dma_gb_per_s) / 1e6


def arm_ms(node: Node, soc: Soc) -> float:
    """One node on the Arm cores. A branch counts as its slower side, and a loop as one trip."""
    if node.bodies:
        totals = [sum(arm_ms(inner, soc) for inner in body.nodes) for body in node.bodies]
        return _ARM_CALL_MS + (max(totals) if node.op == "if" else sum(totals))
    if _is_view(node):
        return 0.0
    arm = soc.arm
    read = (node.output,) if node.op in ("slice", "gather") else node.inputs
    maps = sum(value.type.nbytes for value in (*read, node.output) if not value.is_constant)
    streamed = sum(value.type.nbytes for value in read if value.is_constant) + max(maps - 1024 * arm.cache_kb, 0)
    memory = (maps / _ARM_CACHE_BYTES + streamed / _ARM_DDR_BYTES) / arm.clock_ghz
    if count := macs(node):
        compute = count / arm.gmacs_per_s
    elif "window" in node.attrs:
        compute = node.output.size * node.attrs["window"].taps * _ARM_SIMPLE_CYCLES / arm.cores / arm.clock_ghz
    else:
        each = _ARM_SIMPLE_CYCLES if node.op in (*_ARM_SIMPLE, *_ARM_COPIES) else _ARM_OTHER_CYCLES
        compute = max(value.size for value in (*read, node.output)) * each / arm.cores / arm.clock_ghz
    return _ARM_CALL_MS + max(compute, memory) / 1e6
