"""Carries a gradient from an operator's result back to its operands."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from offramp.ir import Activation, Array, Node, Shape, Window
from offramp.ir.ops import OPS
from offramp.ir.ops.layers import grid_to_pixels, neighbours, pool_divisors
from offramp.ir.probes import rearranges
from offramp.ir.traits import WEIGHTED, traits_of
from offramp.quantizer.graph.network import compute

# Takes the node, its operands, its result, the gradient before any fused activation, and an operand's slot.
Rule = Callable[[Node, Sequence[Array], Array, Array, int], Array]

_GRID_NUDGE = 2.0**-13  # a small part of a cell of any map, and still far above float32's precision


def slope(activation: Activation, x: Array) -> Array:
    """For a clip, these are booleans, which take a quarter of the memory."""
    if activation.kind == "clip":
        return np.asarray((x > activation.alpha) & (x < activation.beta))
    nudge = 2.0**-7
    return np.asarray((activation(x + nudge) - activation(x - nudge)) / (2 * nudge))


def _sum_to(gradient: Array, shape: Shape) -> Array:
    """Undoes broadcasting."""
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    axes = tuple(axis for axis, extent in enumerate(padded) if extent != gradient.shape[axis])
    return np.asarray(gradient.sum(axes) if axes else gradient).reshape(shape)


def _scatter_taps(window: Window, shape: Shape, taps: Iterator[Array]) -> Array:
    """Adds up what each tap of the windows sends back to a map of that shape."""
    (top, bottom), (left, right) = window.pads
    padded = np.zeros((shape[0], top + shape[1] + bottom, left + shape[2] + right, shape[3]), np.float32)
    for (row, column), tap in zip(window.positions(), taps, strict=True):
        view = padded[
            :, row * window.dilations[0] :: window.strides[0], column * window.dilations[1] :: window.strides[1]
        ]
        view[:, : tap.shape[1], : tap.shape[2]] += tap
    return padded[:, top : top + shape[1], left : left + shape[2]]


def _conv2d(node: Node, operands: Sequence[Array], _: Array, gradient: Array, slot: int) -> Array:
    (x, weights, _), window, groups = operands, node.attrs["window"], node.attrs["groups"]

    def through(tap: Array) -> Array:
        if groups == len(tap) == x.shape[3]:
            return np.asarray(gradient * tap[:, 0].copy())
        rows = gradient.reshape(-1, groups, len(tap) // groups).swapaxes(0, 1)
        sent = rows @ np.ascontiguousarray(tap).reshape(groups, -1, tap.shape[1])
        return np.asarray(sent.swapaxes(0, 1)).reshape(*gradient.shape[:3], -1)

    return _scatter_taps(window, x.shape, (through(weights[:, row, column]) for row, column in window.positions()))


def _dense(node: Node, operands: Sequence[Array], _: Array, gradient: Array, slot: int) -> Array:
    return np.asarray(gradient.reshape(-1, gradient.shape[-1]) @ operands[1]).reshape(operands[0].shape)


def _matmul(node: Node, operands: Sequence[Array], _: Array, gradient: Array, slot: int) -> Array:
    a, b = operands
    return _sum_to(a.swapaxes(-1, -2) @ gradient if slot else gradient @ b.swapaxes(-1, -2), operands[slot].shape)


def _max_pool2d(node: Node, operands: Sequence[Array], result: Array, gradient: Array, slot: int) -> Array:
    window = node.attrs["window"]
    patches = window.patches(operands[0], -np.inf)
    wins = [patches[:, :, :, row, column] == result for row, column in window.positions()]
    share = gradient / np.maximum(np.sum(wins, 0, np.float32), 1)
    return _scatter_taps(window, operands[0].shape, (share * won for won in wins))


def _avg_pool2d(node: Node, operands: Sequence[Array], _: Array, gradient: Array, slot: int) -> Array:
    window, shape = node.attrs["window"], operands[0].shape
    share = gradient / pool_divisors(window, shape[1], shape[2], node.attrs["counted_pads"]).astype(np.float32)
    if window.covers(*shape[1:3]):
        return np.broadcast_to(share, shape)
    return _scatter_taps(window, shape, (share for _ in window.positions()))


def _resize2d(node: Node, operands: Sequence[Array], _: Array, gradient: Array, slot: int) -> Array:
    for axis, name in ((1, "rows"), (2, "columns")):
        first, second, weight = neighbours(node.attrs[name])
        picks = np.eye(operands[0].shape[axis], dtype=np.float32)
        blend = picks[first] * (1 - weight[:, None]) + picks[second] * weight[:, None]
        gradient = np.moveaxis(np.tensordot(blend, gradient, (0, axis)), 0, axis)
    return gradient


def _softmax(node: Node, operands: Sequence[Array], result: Array, gradient: Array, slot: int) -> Array:
    free = gradient - (gradient * result).sum(node.attrs["axis"], keepdims=True)
    return _sum_to(result * free, operands[slot].shape)


def _normalize(node: Node, operands: Sequence[Array], result: Array, gradient: Array, slot: int) -> Array:
    axes = node.attrs["axes"]
    free = gradient - gradient.mean(axes, keepdims=True) - result * (gradient * result).mean(axes, keepdims=True)
    return np.asarray(free / np.sqrt(operands[0].var(axes, keepdims=True) + node.attrs["epsilon"]))


def _rms_normalize(node: Node, operands: Sequence[Array], result: Array, gradient: Array, slot: int) -> Array:
    axes = node.attrs["axes"]
    free = gradient - result * (gradient * result).mean(axes, keepdims=True)
    return np.asarray(free / np.sqrt(np.square(operands[0]).mean(axes, keepdims=True) + node.attrs["epsilon"]))


def _reduce(node: Node, operands: Sequence[Array], result: Array, gradient: Array, slot: int) -> Array:
    x = operands[0]
    match node.attrs["kind"]:
        case "min" | "max":
            return np.asarray(gradient * (x == result))
        case "prod":
            return np.asarray(gradient * result / x)
    return np.broadcast_to(gradient * (result.size / x.size if node.attrs["kind"] == "mean" else 1), x.shape)


def _activation(node: Node, operands: Sequence[Array], _: Array, gradient: Array, slot: int) -> Array:
    return np.asarray(gradient * slope(node.attrs["activation"], operands[0]))


def _add(node: Node, operands: Sequence[Array], _: Array, gradient: Array, slot: int) -> Array:
    return _sum_to(gradient, operands[slot].shape)


def _mul(node: Node, operands: Sequence[Array], _: Array, gradient: Array, slot: int) -> Array:
    return _sum_to(gradient * operands[1 - slot], operands[slot].shape)


def _grid_sample(node: Node, operands: Sequence[Array], _: Array, gradient: Array, slot: int) -> Array:
    x, grid = operands
    if slot == 1:
        nudges = np.eye(2, dtype=grid.dtype) * _GRID_NUDGE
        changes = [compute(node, [x, grid + nudge]) - compute(node, [x, grid - nudge]) for nudge in nudges]
        return np.stack([(gradient * change).sum(3) / (2 * _GRID_NUDGE) for change in changes], 3)
    # Each sample takes from a cell by the product of two tent functions, of its distance in rows and in columns.
    tents = []
    for extent, unit in zip(x.shape[1:3], (grid[..., 1], grid[..., 0]), strict=True):
        scale, offset = grid_to_pixels(extent, node.attrs["align_corners"])
        pixels = ((unit + 1) * scale + offset).reshape(len(x), 1, -1)
        tents.append(np.maximum(1 - np.abs(pixels - np.arange(extent, dtype=x.dtype)[:, None]), 0))
    down, across = tents
    rows = gradient.reshape(len(x), -1, x.shape[3])
    return np.stack([(across * down[:, row, None]) @ rows for row in range(x.shape[1])], 1)


def _elementwise(node: Node, operands: Sequence[Array], _: Array, gradient: Array, slot: int) -> Array:
    """By a central difference, which serves every formula alike."""
    x = operands[slot]
    nudge = 1e-5 * (np.abs(x, dtype=np.float64) + 1e-3)
    above, below = (
        compute(node, [*operands[:slot], x + way, *operands[slot + 1 :]], activate=False) for way in (nudge, -nudge)
    )
    return _sum_to(gradient * ((above - below) / (2 * nudge)).astype(np.float32), x.shape)


def _movement(node: Node, operands: Sequence[Array], _: Array, gradient: Array, slot: int) -> Array:
    """Runs the operator on the elements' indices, which shows where each one lands."""
    shape = operands[slot].shape
    if node.op in ("reshape", "convert"):
        return gradient.reshape(shape)
    if node.op == "transpose":
        return gradient.transpose(np.argsort(node.attrs["axes"]))
    # The integer operands of a gather are its indices, and stay as they are.
    indices = [np.broadcast_to(np.int32(0), one.shape) if one.dtype.kind == "f" else one for one in operands]
    indices[slot] = np.arange(1, math.prod(shape) + 1, dtype=np.int32).reshape(shape)
    move = OPS[node.op].evaluate
    assert move is not None
    landed = move(*indices, **{**node.attrs, **({"value": 0} if node.op == "pad" else {})})
    return np.bincount(landed.ravel(), gradient.ravel(), math.prod(shape) + 1)[1:].reshape(shape).astype(np.float32)


