"""Tensor expressions: say what each element is, choose the loops, and build native code for a CPU or a GPU.

    n = te.size("n")
    a, b = te.placeholder(n, name="a"), te.placeholder(n, name="b")
    c = te.compute(n, lambda i: a[i] + b[i], name="c")
    add = te.build([a, b, c])

These are the expressions, schedules and emitter that compile a model's CPU operators.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any

from offramp.errors import OfframpError
from offramp.ir.loops.nest import Nest
from offramp.ir.loops.schedule import Loops
from offramp.ir.te import algebra, expr, language
from offramp.ir.te.algebra import Operand, where
from offramp.ir.te.expr import Expr
from offramp.ir.te.language import compute, placeholder, reduce_axis, size
from offramp.ir.te.tensor import Buffer as Tensor
from offramp.targets.cpu.codegen.library import build_function
from offramp.targets.cpu.standalone import read_library, unseal
from offramp.targets.cpu.target import find_target
from offramp.targets.gpu.arrays import DeviceArray, to_device
from offramp.targets.gpu.renderer import GPU_TARGETS, build_gpu_function
from offramp.te.function import Function, GpuFunction

__all__ = [
    "DeviceArray",
    "Expr",
    "Function",
    "Schedule",
    "Tensor",
    "atan2",
    "build",
    "ceil",
    "compute",
    "const",
    "cos",
    "erf",
    "exp",
    "floor",
    "load",
    "log",
    "max",
    "maximum",
    "min",
    "minimum",
    "placeholder",
    "prod",
    "reduce_axis",
    "round",
    "sigmoid",
    "sin",
    "size",
    "sqrt",
    "sum",
    "tanh",
    "to_device",
    "where",
]


def _unary(op: str) -> Callable[[Operand], Expr]:
    return lambda x: algebra.apply(op, x if isinstance(x, Expr) else float(x))


def _binary(op: str) -> Callable[[Operand, Operand], Expr]:
    return lambda a, b: algebra.apply(op, a, b)


def _reduction(kind: str) -> Callable[..., Expr]:
    return lambda term, axis: language.reduction(kind, term, axis)


exp, log, sqrt, tanh, erf = map(_unary, ("exp", "log", "sqrt", "tanh", "erf"))
sin, cos, floor, ceil, round = map(_unary, ("sin", "cos", "floor", "ceil", "round"))
minimum, maximum, atan2 = map(_binary, ("minimum", "maximum", "atan2"))
sum, prod, min, max = map(_reduction, ("sum", "prod", "min", "max"))


def sigmoid(x: Operand) -> Expr:
    return 1 / (1 + exp(-x))


def const(value: float, dtype: Any = "float32") -> Expr:
    """A number of a chosen dtype. A plain number takes the dtype of the expression beside it."""
    return expr.const(value, expr.dtype_name(dtype))


class Schedule:
    """`schedule[tensor]` holds that tensor's loops. A tensor that is never looked up is scheduled automatically."""

    def __init__(self) -> None:
        self._loops: dict[Tensor, Loops] = {}

    def __getitem__(self, tensor: Tensor) -> Loops:
        if not isinstance(tensor, Tensor) or not tensor.assignments:
            raise OfframpError(f"only what te.compute makes has loops to schedule, not {tensor!r}")
        if tensor not in self._loops:
            self._loops[tensor] = Loops(Nest.of(tensor, tensor.assignments[0]))
        return self._loops[tensor]


def build(
    arguments: Sequence[Tensor], schedule: Schedule | None = None, *, target: str = "host", name: str = "function"
) -> Function:
    """A function of `arguments`: the placeholders that it reads, and the computed tensors that it writes."""
    if not isinstance(arguments, Sequence) or not all(isinstance(argument, Tensor) for argument in arguments):
        raise OfframpError(f"build takes a list of tensors from te.placeholder and te.compute, not {arguments!r}")
    if not isinstance(schedule, Schedule | None):
        raise OfframpError(f"the schedule must be a te.Schedule, not {schedule!r}")
    loops = schedule._loops if schedule else {}
    if target in GPU_TARGETS:
        return GpuFunction(build_gpu_function(language.identifier(name), list(arguments), loops, target), name)
    return Function(build_function(language.identifier(name), list(arguments), loops, find_target(target)), name)


def load(path: str | os.PathLike[str]) -> Function:
    """The function that `export_library` wrote."""
    stored = read_library(path)
    return (GpuFunction if unseal(stored, path).gpu else Function)(stored, path)
