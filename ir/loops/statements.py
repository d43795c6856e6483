"""Loop nests: what a schedule makes of an assignment, and what the emitter prints."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

from offramp.ir.te.algebra import substitute
from offramp.ir.te.expr import Axis, Expr, walk
from offramp.ir.te.tensor import Buffer

Binding = Literal["blockIdx.x", "blockIdx.y", "blockIdx.z", "threadIdx.x", "threadIdx.y", "threadIdx.z"]
Mark = Literal["vectorize", "unroll", "around_vectors"] | Binding
BINDINGS: tuple[Binding, ...] = get_args(Binding)


@dataclass(frozen=True, eq=False)
class Store:
    buffer: Buffer
    offset: Expr
    value: Expr


@dataclass(frozen=True, eq=False)
class Loop:
    axis: Axis
    stop: Expr  # less than the axis's extent in the last part of a split
    body: Sequence[Statement]
    mark: Mark | None = None

    @property
    def hint(self) -> Mark | None:
        """The mark to print. A loop around a vectorized one says so, or a C compiler may vectorize it instead."""
        inner = (statement.mark for statement in statements(self.body) if isinstance(statement, Loop))
        return self.mark or ("around_vectors" if "vectorize" in inner else None)


@dataclass(frozen=True, eq=False)
class Local:
    """A small buffer that exists while `body` runs."""

    buffer: Buffer
    body: Sequence[Statement]


Statement = Store | Loop | Local


@dataclass(frozen=True, eq=False)
class Stage:
    """Writes `buffer`. If it is `parallel`, the body is one loop, which threads share."""

    buffer: Buffer
    body: Sequence[Statement]
    parallel: bool = False


def statements(body: Sequence[Statement]) -> Iterator[Statement]:
    """Each statement, and then those inside it."""
    for statement in body:
        yield statement
        if not isinstance(statement, Store):
            yield from statements(statement.body)


def expressions(body: Sequence[Statement]) -> Iterator[Expr]:
    for statement in statements(body):
        if isinstance(statement, Store):
            yield from (statement.offset, statement.value)
        elif isinstance(statement, Loop):
            yield statement.stop


def sizes_in(roots: Iterable[Expr]) -> list[Expr]:
    parts = walk(roots, lambda expr: [expr.extent] if isinstance(expr, Axis) else expr.args)
    return [expr for expr in parts if expr.op == "size"]


def substituted(body: Sequence[Statement], replacements: Mapping[Axis, Expr]) -> list[Statement]:
    def change(statement: Statement) -> Statement:
        if isinstance(statement, Store):
            return Store(statement.buffer, *substitute([statement.offset, statement.value], replacements))
        if isinstance(statement, Loop):
            statement = replace(statement, stop=substitute([statement.stop], replacements)[0])
        return replace(statement, body=substituted(statement.body, replacements))

    return list(map(change, body))
