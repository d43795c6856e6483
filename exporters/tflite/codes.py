"""Gives a layer operands that one integer kernel takes: one width, constants as codes, and sums that fit."""

import math

import numpy as np

from offramp import ir
from offramp.exporters.tflite.operators import builtin_of, is_symmetric
from offramp.ir import Array, Node, Quant, Value
from offramp.ir import builder as b
from offramp.ir.rewrite import clone
from offramp.ir.traits import WEIGHTED

# What a layer's sums are multiplied by. LiteRT takes one under 2^-31 for zero, and XNNPACK refuses 256 or more.
_SMALLEST_MULTIPLIER, LARGEST_MULTIPLIER = 2.0**-30, 255.75
# By the operands' width. Vela has 40 bits for the bias of 16-bit operands.
_LARGEST_SUM = {8: 2**31 - 1, 16: 2**39 - 1}


def stored_as(quant: Quant | None, op: str, *inputs: Value, **attrs: object) -> Value:
    return ir.apply_all(op, inputs, attrs, quant)[0]


def real_operands(node: Node) -> list[Value]:
    """Those that are not indices, flags, filters or a bias."""
    return [value for value in node.inputs[: 1 if node.op in WEIGHTED else None] if value.dtype == "float32"]


def live_formats(node: Node) -> list[Quant]:
    """Of the live operands and then the result. Empty unless all of those that hold reals are codes."""
    live = [value for value in real_operands(node) if not value.is_constant]
    tensors = [*live, *(value for value in node.outputs if value.dtype == "float32")]
    formats = [value.quant for value in tensors if value.quant]
    return formats if live and len(formats) == len(tensors) else []


def widened(quant: Quant) -> Quant:
    """A 16-bit format that holds each of these codes exactly."""
    return quant if quant.bits == 16 else Quant.of("int16", quant.scale / 128)


def to_one_width(node: Node) -> Value | None:
    """A kernel has one width. So a layer that mixes two runs at 16 bits, as does one whose constant needs them."""
    builtin, formats, quant = builtin_of(node), live_formats(node), node.output.quant
    if not (builtin and formats and quant) or max(one.bits for one in formats) > 16:
        return None
    bits, operands = max(one.bits for one in formats), real_operands(node)
    if bits == 8 and builtin.int16 and node.op in ("add", "sub", "mul") and _constant_needs_16_bits(node, quant):
        bits = 16
    if not (builtin.int8 if bits == 8 else builtin.int16) or all(
        _has_width(one, bits) for one in (*operands, node.output)
    ):
        return None
    result = widened(quant) if bits == 16 else quant

    def fitted(value: Value) -> Value:
        if value not in operands or _has_width(value, bits):
            return value
        if value.quant and not value.is_constant:
            return b.convert(value, widened(value.quant))
        return b.convert(value, result) if builtin.result == "same" else as_codes(value.array, bits)

    return stored_as(result, node.op, *map(fitted, node.inputs), **node.attrs)


def _has_width(value: Value, bits: int) -> bool:
    return value.quant is not None and value.quant.axis is None and value.quant.bits == bits


def as_codes(reals: Array, bits: int) -> Value:
    low, high = float(reals.min(initial=0)), float(reals.max(initial=0))
    if not math.isfinite(high - low):
        return ir.constant(reals)
    step = (high - low) / 255 or 1
    quant = (
        Quant.of("int8", step, round(-low / step) - 128)
        if bits == 8
        else Quant.of("int16", max(-low, high) / 32767 or 1)
    )
    return ir.constant(quant.encode(reals), quant=quant)


def _constant_needs_16_bits(node: Node, result: Quant) -> bool:
    """Whether rounding it to 8 bits could move the result by more than half a code."""
    live, constant = sorted(node.inputs, key=lambda value: value.is_constant)
    if not (live.quant and constant.is_constant) or _has_width(constant, 8):
        return False
    reach = np.abs(live.quant.decode(np.array(live.quant.limits))).max() if node.op == "mul" else 1
    return bool(np.abs(as_codes(constant.array, 8).array - constant.array).max() * reach > result.scale / 2)


def largest_sums(x: Quant, weights: Value, bias: Value) -> Array:
    """For each filter, as a share of what the accumulator holds."""
    assert weights.quant
    reach = max(abs(limit - x.zero_point) for limit in x.limits)
    products = np.abs(weights.array).reshape(weights.shape[0], -1).sum(1, dtype=np.float64) * reach
    return np.asarray((products + np.abs(bias.array) / x.scale) / weights.quant.scales / _LARGEST_SUM[x.bits])


def rescale_filters(node: Node) -> Value | None:
    """A dead filter's scale can be so small that its bias overflows, or vanishes. It gets a larger one.

    The other way, one step of a sum can span all 8-bit results. Then a smaller scale gives the same codes.
    """
    if node.op not in WEIGHTED or len(formats := live_formats(node)) != 2 or formats[0].bits > 16:
        return None
    (x, weights, bias), (source, result) = node.inputs, formats
    quant = weights.quant
    if not (weights.data is not None and bias.is_constant and quant and quant.bits == 8 and is_symmetric(quant)):
        return None
    if quant.axis or not np.isfinite(bias.array).all():
        return None
    scales, unit = np.broadcast_to(quant.scales, bias.shape), result.scale / source.scale
    least = np.maximum(scales * largest_sums(source, weights, bias), _SMALLEST_MULTIPLIER * unit)
    too_small, too_large = scales < least, (scales > LARGEST_MULTIPLIER * unit) & (result.bits == 8)
    if not (too_small | too_large).any():
        return None
    grown = Quant.of("int8", np.where(too_small, 2 * least, scales), 0, 0)
    shrunk = Quant.of("int8", np.minimum(grown.scales, 255.5 * unit) if result.bits == 8 else grown.scales, 0, 0)
    offsets = ir.constant(bias.array * np.divide(shrunk.scales, grown.scales), "float32")
    return clone(node, [x, ir.constant(grown.encode(weights.array), quant=shrunk), offsets])[0]
