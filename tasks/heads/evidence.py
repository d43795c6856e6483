"""What a model's graph shows of its outputs.

Values for one made-up picture prove nothing: a logit may happen to lie between 0 and 1, and a model that suppresses for
itself finds nothing at all. So the network is set aside, and only its tail is run: the fixed arithmetic after the last
learned layers. It is run without rounding, on numbers that stand for those layers' results.

- In the calm run they are all close to 1. What still differs from row to row came from a grid or from anchors.
- In the wild run they are large and of either sign. What still lies from 0 to 1 came from a sigmoid or a softmax.
- In the tagged run each layer gives a number of its own, which shows where one layer's results end.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from offramp import ir
from offramp.errors import GraphError, OfframpError
from offramp.ir import Array, Module, Node, Shape, Value
from offramp.ir.evaluator import evaluate_node, interpret
from offramp.ir.ops import OPS
from offramp.tasks.data.ports import input_ports, output_ports, real_values
from offramp.tasks.data.samples import made_up_feed

_NOTHING = 1e-6  # a row with no larger number is padding
_ROWS_COMPARED = 200
_CALM_NOISE, _WILD_SPREAD = 0.02, 4.0
_SLACK = 0.05  # rounded constants move a result by less than this
_LEAST_SPREAD = 0.25  # of a grid, even in fractions of the input; the calm run's noise stays well under it
_MOST_FIXED_WEIGHTS = 64  # a layer this small with no bias is arithmetic, such as the mean over DFL's bins


class Part(NamedTuple):
    """Some columns of an output, which is read as a matrix with a row for each box."""

    output: int
    axis: int  # 0 if the columns lie along the first axis after the batch, and 1 if along the last
    start: int
    stop: int

    def matrix_shape(self, shape: Shape) -> tuple[int, int]:
        """With `axis` 0, a vector or a `[1, N]` is one column."""
        inner = shape[1:] if shape[:1] == (1,) and len(shape) > 1 else shape
        if self.axis == 0:
            return (inner[0], math.prod(inner[1:])) if len(inner) > 1 else (1, math.prod(inner))
        return math.prod(inner[:-1]), inner[-1]


@dataclass(frozen=True)
class Table:
    """A `Part` in the calm and the wild run, without its rows of padding. Slicing picks columns."""

    part: Part
    rows: int  # with the padding
    calm: Array
    wild: Array

    def __getitem__(self, columns: slice) -> Table:
        start, stop, _ = columns.indices(self.width)
        part = self.part._replace(start=self.part.start + start, stop=self.part.start + max(start, stop))
        return replace(self, part=part, calm=self.calm[:, columns], wild=self.wild[:, columns])

    @property
    def width(self) -> int:
        return int(self.calm.shape[1])

    @property
    def typical(self) -> Array:
        return self.calm if len(self.calm) else self.wild

    def _each_column(self, holds: Callable[[Array], Array]) -> Array:
        with np.errstate(invalid="ignore"):
            return np.asarray(holds(self.calm).all(0) & holds(self.wild).all(0))

    def within(self, low: float, high: float) -> Array:
        return self._each_column(lambda x: (x >= low - _SLACK) & (x <= high + _SLACK))

    @property
    def probabilities(self) -> Array:
        return self.within(0, 1)

    @property
    def whole(self) -> Array:
        return self._each_column(lambda x: np.abs(x - np.rint(x)) < _SLACK)

    @property
    def placed(self) -> Array:
        """Which columns differ from row to row whatever the network finds, as a place on a grid does."""
        return np.ptp(self.calm, 0) > _LEAST_SPREAD if len(self.calm) else np.zeros(self.width, bool)

    @property
    def live(self) -> Array:
        """Which columns depend on what the network finds."""
        if not (len(self.calm) and len(self.wild)):
            return np.full(self.width, len(self.calm) != len(self.wild))
        return np.asarray(
            np.max([np.abs(end(self.wild, 0) - end(self.calm, 0)) for end in (np.min, np.max)], 0) > _SLACK
        )

    @property
    def scores(self) -> Array:
        """Which columns came from a sigmoid or a softmax."""
        return np.asarray(self.probabilities & self.live & ~self.placed)

    @property
    def in_fractions(self) -> bool:
        """Whether these coordinates are fractions of the input. Most that are in pixels lie beyond 2."""
        furthest = np.abs(self.typical).max(1)
        return bool(np.count_nonzero(furthest > 2) <= np.count_nonzero((furthest > _NOTHING) & (furthest <= 2)))

    @property
    def are_ordered(self) -> bool:
        """Whether the third and fourth columns are at least the first and second, as a box's corners are."""
        ordered = self.typical[:, 2:4] >= self.typical[:, :2]
        return not ordered.size or bool(ordered.mean() > 0.95)

    @property
    def are_corners(self) -> bool:
        """On a small input, sizes may exceed centres too. But true sizes repeat, since a level's boxes are alike."""
        boxes = np.unique(self.typical[:, :4], axis=0)
        boxes = boxes[:: len(boxes) // _ROWS_COMPARED + 1]
        return self.are_ordered and (len(boxes) < 3 or _gap(boxes[:, 2:] - boxes[:, :2]) <= _gap(boxes[:, 2:]))

    @property
    def is_selection(self) -> bool:
        """Whether these scores are of boxes that the model chose: padded, or best first."""
        return len(self.wild) < self.rows or bool(np.all(np.diff(self.wild[:, 0]) <= 0))


@dataclass(frozen=True)
class Evidence:
    """All that a head is known by: the graph, and what the model's file and the user have said."""

    module: Module
    size: Sequence[int]  # the input's width and height
    slots: Sequence[int]  # the outputs that the head must account for
    names: int | None = None  # how many class names there are
    task: str | None = None  # as the model's file has it, or else as the user does
    exporter_head: str = ""  # what the model's file calls its head; "" unless the file describes it
    point_shape: tuple[int, int] | None = None  # key points, and numbers for each
    coefficients: int = 0  # numbers in each row that mix its mask from prototypes

    @cached_property
    def shapes(self) -> dict[int, Shape]:
        return {slot: self.module.outputs[slot].shape for slot in self.slots}

    def table(self, slot: int, axis: int = 1) -> Table:
        part = Part(slot, axis, 0, 0)
        calm, wild = (self._matrix(run, part) for run in (self._calm, self._wild))
        return Table(
            part._replace(stop=calm.shape[1]), len(calm), *(x[~(np.abs(x) <= _NOTHING).all(1)] for x in (calm, wild))
        )

    def matrices(self, axes: Sequence[int] = (1,)) -> list[list[Table]]:
        """Each way to read all the outputs as tables with the same number of rows."""
        shapes = self.shapes.values()
        if len(shapes) > 4 or not all(shape[:-2] == (1,) or (len(shape) == 2 and shape[0] > 1) for shape in shapes):
            return []
        readings = itertools.product(*([self.table(slot, axis) for axis in axes] for slot in self.slots))
        return [list(tables) for tables in readings if len({table.rows for table in tables}) == 1]

    def blocks(self, table: Table) -> list[Table]:
        """The columns of each learned layer."""
        row = self._matrix(self._tagged, table.part)[0, table.part.start : table.part.stop]
        return [table[start:stop] for start, stop in itertools.pairwise(_changes(row))]

    def levels(self, scores: Table) -> list[int]:
        """How many rows in turn came from each learned layer."""
        return [
            int(count) for count in np.diff(_changes(self._matrix(self._tagged, scores.part)[:, scores.part.start]))
        ]

    @cached_property
    def layer_widths(self) -> set[int]:
        return {value.shape[-1] for value in self._tail[1] if value.node}

    @cached_property
    def operators(self) -> set[str]:
        """The tail's, by the source model's names for them."""
        return {origin.op_type for node in self._tail[0] for origin in node.origins}

    @cached_property
    def on_noise(self) -> list[Array]:
        """The whole network's outputs for a picture of nothing."""
        try:
            results = ir.evaluate_module(self.module, made_up_feed(input_ports(self.module)))
        except GraphError as error:
            raise OfframpError(f"the model fails on a made-up input, so its head cannot be checked: {error}") from None
        return [real_values(result, port) for result, port in zip(results, output_ports(self.module), strict=False)]

    @staticmethod
    def _matrix(run: Sequence[Array], part: Part) -> Array:
        matrix = run[part.output].reshape(part.matrix_shape(run[part.output].shape)).astype(np.float32)
        return matrix if part.axis else matrix.T

    @cached_property
    def _tail(self) -> tuple[list[Node], list[Value]]:
        """Its nodes, and the values that it starts from."""
        needed, nodes = {self.module.outputs[slot] for slot in self.slots}, []
        for node in reversed(self.module.main.nodes):
            if needed.intersection(node.outputs) and not _is_learned(node):
                nodes.append(node)
                needed = needed.difference(node.outputs).union(node.inputs)
        return nodes[::-1], sorted((value for value in needed if not value.is_constant), key=lambda value: value.serial)

    @cached_property
    def _calm(self) -> list[Array]:
        return self._run(lambda random, shape, _: 1 + random.uniform(-_CALM_NOISE, _CALM_NOISE, shape))

    @cached_property
    def _wild(self) -> list[Array]:
        return self._run(lambda random, shape, _: random.normal(0, _WILD_SPREAD, shape))

    @cached_property
    def _tagged(self) -> list[Array]:
        return self._run(lambda _, shape, place: np.full(shape, 1 + place))

    def _run(self, stand_in: Callable[[np.random.Generator, Shape, float], Any]) -> list[Array]:
        (nodes, starts), random, module = self._tail, np.random.default_rng(0), self.module
        stored = dict(
            zip(module.main.params, [*made_up_feed(input_ports(module)).values(), *module.state], strict=True)
        )
        known = {}
        for at, value in enumerate(starts):
            if value in stored and (value.rank < 3 or value.dtype != "float32"):
                known[value] = _decoded(value, stored[value])
                continue
            fused = value.node.attrs.get("activation") if value.node else None
            numbers = np.asarray(stand_in(random, value.shape, at / len(starts)), value.dtype)
            known[value] = fused(numbers) if fused else numbers
        try:
            known |= {value: array for value, array in interpret(nodes, known, _unrounded) if value in module.outputs}
        except GraphError:  # an index was computed from numbers that no network gives
            return self.on_noise
        return [value.array if value.is_constant else known.get(value, np.zeros(0)) for value in module.outputs]


def _is_learned(node: Node) -> bool:
    if not OPS[node.op].weighted:
        return False
    weights, bias = node.inputs[1:3]
    return weights.size > _MOST_FIXED_WEIGHTS or not bias.is_constant or bool(bias.array.any())


def _decoded(value: Value, stored: Array) -> Array:
    return value.quant.decode(stored) if value.quant else stored


def _unrounded(node: Node, operands: Sequence[Array]) -> list[Array]:
    """A step of the evaluator that takes and gives real values, so that a format's range clips nothing."""
    pairs = [(value, value.array if value.is_constant else x) for value, x in zip(node.inputs, operands, strict=True)]
    if formula := OPS[node.op].evaluate:
        with np.errstate(all="ignore"):
            return [np.asarray(formula(*(x for _, x in pairs), **node.attrs), node.output.dtype)]
    results = evaluate_node(node, [value.quant.encode(x) if value.quant else x for value, x in pairs])
    return list(map(_decoded, node.outputs, results))


def _gap(points: Array) -> float:
    """The usual distance from a point to the nearest other."""
    return float(np.median(np.sort(np.abs(points[:, None] - points).sum(2))[:, 1]))


def _changes(numbers: Array) -> list[int]:
    """Where each run of equal numbers starts, and where the last one ends."""
    return [0, *(np.flatnonzero(np.abs(np.diff(numbers)) > 1e-5) + 1).tolist(), len(numbers)]
