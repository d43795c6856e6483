"""Prints stages as C. Each value is computed once, in the outermost scope in which it can be."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from offramp.ir.loops.statements import Local, Loop, Stage, Statement, Store, expressions, sizes_in
from offramp.ir.te.algebra import accumulate, identity, is_branch
from offramp.ir.te.expr import Axis, Expr, walk
from offramp.ir.te.tensor import Buffer
from offramp.targets.cpu.codegen.scalars import c_type, literal, operation

_HINTS = {"vectorize": "OFR_VECTORIZE ", "unroll": "OFR_UNROLL ", None: ""}
_INDENT = "    "


def emit_kernel(stages: Sequence[Stage], places: Mapping[Buffer | Expr, str]) -> str:
    """A kernel's source. `places` says where each buffer and symbolic size is, as a pointer found from `frame`."""
    lines, calls = ['#include "expression.h"', ""], []
    for number, stage in enumerate(stages):
        printer = _Printer(stage)
        lines += printer.function(f"KERNEL(stage{number})")
        arguments = [places[used] for used in printer.parameters] + ["begin", "end"] * stage.parallel
        call = f"ofr_report(frame, KERNEL(stage{number})({', '.join(arguments)}));"
        if stage.parallel:
            task = f"static void KERNEL(task{number})(const void *closure, int begin, int end, void *workspace) {{"
            lines += [task, f"{_INDENT}const struct ofr_frame *frame = closure;", _INDENT + call, "}", ""]
            calls += _share(stage, number, places)
        else:
            calls.append(call)
    return "\n".join([*lines, routine(calls)])


def routine(statements: Sequence[str]) -> str:
    """The definition of a kernel's `ofr_routine`, whose statements see its arguments as `frame`."""
    return "\n".join(
        ["OFR_DEFINE_ROUTINE(KERNEL(run)) {", *(_INDENT + s for s in ("OFR_FRAME;", *statements)), "}", ""]
    )


def _share(stage: Stage, number: int, places: Mapping[Buffer | Expr, str]) -> list[str]:
    (loop,) = stage.body
    assert isinstance(loop, Loop)
    names: dict[Expr, str] = {}
    for expr in walk([loop.stop]):
        if expr.op == "size":
            names[expr] = f"*(const int64_t *){places[expr]}"
        else:
            names[expr] = f"({operation(expr, [names[arg] for arg in expr.args])})" if expr.args else str(expr.value)
    return [f"ofr_share(frame, KERNEL(task{number}), {names[loop.stop]});"]


@dataclass
class _Scope:
    """A block. Nothing risky may move out of a `conditional` one."""

    conditional: bool = False
    names: dict[Expr, str] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)


