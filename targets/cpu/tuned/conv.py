"""Plans `kernels/conv.h`, the direct convolution that can run any layer."""

from dataclasses import replace

import numpy as np

from offramp.ir import Array, Window
from offramp.targets.cpu.target import Target
from offramp.targets.cpu.tuned import gemm
from offramp.targets.cpu.tuned.epilogue import Epilogue, Tail, sums_of
from offramp.targets.cpu.tuned.gemm import FLOATS, PAIRS, QUADS, Product, Staging
from offramp.targets.cpu.tuned.shape import Plan, divide_up, item_size
from offramp.targets.mma.layers import Convolution
from offramp.targets.mma.lowering import NARROW_LIMIT

_POINTER_ROWS = 8  # rows of a tile that need a register each for their address
_TILE_OVERHEAD = 12  # cycles


def _product(layer: Convolution, target: Target) -> Product:
    if not layer.input.quant:
        return FLOATS
    bytewise = item_size(layer.input) == 1 and gemm.has_byte_weights(layer) and sums_of(layer) == "NARROW_SUMS"
    return QUADS if target.byte_dot and bytewise else PAIRS


def _as_column(layer: Convolution) -> Convolution:
    """A pointwise layer sees its input as one column of pixels, whose addresses are linear."""
    if layer.window != Window((1, 1)):
        return layer
    channels = layer.input.shape[3]
    return replace(layer, input=layer.input.with_shape((1, layer.input.size // channels, 1, channels)))


def _staging(layer: Convolution, product: Product, target: Target, segment: int) -> Staging:
    window, source = layer.window, layer.input
    width = (window.output_size(*source.shape[1:3])[1] - 1) * window.strides[1] + window.span(1)
    staging = Staging(source, product, target, layer.groups, window.pads[0][0], window.pads[1][0], width)
    unchanged = item_size(source) == product.size and not staging.offset and not window.padded and layer.groups == 1
    reads_ahead = segment % product.depth or (product is PAIRS and target.isa == "neon")
    return replace(staging, in_place=unchanged and not reads_ahead)


def _safe_chunk(segments: Array, largest_code: int) -> int:
    """The most steps whose sum fits 32 bits, whatever the input. `segments` is [filters, segment, depth]."""
    magnitudes, depth = np.abs(segments), segments.shape[-1]
    pieces = 1
    while True:
        chunk = divide_up(divide_up(depth, 2), pieces)
        largest = np.add.reduceat(magnitudes, np.arange(0, depth, 2 * chunk), -1, np.int64).max()
        if largest * largest_code < NARROW_LIMIT:
            return chunk
        pieces = max(pieces + 1, pieces * 5 // 4)


def _pack(segments: Array, epilogue: Epilogue, product: Product, target: Target, vectors: int, dtype: str) -> bytes:
    filters, width = len(segments) // epilogue.layer.groups, vectors * target.lanes
    parts = []
    for start in range(0, len(segments), filters):
        packed = gemm.interleave(segments[start : start + filters].swapaxes(0, 1).astype(dtype), product, target)
        for first in range(0, filters, width):
            channels = gemm.panel_channels(start + first, min(width, filters - first), target.lanes)
            parts.append(epilogue.packed_constants(channels, target.lanes))
            parts.append(packed[:, :, first // target.lanes :][:, :, :vectors].tobytes())
    return b"".join(parts)


def plan_conv(layer: Convolution, tail: Tail | None, target: Target) -> Plan:
    layer = _as_column(layer)
    window, (batch, height, width, _), product = layer.window, layer.input.shape, _product(layer, target)
    out_height, out_width = window.output_size(height, width)
    pixels, filters = out_height * out_width, len(layer.weights) // layer.groups
    layout = (window.kernel[0], 1 if window.dilations[1] == 1 else window.kernel[1])
    segments = layer.weights.reshape(len(layer.weights), layout[0] * layout[1], -1)
    steps = divide_up(segments.shape[-1], product.depth)
    staging = _staging(layer, product, target, segments.shape[-1])
    epilogue = Epilogue(layer, tail, sums_of(layer), staging.zero)
    widens = product is PAIRS and gemm.has_byte_weights(layer)

    def cycles(tile: tuple[int, int]) -> float:
        rows, vectors = tile

        def panel(count: int) -> float:
            products = segments.shape[1] * (steps * gemm.step_cycles(product, target, rows, count, widens) + 1)
            addresses = 0 if out_width == 1 or out_width % rows == 0 else rows
            return products + rows * (count * epilogue.cycles + 0.5) + addresses + _TILE_OVERHEAD if count else 0

        whole, rest = divmod(divide_up(filters, target.lanes), vectors)
        return batch * layer.groups * divide_up(pixels, rows) * (whole * panel(vectors) + panel(rest))

    most_rows = min(pixels, gemm.MAX_ROWS if out_width == 1 else _POINTER_ROWS)
    fitting = (tile for tile in gemm.tiles(product, target, most_rows) if (tile[1] - 1) * target.lanes < filters)
    rows, vectors = min(fitting, key=cycles)
    tiles, panels = batch * divide_up(pixels, rows), divide_up(filters, vectors * target.lanes)
    weights = _pack(segments, epilogue, product, target, vectors, "int8" if widens else product.dtype)

    # Weights that stay in the first-level cache want small bands, which stay there too. Others are read once a band.
    pixel_bytes = staging.row_bytes * window.strides[0] / out_width + filters * item_size(layer.output.type)
    budget = gemm.FIRST_LEVEL_BYTES // 2 if len(weights) <= gemm.FIRST_LEVEL_BYTES // 2 else gemm.SECOND_LEVEL_BYTES
    halo = 2 * window.span(0) * out_width if window.span(0) > 1 or out_width > 1 else 0
    band = divide_up(max(int(budget / pixel_bytes), halo, 4 * rows if len(weights) > budget else 1), rows)
    band = divide_up(tiles, divide_up(tiles, band))
    band_rows = min(divide_up(band * rows - 1, out_width) + 1, out_height)
    staged_bytes = ((band_rows - 1) * window.strides[0] + window.span(0)) * staging.row_bytes
    splits_panels = panels > 1 and (tiles == 1 or (panels >= 4 and len(weights) > 2 * layer.input.size * product.size))
    largest_code = 1 << 15 if item_size(layer.input) == 2 else 255
    shape = {
        "input": staging.fields(),
        "epilogue": epilogue.fields(),
        "batch": batch,
        "out_height": out_height,
        "out_width": out_width,
        "groups": layer.groups,
        "filters": filters,
        "strides": window.strides,
        "dilations": window.dilations,
        "segments": layout,
        "steps": steps,
        "chunk": _safe_chunk(segments, largest_code) if epilogue.sums == "WIDE_SUMS" else 0,
        "widens": widens,
        "rows": rows,
        "vectors": vectors,
        "band": band,
        "splits_panels": splits_panels,
    }
    items = panels if splits_panels else tiles
    return Plan("conv", shape, items, cycles((rows, vectors)), weights, 0 if staging.in_place else staged_bytes)
