"""RNN, GRU and LSTM, each as a native loop over time with the input projection hoisted out."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from offramp.frontends.onnx.registry import choice, converts
from offramp.ir import RELU, Value
from offramp.ir import builder as b
from offramp.ir.compose import indexing
from offramp.ir.compose.arithmetic import along, full, softplus
from offramp.ir.compose.loops import scan

Activation = Callable[[Value], Value]
Dense = Callable[[int, Value, Value, Value], Value]  # (direction, x, weights, bias)

# Each takes x, and then the defaults of as many of alpha and beta as it has.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "relu": (lambda x: b.activate(x, RELU), ()),
    "tanh": (lambda x: b.activate(x, "tanh"), ()),
    "sigmoid": (lambda x: b.activate(x, "sigmoid"), ()),
    "softsign": (lambda x: x / (b.elementwise("abs", x) + 1), ()),
    "softplus": (softplus, ()),
    "leakyrelu": (lambda x, alpha: b.activate(x, "leaky_relu", alpha), (0.01,)),
    "thresholdedrelu": (lambda x, alpha: b.where(x > alpha, x, 0), (1.0,)),
    "elu": (lambda x, alpha: b.activate(x, "elu", alpha), (1.0,)),
    "clip": (lambda x, low, high: b.activate(x, "clip", low, high), (-math.inf, math.inf)),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: b.activate(x * beta, "tanh") * alpha, (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: b.activate(x, "hard_sigmoid", alpha, beta), (0.2, 0.5)),
}


def activation_named(name: str, *parameters: Iterator[float]) -> Activation:
    """The lists of alphas and betas hold a value only for the activations that take one."""
    function, defaults = _ACTIVATIONS[choice("an activation", name.lower(), *_ACTIVATIONS)]
    values = [next(given, default) for given, default in zip(parameters, defaults, strict=False)]
    return lambda x: function(x, *values)


@dataclass(frozen=True)
class Direction:
    """What a cell needs of one direction's recurrent half."""

    index: int
    weights: Value
    bias: Value
    activations: Sequence[Activation]
    clip: float
    dense: Dense

    def project(self, hidden: Value, gates: slice = slice(None)) -> Value:
        return self.dense(
            self.index, hidden, b.strided_slice(self.weights, [gates]), b.strided_slice(self.bias, [gates])
        )

    def gate(self, activation: int, x: Value) -> Value:
        bounded = x if self.clip == math.inf else b.activate(x, "clip", -self.clip, self.clip)
        return self.activations[activation](bounded)


Cell = Callable[[Direction, Value, Sequence[Value]], list[Value]]  # (direction, projected input, state) -> state


def _float_dense(_: int, x: Value, weights: Value, bias: Value) -> Value:
    return b.dense(x, weights, bias)


