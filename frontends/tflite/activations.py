"""The activation functions that an operator's options can name."""

from tflite import ActivationFunctionType as Function

from offramp.ir import RELU, RELU6, Activation, Value
from offramp.ir import builder as b
from offramp.ir.refusals import Unsupported
from offramp.ir.types import FLOATS

_FUNCTIONS = {
    Function.RELU: RELU,
    Function.RELU_N1_TO_1: Activation("clip", -1, 1),
    Function.RELU6: RELU6,
    Function.TANH: Activation("tanh"),
}


def activate(x: Value, code: int) -> Value:
    if code == Function.NONE:
        return x
    if code not in _FUNCTIONS:
        raise Unsupported(f"its fused activation has the code {code}; only the ReLUs and tanh are supported")
    activation = _FUNCTIONS[code]
    if x.dtype in FLOATS or activation.kind != "clip":
        return b.activate(x, activation)
    floored = b.maximum(x, activation.alpha)
    return floored if activation is RELU else b.minimum(floored, activation.beta)
