"""Operators whose attributes are functions. A body sees its parameters and constants, and nothing else."""

from collections.abc import Sequence
from typing import Literal

from offramp.ir.graph import Function, Value
from offramp.ir.ops.registry import define, require
from offramp.ir.types import TensorType

Device = Literal["cpu", "accelerator"]


def _types(values: Sequence[Value]) -> tuple[TensorType, ...]:
    return tuple(value.type for value in values)


def _require_same(what: str, found: Sequence[TensorType], wanted: Sequence[TensorType]) -> None:
    listed = [", ".join(map(str, types)) for types in (found, wanted)]
    require(tuple(found) == tuple(wanted), f"{what} ({listed[0]}) where ({listed[1]}) is needed")


def _require_flag(types: Sequence[TensorType]) -> None:
    _require_same("the condition is", types, [TensorType((), "bool")])


@define("call", "control", None)
def _call(*arguments: TensorType, function: Function, device: Device) -> Sequence[TensorType]:
    _require_same(f"{function.name} is given", arguments, _types(function.params))
    return _types(function.results)


@define("if", "control", None)
def _if(flag: TensorType, *arguments: TensorType, then: Function, otherwise: Function) -> Sequence[TensorType]:
    _require_flag([flag])
    for branch in (then, otherwise):
        _require_same("a branch is given", arguments, _types(branch.params))
    _require_same("the second branch returns", _types(otherwise.results), _types(then.results))
    return _types(then.results)


@define("while", "control", None)
def _while(*arguments: TensorType, condition: Function, body: Function) -> Sequence[TensorType]:
    """Both functions take all the operands. The body returns new values for the first ones; the rest stay fixed."""
    for function in (condition, body):
        _require_same("the loop is given", arguments, _types(function.params))
    _require_flag(_types(condition.results))
    carried = arguments[: len(body.results)]
    _require_same("the body returns", _types(body.results), carried)
    return carried
