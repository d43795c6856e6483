"""What an operator is, and the table of all of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from offramp.errors import GraphError
from offramp.ir.types import FLOATS, TensorType

Kind = Literal["elementwise", "movement", "reduction", "layer", "control"]
TypeRule = Callable[..., TensorType | Sequence[TensorType]]


@dataclass(frozen=True)
class Op:
    """`infer` takes the operands' types and `evaluate` their real values; both take the attributes as keywords.

    An operator never sees codes, and a node may store any float32 result quantized. With `keeps_quant`, results are
    made of the operands' own elements, so by default they are stored as the operands are. A `weighted` operator
    takes data, weights with one filter per output channel, and a bias. The operands in `float_slots` are never
    given codes, since rounding them would change the meaning: a mask, an exponent.
    """

    name: str
    kind: Kind
    infer: TypeRule
    evaluate: Callable[..., Any] | None  # None where the evaluator itself gives the meaning
    keeps_quant: bool = False
    weighted: bool = False
    float_slots: tuple[int, ...] = ()


OPS: dict[str, Op] = {}


def define(
    name: str,
    kind: Kind,
    evaluate: Callable[..., Any] | None,
    keeps_quant: bool = False,
    weighted: bool = False,
    float_slots: tuple[int, ...] = (),
) -> Callable[[TypeRule], TypeRule]:
    """Decorates an operator's type rule."""

    def register(infer: TypeRule) -> TypeRule:
        OPS[name] = Op(name, kind, infer, evaluate, keeps_quant, weighted, float_slots)
        return infer

    return register


def require(condition: object, message: str) -> None:
    if not condition:
        raise GraphError(message)


def common_dtype(*types: TensorType) -> str:
    dtypes = list(dict.fromkeys(type.dtype for type in types))
    require(len(dtypes) == 1, f"the operands must have one dtype, not {' and '.join(dtypes)}")
    return dtypes[0]


def require_float(*types: TensorType) -> None:
    require(common_dtype(*types) in FLOATS, f"the operands must be floats, not {types[0].dtype}")


def require_axes(x: TensorType, *axes: int) -> None:
    require(len(set(axes)) == len(axes), f"the axes {axes} repeat")
    require(all(0 <= axis < x.rank for axis in axes), f"the axes {axes} do not fit a tensor of rank {x.rank}")
