"""The patterns that run a convolution or dense layer: alone, or with its neighbours in the same kernel."""

from dataclasses import dataclass, replace

import numpy as np

from offramp.ir import Node, Value
from offramp.ir.traits import WEIGHTED
from offramp.targets.cpu.isa import FMA_F32
from offramp.targets.cpu.kernel import Kernel
from offramp.targets.cpu.tuned import conv, depthwise, depthwise_dot, winograd
from offramp.targets.cpu.tuned.context import Context, kernel_of
from offramp.targets.cpu.tuned.epilogue import Tail
from offramp.targets.cpu.tuned.shape import Tiling
from offramp.targets.layers.definitions import Convolution, Elementwise
from offramp.targets.layers.lowering import lower

_WORTH_NOT_STORING = 256 << 10  # bytes


@dataclass(frozen=True)
class _Match:
    """A convolution, which is the first of `nodes`, and what its store does so far."""

    layer: Convolution
    tail: Tail
    nodes: tuple[Node, ...]


def candidates(context: Context, layer: Convolution, tail: Tail) -> list[Tiling]:
    planners = [depthwise_dot, depthwise]
    if found := [tiling for planner in planners for tiling in planner.candidates(layer, tail, context.target)]:
        return found
    planners = [conv, winograd] if layer.input.quant or context.options.float_winograd else [conv]
    return [tiling for planner in planners for tiling in planner.candidates(layer, tail, context.target)]


def _kernel(context: Context, match: _Match, *others: Value) -> Kernel:
    tiling = context.options.choose(match.layer, match.tail, candidates(context, match.layer, match.tail))
    return kernel_of(tiling.build(), match.nodes, [match.nodes[0].inputs[0], *others])


def _producer(value: Value) -> _Match | None:
    node = value.producer(*WEIGHTED)
    layer = lower(node) if node else None
    return _Match(layer, Tail(), (node,)) if node and isinstance(layer, Convolution) else None


def _private_operands(context: Context, node: Node) -> list[int]:
    """The slots of full-sized operands that only this node reads, the last computed first."""
    slots = [
        slot
        for slot, value in enumerate(node.inputs)
        if context.function.sole_user(value) is node
        and node.inputs.count(value) == 1
        and value.shape == node.output.shape
    ]
    return sorted(slots, key=lambda slot: -node.inputs[slot].serial)


def alone(context: Context, node: Node) -> Kernel | None:
    match = _producer(node.output)
    return _kernel(context, match) if match else None


def with_gains(context: Context, node: Node) -> Kernel | None:
    """A factor for each channel, after an activation whose result stays in float."""
    layer = lower(node)
    if not isinstance(layer, Elementwise) or layer.output.activation:
        return None
    for slot in _private_operands(context, node):
        value, gains = node.inputs[slot], node.inputs[1 - slot]
        per_channel = gains.is_constant and gains.size == (gains.shape or (1,))[-1]
        match = _producer(value) if per_channel and not value.quant else None
        if match and match.layer.output.curve:
            output = replace(layer.output, activation=match.layer.output.activation)
            tail = Tail(np.broadcast_to(gains.array.ravel(), value.shape[-1]), output)
            return _kernel(context, _Match(match.layer, tail, (*match.nodes, node)))
    return None


def with_float_residual(context: Context, node: Node) -> Kernel | None:
    layer = lower(node)
    if not isinstance(layer, Elementwise) or node.output.quant:
        return None
    for slot in _private_operands(context, node):
        value, other = node.inputs[slot], node.inputs[1 - slot]
        match = _producer(value) if value.type == other.type == node.output.type and not other.is_constant else None
        if match and not match.layer.input.quant and not match.layer.output.activation:
            return _kernel(
                context, _Match(match.layer, Tail(output=layer.output, add=layer), (*match.nodes, node)), other
            )
    return None


def into_depthwise(context: Context, node: Node) -> Kernel | None:
    """A float convolution whose large result only a depthwise layer reads."""
    value = node.inputs[0]
    if value.quant or value.type.nbytes < _WORTH_NOT_STORING or context.function.sole_user(value) is not node:
        return None
    layer = lower(node)
    match = _producer(value) if isinstance(layer, Convolution) and depthwise.is_depthwise(layer) else None
    if not isinstance(layer, Convolution) or not match or match.nodes[0].op != "conv2d":
        return None
    source = match.layer
    if source.input.quant or source.groups > 1:
        return None
    # Every block of channels reads the source's input again, and wide windows are better served by Winograd.
    if source.input.size > value.size or (source.window.taps > 1 and source.input.shape[3] > 4):
        return None
    direct = conv.Direct(source, Tail(), context.target, FMA_F32)
    tilings = depthwise.candidates(layer, Tail(), context.target, direct)
    best = min(tilings, key=lambda tiling: tiling.cost(), default=None)
    return kernel_of(best.build(), [*match.nodes, node], match.nodes[0].inputs[:1]) if best else None
