"""How layers are spelt for Qualcomm's compiler, which takes a node in integers only between two roundings."""

import math
from collections.abc import Callable

import numpy as np

from offramp import ir
from offramp.exporters.onnx.operators import ELEMENTWISE, RULES, in_order
from offramp.exporters.onnx.weights import integer_operands
from offramp.exporters.onnx.writer import CHANNELS_FIRST, Dialect, Held, Rule, Writer
from offramp.ir import Node, Quant, Value

_GELU_OPSET = 20
_FORMS: dict[str, Rule] = {}
# The compiler drops an Add of zero, and the change of format with it.
DIALECT = Dialect(unsigned_bits=(8, 16), requantizer="Mul", rules=_FORMS)


def _form(*ops: str) -> Callable[[Rule], Rule]:
    def register(emit: Rule) -> Rule:
        _FORMS.update(dict.fromkeys(ops, emit))
        return emit

    return register


@_form("activation")
def _activation(w: Writer, node: Node) -> Held:
    (source,), kind = node.inputs, node.attrs["activation"].kind
    assert source.quant
    x, bits = w.read(source, axes := w.axes_of(source)), source.quant.bits
    fractions = Quant.of(f"uint{bits}", 2.0**-bits)
    match kind:
        case "silu":  # the compiler makes one table of the pair
            return Held(w.add("Mul", x, w.round(w.add("Sigmoid", x), fractions)), axes)
        case "sigmoid" | "hard_sigmoid" if bits == 16:  # the provider fixes these formats, whatever the model says
            return Held(w.round(RULES[node.op](w, node).tensor, fractions), axes)
        case "tanh" if bits == 16:
            return Held(w.round(w.add("Tanh", x), Quant.of("int16", 2.0**-15)), axes)
        case "gelu" | "gelu_tanh":
            w.require_opset(_GELU_OPSET)
            return Held(w.add("Gelu", x, approximate="tanh" if kind == "gelu_tanh" else None), axes)
    return RULES[node.op](w, node)


def _in_bytes(reals: ir.Array) -> Value:
    """A constant with 8-bit codes, as slopes, exponents and a norm's factors must have at either width."""
    low, high = min(float(reals.min()), 0), max(float(reals.max()), 0)
    scale = (high - low) / 255 or 1
    quant = Quant.of("uint8", scale, round(-low / scale))
    return ir.constant(quant.encode(reals), quant=quant)


@_form("prelu", "pow")
def _with_parameter(w: Writer, node: Node) -> Held:
    x, parameter = node.inputs
    if not parameter.is_constant or x.shape != node.output.shape:
        return RULES[node.op](w, node)
    if not parameter.quant or parameter.quant.bits > 8:
        parameter = _in_bytes(parameter.array)
    axes = w.axes_of(x)
    return Held(w.add(ELEMENTWISE[node.op], w.read(x, axes), w.read(parameter, axes)), axes)


@_form("normalize")
def _normalize(w: Writer, node: Node) -> Held:
    (x,), over, epsilon = node.inputs, node.attrs["axes"], node.attrs["epsilon"]
    assert x.quant
    if x.rank == 4 and over == (1, 2):
        ones = _in_bytes(np.ones(x.shape[3], np.float32))
        zeros = ir.constant(np.zeros(x.shape[3]), quant=Quant.of("int32", x.quant.scale / 255))
        operands = w.read(x, CHANNELS_FIRST), w.read(ones), w.read(zeros)
        return Held(w.add("InstanceNormalization", *operands, epsilon=epsilon), CHANNELS_FIRST)
    axes = (*(axis for axis in w.axes_of(x) if axis not in over), *over)
    ones = _in_bytes(np.ones([x.shape[axis] for axis in over], np.float32))
    return Held(w.add("LayerNormalization", w.read(x, axes), w.read(ones), axis=-len(over), epsilon=epsilon), axes)


@_form("dense")
def _dense(w: Writer, node: Node) -> Held:
    """A Gemm over all the rows, since a MatMul would have to round its sums before the bias."""
    x, (weights, bias) = node.inputs[0], integer_operands(node)
    if x.rank == 2 or weights.data is None:
        return RULES[node.op](w, node)
    shape = (math.prod(x.shape[:-1]), x.shape[-1])
    rows = w.round(w.add("Reshape", w.read(x), w.literal(shape)), x.quant)
    product = w.add("Gemm", rows, w.weights(weights), w.read(bias), transB=1)
    return in_order(w.add("Reshape", w.round(product, node.output.quant), w.literal(node.output.shape)), node.output)
