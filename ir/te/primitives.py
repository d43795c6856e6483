"""The index function of each primitive operator: from its operands' tensors and its attributes, to one element."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from offramp.ir.activation import Activation
from offramp.ir.ops.layers import grid_to_pixels, neighbours, pool_divisors
from offramp.ir.ops.reduction import LONGEST_FLOAT32_SUM
from offramp.ir.te.algebra import accumulate, apply, axes_over, check, identity, reduce, where
from offramp.ir.te.definition import instantiate
from offramp.ir.te.expr import INDEX, Expr, const
from offramp.ir.te.storage import broadcast_at, constant_tensor
from offramp.ir.te.tensor import Element, Tensor, indices_of, reshaped, stored, table
from offramp.ir.types import FLOATS, Shape
from offramp.ir.window import Pads, Window

Rule = Callable[..., Element]
Indices = Sequence[Expr]
RULES: dict[str, Rule] = {}


def rule(function: Rule) -> Rule:
    RULES[function.__name__.lstrip("_")] = function
    return function


def _clip(x: Expr, low: float, high: float) -> Expr:
    x = x if low == -math.inf else apply("maximum", x, low)
    return x if high == math.inf else apply("minimum", x, high)


def _sigmoid(x: Expr) -> Expr:
    return 1 / (1 + apply("exp", -x))


def _mish(x: Expr) -> Expr:
    # tanh(log(1 + p)) is n / (n + 2) for n = p * (p + 2), and is 1 to the last bit beyond the clip.
    power = apply("exp", _clip(x, -math.inf, 20))
    n = power * (power + 2)
    return x * (n / (n + 2))


ACTIVATIONS: dict[str, Callable[[Expr, float, float], Expr]] = {
    "clip": _clip,
    "leaky_relu": lambda x, slope, _: where(x < 0, x * slope, x),
    "hard_sigmoid": lambda x, slope, offset: _clip(x * slope + offset, 0, 1),
    "hard_swish": lambda x, *_: x * _clip(x * (1 / 6) + 0.5, 0, 1),
    "sigmoid": lambda x, *_: _sigmoid(x),
    "silu": lambda x, *_: x * _sigmoid(x),
    "tanh": lambda x, *_: apply("tanh", x),
    "elu": lambda x, alpha, _: where(x < 0, alpha * apply("expm1", x), x),
    "gelu": lambda x, *_: 0.5 * x * (1 + apply("erf", x * math.sqrt(0.5))),
    "gelu_tanh": lambda x, *_: 0.5 * x * (1 + apply("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x)))),
    "mish": lambda x, *_: _mish(x),
}


def activate(x: Expr, activation: Activation | None) -> Expr:
    return ACTIVATIONS[activation.kind](x, activation.alpha, activation.beta) if activation else x


def elementwise(op: str, *operands: Tensor, dtype: str = "") -> Element:
    def element(*at: Expr) -> Expr:
        x, *others = (broadcast_at(operand, at) for operand in operands)
        match op:
            case "activation" | "convert":
                return x
            case "cast":
                return x.astype(dtype)
            case "prelu":
                return where(x < 0, x * others[0], x)
        return where(x, *others) if op == "where" else apply(op, x, *others)

    return element


def _replaced(at: Indices, axes: Sequence[int], new: Indices) -> list[Expr]:
    changes = dict(zip(axes, new, strict=True))
    return [changes.get(axis, old) for axis, old in enumerate(at)]


@rule
def _reshape(x: Tensor, *, shape: Shape) -> Element:
    return reshaped(x, shape).at


@rule
def _transpose(x: Tensor, *, axes: tuple[int, ...]) -> Element:
    return lambda *at: x.at(*_replaced(at, axes, at))


@rule
def _broadcast(x: Tensor, *, shape: Shape) -> Element:
    return lambda *at: broadcast_at(x, at)


@rule
def _slice(x: Tensor, *, starts: Shape, steps: Shape, shape: Shape) -> Element:
    return lambda *at: x.at(*(start + i * step for start, i, step in zip(starts, at, steps, strict=True)))


@rule
def _concat(*parts: Tensor, axis: int) -> Element:
    parts = tuple(part for part in parts if part.size)
    starts = [0, *itertools.accumulate(part.shape[axis] for part in parts)]

    def among(first: int, last: int, at: Indices) -> Expr:
        if first == last:
            return parts[first].at(*_replaced(at, [axis], [at[axis] - starts[first]]))
        middle = (first + last + 1) // 2
        return where(at[axis] < starts[middle], among(first, middle - 1, at), among(middle, last, at))

    return lambda *at: among(0, len(parts) - 1, at)


@rule
def _pad(x: Tensor, *, pads: Sequence[tuple[int, int]], value: float) -> Element:
    fill = const(np.array(value).astype(x.dtype).item(), x.dtype)

    def element(*at: Expr) -> Expr:
        inner = [i - before for i, (before, _) in zip(at, pads, strict=True)]
        inside = [(i >= 0) & (i < extent) for i, extent, pair in zip(inner, x.shape, pads, strict=True) if any(pair)]
        return where(functools.reduce(operator.and_, inside, True), x.at(*inner), fill) if x.size else fill

    return element


def _position(at: Expr, extent: int) -> Expr:
    """An index from the data: a negative one counts from the end."""
    wide = at.astype(INDEX)
    return check(where(wide < 0, wide + extent, wide), extent)


@rule
def _gather(x: Tensor, indices: Tensor, *, axis: int) -> Element:
    end = axis + indices.rank
    return lambda *at: x.at(*at[:axis], _position(indices.at(*at[axis:end]), x.shape[axis]), *at[end:])


def _element_place(x: Tensor, indices: Tensor, axis: int, at: Indices) -> Indices:
    return _replaced(at, [axis], [_position(indices.at(*at), x.shape[axis])])


@rule
def _gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Element:
    return lambda *at: x.at(*_element_place(x, indices, axis, at))


@rule
def _scatter(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str) -> Element:
    return _scattered(x, lambda at: (_position(indices.at(at[0]), x.shape[0]), *at[1:]), updates, reduction)


@rule
def _scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str) -> Element:
    return _scattered(x, functools.partial(_element_place, x, indices, axis), updates, reduction)


def _scattered(x: Tensor, place_of: Callable[[Indices], Indices], updates: Tensor, reduction: str) -> Element:
    result, axes = stored(x.shape, x.at), axes_over(updates.shape)
    if updates.size:
        at = indices_of(axes)
        place, value = place_of(at), updates.at(*at)
        if reduction != "replace":
            value = accumulate({"add": "sum", "mul": "prod"}.get(reduction, reduction), result.at(*place), value)
        result.assign(axes, place, value, in_order=True)
    return result.at


def _over(kind: str, shape: Sequence[int], term: Element) -> Expr:
    axes = axes_over(shape, "k")
    value = term(*indices_of(axes))
    drifts = kind == "sum" and value.dtype == "float32" and math.prod(shape) > LONGEST_FLOAT32_SUM
    loops = [axis for axis in axes if axis.length != 1]
    return reduce(kind, value.astype("float64") if drifts else value, loops).astype(value.dtype)


def _reduced(kind: str, element: Element, shape: Shape, axes: Sequence[int]) -> Element:
    extents = [shape[axis] for axis in axes]
    if kind == "mean":
        return lambda *at: _reduced("sum", element, shape, axes)(*at) / math.prod(extents)
    return lambda *at: _over(kind, extents, lambda *k: element(*_replaced(at, axes, k)))


def _statistic(kind: str, element: Element, shape: Shape, axes: Sequence[int]) -> Element:
    """A reduction that is stored once, and read at every index of the tensor that it reduces."""
    kept = tuple(1 if axis in axes else extent for axis, extent in enumerate(shape))
    result = stored(kept, _reduced(kind, element, shape, axes))
    return lambda *at: broadcast_at(result, at)


@rule
def _reduce(x: Tensor, *, kind: str, axes: tuple[int, ...]) -> Element:
    return _reduced(kind, x.at, x.shape, axes)


@rule
def _arg_reduce(x: Tensor, *, kind: str, axis: int) -> Element:
    best = _statistic(kind, x.at, x.shape, [axis])

    def candidate(*at: Expr) -> Expr:
        element = x.at(*at)
        wins = (element == best(*at)) | (element != element) if x.dtype in FLOATS else element == best(*at)
        return where(wins, at[axis].astype("int32"), x.shape[axis] - 1)

    return lambda *at: _reduced("min", candidate, x.shape, [axis])(*at).astype(INDEX)


@rule
def _cumulate(x: Tensor, *, kind: str, axis: int) -> Element:
    result = stored(x.shape, x.at)
    if x.shape[axis] > 1:
        axes = axes_over([extent - (position == axis) for position, extent in enumerate(x.shape)])
        before = indices_of(axes)
        after = _replaced(before, [axis], [before[axis] + 1])
        result.assign(axes, after, accumulate(kind, result.at(*before), result.at(*after)), in_order=True)
    return result.at


@rule
def _softmax(x: Tensor, *, axis: int) -> Element:
    peak = _statistic("max", x.at, x.shape, [axis])
    powers = stored(x.shape, lambda *at: apply("exp", x.at(*at) - peak(*at)))
    total = _statistic("sum", powers.at, x.shape, [axis])
    return lambda *at: powers.at(*at) / total(*at)


@rule
def _masked_softmax(x: Tensor, mask: Tensor, *, axis: int, zeroes_empty_rows: bool) -> Element:
    scores = stored(x.shape, lambda *at: x.at(*at) + broadcast_at(mask, at))
    share = _softmax(scores, axis=axis)
    if not zeroes_empty_rows:
        return share
    peak = _statistic("max", scores.at, x.shape, [axis])
    return lambda *at: where(peak(*at) == -math.inf, 0, share(*at))


@rule
def _normalize(x: Tensor, *, axes: tuple[int, ...], epsilon: float) -> Element:
    mean = _statistic("mean", x.at, x.shape, axes)
    variance = _statistic("mean", lambda *at: (x.at(*at) - mean(*at)) ** 2, x.shape, axes)
    return lambda *at: (x.at(*at) - mean(*at)) / apply("sqrt", variance(*at) + epsilon)


@rule
def _rms_normalize(x: Tensor, *, axes: tuple[int, ...], epsilon: float) -> Element:
    power = _statistic("mean", lambda *at: x.at(*at) ** 2, x.shape, axes)
    return lambda *at: x.at(*at) * (1 / apply("sqrt", power(*at) + epsilon))


def _taps(x: Tensor, window: Window, fill: Any) -> Element:
    """From (image, output row, output column, tap row, tap column, channel) to what the window sees there."""
    if window.padded:
        pads = ((0, 0), *window.pads, (0, 0))
        shape = tuple(extent + sum(pair) for extent, pair in zip(x.shape, pads, strict=True))
        x = stored(shape, _pad(x, pads=pads, value=fill))
    (down, across), (tall, wide) = window.strides, window.dilations
    return lambda n, row, column, i, j, c: x.at(n, row * down + i * tall, column * across + j * wide, c)


@rule
def _conv2d(x: Tensor, weights: Tensor, bias: Tensor, *, window: Window, groups: int) -> Element:
    tap, filters, depth = _taps(x, window, 0), weights.shape[0] // groups, weights.shape[3]

    def element(n: Expr, row: Expr, column: Expr, f: Expr) -> Expr:
        def term(i: Expr, j: Expr, c: Expr) -> Expr:
            return tap(n, row, column, i, j, f // filters * depth + c) * weights.at(f, i, j, c)

        return _over("sum", weights.shape[1:], term) + bias.at(f)

    return element


@rule
def _conv2d_transpose(x: Tensor, weights: Tensor, bias: Tensor, *, window: Window, groups: int) -> Element:
    """A convolution, by the mirrored filters, of the map with zeros between its pixels."""
    spans = [window.span(axis) - 1 for axis in (0, 1)]
    size = [(x.shape[1 + a] - 1) * window.strides[a] + 1 + 2 * spans[a] - sum(window.pads[a]) for a in (0, 1)]

    def spread(n: Expr, row: Expr, column: Expr, c: Expr) -> Expr:
        source, present = [], const(True, "bool")
        for axis, at in enumerate((row, column)):
            at, stride = at + window.pads[axis][0] - spans[axis], window.strides[axis]
            source.append(at // stride)
            present &= (at >= 0) & (at <= (x.shape[1 + axis] - 1) * stride) & (at % stride == 0)
        return where(present, x.at(n, *source, c), 0)

    starts = (0, window.kernel[0] - 1, window.kernel[1] - 1, 0)
    mirrored = stored(weights.shape, _slice(weights, starts=starts, steps=(1, -1, -1, 1), shape=weights.shape))
    plain = Window(window.kernel, dilations=window.dilations)
    return _conv2d(stored((x.shape[0], *size, x.shape[3]), spread), mirrored, bias, window=plain, groups=groups)


@rule
def _dense(x: Tensor, weights: Tensor, bias: Tensor) -> Element:
    return lambda *at: _over("sum", x.shape[-1:], lambda k: x.at(*at[:-1], k) * weights.at(at[-1], k)) + bias.at(at[-1])


@rule
def _matmul(a: Tensor, b: Tensor) -> Element:
    def element(*at: Expr) -> Expr:
        def term(k: Expr) -> Expr:
            return accumulate("prod", broadcast_at(a, (*at[:-1], k)), broadcast_at(b, (*at[:-2], k, at[-1])))

        return _over("sum", a.shape[-1:], term)

    return element


def _pool(kind: str, x: Tensor, window: Window) -> Element:
    tap = _taps(x, window, identity(kind, x.dtype).value)
    return lambda n, row, column, c: _over(kind, window.kernel, lambda i, j: tap(n, row, column, i, j, c))


@rule
def _max_pool2d(x: Tensor, *, window: Window) -> Element:
    return _pool("max", x, window)


@rule
def _avg_pool2d(x: Tensor, *, window: Window, counted_pads: Pads) -> Element:
    sums, counts = _pool("sum", x, window), pool_divisors(window, x.shape[1], x.shape[2], counted_pads)
    divisors = constant_tensor((counts[:1, :1] if np.ptp(counts) == 0 else counts).astype(x.dtype))
    return lambda *at: sums(*at) / broadcast_at(divisors, at)


def _resample(source: Element, axis: int, coordinates: tuple[float, ...]) -> Element:
    first, second, weights = neighbours(coordinates)
    tables = [table(part) for part in (first, second, weights)]

    def element(*at: Expr) -> Expr:
        near, far = (source(*_replaced(at, [axis], [side.at(at[axis])])) for side in tables[:2])
        return near + (far - near) * tables[2].at(at[axis]).astype(near.dtype) if weights.any() else near

    return element


@rule
def _resize2d(x: Tensor, *, rows: tuple[float, ...], columns: tuple[float, ...]) -> Element:
    return _resample(_resample(x.at, 1, rows), 2, columns)


@rule
def _grid_sample(x: Tensor, grid: Tensor, *, align_corners: bool) -> Element:
    def taps(unit: Expr, extent: int) -> Iterator[tuple[Expr, Expr]]:
        scale, offset = grid_to_pixels(extent, align_corners)
        at = (unit + 1) * scale + offset
        first = apply("floor", at)
        for cell, weight in ((first, 1 - (at - first)), (first + 1, at - first)):
            on_map = (cell >= 0) & (cell <= extent - 1)
            yield check(where(on_map, cell, 0).astype(INDEX), extent), where(on_map, weight, 0)

    def element(n: Expr, i: Expr, j: Expr, c: Expr) -> Expr:
        rows, columns = (taps(grid.at(n, i, j, const(2 - axis, INDEX)), x.shape[axis]) for axis in (1, 2))
        corners = itertools.product(rows, columns)
        terms = (x.at(n, row, column, c) * (down * across) for (row, down), (column, across) in corners)
        return functools.reduce(operator.add, terms)

    return element


@rule
def _compute(*operands: Tensor, definition: str) -> Element:
    return instantiate(definition, operands).at
