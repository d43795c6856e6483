"""A tensor expression as text, which a node can hold, compare and print.

The text is JSON: a version, the operands' types, and steps `[op, dtype, [earlier steps], value]`. A `tensor` step is
its first operand over the axes that follow it. A load names a step, or an operand by a negative number.
"""

import json
from collections.abc import Sequence
from typing import Any

from offramp.errors import GraphError
from offramp.ir.ops.registry import require
from offramp.ir.te import algebra, language
from offramp.ir.te.expr import INDEX, Axis, Expr, const, dtype_name, walk
from offramp.ir.te.tensor import Buffer, Tensor, buffers_behind

VERSION = 1


def describe(operands: Sequence[Buffer], result: Buffer) -> str:
    steps: list[Any] = []
    numbers: dict[Buffer | Expr, int] = {operand: -1 - slot for slot, operand in enumerate(operands)}

    def add(item: Buffer | Expr, op: str, args: Sequence[Expr], value: Any) -> None:
        numbers[item] = len(steps)
        steps.append([op, item.dtype, [numbers[arg] for arg in args], value])

    for tensor in buffers_behind([result]):
        if tensor in numbers:
            continue
        require(tensor.assignments, f"it reads the placeholder {tensor!r}, which is none of its operands")
        parts = [tensor.assignments[0].value, *tensor.axes]
        for expr in walk(parts, lambda expr: () if expr in numbers else expr.args):
            extent = expr.extent if isinstance(expr, Axis) else expr
            static = expr.op != "size" and (extent is expr or extent.op == "const")
            require(static, "a model's shapes are static, so its operators cannot use te.size")
            if expr not in numbers:
                add(expr, expr.op, expr.args, numbers[expr.value] if expr.op == "load" else extent.value)
        add(tensor, "tensor", parts, None)
    types = [[operand.dtype, operand.shape] for operand in operands]
    return json.dumps({"version": VERSION, "operands": types, "steps": steps}, separators=(",", ":"))


def instantiate(definition: str, operands: Sequence[Tensor]) -> Buffer:
    """The text may come from a file, so it is checked as a user's own expression would be."""
    try:
        parsed = json.loads(definition)
        version = parsed["version"]
        require(version == VERSION, f"its expression has format {version}, not {VERSION}; upgrade Offramp")
        shapes = [tuple(shape) for _, shape in parsed["operands"]]
        require(shapes == [x.shape for x in operands], f"its expression takes operands of the shapes {shapes}")
        made: list[Any] = []
        for op, dtype, numbers, value in parsed["steps"]:
            source = (operands[-1 - value] if value < 0 else made[value]) if op == "load" else value
            made.append(_step(op, dtype_name(dtype), [made[number] for number in numbers], source))
        result = made[-1]
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        result = None
    if not isinstance(result, Buffer):
        raise GraphError("its expression is malformed")
    return result


def _step(op: str, dtype: str, args: list[Any], value: Any) -> Expr | Buffer:
    require(
        all(isinstance(arg, Expr) for arg in args) and op not in ("truncate", "bitcast"), "its expression is malformed"
    )
    if op in ("affine", "check", "load"):
        numbers = [*value[0], value[1]] if op == "affine" else []
        whole = all(arg.dtype == INDEX for arg in args) and all(type(number) is int for number in numbers)
        require(whole, "its expression has an index that is no integer")
    match op:
        case "const":
            return const(value, dtype)
        case "axis":
            return language.reduce_axis(value)
        case "load":
            element: Expr = value.flat(algebra.check(args[0], value.size))
            return element.astype(dtype)
        case "reduce":
            return language.reduction(value, args[0], args[1:])
        case "tensor":
            return language.tensor_over(args[1:], args[0])
    return algebra.rebuild(op, dtype, args, value)
