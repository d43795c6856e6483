"""Folds YOLO's Focus stem, which stacks the four phases of a map as channels, into the convolution after it.

Before: maps are channels-last, and slices of slices are merged.
After: the stem is one convolution with twice the kernel, stride and padding.
"""

import numpy as np

from offramp.ir.graph import Function, Node, Value
from offramp.ir.make import constant
from offramp.ir.passes.matching import moving_producer
from offramp.ir.passes.patterns import Uses, apply_patterns, merging
from offramp.ir.rewrite import clone
from offramp.ir.window import Pair, Window

_PHASES = [(0, row, column, 0) for row in (0, 1) for column in (0, 1)]


def fold_focus_stems(function: Function) -> Function:
    return apply_patterns(function, _fold)


def _doubled(pair: Pair) -> Pair:
    return 2 * pair[0], 2 * pair[1]


def _phase_slices(concat: Node) -> list[Node]:
    """The concat's operands, if they are the four phases of one map."""
    slices = [node for part in concat.inputs if (node := moving_producer(part, "slice"))]
    if concat.attrs["axis"] != 3 or len(concat.inputs) != 4 or sorted(s.attrs["starts"] for s in slices) != _PHASES:
        return []
    x, (batch, height, width, channels) = slices[0].inputs[0], slices[0].output.shape
    alike = all(s.inputs[0] is x and s.attrs["steps"] == (1, 2, 2, 1) and s.output.shape[3] == channels for s in slices)
    return slices if alike and x.shape == (batch, 2 * height, 2 * width, channels) else []


def _fold(node: Node, uses: Uses) -> Value | None:
    if node.op != "conv2d" or not (concat := moving_producer(node.inputs[0], "concat")):
        return None
    (_, weights, bias), window, slices = node.inputs, node.attrs["window"], _phase_slices(concat)
    if not slices or node.attrs["groups"] != 1 or window.dilations != (1, 1):
        return None
    if weights.data is None or (weights.quant and weights.quant.axis):
        return None
    kernel = _doubled(window.kernel)
    spread = np.empty((weights.shape[0], *kernel, weights.shape[3] // 4), weights.data.dtype)
    for part, taps in zip(slices, np.split(weights.data, 4, axis=3), strict=True):
        _, row, column, _ = part.attrs["starts"]
        spread[:, row::2, column::2] = taps
    wide = Window(kernel, _doubled(window.strides), pads=(_doubled(window.pads[0]), _doubled(window.pads[1])))
    with merging(node, concat, *slices):
        return clone(node, [slices[0].inputs[0], constant(spread, quant=weights.quant), bias], window=wide)[0]
