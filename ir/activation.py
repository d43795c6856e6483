"""Activation functions: the `activation` operator's attribute, and what a layer may fuse after itself."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from offramp.errors import GraphError
from offramp.ir.types import Array

_erf = np.vectorize(math.erf, otypes=[np.float64])
# A minimax fit of atanh(erf(x)) / x as a polynomial in x^2, highest power first. Beyond the limit, erf rounds to one.
_ERF_LIMIT = 4.0
_ERF_TERMS = (
    *(5.41997852e-9, 2.76149698e-8, -4.79494062e-6, 8.45978981e-5),
    *(-6.14840665e-4, -1.95286197e-4, 0.102769864, 1.12837925),
)


def erf(x: Array) -> Array:
    """NumPy has none, and calling Python's for each element is slow. For float32 this is within 2e-7 of it."""
    if x.dtype != np.float32:
        return np.asarray(_erf(x), x.dtype)
    x = np.clip(x, -_ERF_LIMIT, _ERF_LIMIT)
    squares, total = x * x, np.full_like(x, _ERF_TERMS[0])
    for term in _ERF_TERMS[1:]:
        total *= squares
        total += term
    total *= x
    return np.asarray(np.tanh(total))


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _gelu_tanh(x: Array) -> Array:
    return np.asarray(0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))))


FORMULAS: dict[str, Callable[[Array, float, float], Array]] = {
    "clip": np.clip,
    "leaky_relu": lambda x, slope, _: np.where(x < 0, x * slope, x),
    "hard_sigmoid": lambda x, slope, offset: np.clip(x * slope + offset, 0, 1),
    "hard_swish": lambda x, *_: x * np.clip(x * (1 / 6) + 0.5, 0, 1),
    "sigmoid": lambda x, *_: _sigmoid(x),
    "silu": lambda x, *_: x * _sigmoid(x),
    "tanh": lambda x, *_: np.tanh(x),
    "elu": lambda x, alpha, _: np.where(x < 0, alpha * np.expm1(np.minimum(x, 0)), x),
    "gelu": lambda x, *_: 0.5 * x * (1 + erf(x * math.sqrt(0.5))),
    "gelu_tanh": lambda x, *_: _gelu_tanh(x),
    "mish": lambda x, *_: x * np.tanh(np.logaddexp(x, 0)),
}
FUSABLE = frozenset({"clip", "leaky_relu", "hard_sigmoid", "hard_swish", "sigmoid", "silu"})


@dataclass(frozen=True)
class Activation:
    """One of `FORMULAS`, with its parameters in the order that the formula takes them."""

    kind: str
    alpha: float = 0.0
    beta: float = 0.0

    def __post_init__(self) -> None:
        if self.kind not in FORMULAS:
            raise GraphError(f"unknown activation {self.kind!r}; use one of {', '.join(FORMULAS)}")
        object.__setattr__(self, "alpha", float(self.alpha))
        object.__setattr__(self, "beta", float(self.beta))

    def __call__(self, x: Array) -> Array:
        with np.errstate(over="ignore"):
            return np.asarray(FORMULAS[self.kind](x, self.alpha, self.beta))

    @property
    def fusable(self) -> bool:
        """Whether a layer can evaluate it straight from its accumulator."""
        return self.kind in FUSABLE


RELU = Activation("clip", 0.0, math.inf)
RELU6 = Activation("clip", 0.0, 6.0)
