"""Plans `mcu_conv.h` and `mcu_depthwise.h`."""

from dataclasses import replace

import numpy as np

from offramp.ir import Array, Window
from offramp.targets.cpu.cortex_m.dsp import Dsp
from offramp.targets.cpu.cortex_m.primitives import Codes, Filters, Patch, Primitives, is_bytes, rows_of
from offramp.targets.cpu.cortex_m.streams import (
    Spans,
    Stream,
    aligned,
    lead_of,
    stepping_back,
    window_reads,
    window_shape,
)
from offramp.targets.cpu.tuned.shape import ceil_div, even_piece, initializer, item_size, output_fields
from offramp.targets.layers.arithmetic import OutputStage
from offramp.targets.layers.definitions import Convolution

_MOST_SUMS, _MOST_FILTERS = 256, 128  # in scratch at once
_MOST_CHANNELS, _MOST_PATCH_BYTES = 64, 2048  # of a depthwise block
_MOST_DEPTHWISE_TAPS = 121  # its code has every tap
_PIXELS_WORTH_WIDE_WEIGHTS = 64
_FINISH_LANES = 4  # of the vectors in mcu_finish.h
_LARGE_SUM = 2**23  # from here on, the DSP extension cannot stack two filters


def plan_convolution(layer: Convolution, primitives: Primitives) -> Stream | None:
    """None leaves the layer to the vector kernels."""
    output, groups = layer.output, layer.groups
    if not is_bytes(layer.input) or output.shift(layer.unit):
        return None
    if output.type.storage == "int32" or not -128 <= layer.weights.min() <= layer.weights.max() <= 127:
        return None
    if groups == 1:
        return _tiled(layer, primitives)
    return _depthwise(layer, primitives) if groups == layer.input.shape[3] == len(layer.weights) else None


def _filters(layer: Convolution, signed: bool) -> Filters:
    """For the input's bytes as `signed` or unsigned numbers. The bias takes up the zero point."""
    quant = layer.input.quant
    assert quant
    weights, low = layer.weights.reshape(len(layer.weights), -1).astype(np.int64), -128 * signed
    bias = layer.bias - weights.sum(1) * (quant.zero_point - quant.limits[0] + low)
    extremes = np.sort([weights * low, weights * (low + 255)], axis=0).sum(2) + bias
    multipliers = np.array(layer.output.multiplier(layer.unit))
    if layer.output.rounds_first:
        # A dead filter's bias is often near 2 ** 30, which would cost the whole layer its fastest primitives.
        least, most = layer.output.requantize(extremes, layer.unit).astype(int) - layer.output.zero_point
        dead = (least == most) & (np.abs(extremes).max(0) >= _LARGE_SUM)
        weights[dead], bias[dead], multipliers[dead], extremes[:, dead] = 0, least[dead], 1, least[dead]
    return Filters(weights, bias, multipliers, np.abs(extremes).max(0))


def _codes(output: OutputStage, filters: Filters) -> Codes | None:
    return Codes.of(output, output.zero_point, float((filters.largest * filters.multipliers).max()))


def _can_store(output: OutputStage, filters: Filters) -> bool:
    """Sums have 32 bits, and only the primitives round before they add the zero point."""
    return bool(filters.largest.max() < 2**31 and (_codes(output, filters) or not output.rounds_first))


def _finish(output: OutputStage, pixels: int, pitch: int, pixel_stride: int, filter_stride: int) -> str:
    """Defines `KERNEL(finish)`."""
    sizes = {"pixels": pixels, "pitch": pitch, "pixel_stride": pixel_stride, "filter_stride": filter_stride}
    return (
        '#include "mcu_finish.h"\n'
        f"static const struct mcu_finish KERNEL(output) = {initializer({'output': output_fields(output), **sizes})};\n"
        "MCU_FINISH(KERNEL(finish), KERNEL(output))\n"
    )


