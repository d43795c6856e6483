"""Expands a transposed convolution into an ordinary one, which computes every phase of the output as more filters.

After: no conv2d_transpose is left. The activation, the groups and the storage of weights and result are kept.
"""

import math
from dataclasses import dataclass

import numpy as np

from offramp.ir import builder as b
from offramp.ir.graph import Function, Node, Value
from offramp.ir.make import apply_all, constant
from offramp.ir.passes.patterns import Uses, apply_patterns
from offramp.ir.passes.views import View
from offramp.ir.types import Array, Quant
from offramp.ir.window import Pair, Window


def expand_into_convolutions(function: Function) -> Function:
    return apply_patterns(function, _expand)


@dataclass(frozen=True)
class _Axis:
    """The ordinary convolution along the rows or the columns."""

    taps: Array  # [phase, new tap]: the tap of the transposed kernel that goes there, or -1
    dilation: int
    pads: Pair
    kept: slice  # of the interleaved phases


def _plan(window: Window, axis: int, extent: int, outputs: int) -> _Axis:
    stride, crop = window.strides[axis], window.pads[axis][0]
    # Tap k of input i lands in phase `phases[k]` of block `i + lags[k]`, where a block is `stride` outputs.
    lags, phases = np.divmod(np.arange(window.kernel[axis]) * window.dilations[axis], stride)
    max_lag, dilation = int(lags[-1]), math.gcd(*lags.tolist()) or 1
    taps = np.full((stride, max_lag // dilation + 1), -1)
    taps[phases, (max_lag - lags) // dilation] = np.arange(window.kernel[axis])
    first_block, last_block = crop // stride, (crop + outputs - 1) // stride
    before, after = max(max_lag - first_block, 0), max(last_block - (extent - 1), 0)
    start = crop - (max_lag - before) * stride
    return _Axis(taps, dilation, (before, after), slice(start, start + outputs))


def _spread_weights(weights: Value, filters: Array, taps: Array) -> Value:
    """`weights[filters]`, with the taps [filter, row, column] picked from the flattened kernel and -1 as zero."""
    count, height, width, depth = weights.shape
    quant = weights.quant
    if weights.data is None or not quant or quant.axis:
        padded = b.pad(b.reshape(weights, (count, height * width, depth)), ((0, 0), (1, 0), (0, 0)))
        rows = filters[:, None, None] * (height * width + 1) + taps + 1
        return b.gather(b.reshape(padded, (-1, depth)), constant(rows, "int64"))
    scales, points = (np.broadcast_to(numbers, count)[filters] for numbers in (quant.scales, quant.zero_points))
    picked = weights.data.reshape(count, -1, depth)[filters[:, None, None], taps]
    codes = np.where(taps[..., None] < 0, points[:, None, None, None], picked)
    return constant(
        codes, quant=quant if quant.axis is None else Quant.of(quant.dtype, scales, points, 0, quant.rounding)
    )


def _expand(node: Node, uses: Uses) -> Value | None:
    if node.op != "conv2d_transpose":
        return None
    (x, weights, bias), window, groups = node.inputs, node.attrs["window"], node.attrs["groups"]
    rows, columns = (_plan(window, axis, x.shape[1 + axis], node.output.shape[1 + axis]) for axis in (0, 1))
    (down, across), channels = window.strides, weights.shape[0]

    # A group's filters must stay together, so the phases go inside the groups.
    nest = (groups, down, across, channels // groups)
    group, row_phase, column_phase, member = np.indices(nest).reshape(4, -1)
    filters = group * nest[3] + member
    row_taps, column_taps = rows.taps[row_phase][:, :, None], columns.taps[column_phase][:, None, :]
    taps = np.where((row_taps < 0) | (column_taps < 0), -1, row_taps * window.kernel[1] + column_taps)

    ordinary = Window(taps.shape[1:], (1, 1), (rows.dilation, columns.dilation), (rows.pads, columns.pads))
    operands = [x, _spread_weights(weights, filters, taps), b.gather(bias, constant(filters, "int64"))]
    (phases,) = apply_all("conv2d", operands, {**node.attrs, "window": ordinary, "expanded": True}, node.output.quant)

    batch, height, width, _ = phases.shape
    shape = (batch, height * down, width * across, channels)
    interleaved = View.of((batch, height, width, *nest)).transposed((0, 1, 4, 2, 5, 3, 6)).reshaped(shape)
    assert interleaved is not None
    return b.strided_slice(interleaved.build(phases), [slice(None), rows.kept, columns.kept])
