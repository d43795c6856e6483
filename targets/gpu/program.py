"""What an exported GPU function holds: its device code, and all that launching it needs."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from offramp.ir.te.expr import Expr

# A whole number, or [operation, operand, ...], where ["size", 0] is the call's first symbolic size.
Formula = int | list[Any]
_OPERATIONS = {"add": operator.add, "mul": operator.mul, "floordiv": operator.floordiv}


@dataclass(frozen=True)
class Declared:
    """An argument or a temporary. Each extent is `(size, scale, offset)`, as `LoweredFunction.linear` gives it."""

    name: str
    dtype: str
    shape: Sequence[tuple[int | None, int, int]]
    is_written: bool


@dataclass(frozen=True)
class Launch:
    """One kernel. It takes these tensors, then these sizes, then the flag that a bad index sets."""

    kernel: str
    tensors: Sequence[int]
    sizes: Sequence[int]
    blocks: Sequence[Formula]
    threads: Sequence[Formula]


@dataclass(frozen=True)
class Program:
    code: str  # OpenCL C or PTX, either of which the device's driver compiles
    tensors: Sequence[Declared]  # the arguments, and then the temporaries
    launches: Sequence[Launch]
    uses_float64: bool

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Program":
        tensors = [Declared(**tensor) for tensor in fields["tensors"]]
        launches = [Launch(**launch) for launch in fields["launches"]]
        return Program(fields["code"], tensors, launches, fields["uses_float64"])


def to_formula(extent: Expr, sizes: Sequence[Expr]) -> Formula:
    """A loop's extent, which is made of sizes by splitting and merging loops."""
    if extent.op == "const":
        return int(extent.value)
    if extent.op == "size":
        return ["size", next(number for number, size in enumerate(sizes) if size is extent)]
    operands = [to_formula(arg, sizes) for arg in extent.args]
    if extent.op != "affine":
        assert extent.op in _OPERATIONS, extent
        return [extent.op, *operands]
    total: Formula = extent.value[1]
    for coefficient, operand in zip(extent.value[0], operands, strict=True):
        total = ["add", total, ["mul", coefficient, operand]]
    return total


def evaluate(formula: Formula, sizes: Sequence[int]) -> int:
    if isinstance(formula, int):
        return formula
    name, *operands = formula
    return int(sizes[operands[0]] if name == "size" else _OPERATIONS[name](*(evaluate(x, sizes) for x in operands)))
