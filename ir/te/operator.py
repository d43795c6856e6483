"""The `compute` operator, which is whatever tensor expression it holds. Importing this module registers it."""

from collections.abc import Callable, Sequence

from offramp.errors import GraphError
from offramp.ir.graph import Value
from offramp.ir.make import apply
from offramp.ir.ops.registry import define
from offramp.ir.te.definition import describe, instantiate
from offramp.ir.te.interpreter import interpret
from offramp.ir.te.tensor import Buffer, table
from offramp.ir.types import Array, TensorType


def _evaluate(*operands: Array, definition: str) -> Array:
    return interpret(instantiate(definition, [table(operand) for operand in operands]))


@define("compute", "layer", _evaluate)
def _compute(*operands: TensorType, definition: str) -> TensorType:
    result = instantiate(definition, [Buffer(operand.shape, operand.dtype) for operand in operands])
    return TensorType(result.shape, result.dtype)


def apply_expression(define: Callable[..., Buffer | Sequence[Buffer]], *values: Value) -> tuple[Value, ...]:
    """The tensors that `define` computes from a placeholder for each value."""
    if not values:
        raise GraphError("a tensor expression needs an operand")
    operands = [Buffer(value.shape, value.dtype, f"operand{slot}") for slot, value in enumerate(values)]
    returned = define(*operands)
    results = list(returned) if isinstance(returned, Sequence) else [returned]
    if not all(isinstance(result, Buffer) for result in results):
        raise GraphError(f"a tensor expression must return what te.compute makes, not {returned!r}")
    return tuple(
        values[operands.index(x)] if x in operands else apply("compute", *values, definition=describe(operands, x))
        for x in results
    )
