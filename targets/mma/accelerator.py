"""How long a layer keeps each part of a matrix accelerator busy."""

import math
from typing import Literal

from offramp.ir import Node
from offramp.ir.cost import macs
from offramp.ir.traits import traits_of
from offramp.targets.soc import Accelerator, Soc
from offramp.targets.soc.operators import is_depthwise

Resource = Literal["matrix unit", "depthwise", "vector unit", "DDR"]


def busy_ms(node: Node, soc: Soc, width: int) -> dict[Resource, float]:
    """For operands of `width` bytes. Empty for a node that is no layer of its own."""
    # A conversion is part of a crossing or of the layer before it, and a concatenation's parts are written in place.
    if not traits_of(node).passes:
        return {}
    assert soc.accelerator
    unit = soc.accelerator
    lanes = unit.vector_bytes / width
    cycles: dict[Resource, float] = {"vector unit": _vector_elements(node) / lanes / unit.vector_efficiency}
    if is_depthwise(node):
        cycles["depthwise"] = macs(node) / lanes / unit.depthwise_efficiency
    elif macs(node):
        cycles["matrix unit"] = _matrix_cycles(node, unit, width)
    terms = {resource: count / unit.clock_ghz / 1e6 for resource, count in cycles.items()}
    return terms | {"DDR": ddr_ms(_ddr_bytes(node, soc, width), soc)}


def _matrix_cycles(node: Node, unit: Accelerator, width: int) -> float:
    """The matrix unit multiplies square tiles, and takes as long over one that is part empty.

    Each group of a convolution is a product of its own. The next one is set up meanwhile, so only a group that is
    done sooner than that waits for it.
    """
    size, filters, groups = unit.matrix_size, node.output.shape[-1], node.attrs.get("groups", 1)
    positions = node.output.size // filters
    depth = -(-macs(node) // node.output.size)
    products = positions // node.output.shape[-2] if node.op == "matmul" else 1
    tiles: int = math.prod(-(-extent // size) for extent in (positions // products, depth, filters // groups))
    rate = unit.macs_per_cycle_16bit if width == 2 else unit.macs_per_cycle_8bit or size**2
    each = tiles * size**3 / rate / unit.matrix_efficiency
    setup = unit.group_setup_us * 1e3 * unit.clock_ghz
    return float(products * each + (groups - 1) * max(each, setup))


def activation_ms(node: Node, unit: Accelerator, width: int) -> float:
    """A pass of its own over a layer's result, for an activation that the accelerator cannot fuse."""
    cycles = 2 * node.output.size * width / unit.vector_bytes / unit.vector_efficiency
    return unit.layer_setup_us / 1e3 + cycles / unit.clock_ghz / 1e6


def _vector_elements(node: Node) -> int:
    """How many elements pass through the vector unit: each operand is loaded, and each result stored."""
    loaded = sum(value.size for value in node.inputs if not value.is_constant)
    traits = traits_of(node)
    if traits.reads == "windows":
        loaded = max(loaded, node.output.size * sum(node.attrs["window"].kernel))  # rows, then columns
    elif traits.reads == "picks":
        loaded = node.output.size
    return (loaded + node.output.size) * traits.passes


def _ddr_bytes(node: Node, soc: Soc, width: int) -> float:
    """Weights always come from DDR. So does the part of a layer's maps that on-chip memory cannot hold."""
    weights = sum(value.size for value in node.inputs if value.is_constant) * width
    maps = sum(value.size for value in (*node.inputs, *node.outputs) if not value.is_constant) * width
    return weights + max(maps - soc.on_chip_bytes, 0)


def ddr_ms(count: float, soc: Soc) -> float:
    assert soc.accelerator and soc.memory
    return count / min(soc.memory.ddr_gb_per_s, soc.accelerator.dma_gb_per_s) / 1e6