def _finish_constants(bias: Array, multipliers: Array) -> Array:
    return rows_of(len(bias) // _FINISH_LANES, bias.astype("<i4"), multipliers.astype("<f4")).reshape(len(bias), -1)


def _tiled(layer: Convolution, primitives: Primitives) -> Stream | None:
    window, source, count, size = layer.window, layer.input, len(layer.weights), item_size(layer.output.type)
    if window == Window((1, 1), dilations=window.dilations):  # as one row of pixels, it has no edges
        window, source = Window((1, 1)), source.with_shape((1, 1, source.size // source.shape[3], source.shape[3]))
    pixels, signed = layer.output.type.size // count, source.storage == "int8"
    tile = primitives.tile if pixels >= primitives.tile else 1
    group = primitives.filter_group(tile)
    filters = _filters(layer, signed=True).padded(group, primitives.depth_unit)
    codes = _codes(layer.output, filters)
    if not _can_store(layer.output, filters):
        return None

    (padded, depth), run = filters.weights.shape, window.kernel[1] * source.shape[3]
    gathers = run % primitives.depth_unit != 0 or window.dilations[1] > 1
    runs = 1 if gathers else window.kernel[0]
    # One pixel's window is a panel as it stands, if it is one run of the bytes that `multiply` loads, word by word.
    is_panel = signed and source.shape[3] % 4 == 0 and (tile, runs, primitives.panel_bytes) == (1, 1, 1)
    packs = gathers or window.padded or not is_panel
    may_gather = packs and (gathers or window.padded or pixels > window.output_size(*source.shape[1:3])[1])
    block = group * even_piece(padded // group, min(_MOST_SUMS // tile, _MOST_FILTERS) // group)
    pitch = size * (count if count == padded else block)
    product = primitives.product(tile, filters)
    requantize, constants = (
        primitives.requantize(tile, product, codes, pitch)
        if codes
        else ("KERNEL(finish)", _finish_constants(product.bias, product.multipliers))
    )

    sums = aligned(packs * tile * depth * primitives.panel_bytes)
    ragged = sums + 4 * tile * block
    shape = {
        "window": window_shape(window, source),
        "pixels": pixels,
        "tile": tile,
        "filters": count,
        "padded_filters": padded,
        "block": block,
        "size": size,
        "gathers": gathers,
        "depth": depth,
        "weight_bytes": product.weights.shape[1],
        "constant_bytes": constants.shape[1] if len(constants) > 1 else 0,
        "constants": product.weights.size,
        "sums": sums,
        "ragged": ragged,
        "pack": primitives.pack(tile, runs, depth // runs, signed) if packs else None,
        "multiply": product.multiply,
        "requantize": requantize,
    }
    firsts = stepping_back(pixels, tile)
    reads = window_reads(window, source.shape).grouped(firsts, tile)
    writes = Spans.even(layer.output.type.nbytes, count * size).grouped(firsts, tile)
    return Stream(
        "conv",
        shape,
        reads,
        writes,
        lead_of(reads, writes, reads_first=packs or block == padded),
        product.weights.tobytes() + constants.tobytes(),
        max(ragged + (count != padded) * tile * pitch, sums + may_gather * tile * depth),
        "" if codes else _finish(layer.output, tile, pitch, 1, tile),
    )


def _patch(layer: Convolution, most_outputs: int, lanes: int) -> Patch:
    window, (_, _, columns, channels), width = layer.window, layer.input.shape, layer.output.type.shape[2]
    assert layer.input.quant
    # A patch costs about one output more than it has, for the weights and the columns that it shares with the next.
    outputs = min(range(min(width, most_outputs), 0, -1), key=lambda count: ceil_div(width, count) * (count + 1))
    patch = Patch(layer.input.quant, window, outputs, window.pads[1][0], columns, 1)  # whole rows, with no padding
    if outputs < width or not all(map(patch.taps, range(outputs))):
        patch = replace(patch, left=0, columns=(outputs - 1) * window.strides[1] + window.span(1))
    unit = 4 if channels % 4 == 0 else lanes  # whole words are copied faster
    most = max(min(channels, _MOST_CHANNELS, _MOST_PATCH_BYTES // patch.size) // unit, 1)
    return replace(patch, channels=unit * even_piece(ceil_div(channels, unit), most))


def _depthwise(layer: Convolution, primitives: Primitives) -> Stream | None:
    window, source, size = layer.window, layer.input, item_size(layer.output.type)
    (images, height, width, channels), signed = layer.output.type.shape, source.storage == "int8"
    filters = _filters(layer, signed)
    codes = _codes(layer.output, filters)
    is_exact_in_floats = (np.abs(filters.bias) + 2 * 255 * np.abs(filters.weights).sum(1)).max() < 2**24
    if channels < primitives.lanes or not is_exact_in_floats:
        primitives = Dsp()  # a core with Helium has these too
    lanes = primitives.lanes if codes else _FINISH_LANES
    if channels < lanes or window.taps > _MOST_DEPTHWISE_TAPS or not _can_store(layer.output, filters):
        return None

    patch = _patch(layer, primitives.patch_outputs, lanes)
    block, outputs = patch.channels, patch.outputs
    reads_map = (patch.columns, block) == source.shape[2:] and window.dilations[0] == 1
    order = np.ravel(stepping_back(channels, block)[:, None] + np.arange(block))
    filters = Filters(filters.weights[order], filters.bias[order], filters.multipliers[order], filters.largest[order])
    compact = images * height * width < _PIXELS_WORTH_WIDE_WEIGHTS
    multiply, weights = primitives.depthwise(patch, filters, codes, channels if codes else 4 * block, compact)
    blocks, sums = len(order) // block, aligned(patch.size)
    finishing = [] if codes else [_finish_constants(np.zeros_like(filters.bias), filters.multipliers)]
    rows = rows_of(blocks, weights, *finishing)
    shape = {
        "window": window_shape(window, source),
        "outputs": outputs,
        "left": patch.left,
        "columns": patch.columns,
        "reads_map": reads_map,
        "block": block,
        "size": size,
        "weight_bytes": rows.shape[1],
        "constants": weights.size // blocks,
        "sums": sums,
        "multiply": multiply,
        "finish": None if codes else "KERNEL(finish)",
    }
    firsts = np.ravel(np.arange(images * height)[:, None] * width + stepping_back(width, outputs))
    reads = window_reads(window, source.shape).grouped(firsts, outputs)
    writes = Spans.even(layer.output.type.nbytes, channels * size).grouped(firsts, outputs)
    return Stream(
        "depthwise",
        shape,
        reads,
        writes,
        lead_of(reads, writes, reads_first=blocks == 1 and not reads_map),
        rows.tobytes(),
        sums + (0 if codes else 4 * outputs * block),
        "" if codes else _finish(layer.output, outputs, channels * size, block, 1),
    )
