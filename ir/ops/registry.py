"""What an operator is, and the table of all of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from offramp.errors import GraphError
from offramp.ir.types import FLOATS, TensorType

Kind = Literal["elementwise", "movement", "reduction", "layer", "control"]
TypeRule = Callable[..., TensorType | Sequence[TensorType]]


# How a factor on each channel (a gain) passes from the operands to the result:
#   none      it does not: no operand and no result can have one
#   shared    all operands have the result's
#   first     the first operand has the result's, and the others none
#   product   the larger operand has the result's, or a constant factor absorbs the difference
#   along     as `first`, where the operator does not work along the channels; its other operands are indices
#   moved     each channel takes its gain to wherever it lands
#   weights   the weights absorb any gains on either side
Gains = Literal["none", "shared", "first", "product", "along", "moved", "weights"]
# How a sum of codes is rounded where the source's runtime differs from ONNX Runtime. docs/layers.md has each rule.
SumRounding = Literal["xnnpack", "ties_away"]


@dataclass(frozen=True)
class Traits:
    """What the quantizer and the timing model know of an operator. Each one that an accelerator can run states them."""

    gains: Gains
    picks: bool = False  # each element of the result is one of the first operand's, so its format will do
    rigid: bool = False  # its error depends on the spread of values in a way that no gain can even out
    stepped: bool = False  # the result does not vary smoothly with the operands, so no gradient passes
    # What it loads: whole operands, a window for each result, only the elements that it picks, or nothing (a view).
    reads: Literal["operands", "windows", "picks", "nothing"] = "operands"
    passes: int = 1  # over the data, assumed, in an accelerator's vector unit; 0 if its neighbours do its work
    light: bool = False  # about one CPU instruction for each vector of elements


UNSTATED = Traits("none")  # the safe assumptions, for operators that only the CPU runs


@dataclass(frozen=True)
class Op:
    """`infer` takes the operands' types and `evaluate` their real values; both take the attributes as keywords.

    An operator never sees codes, and a node may store any float32 result quantized. With `keeps_quant`, results are
    made of the operands' own elements, so by default they are stored as the operands are. The operands in
    `float_slots` are never given codes, since rounding them would change the meaning: a mask, an exponent.
    """

    name: str
    kind: Kind
    infer: TypeRule
    evaluate: Callable[..., Any] | None  # None where the evaluator itself gives the meaning
    traits: Traits = UNSTATED
    keeps_quant: bool = False
    float_slots: tuple[int, ...] = ()

    @property
    def weighted(self) -> bool:
        """Whether it takes data, weights with one filter per output channel, and a bias."""
        return self.traits.gains == "weights"


OPS: dict[str, Op] = {}


def define(
    name: str,
    kind: Kind,
    evaluate: Callable[..., Any] | None,
    traits: Traits = UNSTATED,
    keeps_quant: bool = False,
    float_slots: tuple[int, ...] = (),
) -> Callable[[TypeRule], TypeRule]:
    """Decorates an operator's type rule."""

    def register(infer: TypeRule) -> TypeRule:
        OPS[name] = Op(name, kind, infer, evaluate, traits, keeps_quant, float_slots)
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
