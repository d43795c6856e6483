"""The register tile of `kernels/gemm.h`: which tiles fit, what a step costs, and how weights are laid out."""

import math
from collections.abc import Iterator

import numpy as np

from offramp.ir import Array
from offramp.targets.cpu.headers import header_constant
from offramp.targets.cpu.isa import DOT2_I16, DOT4_I8, DOT8_I8, DOT16_I8, FMA_F32, Product
from offramp.targets.cpu.target import Target
from offramp.targets.cpu.tuned.shape import ceil_div, round_up
from offramp.targets.layers.definitions import Convolution

__all__ = ["DOT2_I16", "DOT4_I8", "DOT8_I8", "FMA_F32", "Product"]

MAX_MR, MAX_NV, MAX_TILE = (header_constant("isa/types.h", name) for name in ("MAX_MR", "MAX_NV", "MAX_TILE"))
_CACHE_LINE = 64
_MANY_USES = 32  # of a weight, beside which fetching it costs little; four times as many if it comes from memory
_LOOP_INSTRUCTIONS = 3


def has_byte_weights(layer: Convolution) -> bool:
    return layer.input.quant is not None and layer.weights.min() >= -128 and layer.weights.max() <= 127


def weight_offset(product: Product, target: Target, layer: Convolution) -> int | None:
    """What to take from every weight to bring it within this byte product's range. None if the target cannot.

    It is 0 but for weights with a zero point, as legacy uint8 models have.
    """
    form = target.products.get(product)
    if form is None:
        return None
    least, most = int(layer.weights.max()) - 127, int(layer.weights.min()) - max(form.weight_floor, -128)
    return min(max(0, least), most) if least <= most else None


def exact_byte_dot(target: Target) -> bool:
    """Whether DOT4_I8 is exact for any bytes."""
    form = target.products.get(DOT4_I8)
    return form is not None and not form.saturates and form.weight_floor <= -128


def steps_of(product: Product, depth: int) -> int:
    return round_up(ceil_div(depth, product.depth), product.steps)


def depth_read(product: Product, target: Target, depth: int) -> int:
    """How far `accumulate` reads into a row: an integer product may read a step more, to fill a block."""
    steps, block = steps_of(product, depth), target.products[product].block_steps
    fills_block = product is not FMA_F32 and block > 1 and steps % block == block - 1
    return (steps + fills_block) * product.depth


def tiles(product: Product, target: Target, most_rows: int) -> Iterator[tuple[int, int]]:
    """The `mr` and `nv` of each tile that fits the registers, widest first."""
    form = target.products[product]
    for nv in range(MAX_NV, 0, -1):
        for mr in range(product.rows, min(most_rows, MAX_MR) + 1, product.rows):
            if mr * nv + form.registers(mr, nv) <= target.registers and mr * nv <= MAX_TILE:
                yield mr, nv


def stall_cycles(product: Product, target: Target, mr: int, nv: int) -> float:
    """How long an in-order core waits in a step, where a chain's batches are too short to hide their latency."""
    batch = target.products[product].batch
    return 2 * max(target.core.stall * mr * nv / batch(mr, nv) - mr * nv, 0) if batch else 0


def step_cycles(product: Product, target: Target, mr: int, nv: int, extra: float = 0) -> float:
    """The slowest of the arithmetic, the loads and the sums' latency, and a little for each other instruction.

    `extra` counts the vector instructions beyond the product's own, such as those that widen weights.
    """
    form, core = target.products[product], target.core
    cost, latency = core.products[product]
    arithmetic = mr * nv * cost + extra * core.vector
    arithmetic += stall_cycles(product, target, mr, nv)
    loads = mr * form.row_loads + nv
    return max(arithmetic, loads * core.load, latency) + core.issue * (loads + _LOOP_INSTRUCTIONS / form.block_steps)


def prefetch_distance(target: Target, product: Product, weight_bytes: int, uses: float, bytes_per_step: float) -> int:
    """For weights that are each used `uses` times after they are fetched: 0 if fetching is a small part of the time."""
    many = _MANY_USES * (4 if weight_bytes > target.core.second_level_bytes else 1)
    worthwhile = weight_bytes > target.core.first_level_bytes and 1 < uses < many
    one_line = _CACHE_LINE // target.products[product].block_steps
    return min(math.ceil(bytes_per_step / uses), one_line) if worthwhile else 0


def interleave(weights: Array, product: Product, target: Target) -> Array:
    """From [..., filters, depth] to [..., step, vector, lanes of a step], both padded to whole vectors and steps."""
    *outer, filters, depth = weights.shape
    lanes, steps = target.lanes, steps_of(product, depth)
    pads = (0, round_up(filters, lanes) - filters), (0, steps * product.depth - depth)
    padded = np.pad(weights, [*[(0, 0)] * len(outer), *pads])
    # A block is what the product takes at a time of one vector of filters.
    blocks = np.moveaxis(
        padded.reshape(*outer, -1, lanes, steps // product.steps, product.steps * product.depth), -2, -4
    )
    order = _block_order(product, target)
    ordered = blocks.reshape(*blocks.shape[:-2], -1)[..., order].swapaxes(-2, -3)
    return ordered.reshape(*outer, steps, -1, order.shape[-1])


def _block_order(product: Product, target: Target) -> Array:
    """For each step of a block, which of its [lane, depth] weights go where in the vector. See `kernels/isa/`."""
    lanes = target.lanes
    places: Array = np.arange(lanes * product.steps * product.depth)
    if product is DOT16_I8:
        step, half, lane, byte = np.indices((product.steps, 2, lanes, 2))
        places = places.reshape(lanes, 2, -1, 2)[lane, half, lane ^ step, byte]
    elif target.products[product].planar:
        places = places.reshape(lanes, 2, -1).swapaxes(0, 1)
    return places.reshape(product.steps, -1)


def store_cycles(target: Target, mr: int, nv: int, item_size: int) -> float:
    """Rows of codes that are not whole vectors are cut out of the narrowed ones, and stored in pieces."""
    quarters = nv * item_size
    return mr * (ceil_div(quarters, 4) + (0, 2, 0.75, 3)[quarters % 4]) * max(target.core.vector, 0.5)


def panel_channels(first: int, count: int, lanes: int) -> Array:
    """The channel of each lane of a panel, or -1."""
    lane = np.arange(round_up(count, lanes))
    return np.where(lane < count, first + lane, -1)


def whole_blocks(count: int, width: int) -> list[range]:
    """Covers `count` channels with blocks of one width. The last one steps back to stay whole."""
    width = min(count, width)
    return [range(end - width, end) for end in (*range(width, count, width), count)]
