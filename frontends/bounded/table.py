"""Which of the values made so far are padded, and how much of each is valid."""

import contextlib
import functools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from offramp.frontends.bounded.extents import Extent, Extents
from offramp.ir import Function, Module, Origin, ValidLength, Value, apply, constant, originating_from, set_label
from offramp.ir import builder as b
from offramp.ir.compose.arithmetic import along, iota
from offramp.ir.graph import next_serial, nodes_behind
from offramp.ir.refusals import CUT_HINT, Unsupported

_NO_BROADCAST = "two lengths do not broadcast"
_LEAST_ROOM = 2  # an axis of 1 would broadcast, and could be told from no other by a reshape


T = TypeVar("T")


class Bound(NamedTuple):
    axis: int
    length: Extent


def refusal(what: str) -> Unsupported:
    return Unsupported(f"{what} whose length depends on the data; {CUT_HINT}")


class Bounds:
    """What a padded value holds past its length is arbitrary. Whatever reads along that axis masks it first."""

    def __init__(self, max_length: int | None = None) -> None:
        self.extents = Extents()
        self.settled = next_serial()  # values made before this are in the table if they belong there
        self._max_length = max_length
        self._bounds: dict[Value, Bound] = {}
        self._overflows: dict[Value, Value] = {}  # for each length that was cut to its room, whether that lost any
        self._bodies = 0

    def __bool__(self) -> bool:
        return bool(self._bounds)

    def get(self, x: object) -> Bound | None:
        return self._bounds.get(x) if isinstance(x, Value) else None

    def shape(self, x: Value) -> list[Extent]:
        bound = self.get(x)
        return [bound.length if bound and bound.axis == axis else Extent(size) for axis, size in enumerate(x.shape)]

    def settle(self) -> None:
        self.settled = next_serial()

    def done(self, results: T) -> T:
        """For a converter that has dealt with the padding itself."""
        self.settle()
        return results

    def require_fixed(self, items: Iterable[object], what: str) -> None:
        if any(map(self.get, items)):
            raise refusal(f"{what} a tensor")

    def record(self, x: Value, bound: Bound) -> Value:
        """For a value that is new, and has the room that the bound asks for."""
        self._bounds[x] = bound
        return x

    def plain(self, x: Value) -> Value:
        """The same elements, padding and all, as a value of fixed shape."""
        return apply("reshape", x, shape=x.shape) if self.get(x) else x

    def sized(self, x: Value, axis: int, length: Extent) -> Value:
        """The first `length` elements of `x` along an axis, with just the room that they may need."""
        x = fitted(self.plain(x), axis, room_for(length))
        if length.is_fixed:
            return x
        # What follows a constant is folded, and would leave no nodes to follow.
        new = b.where(valid(x, Bound(axis, length)), x, 0) if x.is_constant else apply("reshape", x, shape=x.shape)
        return self.record(new, Bound(axis, length))

    def shaped(self, x: Value, lengths: Sequence[Extent]) -> Value:
        """`sized` along the one axis, if any, whose length is not fixed."""
        live = [(axis, length) for axis, length in enumerate(lengths) if not length.is_fixed]
        if len(live) > 1:
            raise refusal("its result has two axes")
        return self.sized(x, *live[0]) if live else x

    def masked(self, x: Value, fill: b.Operand) -> Value:
        """Of fixed shape, with `fill` for padding."""
        return b.where(valid(x, bound), x, fill) if (bound := self.get(x)) else x

    def room(self, worst: int) -> int:
        """For a result of up to `worst` elements. No flag could tell of a cut inside a branch or a loop."""
        return worst if self._bodies else min(worst, self._max_length or worst)

    def counted(self, count: Value, worst: int, room: int) -> Extent:
        """The length of a result for which `count` elements were found."""
        length = b.cast(b.minimum(count, room), "int64")
        if room < worst:
            self._overflows[length] = count > room
        return Extent.between(0, room, lambda: length)

    def stretched(self, x: Value, axis: int, old: Extent, new: Extent) -> Value:
        """Of fixed shape: `x` broadcast along an axis whose length is `new` already, or else is 1."""
        if old == new or old.is_fixed:
            return self.plain(x)
        length = b.require(old.value, b.equal(old.value, 1) | b.equal(old.value, new.value), _NO_BROADCAST)
        return b.gather(self.plain(x), b.minimum(iota(room_for(new)), b.maximum(length - 1, 0)), axis)

    @contextlib.contextmanager
    def inside_body(self) -> Iterator[None]:
        self._bodies += 1
        try:
            yield
        finally:
            self._bodies -= 1

    def finish(self, module: Module) -> Module:
        """Pads the outputs with zeros, and adds their lengths and the overflow flag. `module` has no state yet."""
        names, results = list(module.output_names), list(module.outputs)
        counts: list[tuple[Extent, str]] = []
        lengths = {}

        def add(wish: str, scalar: Value) -> str:
            while wish in (*names, *module.input_names):
                wish += "_"
            names.append(wish)
            results.append(set_label(b.reshape(b.cast(scalar, "int32"), (1,)), wish))
            return wish

        with originating_from(Origin("valid lengths", "output")):
            for slot, (name, x) in enumerate(zip(module.output_names, module.outputs, strict=True)):
                if bound := self.get(x):
                    results[slot] = b.convert(self.masked(x, 0), x.quant)
                    if not any(length == bound.length for length, _ in counts):
                        counts.append((bound.length, add(f"{name}_length", bound.length.value)))
                    count = next(count for length, count in counts if length == bound.length)
                    lengths[name] = ValidLength(bound.axis, count)
            overflow = add("overflow", self._overflow(module)) if self._overflows else None
        main = Function(module.main.name, module.main.params, results)
        return replace(module, main=main, output_names=tuple(names), lengths=lengths, overflow=overflow)

    def _overflow(self, module: Module) -> Value:
        """The first rows of a selection are still right where they only go to outputs, so those are flagged.

        Whatever was computed from a selection that was cut would be wrong, so that fails the run.
        """
        read = {value for node in nodes_behind(module.outputs) for value in node.inputs}
        outer, inner = (
            functools.reduce(
                operator.or_,
                [lost for length, lost in self._overflows.items() if (length in read) == is_read],
                constant(False),
            )
            for is_read in (False, True)
        )
        return b.require(
            outer, ~inner, "a step inside the model found more than --max-length allows; raise it or leave it out"
        )


