"""What a tensor expression means, in NumPy: each axis is a dimension of its own, and everything broadcasts."""

import functools

import numpy as np

from offramp.ir.ops.reduction import REDUCERS
from offramp.ir.ops.registry import require
from offramp.ir.te.algebra import calculate, identity
from offramp.ir.te.expr import Axis, Expr, walk
from offramp.ir.te.tensor import Buffer, buffers_behind
from offramp.ir.types import Array


def interpret(result: Buffer) -> Array:
    """For static tensors made by `compute`, over tables."""
    arrays: dict[Buffer, Array] = {}
    for buffer in buffers_behind([result]):
        arrays[buffer] = _compute(buffer, arrays) if buffer.data is None else buffer.data
    return arrays[result]


def _compute(buffer: Buffer, arrays: dict[Buffer, Array]) -> Array:
    (assignment,) = buffer.assignments
    parts = list(walk([*buffer.axes, assignment.value]))
    axes = [part for part in parts if isinstance(part, Axis)]
    dimensions: dict[Expr, int] = {axis: position for position, axis in enumerate(axes)}
    values: dict[Expr, Array] = dict(zip(axes, np.indices([axis.length for axis in axes], sparse=True), strict=True))
    # Where a value came from an index out of range. That fails the run only if no `where` discards it.
    faults: dict[Expr, Array] = dict.fromkeys(axes, np.zeros([1] * len(axes), bool))

    for expr in parts:
        if expr in values:
            continue
        args, spoiled = [values[arg] for arg in expr.args], [faults[arg] for arg in expr.args]
        fault = functools.reduce(np.logical_or, spoiled, np.zeros([1] * len(axes), bool))
        match expr.op:
            case "const":
                value = np.full([1] * len(axes), expr.value, expr.dtype)
            case "affine":
                with np.errstate(over="ignore"):
                    value = np.asarray(sum(map(np.multiply, args, expr.value[0])) + expr.value[1])
            case "check":
                outside = (args[0] < 0) | (args[0] >= args[1])
                value, fault = np.where(outside, 0, args[0]), fault | outside
            case "load":
                value = np.asarray(arrays[expr.value].take(args[0], mode="clip"))
            case "where":
                value, fault = np.where(*args), spoiled[0] | np.where(args[0], spoiled[1], spoiled[2])
            case "reduce":
                over, terms = tuple(dimensions[axis] for axis in expr.args[1:]), np.broadcast_arrays(fault, *args)
                start = identity(expr.value, expr.dtype).value
                value = REDUCERS[expr.value].reduce(terms[1], over, expr.dtype, keepdims=True, initial=start)
                fault = np.asarray(terms[0].any(over, keepdims=True))
            case _:
                value = calculate(expr.op, expr.dtype, args)
        values[expr], faults[expr] = value, fault

    shape = (*buffer.shape, *[1] * (len(axes) - buffer.rank))
    require(not np.broadcast_to(faults[assignment.value], shape).any(), "an index is out of range for its tensor")
    return np.array(np.broadcast_to(values[assignment.value], shape)).reshape(buffer.shape)
