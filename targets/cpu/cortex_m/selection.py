"""Gives each layer of bytes a Cortex-M kernel, and leaves the rest to the vector kernels, in plain C."""

from offramp.ir import Function, Node
from offramp.targets.cpu.cortex_m.convolutions import plan_convolution
from offramp.targets.cpu.cortex_m.dsp import Dsp
from offramp.targets.cpu.cortex_m.helium import Helium
from offramp.targets.cpu.cortex_m.primitives import Primitives
from offramp.targets.cpu.cortex_m.simple import plan_pool, plan_softmax, plan_sum, plan_table
from offramp.targets.cpu.cortex_m.streams import Stream, Streamed
from offramp.targets.cpu.kernel import Kernel
from offramp.targets.cpu.target import Target
from offramp.targets.cpu.tuned import KernelOptions, tuned_kernels
from offramp.targets.layers import definitions as layers
from offramp.targets.layers.lowering import layer_operands, lower
from offramp.targets.layers.tables import find_table


def _plan(node: Node, primitives: Primitives) -> Stream | None:
    match layer := lower(node):
        case layers.Convolution():
            return plan_convolution(layer, primitives)
        case layers.Elementwise():
            return plan_sum(layer, primitives)
        case layers.Pool():
            return plan_pool(layer)
        case layers.Softmax():
            return plan_softmax(layer)
    return None


def _kernel(function: Function, node: Node, primitives: Primitives, tap_all: bool) -> Streamed | None:
    chain = find_table(function, node, most_nodes=1) if tap_all else find_table(function, node)
    if chain and (looked_up := plan_table(chain.layer, primitives)):
        return looked_up.kernel_for(chain.nodes, [chain.source])
    operands = layer_operands(node)
    stream = None if any(value.is_constant for value in operands) else _plan(node, primitives)
    return stream.kernel_for([node], operands) if stream else None


def _is_better_fused(node: Node) -> bool:
    """As tensor expressions, these join the floats before them, which are then never stored, and need no stack."""
    return node.op == "transpose" or (node.op == "convert" and not node.inputs[0].quant)


def cortex_m_kernels(function: Function, target: Target, options: KernelOptions | None) -> list[Kernel]:
    primitives: Primitives = Helium() if "mve" in target.features else Dsp()
    kernels: list[Kernel] = []
    taken: set[Node] = set()
    for node in reversed(function.nodes):  # so that a table can absorb what feeds it
        if node in taken or node.bodies:
            continue
        if kernel := _kernel(function, node, primitives, bool(options and options.tap_all)):
            kernels.append(kernel)
            taken.update(kernel.nodes)
    return [*kernels, *tuned_kernels(function, target, options, taken.union(filter(_is_better_fused, function.nodes)))]
