"""Fourier transforms and mel filters. Complex numbers are a last axis of two."""

import numpy as np

from offramp.frontends.onnx.registry import Integers, NodeInfo, converts, integer
from offramp.frontends.onnx.tensors import computing_dtype
from offramp.ir import Value, constant
from offramp.ir import builder as b
from offramp.ir.compose.arithmetic import along, require_fits
from offramp.ir.compose.windows import Sliding
from offramp.ir.refusals import known


def _transform(x: Value, length: int, inverse: bool, onesided: bool) -> Value:
    """Along the axis before the complex one, as one product with a constant matrix."""
    bins = length // 2 + 1 if onesided else length
    inputs, outputs = (bins, length) if inverse else (length, bins)
    x = b.slice_axis(x, -2, 0, inputs)  # a shorter input is padded with zeros, which add nothing
    *batch, count, parts = x.shape
    require_fits(count, outputs, 4)
    turns = np.outer(np.arange(count), np.arange(outputs)) % length / length
    roots = np.exp(2j * np.pi * turns) / length if inverse else np.exp(-2j * np.pi * turns)
    real_result = inverse and onesided
    if real_result:  # each bin also stands for its mirror image, unless it is its own
        roots *= np.where(2 * np.arange(count) % length, 2, 1)[:, None]
    from_parts = np.stack([roots, 1j * roots][:parts], 1)
    matrix = np.stack([from_parts.real] if real_result else [from_parts.real, from_parts.imag], -1)
    y = b.matmul(b.reshape(x, (*batch, count * parts)), constant(matrix.reshape(count * parts, -1), x.dtype))
    return b.reshape(y, (*batch, outputs, -1))


@converts("DFT", note="a matrix product, so lengths up to a few thousand")
def dft(
    x: Value,
    length: Value | None = None,
    axis: Integers | None = None,
    *,
    node: NodeInfo,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    at = b.axis_of(x, (-2 if node.opset >= 20 else 1) if axis is None else integer(axis, "axis"))
    natural = 2 * (x.shape[at] - 1) if inverse and onesided else x.shape[at]
    count = natural if length is None else integer(length, "dft_length")
    return b.move_axis(_transform(b.move_axis(x, at, -2), count, bool(inverse), bool(onesided)), -2, at)


@converts("STFT")
def stft(
    x: Value, step: Value, window: Value | None = None, length: Value | None = None, *, onesided: int = 1
) -> Value:
    x = b.expand_dims(x, 2) if x.rank == 2 else x
    size = window.size if window else x.shape[1] if length is None else integer(length, "frame_length")
    frames = b.gather(x, Sliding.of([size], [integer(step, "frame_step")]).cells(x.shape[1:2]), 1)
    return _transform(frames * along(window, 2, 4) if window else frames, size, False, bool(onesided))


@converts("MelWeightMatrix", note="constant operands")
def mel_weight_matrix(*operands: Value, output_datatype: int = 1) -> Value:
    """Triangles whose corners are evenly spaced in mels, each corner rounded down to a whole bin."""
    bands, length, rate, lowest, highest = (known(operand, "operands").item() for operand in operands)
    require_fits(length // 2 + 1, bands + 2)
    mels = np.linspace(np.log10(1 + lowest / 700), np.log10(1 + highest / 700), bands + 2, endpoint=False)
    corners = (length + 1) * 700 * (10**mels - 1) // rate
    left, peak, right, bins = corners[:-2], corners[1:-1], corners[2:], np.arange(length // 2 + 1)[:, None]
    rising, falling = (bins - left) / np.maximum(peak - left, 1), (right - bins) / np.maximum(right - peak, 1)
    weights = np.where(bins == peak, 1, np.where(bins < peak, rising, falling).clip(0))
    return constant(weights, computing_dtype(output_datatype))
