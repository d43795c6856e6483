"""The patterns that run a convolution or dense layer: alone, or with its neighbours in the same kernel."""

from dataclasses import dataclass, replace

import numpy as np

from offramp.ir import Node, Value
from offramp.ir.traits import WEIGHTED
from offramp.targets.cpu.isa import FMA_F32
from offramp.targets.cpu.kernel import Kernel
from offramp.targets.cpu.tuned import conv, depthwise, depthwise_dot, matrix_conv, small_weights, winograd
from offramp.targets.cpu.tuned.context import Context, kernel_of
from offramp.targets.cpu.tuned.epilogue import Tail
from offramp.targets.cpu.tuned.pieces import reading_pieces
from offramp.targets.cpu.tuned.shape import Tiling, item_size
from offramp.targets.layers.definitions import Convolution, Elementwise
from offramp.targets.layers.lowering import lower
from offramp.targets.layers.small_weights import SmallConvolution, lower_small
from offramp.targets.layers.tables import find_table

_WORTH_NOT_STORING = 256 << 10  # bytes


@dataclass(frozen=True)
class _Match:
    """A convolution, which is the first of `nodes`, and what its store does so far."""

    layer: Convolution
    tail: Tail
    nodes: tuple[Node, ...]


def candidates(context: Context, layer: Convolution, tail: Tail) -> list[Tiling]:
    """Never empty, since the direct convolution runs anything."""
    target = context.target
    if isinstance(layer, SmallConvolution):
        return list(small_weights.candidates(layer, tail, target))
    found: list[Tiling] = [*depthwise_dot.candidates(layer, tail, target), *depthwise.candidates(layer, tail, target)]
    return found or [
        *conv.candidates(layer, tail, target),
        *matrix_conv.candidates(layer, tail, target),
        *winograd.candidates(layer, tail, target),
    ]


def _kernel(context: Context, match: _Match, *others: Value) -> Kernel:
    tiling = context.options.choose(match.layer, match.tail, candidates(context, match.layer, match.tail))
    plan, inputs = tiling.build(), [match.nodes[0].inputs[0], *others]
    return reading_pieces(context, plan, match.nodes, *others) or kernel_of(plan, match.nodes, inputs)


def _producer(value: Value) -> _Match | None:
    node = value.producer(*WEIGHTED)
    layer = lower_small(node) or lower(node) if node else None
    return _Match(layer, Tail(), (node,)) if node and isinstance(layer, Convolution) else None


def _producer_through_table(context: Context, value: Value) -> _Match | None:
    chain = find_table(context.function, value.node) if value.node and item_size(value.type) == 1 else None
    match = _producer(chain.source) if chain and chain.private else None
    if not chain or not match or not match.layer.input.quant:
        return None
    return _Match(match.layer, Tail(table=chain.layer), match.nodes + chain.nodes)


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


def with_table(context: Context, node: Node) -> Kernel | None:
    """Any function of the 8-bit result: an activation that is rounded first, or a sigmoid and its multiplication."""
    match = _producer_through_table(context, node.output)
    return _kernel(context, match) if match else None


def with_gelu(context: Context, node: Node) -> Kernel | None:
    """Floats only, since the kernel's GELU is not the definition's to the last bit."""
    if node.attrs["activation"].kind != "gelu" or node.output.quant or not _private_operands(context, node):
        return None
    match = _producer(node.inputs[0])
    if not match or match.layer.input.quant or node.inputs[0].quant or match.layer.output.activation:
        return None
    tail = Tail(output=replace(match.layer.output, activation=node.attrs["activation"]))
    return _kernel(context, _Match(match.layer, tail, (*match.nodes, node)))


def with_gains(context: Context, node: Node) -> Kernel | None:
    """A factor for each channel, after an activation whose result stays in float."""
    layer = lower(node)
    if not isinstance(layer, Elementwise) or layer.output.activation:
        return None
    for slot in _private_operands(context, node):
        value, gains = node.inputs[slot], node.inputs[1 - slot]
        per_channel = gains.is_constant and gains.size == (gains.shape or (1,))[-1]
        match = _producer(value) if per_channel and not value.quant else None
        if match and match.layer.output.curve and not isinstance(match.layer, SmallConvolution):
            output = replace(match.layer.output, type=layer.output.type)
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


def with_integer_residual(context: Context, node: Node) -> Kernel | None:
    """An addition of 8-bit tensors, perhaps after a table."""
    layer = lower(node)
    all_bytes = all(item_size(value.type) == 1 for value in (*node.inputs, node.output))
    if not isinstance(layer, Elementwise) or not all_bytes or not layer.affine:
        return None
    for slot in _private_operands(context, node):
        value, other = node.inputs[slot], node.inputs[1 - slot]
        if other.is_constant or other.shape != value.shape:
            continue
        match = _producer(value) or _producer_through_table(context, value)
        if match and match.layer.input.quant:
            tail = replace(match.tail, add=layer, slot=slot)
            return _kernel(context, _Match(match.layer, tail, (*match.nodes, node)), other)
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
    if source.input.quant or source.groups > 1 or isinstance(source, SmallConvolution):
        return None
    # Every block of channels reads the source's input again, and wide windows are better served by Winograd.
    if source.input.size > value.size or (source.window.taps > 1 and source.input.shape[3] > 4):
        return None
    direct = conv.Direct(source, Tail(), context.target, FMA_F32)
    tilings = depthwise.candidates(layer, Tail(), context.target, direct)
    best = min(tilings, key=lambda tiling: tiling.cost(), default=None)
    return kernel_of(best.build(), [*match.nodes, node], match.nodes[0].inputs[:1]) if best else None