def room_for(length: Extent) -> int:
    if math.isinf(length.high):
        raise refusal("nothing bounds the size of its result, an axis")
    return length.offset if length.is_fixed else max(int(length.high), _LEAST_ROOM)


def valid(x: Value, bound: Bound) -> Value:
    """Broadcasts over `x`."""
    return along(iota(x.shape[bound.axis]) < bound.length.value, bound.axis, x.rank)


def fitted(x: Value, axis: int, size: int) -> Value:
    """Cropped, or padded with zeros, at the end of an axis."""
    if size <= x.shape[axis]:
        return b.slice_axis(x, axis, 0, size)
    return b.pad(x, [(0, size - extent if other == axis else 0) for other, extent in enumerate(x.shape)])


def broadcast_length(lengths: Iterable[Extent]) -> Extent:
    """What lengths broadcast to. Where they cannot, the run fails, as the source's would."""

    def join(one: Extent, other: Extent) -> Extent:
        if other in (one, Extent(1)) or one.is_fixed:
            return other if one == Extent(1) else one
        if other.is_fixed:
            return other

        def checked() -> Value:
            first, second = one.value, other.value
            fits = b.equal(first, second) | b.equal(first, 1) | b.equal(second, 1)
            return b.require(b.where(b.equal(first, 1), second, first), fits, _NO_BROADCAST)

        return Extent.between(min(one.low, other.low), max(one.high, other.high), checked)

    return functools.reduce(join, lengths, Extent(1))


def same_length(lengths: Iterable[Extent]) -> Extent:
    """One of lengths that must be equal. Where they are not, the run fails, as the source's would."""
    first, *others = lengths
    if all(other == first for other in others):
        return first
    equal = functools.reduce(operator.and_, (b.equal(first.value, other.value) for other in others))
    return Extent.between(first.low, first.high, lambda: b.require(first.value, equal, "two lengths differ"))
