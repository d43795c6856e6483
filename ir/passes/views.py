"""What any series of reshapes and transposes amounts to."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from offramp.ir import builder as b
from offramp.ir.graph import Node, Value
from offramp.ir.make import MAX_RANK
from offramp.ir.passes.matching import moving_producer
from offramp.ir.types import Shape

Order = tuple[int, ...]
Run = tuple[int, int]  # a count of elements, and the distance between them in the source
REARRANGING = ("reshape", "transpose")
_MAX_CHAIN = 6  # a merged chain has at most three nodes, and a pass can put two such chains in a row


def inverse(order: Sequence[int]) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def permuted(items: Sequence[int], order: Sequence[int]) -> Shape:
    return tuple(items[axis] for axis in order)


def _joined(runs: Iterable[Run]) -> list[Run]:
    joined: list[Run] = []
    for count, stride in runs:
        if joined and joined[-1][1] == count * stride:
            count *= joined.pop()[0]
        joined.append((count, stride))
    return joined


@dataclass(frozen=True)
class View:
    """A tensor as a walk over a source's memory: each axis is a nest of runs, outermost first. No axis is empty."""

    axes: tuple[tuple[Run, ...], ...]

    @staticmethod
    def of(shape: Shape) -> View:
        """The source itself."""
        return View(tuple(((n, math.prod(shape[at + 1 :])),) if n > 1 else () for at, n in enumerate(shape)))

    @property
    def shape(self) -> Shape:
        return tuple(math.prod(count for count, _ in axis) for axis in self.axes)

    @property
    def runs(self) -> list[Run]:
        return _joined(run for axis in self.axes for run in axis)

    @property
    def in_order(self) -> bool:
        """Whether the elements are where the source has them, so that a reshape is enough."""
        return len(self.runs) <= 1

    def transposed(self, order: Sequence[int]) -> View:
        return View(tuple(self.axes[axis] for axis in order))

    def reshaped(self, shape: Shape) -> View | None:
        """None if a new axis would end in the middle of a run that it does not divide."""
        pending, axes = self.runs[::-1], []
        for extent in shape:
            axis = []
            while extent > 1:
                count, stride = pending.pop()
                taken = min(count, extent)
                if count % taken or extent % taken:
                    return None
                if taken < count:
                    pending.append((count // taken, stride))
                axis.append((taken, stride * (count // taken)))
                extent //= taken
            axes.append(tuple(axis))
        return View(tuple(axes))

    def after(self, node: Node) -> View | None:
        return self.transposed(node.attrs["axes"]) if node.op == "transpose" else self.reshaped(node.output.shape)

    def memory_order(self, like: Shape = ()) -> Order:
        """The axes from outermost in memory to innermost.

        Axes of extent 1 could go anywhere: they take the places of those in `like` if it fits, or else stay.
        """
        units = [axis for axis, runs in enumerate(self.axes) if not runs]
        others = sorted(set(range(len(self.axes))) - set(units), key=lambda axis: -self.axes[axis][0][1])
        pattern = like if sorted(like) == sorted(self.shape) else self.shape
        return tuple((units if extent == 1 else others).pop(0) for extent in pattern)

    def factored(self) -> tuple[Shape, Order]:
        """The smallest `split` and `order` for which this is `source.reshape(split).transpose(order)`, reshaped."""
        runs = self.runs
        in_memory = sorted(runs, key=lambda run: -run[1])
        return tuple(count for count, _ in in_memory), tuple(map(in_memory.index, runs))

    def spelling(self, source: Shape) -> tuple[Shape, Order]:
        """As `factored`, but with the source's axes or this view's own where that saves a reshape."""
        if self.in_order:
            return source, tuple(range(len(source)))
        split, order = self.factored()
        back = View.of(permuted(split, order)).transposed(inverse(order)).reshaped(source)
        if back and back.transposed(direct := back.memory_order(self.shape)).in_order:
            return source, direct
        if self.transposed(direct := self.memory_order()).in_order:
            return permuted(self.shape, direct), inverse(direct)
        return split, order

    def build(self, source: Value) -> Value:
        """This view of `source`, with at most one transpose."""
        split, order = self.spelling(source.shape)
        return b.reshape(b.transpose(b.reshape(source, split), order), self.shape)


def trace(value: Value) -> tuple[Value, View, list[Node]]:
    """The furthest value of which `value` is a view, that view, and the few nodes between them, oldest first."""
    chain: list[Node] = []
    source = value
    while len(chain) < _MAX_CHAIN and (node := moving_producer(source, *REARRANGING)):
        chain.insert(0, node)
        source = node.inputs[0]
    while chain:
        source = chain[0].inputs[0]
        view: View | None = View.of(source.shape)
        for node in chain:
            view = view and view.after(node)
        if view and len(view.runs) <= MAX_RANK:
            return source, view, chain
        del chain[0]
    return value, View.of(value.shape), []
