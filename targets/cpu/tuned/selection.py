"""Gives each layer its fastest kernel, and fuses neighbours where that changes no bit of an integer result."""

from collections.abc import Sequence

import numpy as np

from offramp.ir import Function, Node, Value
from offramp.ir.traits import WEIGHTED
from offramp.targets.cpu.kernel import Kernel
from offramp.targets.cpu.target import Target
from offramp.targets.cpu.tuned import simple
from offramp.targets.cpu.tuned.conv import Direct, plan_conv
from offramp.targets.cpu.tuned.depthwise import is_depthwise, plan_depthwise
from offramp.targets.cpu.tuned.epilogue import Tail
from offramp.targets.cpu.tuned.gemm import FMA_F32
from offramp.targets.cpu.tuned.maps import plan_map
from offramp.targets.cpu.tuned.shape import KernelPlan
from offramp.targets.cpu.tuned.winograd import plan_winograd
from offramp.targets.layers import definitions as layers
from offramp.targets.layers.lowering import layer_operands, lower

_WORTH_NOT_STORING = 256 << 10


def _kernel(plan: KernelPlan, nodes: Sequence[Node], inputs: Sequence[Value]) -> Kernel:
    return Kernel(tuple(nodes), tuple(inputs), nodes[-1].outputs, plan.source, plan.weights, 0, plan.workspace_bytes)


def _plan_convolution(layer: layers.Convolution, tail: Tail | None, target: Target) -> KernelPlan:
    if plan := plan_depthwise(layer, tail, target):
        return plan
    direct, transformed = plan_conv(layer, tail, target), plan_winograd(layer, tail, target)
    return transformed if transformed and transformed.cycles < direct.cycles else direct


def _depthwise_with_source(function: Function, node: Node, layer: layers.Convolution, target: Target) -> Kernel | None:
    """Floats only: every layer of a quantized subgraph stores its result, so that it can be compared."""
    value = node.inputs[0]
    producer = value.producer("conv2d")
    if not producer or value.quant or value.type.nbytes < _WORTH_NOT_STORING or function.sole_user(value) is not node:
        return None
    source = lower(producer) if is_depthwise(layer) else None
    if not isinstance(source, layers.Convolution) or source.input.quant or source.groups > 1:
        return None
    # Every block of channels reads the source's input again, and wide windows are better served by Winograd.
    if source.input.size > value.size or (source.window.taps > 1 and source.input.shape[3] > 4):
        return None
    plan = plan_depthwise(layer, None, target, Direct(source, None, target, FMA_F32))
    return _kernel(plan, [producer, node], producer.inputs[:1]) if plan else None


def _convolution_with_tail(function: Function, node: Node, layer: layers.Elementwise, target: Target) -> Kernel | None:
    """A convolution whose float result only feeds a residual add, or a gain per channel."""
    if node.op not in ("add", "mul"):
        return None
    for value, other in sorted([node.inputs, node.inputs[::-1]], key=lambda pair: -pair[0].serial):
        producer = value.producer(*WEIGHTED)
        if not producer or value.quant or value is other or value.shape != node.output.shape:
            continue
        convolution = lower(producer) if function.sole_user(value) is node else None
        if not isinstance(convolution, layers.Convolution):
            continue
        per_channel = other.is_constant and other.size == (other.shape or (1,))[-1]
        if node.op == "mul" and per_channel and convolution.output.curve and not layer.output.activation:
            tail, inputs = (
                Tail(layer.output, np.broadcast_to(other.array.ravel(), value.shape[-1])),
                producer.inputs[:1],
            )
        elif node.op == "add" and _takes_residual(convolution, other, node.output):
            tail, inputs = Tail(layer.output), (producer.inputs[0], other)
        else:
            continue
        return _kernel(_plan_convolution(convolution, tail, target), [producer, node], inputs)
    return None


def _takes_residual(layer: layers.Convolution, residual: Value, result: Value) -> bool:
    floats = not layer.input.quant and not result.quant and residual.type == result.type
    return floats and not residual.is_constant and not layer.output.activation and not is_depthwise(layer)


def _map(
    function: Function, node: Node, layer: layers.Elementwise | layers.Rearrangement, target: Target
) -> Kernel | None:
    """Reshapes are free, and arithmetic on floats alone fuses better as tensor expressions."""
    quants = {value.quant for value in (*node.inputs, node.output)}
    if (node.op == "reshape" and len(quants) == 1) or (
        quants == {None} and node.op not in ("concat", "pad", "transpose")
    ):
        return None
    mapped = plan_map(function, node, layer, target)
    return _kernel(mapped.plan, mapped.nodes, mapped.inputs) if mapped else None


def _select(function: Function, node: Node, target: Target) -> Kernel | None:
    layer = lower(node)
    if isinstance(layer, layers.Elementwise):
        return _convolution_with_tail(function, node, layer, target) or _map(function, node, layer, target)
    if isinstance(layer, layers.Rearrangement):
        return _map(function, node, layer, target)
    if isinstance(layer, layers.Convolution) and (kernel := _depthwise_with_source(function, node, layer, target)):
        return kernel
    match layer:
        case None:
            return None
        case layers.Convolution():
            plan = _plan_convolution(layer, None, target)
        case layers.MatMul():
            plan = simple.plan_matmul(layer, node.inputs, target)
        case layers.Pool():
            plan = simple.plan_pool(layer, target)
        case layers.Resize():
            plan = simple.plan_resize(layer, target)
        case layers.Table():
            plan = simple.plan_table(layer)
        case _:
            plan = simple.plan_statistics(layer)
    return _kernel(plan, [node], [value for value in layer_operands(node) if not value.is_constant])


def tuned_kernels(function: Function, target: Target) -> list[Kernel]:
    """Kernels for those of the function's own nodes that have one. No node is in two kernels."""
    kernels: list[Kernel] = []
    taken: set[Node] = set()
    for node in reversed(function.nodes):  # so that a reader can absorb what feeds it
        if node not in taken and (kernel := _select(function, node, target)):
            kernels.append(kernel)
            taken.update(kernel.nodes)
    return kernels[::-1]
