"""A head's `match` finds each field of a box in a model's outputs, and its `decode` reads them in the IR."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from offramp.ir import Value
from offramp.ir import builder as b
from offramp.ir.compose.arithmetic import along, full, iota
from offramp.ir.compose.indexing import stack, unstack
from offramp.tasks.heads.evidence import Evidence, Part


class Match(msgspec.Struct, kw_only=True):
    """All that decoding needs to know, which a bundle stores.

    The usual roles in `parts` are box, scores, objectness, classes, coefficients, keypoints and angle. A role with
    several parts has the rows of each in turn.
    """

    certain: bool  # if not, another layout could give the same outputs, and the head must be asked for
    parts: dict[str, list[Part]]
    classes: int | None = None
    highest_class: int | None = None  # the highest that was seen, where the model gives each box's class
    suppresses: bool = True  # whether the candidates hold duplicates
    centred: bool = True  # a box is a centre and a size, not two corners
    fractions: list[str] = []  # the roles whose coordinates are fractions of the input, not pixels
    point_width: int = 3  # x, y and perhaps a score
    strides: list[int] = []
    variant: str = ""


class Candidates(NamedTuple):
    """Each field has one row for each box. Coordinates are in the pixels of the model's input."""

    box: Sequence[Value]  # x0, y0, x1, y1
    scores: Value
    classes: Value
    extras: Mapping[str, Value] = {}  # coefficients [N, maps], keypoints [N, points, 3] or corners [N, 4, 2]


@dataclass(frozen=True)
class Fields:
    """A model's outputs, by the roles that a match gave them."""

    outputs: Sequence[Value]
    match: Match
    size: Sequence[int]  # the input's width and height
    told_size: Value | None = None  # an input that says what size to scale the boxes to

    def _matrix(self, part: Part) -> Value:
        return b.reshape(self.outputs[part.output], part.matrix_shape(self.outputs[part.output].shape))

    def table(self, role: str) -> Value:
        """[rows, columns], in float."""
        slices = [(b.slice_axis(self._matrix(p), p.axis, p.start, p.stop), p.axis) for p in self.match.parts[role]]
        return b.concat([b.move_axis(real(part), axis, 1) for part, axis in slices], 0)

    def columns(self, role: str) -> list[Value]:
        return unstack(self.table(role), 1)

    def best_class(self) -> tuple[Value, Value]:
        """Each row's highest score, and its class."""
        if "classes" in self.match.parts:
            classes = b.elementwise("round", self.columns("classes")[0])
            return self.columns("scores")[0], b.cast(classes, "int32")
        found = [best_class(self._matrix(p), p.start, p.stop, p.axis) for p in self.match.parts["scores"]]
        return b.concat([scores for scores, _ in found], 0), b.concat([classes for _, classes in found], 0)

    def in_pixels(self, role: str, coordinates: Sequence[Value]) -> list[Value]:
        """`coordinates` are x and y by turns."""
        if role not in self.match.fractions:
            return list(coordinates)
        return [x * float(self.size[at % 2]) for at, x in enumerate(coordinates)]

    def points(self) -> list[Value]:
        """The x, y and perhaps the score of the key points, each [rows, points]."""
        table = self.table("keypoints")
        return unstack(b.reshape(table, (table.shape[0], -1, self.match.point_width)), 2)

    def candidates(self, box: Sequence[Value] | None = None, points: Sequence[Value] | None = None) -> Candidates:
        """A head that computes the `box` or the key `points` from their columns gives them, in pixels."""
        roles, (scores, classes) = self.match.parts, self.best_class()
        box = box or self.in_pixels("box", self.columns("box"))
        extras = {"coefficients": self.table("coefficients")} if "coefficients" in roles else {}
        if "objectness" in roles:
            scores = scores * self.columns("objectness")[0]
        if "keypoints" in roles:
            x, y, *seen = points or self.points()
            x, y = (x, y) if points else self.in_pixels("keypoints", (x, y))
            extras["keypoints"] = stack([x, y, *(seen or [full(x.shape, 1, "float32")])], 2)
        if "angle" in roles:
            extras["corners"] = _turned_corners(box, self.columns("angle")[0])
            return Candidates(unstack(box_around(extras["corners"]), 1), scores, classes, extras)
        return Candidates(corners_of(*box) if self.match.centred else box, scores, classes, extras)


@dataclass(frozen=True)
class Head:
    expects: str
    match: Callable[[Evidence], Match | None]
    decode: Callable[[Fields], Candidates] = Fields.candidates


def real(x: Value) -> Value:
    return b.cast(b.convert(x, None), "float32")


def corners_of(x: Value, y: Value, width: Value, height: Value) -> list[Value]:
    return [x - width * 0.5, y - height * 0.5, x + width * 0.5, y + height * 0.5]


def box_around(points: Value) -> Value:
    """[N, 4], from [N, points, 2]."""
    return b.concat([b.reduce("min", points, 1), b.reduce("max", points, 1)], 1)


def _turned_corners(box: Sequence[Value], angle: Value) -> Value:
    """[N, 4, 2], clockwise on the screen. The angle turns the box's width from the x axis towards the y axis."""
    x, y, width, height, cos, sin = (
        b.expand_dims(value, 1) for value in (*box, b.elementwise("cos", angle), b.elementwise("sin", angle))
    )
    across, down = width * [-0.5, 0.5, 0.5, -0.5], height * [-0.5, -0.5, 0.5, 0.5]
    return stack([x + across * cos - down * sin, y + across * sin + down * cos], 2)


def best_class(table: Value, start: int, stop: int, axis: int = 1) -> tuple[Value, Value]:
    """The highest of each row's numbers from `start` to `stop`, and its place among them."""
    if table.quant and table.quant.bits <= 16:
        # This reads nearly all of a detector's output. With the class in the bits below a code, one pass finds both.
        mask = 2 ** (stop - start - 1).bit_length() - 1
        codes = b.cast(b.slice_axis(b.bitcast(table, table.quant.dtype), axis, start, stop), "int32")
        keys = codes * (mask + 1) + mask - along(iota(stop - start, "int32"), axis, 2)
        classes = mask - (b.reduce("max", keys, axis) & mask)
    else:
        classes = b.cast(b.arg_reduce("max", b.slice_axis(real(table), axis, start, stop), axis), "int32")
    return real(b.squeeze(b.gather_elements(table, b.expand_dims(classes + start, axis), axis), axis)), classes
