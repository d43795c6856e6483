"""Folds arithmetic with one constant per channel, such as batch norm, into layers.

Before: maps are channels-last, and activations are recognized.
After: such arithmetic is left only where no layer beside it can take it exactly. Small weights, and those of an
integer layer, are never rescaled, and nothing is folded across a rounding.
"""

from dataclasses import dataclass, replace

import numpy as np

from offramp.ir import builder as b
from offramp.ir.graph import Function, Node, Value
from offramp.ir.make import constant
from offramp.ir.passes.matching import channels_of, is_plain, split_constant
from offramp.ir.passes.patterns import Uses, apply_patterns, merging
from offramp.ir.passes.views import REARRANGING
from offramp.ir.rewrite import clone
from offramp.ir.traits import WEIGHTED
from offramp.ir.types import Array
from offramp.ir.window import Window

_AFFINE = ("add", "sub", "mul", "div")
_MAX_DEPTH = 5  # linear steps between a layer and a factor that folds into it


@dataclass(frozen=True)
class _Affine:
    """`node` computes `source * scale + offset`, with one float64 of each per channel."""

    node: Node
    source: Value
    scale: Array
    offset: Array

    @property
    def scales(self) -> bool:
        return bool((self.scale != 1).any())


def _affine_of(node: Node | None) -> _Affine | None:
    if not node or node.op not in _AFFINE or not is_plain(node) or not (operands := split_constant(node)):
        return None
    x, numbers = operands[0], channels_of(operands[1])
    if numbers is None or not x.rank or not np.isfinite(numbers).all():
        return None
    ones = np.ones(x.shape[-1])
    numbers, leads = numbers * ones, x is node.inputs[0]
    match node.op:
        case "add":
            return _Affine(node, x, ones, numbers)
        case "sub":
            return _Affine(node, x, ones, -numbers) if leads else _Affine(node, x, -ones, numbers)
        case "mul":
            return _Affine(node, x, numbers, 0 * ones)
    return _Affine(node, x, 1 / numbers, 0 * ones) if leads and numbers.all() else None


def _float32(array: Array) -> Value | None:
    """None if the numbers do not fit."""
    with np.errstate(over="ignore"):
        narrow = array.astype(np.float32)
    return constant(narrow) if np.isfinite(narrow).all() else None


def _can_take(layer: Node, x: Value, scales: bool) -> bool:
    """Whether `layer`, reading `x`, has constants that may change."""
    weights, bias = layer.inputs[1:]
    keeps_codes = weights.quant and (x.quant or weights.quant.block or weights.quant.dynamic)
    return weights.is_constant and bias.is_constant and bool(weights.size) and not (scales and keeps_codes)


def fold_affine_backward(function: Function) -> Function:
    return apply_patterns(function, _into_producer)


def _into_producer(node: Node, uses: Uses) -> Value | None:
    affine = _affine_of(node)
    return _applied_by_layer(affine, affine.source, uses, _MAX_DEPTH) if affine else None


def _applied_by_layer(affine: _Affine, value: Value, uses: Uses, depth: int) -> Value | None:
    """`affine` of `value`, folded into the layer that makes it. A lone factor can pass rearrangements and matmuls."""
    producer = uses.sole_producer(value)
    if not producer or not is_plain(producer):
        return None
    if producer.op in WEIGHTED:
        return _rescaled(producer, affine)
    if not depth or producer.op not in (*REARRANGING, "matmul") or affine.offset.any() or np.ptp(affine.scale):
        return None
    factor = replace(affine, scale=affine.scale[:1], offset=affine.offset[:1])
    for slot, operand in enumerate(producer.inputs):
        if scaled := _applied_by_layer(factor, operand, uses, depth - 1):
            with merging(producer):
                return clone(producer, [*producer.inputs[:slot], scaled, *producer.inputs[slot + 1 :]])[0]
    return None


def _rescaled(layer: Node, affine: _Affine) -> Value | None:
    x, weights, bias = layer.inputs
    if not _can_take(layer, x, affine.scales):
        return None
    per_filter = affine.scale.reshape(-1, *[1] * (weights.rank - 1))
    new_weights = _float32(weights.array * per_filter) if affine.scales else weights
    new_bias = _float32(bias.array * affine.scale + affine.offset)
    with merging(layer, affine.node):
        return clone(layer, [x, new_weights, new_bias])[0] if new_weights and new_bias else None


def fold_affine_forward(function: Function) -> Function:
    return apply_patterns(function, _into_reader)


def _can_read_through(layer: Node, affine: _Affine) -> bool:
    if layer.op not in WEIGHTED or not _can_take(layer, affine.source, scales=True):
        return False
    # Padding is zero after the offset, not before it. A transposed convolution pads between its inputs.
    return not affine.offset.any() or layer.op == "dense" or (layer.op == "conv2d" and not layer.attrs["window"].padded)


def _into_reader(node: Node, uses: Uses) -> Value | None:
    """A step is folded only if all of its readers can take it, for otherwise it would be computed anyway."""
    if node.op not in WEIGHTED or uses.is_result(node.inputs[0]):
        return None
    layer, readers = node, uses.readers(node.inputs[0])
    affine = _affine_of(node.inputs[0].node)
    while affine and all(_can_read_through(reader, affine) for reader in (layer, *readers)):
        if not (folded := _reading_through(layer, affine)):
            break
        layer, affine = folded, _affine_of(uses.sole_producer(affine.source))
    return None if layer is node else layer.output


def _reading_through(layer: Node, affine: _Affine) -> Node | None:
    (_, weights, bias), groups = layer.inputs, layer.attrs.get("groups", 1)
    grouped = weights.array.reshape(groups, weights.shape[0] // groups, -1, weights.shape[-1])
    scale, offset = (numbers.reshape(groups, 1, 1, -1) for numbers in (affine.scale, affine.offset))
    new_weights = _float32((grouped * scale).reshape(weights.shape)) if affine.scales else weights
    new_bias = _float32(bias.array + (grouped * offset).sum((2, 3)).ravel())
    with merging(layer, affine.node):
        return clone(layer, [affine.source, new_weights, new_bias])[0].node if new_weights and new_bias else None


def make_lone_affine_depthwise(function: Function) -> Function:
    """Two steps on a map become one 1x1 depthwise convolution, which rounds once when it is quantized."""
    return apply_patterns(function, _as_depthwise)


def _as_depthwise(node: Node, uses: Uses) -> Value | None:
    second = _affine_of(node)
    first = second and _affine_of(uses.sole_producer(second.source))
    if not first or not second or node.output.rank != 4:
        return None
    scale, offset = first.scale * second.scale, first.offset * second.scale + second.offset
    # Arithmetic with scalars need not be a layer at all: it may build a mask, or an index that must stay exact.
    if not (np.ptp(scale) or np.ptp(offset) or any(reader.op in WEIGHTED for reader in uses.readers(node.output))):
        return None
    weights, bias = _float32(scale.reshape(-1, 1, 1, 1)), _float32(offset)
    with merging(first.node, node):
        return b.conv2d(first.source, weights, bias, Window((1, 1)), len(scale)) if weights and bias else None
