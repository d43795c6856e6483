"""Prints a stage's statements. Each value is computed once, in the outermost scope in which it can be."""

import contextlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from offramp.ir.loops.statements import Local, Loop, Mark, Stage, Statement, Store, expressions, sizes_in
from offramp.ir.te.algebra import accumulate, identity, is_branch
from offramp.ir.te.expr import Axis, Expr, walk
from offramp.ir.te.tensor import Buffer
from offramp.targets.c.scalars import c_type, literal, operation

INDENT = "    "
_LOCAL = "totals"


@dataclass
class _Scope:
    """A block. Nothing risky may move out of a `conditional` one."""

    conditional: bool = False
    names: dict[Expr, str] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)


class Printer(ABC):
    """A target supplies the function around `body` and the headers of loops, and may spell elements in its own way."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.sizes = {size: f"n{number}" for number, size in enumerate(sizes_in(expressions(stage.body)))}
        self.buffers: dict[Buffer, str] = {}  # those that the function must be given; `body` finds them
        self._scopes = [_Scope(names=dict(self.sizes))]
        self._depths: dict[Expr, int] = {}  # of the loops that are open
        self._numbers = itertools.count()
        self._locals: set[Buffer] = set()
        self._changing: set[Expr] = set()  # what reads a buffer that the stage writes

    def body(self) -> list[str]:
        """The statements. They set `failed` if an index is out of range."""
        self._statements(self.stage.body, self.stage.parallel)
        return ["int failed = 0;", *self._scopes[0].lines]

    @abstractmethod
    def loop_header(self, name: str, stop: str, mark: Mark | None, shared: bool) -> str:
        """`shared` is the outermost loop of a parallel stage."""

    def value_type(self, dtype: str) -> str:
        return c_type(dtype)

    def operation(self, expr: Expr, operands: Sequence[str]) -> str:
        return operation(expr, operands)

    def load(self, buffer: Buffer, at: str) -> str:
        return f"{self.pointer(buffer)}[{at}]{' != 0' * (buffer.dtype == 'bool')}"

    def store(self, buffer: Buffer, at: str, value: str) -> str:
        return f"{self.pointer(buffer)}[{at}] = {value};"

    def pointer(self, buffer: Buffer) -> str:
        return _LOCAL if self.is_local(buffer) else self.buffers.setdefault(buffer, f"b{len(self.buffers)}")

    def is_local(self, buffer: Buffer) -> bool:
        return buffer in self._locals

    def _write(self, line: str) -> None:
        self._scopes[-1].lines.append(line)

    @contextlib.contextmanager
    def _block(self, opening: str) -> Iterator[_Scope]:
        scope = _Scope()
        self._scopes.append(scope)
        yield scope
        self._scopes.pop()
        self._scopes[-1].lines += [f"{opening} {{".lstrip(), *(INDENT + line for line in scope.lines), "}"]

    @contextlib.contextmanager
    def _loop(self, axis: Expr, stop: Expr, mark: Mark | None = None, shared: bool = False) -> Iterator[None]:
        end = self._value(stop)
        name, shadowed = f"i{next(self._numbers)}", self._depths
        # What is risky may leave a loop that might not run only as far as a test of whether it does.
        self._scopes.append(_Scope(conditional=stop.low <= 0 and not shared))
        with self._block(self.loop_header(name, end, mark, shared)) as scope:
            scope.names[axis], self._depths = name, shadowed | {axis: len(self._scopes) - 1}
            yield
            self._depths = shadowed
        entry = self._scopes.pop()
        tested = [f"if ({end} > 0) {{", *(INDENT + line for line in entry.lines), "}"]
        self._scopes[-1].lines += tested if entry.names else entry.lines

    def _statements(self, body: Sequence[Statement], shared: bool = False) -> None:
        for statement in body:
            match statement:
                case Store(buffer, offset, value):
                    element, at = self._value(value), self._value(offset)
                    self._write(self.store(buffer, at, element))
                    self._forget_changing()
                case Loop(axis, stop, inside):
                    with self._loop(axis, stop, statement.hint, shared):
                        self._statements(inside)
                case Local(buffer, inside):
                    self._locals.add(buffer)
                    with self._block(""):
                        self._write(f"{self.value_type(buffer.dtype)} {_LOCAL}[{max(buffer.shape[0], 1)}];")
                        self._statements(inside)

    def _forget_changing(self) -> None:
        for scope in self._scopes:
            scope.names = {expr: name for expr, name in scope.names.items() if expr not in self._changing}

    def _known(self, expr: Expr) -> str | None:
        if expr.op == "const":
            return literal(expr.value, expr.dtype)
        return next((scope.names[expr] for scope in reversed(self._scopes) if expr in scope.names), None)

    def _name(self, expr: Expr) -> str:
        name = self._known(expr)
        assert name is not None, f"{expr!r} is used outside its loop"
        return name

    def _value(self, root: Expr) -> str:
        def needed_first(expr: Expr) -> Sequence[Expr]:
            if expr.op == "reduce" or self._known(expr):
                return ()
            return expr.args[:1] if is_branch(expr) else expr.args

        for expr in walk([root], needed_first):
            if not self._known(expr):
                written = expr.op == "load" and (expr.value is self.stage.buffer or self.is_local(expr.value))
                if written or not self._changing.isdisjoint(expr.args):
                    self._changing.add(expr)
                # Step out to the scope where it belongs. The blocks inside that one are added to it when they close.
                depth = self._home(expr) + 1
                inner, self._scopes = self._scopes[depth:], self._scopes[:depth]
                name = self._define(expr)
                self._scopes[-1].names[expr] = name
                self._scopes += inner
        return self._name(root)

    def _home(self, expr: Expr) -> int:
        if expr in self._changing:
            return len(self._scopes) - 1
        branches = [depth for depth, scope in enumerate(self._scopes) if scope.conditional and expr.risky]
        return max([0, *branches, *(self._depths[axis] for axis in expr.free)])

    def _define(self, expr: Expr) -> str:
        name, type = f"t{next(self._numbers)}", self.value_type(expr.dtype)
        if expr.op == "reduce":
            self._write(f"{type} {name} = {self._name(identity(expr.value, expr.dtype))};")
            self._reduce(expr, name)
        elif is_branch(expr):
            self._write(f"{type} {name};")
            sides = [self._side(side, name) for side in expr.args[1:]]
            self._scopes[-1].lines += [f"if ({self._name(expr.args[0])}) {{", *sides[0], "} else {", *sides[1], "}"]
        else:
            operands = [self._name(arg) for arg in expr.args]
            text = self.load(expr.value, operands[0]) if expr.op == "load" else self.operation(expr, operands)
            self._write(f"const {type} {name} = {text};")
        return name

    def _side(self, value: Expr, name: str) -> list[str]:
        self._scopes.append(_Scope(conditional=True))
        self._write(f"{name} = {self._value(value)};")
        return [INDENT + line for line in self._scopes.pop().lines]

    def _reduce(self, expr: Expr, name: str) -> None:
        term, *axes = expr.args
        with contextlib.ExitStack() as loops:
            for axis in axes:
                assert isinstance(axis, Axis)
                loops.enter_context(self._loop(axis, axis.extent))
            step = accumulate(expr.value, Expr("total", expr.dtype), Expr("total", expr.dtype))
            self._write(f"{name} = {self.operation(step, [name, self._value(term)])};")