def _run(
    cell: Cell,
    default_activations: list[str],
    operands: Sequence[Value | None],
    state_count: int,
    *,
    products: tuple[Dense, Dense] = (_float_dense, _float_dense),
    hidden_size: int | None = None,
    direction: str = "forward",
    layout: int = 0,
    clip: float = math.inf,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
) -> list[Value]:
    """Returns the hidden state of every step, and then each state after the last step.

    `products` multiplies by the input weights and by the recurrent weights.
    """
    x, input_weights, hidden_weights, biases, lengths, *initial = [*operands, *[None] * 4][: 5 + state_count]
    if x is None or input_weights is None or hidden_weights is None:
        raise ValueError("it lacks its input or its weights")
    both = choice("direction", direction, "forward", "reverse", "bidirectional") == "bidirectional"
    backwards = [False, True] if both else [direction == "reverse"]
    count, width, size = hidden_weights.shape
    if hidden_size not in (None, size) or count != len(backwards):
        raise ValueError(f"recurrent weights {hidden_weights.shape} do not fit its hidden_size and direction")
    x = b.move_axis(x, layout, 0)
    steps, batch, _ = x.shape
    states = [full((count, batch, size), 0, x.dtype) if s is None else b.move_axis(s, layout, 0) for s in initial]
    biases = full((count, 2 * width), 0, x.dtype) if biases is None else biases
    alphas, betas, per_direction = iter(activation_alpha), iter(activation_beta), len(default_activations)
    functions = [activation_named(name, alphas, betas) for name in activations or default_activations * count]
    valid_steps = None if lengths is None else along(b.cast(lengths, "int64"), 0, 2)

    def run_direction(index: int) -> list[Value]:
        def own(stacked: Value) -> Value:
            return b.squeeze(b.slice_axis(stacked, 0, index, index + 1), 0)

        input_bias, hidden_bias = indexing.split(own(biases), [width, width], 0)
        projected = products[0](index, x, own(input_weights), input_bias)
        recurrence = Direction(
            index, own(hidden_weights), hidden_bias, functions[index * per_direction :], clip, products[1]
        )

        def step(time: Value, state: Sequence[Value]) -> tuple[list[Value], list[Value]]:
            new = cell(recurrence, b.gather(projected, time), state)
            if valid_steps is None:
                return new, new[:1]
            valid = time < valid_steps
            return [b.where(valid, *pair) for pair in zip(new, state, strict=True)], [b.where(valid, new[0], 0)]

        last, (history,) = scan(step, [own(state) for state in states], steps, reverse=backwards[index])
        return [history, *(state if valid_steps is None else b.where(valid_steps > 0, state, 0) for state in last)]

    histories, *finals = zip(*map(run_direction, range(count)), strict=True)
    history = indexing.stack(histories, 1)
    return [b.move_axis(history, 2, 0) if layout else history, *(indexing.stack(parts, layout) for parts in finals)]


@converts("RNN")
def rnn(*operands: Value | None, **attributes: Any) -> list[Value]:
    def cell(direction: Direction, projected: Value, state: Sequence[Value]) -> list[Value]:
        return [direction.gate(0, projected + direction.project(state[0]))]

    return _run(cell, ["Tanh"], operands, 1, **attributes)


@converts("GRU")
def gru(*operands: Value | None, linear_before_reset: int = 0, **attributes: Any) -> list[Value]:
    def cell(direction: Direction, projected: Value, state: Sequence[Value]) -> list[Value]:
        (h,), size = state, state[0].shape[1]
        gates, candidate = indexing.split(projected, [2 * size, size], 1)
        opened = direction.gate(0, gates + direction.project(h, slice(2 * size)))
        update, reset = indexing.split(opened, [size, size], 1)
        last = slice(2 * size, None)
        candidate += reset * direction.project(h, last) if linear_before_reset else direction.project(reset * h, last)
        return [(1 - update) * direction.gate(1, candidate) + update * h]

    return _run(cell, ["Sigmoid", "Tanh"], operands, 1, **attributes)


@converts("LSTM")
def lstm(*operands: Value | None, input_forget: int = 0, **attributes: Any) -> list[Value]:
    peepholes = operands[7] if len(operands) > 7 else None

    def cell(direction: Direction, projected: Value, state: Sequence[Value]) -> list[Value]:
        (h, c), size = state, state[0].shape[1]
        *gates, candidate = indexing.split(projected + direction.project(h), [size] * 4, 1)

        def gate(slot: int, seen: Value) -> Value:
            """The slots are input, output and forget."""
            if peepholes is None:
                return direction.gate(0, gates[slot])
            weights = indexing.split(b.gather(peepholes, direction.index), [size] * 3, 0)
            return direction.gate(0, gates[slot] + weights[slot] * seen)

        admit = gate(0, c)
        c = (1 - admit if input_forget else gate(2, c)) * c + admit * direction.gate(1, candidate)
        return [gate(1, c) * direction.activations[2](c), c]

    return _run(cell, ["Sigmoid", "Tanh", "Tanh"], operands, 2, **attributes)
