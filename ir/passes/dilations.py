"""Recovers a dilated convolution from TensorFlow's spelling: space to batch, a plain convolution, batch to space.

Before: chains of reshapes and transposes are merged.
After: the convolution reads the map itself, and the move to the batch follows it, where it cancels with the move back.
"""

from dataclasses import replace

from offramp.ir import builder as b
from offramp.ir.graph import Function, Node, Value
from offramp.ir.passes.patterns import Uses, apply_patterns, merging
from offramp.ir.passes.views import View, trace
from offramp.ir.rewrite import clone
from offramp.ir.types import Shape
from offramp.ir.window import Pair, Window


def recover_dilations(function: Function) -> Function:
    return apply_patterns(function, _dilate)


def _to_batch(shape: Shape, block: Pair) -> View | None:
    (batch, height, width, channels), (down, across) = shape, block
    split = View.of((batch, height // down, down, width // across, across, channels))
    return split.transposed((2, 4, 0, 1, 3, 5)).reshaped((down * across * batch, *split.shape[1::2]))


def _dilate(node: Node, uses: Uses) -> Value | None:
    if node.op != "conv2d" or node.attrs["window"] != Window(node.attrs["window"].kernel):
        return None
    source, view, chain = trace(node.inputs[0])
    if view.in_order or source.rank not in (3, 4):
        return None
    _, height, width, _ = view.shape
    shape = source.shape
    if source.rank == 3:  # a sequence, which the convolution sees as one row or one column
        shape = (shape[0], 1, *shape[1:]) if height == 1 else (*shape[:2], 1, shape[2])
    if shape[1] % height or shape[2] % width:
        return None
    block = (shape[1] // height, shape[2] // width)
    if view != _to_batch(shape, block):
        return None
    (dilated,) = clone(
        node, [b.reshape(source, shape), *node.inputs[1:]], window=replace(node.attrs["window"], dilations=block)
    )
    batched = _to_batch(dilated.shape, block)
    with merging(*chain):
        return batched.build(dilated) if batched else None
