"""Plans `kernels/depthwise.h`."""

import numpy as np

from offramp.targets.cpu.target import Target
from offramp.targets.cpu.tuned import gemm
from offramp.targets.cpu.tuned.epilogue import Epilogue, Tail, sums_of
from offramp.targets.cpu.tuned.shape import Plan, divide_up, element, item_size
from offramp.targets.mma.layers import Convolution
from offramp.targets.mma.lowering import NARROW_LIMIT

_EXACT_IN_FLOATS = 2**24
_WIDEST_KERNEL = 16  # a row of taps is unrolled


def is_depthwise(layer: Convolution) -> bool:
    return layer.groups == len(layer.weights) == layer.input.shape[3] > 1


def _epilogue(layer: Convolution, tail: Tail | None, flip: int) -> Epilogue | None:
    quant = layer.input.quant
    if not quant:
        return Epilogue(layer, tail, "REAL_SUMS", 0)
    largest_code = max(abs(limit + flip) for limit in quant.limits)
    reach = np.abs(layer.weights).sum((1, 2, 3), np.int64) * largest_code
    whole = Epilogue(layer, tail, "WHOLE_SUMS", quant.zero_point + flip)
    needs_integers = layer.output.passes_sums(layer.unit) or (
        layer.output.shift(layer.unit) and layer.output.zero_point
    )
    if (reach + np.abs(whole.bias)).max() < _EXACT_IN_FLOATS and not needs_integers:
        return whole
    sums = sums_of(layer)
    return Epilogue(layer, tail, sums, whole.staged_zero) if sums != "WIDE_SUMS" or reach.max() < NARROW_LIMIT else None


def _pack(epilogue: Epilogue, lanes: int, width: int) -> bytes:
    """Per block: its constants, and then [tap, lane]."""
    weights = epilogue.layer.weights
    taps = weights.reshape(len(weights), -1).T.astype(
        "float32" if epilogue.sums in ("REAL_SUMS", "WHOLE_SUMS") else "int32"
    )
    parts = []
    for start in range(0, len(weights), width):
        channels = gemm.panel_channels(min(start, len(weights) - width), width, lanes)
        parts += [epilogue.packed_constants(channels, lanes), taps[:, channels].tobytes()]
    return b"".join(parts)


def plan_depthwise(layer: Convolution, tail: Tail | None, target: Target) -> Plan | None:
    window, (batch, height, width, channels), lanes = layer.window, layer.input.shape, target.lanes
    flip = gemm.sign_offset(layer.input, signed=True) if item_size(layer.input) == 2 else 0
    epilogue = _epilogue(layer, tail, flip) if is_depthwise(layer) and window.kernel[1] <= _WIDEST_KERNEL else None
    if not epilogue:
        return None
    out_height, out_width = window.output_size(height, width)
    ring_width = max((out_width - 1) * window.strides[1] + window.span(1), window.pads[1][0] + width)

    def ring_bytes(vectors: int) -> int:
        return window.span(0) * ring_width * vectors * lanes * 4

    def cycles(tile: tuple[int, int]) -> float:
        pixels, vectors = tile
        count, taps = pixels * vectors, window.kernel[1]
        loads = taps + min((pixels - 1) * window.strides[1] + window.span(1), pixels * taps)
        row = max(count * taps / 2, vectors * loads / 2, 4 * taps) + 0.1 * vectors * loads + 2
        per_tile = window.kernel[0] * row + count * epilogue.cycles + pixels * 0.7 + 8
        staging = window.strides[0] * (width * (vectors + 0.7) + 10)
        spill = 1.15 if ring_bytes(vectors) > gemm.FIRST_LEVEL_BYTES else 1
        per_row = (divide_up(out_width, pixels) * per_tile + staging) * spill
        return batch * out_height * divide_up(channels, vectors * lanes) * per_row

    most = min(target.registers - 1 - min(window.kernel[1], 3), 24)
    fitting = (
        (pixels, vectors)
        for vectors in range(min(divide_up(channels, lanes), 4), 0, -1)
        for pixels in range(1, min(out_width, most // vectors, gemm.MAX_ROWS) + 1)
    )
    pixels, vectors = min(fitting, key=cycles)
    blocks = divide_up(channels, vectors * lanes)
    row_bytes = channels * (
        window.strides[0] * width * item_size(layer.input) + out_width * item_size(layer.output.type)
    )
    splits_blocks = blocks > 1 and batch * out_height < 8 * window.span(0) and (blocks >= 6 or out_height == 1)
    shape = {
        "type": element(layer.input),
        "flip": flip,
        "padding": epilogue.staged_zero,
        "epilogue": epilogue.fields(),
        "batch": batch,
        "height": height,
        "width": width,
        "channels": channels,
        "out_height": out_height,
        "out_width": out_width,
        "kernel": window.kernel,
        "strides": window.strides,
        "dilations": window.dilations,
        "top": window.pads[0][0],
        "left": window.pads[1][0],
        "ring_width": ring_width,
        "pixels": pixels,
        "vectors": vectors,
        "band": out_height if blocks == 1 else max(gemm.SECOND_LEVEL_BYTES // row_bytes, 2 * window.span(0)),
        "splits_blocks": splits_blocks,
    }
    items, weights = (
        blocks if splits_blocks else batch * out_height,
        _pack(epilogue, lanes, min(channels, vectors * lanes)),
    )
    return Plan("depthwise", shape, items, cycles((pixels, vectors)), weights, ring_bytes(vectors))
