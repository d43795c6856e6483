"""A head's `match` says whether a model's outputs fit it, and its `decode` builds the graph that reads them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from offramp.ir import Array, Value


class Fit(IntEnum):
    POSSIBLE = 0  # another head could have the same outputs, so this one must be asked for
    LIKELY = 1
    CERTAIN = 2


class Match(NamedTuple):
    fit: Fit
    reads: list[int]  # which outputs the head reads, in its own order
    classes: int | None = None
    variant: str = ""


class Canvas(NamedTuple):
    """What a head knows beside the outputs."""

    width: int
    height: int
    coefficients: int = 0  # numbers at the end of each row that mix its mask from prototypes
    names: int | None = None  # how many class names were given


class Candidates(NamedTuple):
    """Each field has one row for each box."""

    box: Sequence[Value]  # x0, y0, x1, y1 in the pixels of the model's input
    scores: Value
    classes: Value
    extras: Mapping[str, Value] = {}  # further fields, by name


@dataclass(frozen=True)
class Head:
    expects: str
    match: Callable[[Sequence[Array], Canvas], Match | None]
    decode: Callable[[Sequence[Value], Canvas, str], Candidates]
    suppresses: bool  # whether the candidates hold duplicates