def _scatter(node: Node, operands: Sequence[Array], result: Array, gradient: Array, slot: int) -> Array:
    """Updates that are combined with the data are all taken to be added to it."""
    if node.attrs["reduction"] == "replace":
        return _movement(node, operands, result, gradient, slot)
    gather = OPS[node.op.replace("scatter", "gather")].evaluate
    assert gather is not None
    return np.asarray(gather(gradient, operands[1], axis=node.attrs.get("axis", 0))) if slot else gradient


_RULES: dict[str, Rule] = {
    "conv2d": _conv2d,
    "dense": _dense,
    "matmul": _matmul,
    "max_pool2d": _max_pool2d,
    "avg_pool2d": _avg_pool2d,
    "resize2d": _resize2d,
    "grid_sample": _grid_sample,
    "gather": _movement,
    "gather_elements": _movement,
    "scatter": _scatter,
    "scatter_elements": _scatter,
    "activation": _activation,
    "add": _add,
    "mul": _mul,
    "softmax": _softmax,
    "masked_softmax": _softmax,
    "normalize": _normalize,
    "rms_normalize": _rms_normalize,
    "reduce": _reduce,
}


def gradient_rule(node: Node) -> Rule | None:
    """None for an operator whose result does not vary smoothly with its float operands, or is not understood."""
    if OPS[node.op].kind == "control" or node.output.dtype != "float32" or traits_of(node).stepped:
        return None
    if node.op in WEIGHTED and not all(value.is_constant for value in node.inputs[1:]):
        return None
    if rearranges(node):
        return _movement
    return _RULES.get(node.op, _elementwise if OPS[node.op].kind == "elementwise" else None)
