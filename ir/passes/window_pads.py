"""Folds a pad of rows and columns into the window of the layer that reads it.

After: no convolution or pool reads a pad that its own padding could do.
"""

import math
from dataclasses import replace

from offramp.ir.graph import Function, Node, Value
from offramp.ir.passes.matching import moving_producer
from offramp.ir.passes.patterns import Uses, apply_patterns, merging
from offramp.ir.rewrite import clone
from offramp.ir.window import Pads, Window


def fold_pads(function: Function) -> Function:
    return apply_patterns(function, _fold)


def _widened(pads: Pads, more: Pads) -> Pads:
    rows, columns = ((a + c, b + d) for (a, b), (c, d) in zip(pads, more, strict=True))
    return rows, columns


def _fold(node: Node, uses: Uses) -> Value | None:
    if node.op not in ("conv2d", "avg_pool2d", "max_pool2d") or not (pad := moving_producer(node.inputs[0], "pad")):
        return None
    (x,), (batch, rows, columns, channels), fill = pad.inputs, pad.attrs["pads"], pad.attrs["value"]
    window = replace(node.attrs["window"], pads=_widened(node.attrs["window"].pads, (rows, columns)))
    harmless = _never_wins(fill, x, window) if node.op == "max_pool2d" else fill == 0
    if not harmless or any(batch) or any(channels) or not x.size:
        return None
    counted = _widened(node.attrs["counted_pads"], (rows, columns)) if node.op == "avg_pool2d" else None
    with merging(node, pad):
        return clone(node, [x, *node.inputs[1:]], window=window, counted_pads=counted)[0]


def _never_wins(fill: float, x: Value, window: Window) -> bool:
    """Whether every window holds an element of `x`, and none of those is less than `fill`."""
    lowest = -math.inf
    if x.quant:
        lowest = (x.quant.limits[0] - x.quant.zero_point) * x.quant.scale
    elif x.node and (activation := x.node.attrs.get("activation")) and activation.kind == "clip":
        lowest = min(activation.alpha, activation.beta)
    return fill <= lowest and all(window.counts(axis, x.shape[1 + axis]).all() for axis in (0, 1))
