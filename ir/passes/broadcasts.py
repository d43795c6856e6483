"""Multiplies a pooled context once, not at every pixel, where a segmentation head joins it to a map as more channels.

Before: maps are channels-last, and activations are not yet fused.
After: a pointwise convolution of such a concat is one of the map, plus one of the context.
"""

import numpy as np

from offramp.ir import builder as b
from offramp.ir.graph import Function, Node, Value
from offramp.ir.make import constant
from offramp.ir.passes.matching import is_plain
from offramp.ir.passes.patterns import Uses, apply_patterns, merging
from offramp.ir.window import Window

_POINTWISE = Window((1, 1))


def hoist_broadcast_channels(function: Function) -> Function:
    return apply_patterns(function, _hoist)


def _context(part: Value) -> Value | None:
    """The one pixel of each image that `part` repeats."""
    source = spread.inputs[0] if (spread := part.producer("broadcast")) else None
    return source if source and not source.quant and source.shape == (part.shape[0], 1, 1, part.shape[3]) else None


def _hoist(node: Node, uses: Uses) -> Value | None:
    if node.op != "conv2d" or not is_plain(node) or (node.attrs["window"], node.attrs["groups"]) != (_POINTWISE, 1):
        return None
    joined, weights, bias = node.inputs
    concat = uses.sole_producer(joined)
    if not concat or concat.op != "concat" or concat.attrs["axis"] != 3 or weights.data is None:
        return None
    contexts = [_context(part) for part in concat.inputs]
    if all(contexts) or not any(contexts) or any(value.quant for value in (joined, weights, *concat.inputs)):
        return None
    repeated = np.repeat([context is not None for context in contexts], [part.shape[3] for part in concat.inputs])
    with merging(node, concat):
        maps = b.concat([part for part, context in zip(concat.inputs, contexts, strict=True) if not context], 3)
        once = b.conv2d(
            b.concat(list(filter(None, contexts)), 3), constant(weights.data[..., repeated]), bias, _POINTWISE
        )
        return b.conv2d(maps, constant(weights.data[..., ~repeated]), None, _POINTWISE) + once