class _Printer:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._scopes = [_Scope()]
        self._depths: dict[Expr, int] = {}  # of the loops that are open
        self._numbers = itertools.count()
        self._buffers: dict[Buffer, str] = {}
        self._written = {stage.buffer}
        self._changing: set[Expr] = set()  # what reads a buffer that the stage writes
        self.parameters: list[Buffer | Expr] = []

    def function(self, name: str) -> list[str]:
        sizes = sizes_in(expressions(self._stage.body))
        self._scopes[0].names = {size: f"n{number}" for number, size in enumerate(sizes)}
        self._statements(self._stage.body, self._stage.parallel)
        passed = {buffer: name for buffer, name in self._buffers.items() if name.startswith("b")}
        self.parameters = [*passed, *sizes]
        declared = [
            f"{'const ' * (b is not self._stage.buffer)}{c_type(b.dtype)} *restrict {passed[b]}" for b in passed
        ]
        declared += [f"const int64_t *size{number}" for number in range(len(sizes))]
        declared += ["int64_t begin", "int64_t end"] * self._stage.parallel
        lengths = [f"const int64_t n{number} = *size{number};" for number in range(len(sizes))]
        body = [*lengths, "int failed = 0;", *self._scopes[0].lines, "return failed;"]
        return [f"static int {name}({', '.join(declared)}) {{", *(_INDENT + line for line in body), "}", ""]

    def _buffer(self, buffer: Buffer) -> str:
        return self._buffers.setdefault(buffer, f"b{len(self._buffers)}")

    def _write(self, line: str) -> None:
        self._scopes[-1].lines.append(line)

    @contextlib.contextmanager
    def _block(self, opening: str) -> Iterator[_Scope]:
        scope = _Scope()
        self._scopes.append(scope)
        yield scope
        self._scopes.pop()
        self._scopes[-1].lines += [f"{opening} {{".lstrip(), *(_INDENT + line for line in scope.lines), "}"]

    @contextlib.contextmanager
    def _loop(self, axis: Expr, stop: Expr, hint: str = "", shared: bool = False) -> Iterator[None]:
        start, end = ("begin", "end") if shared else ("0", self._value(stop))
        name, shadowed = f"i{next(self._numbers)}", self._depths
        # What is risky may leave a loop that might not run only as far as a test of whether it does.
        self._scopes.append(_Scope(conditional=stop.low <= 0 and not shared))
        with self._block(f"{hint}for (int64_t {name} = {start}; {name} < {end}; {name}++)") as scope:
            scope.names[axis], self._depths = name, shadowed | {axis: len(self._scopes) - 1}
            yield
            self._depths = shadowed
        entry = self._scopes.pop()
        tested = [f"if ({end} > 0) {{", *(_INDENT + line for line in entry.lines), "}"]
        self._scopes[-1].lines += tested if entry.names else entry.lines

    def _statements(self, body: Sequence[Statement], shared: bool = False) -> None:
        for statement in body:
            match statement:
                case Store(buffer, offset, value):
                    element, at = self._value(value), self._value(offset)
                    self._write(f"{self._buffer(buffer)}[{at}] = {element};")
                    self._forget_changing()
                case Loop(axis, stop, inside, mark):
                    with self._loop(axis, stop, _HINTS[mark], shared):
                        self._statements(inside)
                case Local(buffer, inside):
                    self._written.add(buffer)
                    with self._block(""):
                        self._write(f"{c_type(buffer.dtype)} totals[{max(buffer.shape[0], 1)}];")
                        self._buffers[buffer] = "totals"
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
                if (expr.op == "load" and expr.value in self._written) or not self._changing.isdisjoint(expr.args):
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
        name, type = f"t{next(self._numbers)}", c_type(expr.dtype)
        if expr.op == "reduce":
            self._write(f"{type} {name} = {self._name(identity(expr.value, expr.dtype))};")
            self._reduce(expr, name)
        elif is_branch(expr):
            self._write(f"{type} {name};")
            sides = [self._side(side, name) for side in expr.args[1:]]
            self._scopes[-1].lines += [f"if ({self._name(expr.args[0])}) {{", *sides[0], "} else {", *sides[1], "}"]
        else:
            operands = [self._name(arg) for arg in expr.args]
            if expr.op == "load":
                text = f"{self._buffer(expr.value)}[{operands[0]}]{' != 0' * (expr.dtype == 'bool')}"
            else:
                text = operation(expr, operands)
            self._write(f"const {type} {name} = {text};")
        return name

    def _side(self, value: Expr, name: str) -> list[str]:
        self._scopes.append(_Scope(conditional=True))
        self._write(f"{name} = {self._value(value)};")
        return [_INDENT + line for line in self._scopes.pop().lines]

    def _reduce(self, expr: Expr, name: str) -> None:
        term, *axes = expr.args
        with contextlib.ExitStack() as loops:
            for axis in axes:
                assert isinstance(axis, Axis)
                loops.enter_context(self._loop(axis, axis.extent))
            step = accumulate(expr.value, Expr("total", expr.dtype), Expr("total", expr.dtype))
            self._write(f"{name} = {operation(step, [name, self._value(term)])};")
