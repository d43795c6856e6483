"""Rounds weights to 8 or 4 bits, which needs no data.

Before: the module is partitioned, and any layer that has been calibrated reads codes.
After: the large convolutions and dense layers that read floats have small weights, and may round their inputs as they
come. Embedding tables are small too.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from offramp.ir import builder as b
from offramp.ir.graph import Function, Module, Node, Value
from offramp.ir.make import apply_all, constant
from offramp.ir.rewrite import clone, map_bodies, rewrite
from offramp.ir.traits import computes
from offramp.ir.types import Array, Quant

GRANULE = 8  # channels; kernels take blocks of whole granules
_LEAST_CHANNELS = 16  # fewer are an image's, or one of a depthwise layer's: few weights, and sensitive ones
_LEAST_USES = 32  # of each input; with fewer, rounding it costs more than it saves
_LEAST_PRODUCTS = 32  # in each sum; with fewer, little time is saved, and one coarse channel is a large part of it
_MANY_WEIGHTS = 1 << 16
_LEAST_COLUMN_DB = 20  # signal over error, in each column of a table that the user did not ask to shrink
LARGEST_BLOCK = {8: 64, 4: 32}  # by bits; the products of 32 nibbles still add up within 16 bits
# Where a block's largest weight may lie, in steps. With 16 codes it can pay to clip that weight, or to spare the last.
_REACHES = {8: (127,), 4: (7.3, 8, 8.6)}

Shrink = Callable[[Value], Value]


def even_block(channels: int, bits: int) -> int:
    """The size that cuts the channels into the fewest blocks, as evenly as whole granules allow."""
    blocks = -(-channels // LARGEST_BLOCK[bits])
    return -(-channels // (blocks * GRANULE)) * GRANULE


def rounding_pays(layer: Node) -> bool:
    """Whether a convolution or dense layer is faster with its input rounded as it comes."""
    weights = layer.inputs[1]
    channels = weights.shape[-1]
    is_deep = channels >= _LEAST_CHANNELS and weights.size >= _LEAST_PRODUCTS * weights.shape[0]
    return is_deep and weights.size // layer.attrs.get("groups", 1) >= _LEAST_USES * channels


def unpacking_pays(layer: Node) -> bool:
    """Whether its codes are worth unpacking on every run, for floats. Wide windows are faster by Winograd."""
    weights = layer.inputs[1]
    is_pointwise = weights.size == weights.shape[0] * weights.shape[-1]
    return is_pointwise and weights.shape[-1] >= _LEAST_CHANNELS and weights.size > _MANY_WEIGHTS


def _to_bfloat16(scales: Array) -> Array:
    """Away from zero, so that nothing is clipped. Kernels then store half of each scale."""
    return np.asarray((scales.view(np.uint32) + 0xFFFF) & 0xFFFF0000).view(np.float32)


def _balanced(exact: Array, steps: Array, half: int) -> Array:
    """Rounds a block's closest calls the other way, until its errors add up to half a step at most.

    Inputs after a ReLU share a large mean, which turns the sum of the errors into a bias. This is the idea of SQuant.
    """
    errors = steps - exact
    excess = np.rint(errors.sum(1, keepdims=True))
    moved = steps - np.sign(excess)
    gains = np.where((-half <= moved) & (moved < half), errors * np.sign(excess), -1)
    last = np.take_along_axis(np.sort(gains), -np.clip(np.abs(excess), 1, gains.shape[1]).astype(int), 1)
    return np.where((gains >= last) & (gains > 0), moved, steps)


def _rounded(reals: Array, bits: int) -> Value:
    """A scale takes the sign that gives its block's largest weight the longer, negative side of the codes."""
    channels, half = reals.shape[-1], 1 << bits - 1
    block = even_block(channels, bits)
    blocks = np.pad(reals.reshape(-1, channels), ((0, 0), (0, -channels % block))).reshape(-1, block)
    peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(1)[:, None], 1)
    scales, least = np.zeros_like(peaks), np.full(len(peaks), np.inf)

    def in_steps(scales: Array) -> tuple[Array, Array]:
        exact = blocks / np.where(scales == 0, 1, scales)
        return exact, np.clip(np.rint(exact), -half, half - 1)

    for reach in _REACHES[bits]:
        tried = _to_bfloat16(peaks / np.float32(-reach))
        errors = np.linalg.norm(np.subtract(*in_steps(tried)), axis=1) / reach
        scales[errors < least], least = tried[errors < least], np.minimum(errors, least)
    codes = _balanced(*in_steps(scales), half).astype(np.int8)
    quant = Quant.in_blocks("int8", scales, 0, reals.ndim - 1, block)
    return constant(codes.reshape(*reals.shape[:-1], -1)[..., :channels], quant=quant)


