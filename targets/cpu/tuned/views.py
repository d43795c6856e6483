"""Reads a value through the rearrangements that made it, as boxes of strided views of tensors in memory."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from offramp.ir import Function, Node, Shape, Value, constant
from offramp.targets.cpu.headers import header_constant

MAX_PIECES = header_constant("map.h", "MAX_PARTS")
_MAX_DEPTH = 4  # rearrangements in a row that one kernel reads through


def dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Piece:
    """Element `corner + i` of the value, for i within `shape`, is element `offset + i . strides` of `source`."""

    corner: Shape
    shape: Shape
    source: Value
    offset: int
    strides: Shape

    @staticmethod
    def whole(value: Value, shape: Shape | None = None) -> Piece:
        shape = value.shape if shape is None else shape
        return Piece((0,) * len(shape), shape, value, 0, dense_strides(shape))

    def within(self, corner: Shape, shape: Shape) -> Piece:
        """The part in a box that this piece holds."""
        skipped = sum((new - old) * stride for new, old, stride in zip(corner, self.corner, self.strides, strict=True))
        return Piece(corner, shape, self.source, self.offset + skipped, self.strides)

    def moved(self, by: Shape) -> Piece:
        return replace(self, corner=tuple(at + step for at, step in zip(self.corner, by, strict=True)))

    def broadcast(self, before: Shape, after: Shape) -> Piece:
        added = len(after) - len(before)
        axes = zip((0,) * added + self.corner, after[:added] + self.shape, (0,) * added + self.strides, strict=True)
        grown = [
            axis if old == new else (0, new, 0)
            for axis, old, new in zip(axes, after[:added] + before, after, strict=True)
        ]
        corner, shape, strides = (tuple(axis[field] for axis in grown) for field in range(3))
        return Piece(corner, shape, self.source, self.offset, strides)


@dataclass(frozen=True)
class Reading:
    pieces: tuple[Piece, ...]
    absorbed: tuple[Node, ...] = ()  # the rearrangements that the pieces stand in for


def read(function: Function, value: Value, reader: Node, most: int = MAX_PIECES, depth: int = 0) -> Reading:
    """`value` in at most `most` pieces. Only a rearrangement that loses nothing and has no other user is absorbed."""
    node = value.producer("transpose", "broadcast", "slice", "concat", "pad")
    if node and depth < _MAX_DEPTH and function.sole_user(value) is reader and reader.inputs.count(value) == 1:
        lossless = not value.quant or (
            all(operand.quant == value.quant for operand in node.inputs) and not node.attrs.get("value")
        )
        if lossless and (reading := rearranged(function, node, most, depth + 1)):
            return Reading(reading.pieces, (*reading.absorbed, node))
    return Reading((Piece.whole(value),))


def rearranged(function: Function, node: Node, most: int = MAX_PIECES, depth: int = 0) -> Reading | None:
    """The real values of a rearrangement's result, or None if they take more than `most` pieces."""
    if any(value.quant and (value.quant.bits > 16 or value.quant.axis is not None) for value in node.inputs):
        return None
    if node.op == "concat":
        return _concatenated(function, node, most, depth)
    source, attrs, shape = node.inputs[0], node.attrs, node.output.shape
    if node.op == "reshape":
        return Reading((Piece.whole(source, shape),))
    borders = _borders(node) if node.op == "pad" else []
    if len(borders) >= most:
        return None
    reading = read(function, source, node, 1 if node.op == "slice" else most - len(borders), depth)
    pieces = list(reading.pieces)
    if node.op == "transpose":

        def permuted(items: Shape) -> Shape:
            return tuple(items[axis] for axis in attrs["axes"])

        pieces = [Piece(permuted(p.corner), permuted(p.shape), p.source, p.offset, permuted(p.strides)) for p in pieces]
    elif node.op == "broadcast":
        pieces = [piece.broadcast(source.shape, shape) for piece in pieces]
    elif node.op == "slice":
        first = pieces[0].within(attrs["starts"], shape)
        strides = tuple(stride * step for stride, step in zip(first.strides, attrs["steps"], strict=True))
        pieces = [Piece((0,) * len(shape), shape, first.source, first.offset, strides)]
    elif node.op == "pad":
        pieces = [piece.moved(tuple(before for before, _ in attrs["pads"])) for piece in pieces] + borders
    return Reading(tuple(pieces), reading.absorbed)


def _concatenated(function: Function, node: Node, most: int, depth: int) -> Reading | None:
    if len(node.inputs) > most:
        return None
    axis, pieces, absorbed = node.attrs["axis"], list[Piece](), list[Node]()
    starts = itertools.accumulate((value.shape[axis] for value in node.inputs), initial=0)
    for index, (value, start) in enumerate(zip(node.inputs, starts, strict=False)):
        reading = read(function, value, node, most - len(pieces) - (len(node.inputs) - index - 1), depth)
        pieces += [piece.moved(tuple(start * (at == axis) for at in range(value.rank))) for piece in reading.pieces]
        absorbed += reading.absorbed
    return Reading(tuple(pieces), tuple(absorbed))


def _borders(node: Node) -> list[Piece]:
    """A pad's filling, as slabs that do not overlap."""
    real, quant, inner = np.array(node.attrs["value"], np.float32), node.output.quant, node.inputs[0].shape
    filling = constant(quant.encode(real), quant=quant) if quant else constant(real)
    corner, shape, slabs = [0] * len(inner), list(node.output.shape), []
    for axis, (before, after) in enumerate(node.attrs["pads"]):
        for start, extent in ((0, before), (before + inner[axis], after)):
            corner[axis], shape[axis] = start, extent
            if extent:
                slabs.append(Piece(tuple(corner), tuple(shape), filling, 0, (0,) * len(inner)))
        corner[axis], shape[axis] = before, inner[axis]
    return slabs