def _shrunk(weights: Value, bits: int) -> Value:
    """Codes that are small enough already are kept as they are."""
    assert weights.data is not None
    quant, data = weights.quant, weights.data
    if quant and quant.bits == 8 and int(data.max()) - int(data.min()) < 1 << bits:
        return weights
    return _rounded(reals, bits) if np.isfinite(reals := weights.array).all() else weights


def _computing_readers(function: Function, value: Value) -> Iterator[Node]:
    pending, seen = [value], set()
    while pending:
        for node in function.users[pending.pop()]:
            if computes(node):
                yield node
            elif node not in seen:
                seen.add(node)
                pending += node.outputs


def _is_embedding(function: Function, gather: Node) -> bool:
    """Not a table of anchors, which is narrow, nor of a rotation's cosines, which only multiply something else."""
    table = gather.inputs[0]
    if not table.is_constant or table.dtype != "float32" or table.rank != 2 or gather.attrs["axis"] != 0:
        return False
    if table.size < _MANY_WEIGHTS or table.shape[1] < _LEAST_CHANNELS or (table.quant and table.quant.axis is None):
        return False
    readers = list(_computing_readers(function, gather.output))
    return not readers or not all(node.op == "mul" and not any(x.is_constant for x in node.inputs) for node in readers)


def _shrink(function: Function, shrink: Shrink, layers: bool) -> Function:
    function = map_bodies(function, lambda body: _shrink(body, shrink, layers))

    def rule(node: Node, inputs: tuple[Value, ...]) -> Value | None:
        if node.op == "gather" and _is_embedding(function, node):
            (rows,) = apply_all("gather", [shrink(inputs[0]), inputs[1]], node.attrs)
            return b.convert(rows, node.output.quant)
        if not layers or node.op not in ("conv2d", "dense"):
            return None
        x, weights, bias = inputs
        if (
            x.quant
            or x.dtype != "float32"
            or not weights.is_constant
            or not (rounding_pays(node) or unpacking_pays(node))
        ):
            return None
        return clone(node, [x, as_dynamic(shrink(weights)), bias])[0]

    return rewrite(function, rule) if layers or any(node.op == "gather" for node in function.nodes) else function


def as_dynamic(weights: Value) -> Value:
    """The same constant. If it has codes, the floats that meet it may be rounded as they come."""
    if not weights.quant or weights.data is None:
        return weights
    return constant(weights.data, quant=replace(weights.quant, dynamic=True))


def shrink_weights(module: Module, bits: int) -> Module:
    shrink = functools.cache(functools.partial(_shrunk, bits=bits))
    return replace(module, main=_shrink(module.main, shrink, layers=True))


def shrink_tables(module: Module) -> Module:
    """Only the embedding tables, to 8 bits: calibration reaches the other weights."""

    @functools.cache
    def shrink(table: Value) -> Value:
        """Not one of whole numbers, which may be names, nor one with a column that its neighbours would drown."""
        small, reals = _shrunk(table, 8), table.array
        signal, error = (np.square(x).sum(0, float) for x in (reals, small.array - reals))
        is_close = (error * 10 ** (_LEAST_COLUMN_DB / 10) <= signal).all()
        return small if is_close and (reals != np.rint(reals)).any() else table

    return replace(module, main=_shrink(module.main, shrink, layers=False))


def decode_blocks(module: Module) -> Module:
    """Calibration and the exporters know only a scale for each filter, so they are given floats in place of blocks."""

    def has_blocks(value: Value) -> bool:
        return value.quant is not None and value.quant.block > 0

    def rule(node: Node, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
        return clone(node, [constant(value.array) if has_blocks(value) else value for value in inputs])

    def decode(function: Function) -> Function:
        return rewrite(map_bodies(function, decode), rule)

    found = any(has_blocks(value) for node in module.main.walk() for value in node.inputs)
    return replace(module, main=decode(module.main)) if found else module
