"""Constraints on a node's operator, types, constants and activation."""

from collections.abc import Sequence

import numpy as np

from offramp.ir import Node, Value
from offramp.ir.ops.elementwise import ARITHMETIC
from offramp.ir.traits import INDEXED, MATRIX_PRODUCTS, WEIGHTED, stays_float
from offramp.partitioner.allowlist.constraint import by, constraint
from offramp.targets.soc import Limits
from offramp.targets.soc.operators import SIMULATED_OPERATORS, behind_views, operator_name

_ACTIVATED = ("activation", *WEIGHTED, *ARITHMETIC)
_FIND_INDICES = ("arg_reduce", "argsort")


@constraint(remedy="replace it with an operator that can be offloaded")
def operator(node: Node, limits: Limits) -> str | None:
    """There is a layer for the operator."""
    if node.op == "call":
        return "a user-defined operator runs on the CPU"
    if node.op == "bitcast":
        return "it reads the same bytes as another type, which takes no time on the CPU"
    if node.bodies:
        return f"control flow ({node.op}) and all that is inside it runs on the CPU"
    if (name := operator_name(node)) in limits.operators or node.op == "convert":
        return None
    if limits.operators is SIMULATED_OPERATORS:  # the description lists none, so the limit is the simulator's
        return f"there is no integer kernel for {name!r}"
    if node.origins and node.origins[0].op_type.lower() != name:
        return f"it is computed with {name!r}, for which the accelerator has no layer"
    return f"the accelerator has no {name} layer"


@constraint(remedy="export this part of the model in float32")
def data_type(node: Node, limits: Limits) -> str | None:
    """Operands are float32, or quantized to 8 or 16 bits. Only indices are integers."""
    for value in _reals(node):
        if value.dtype != "float32":
            return f"it works on {value.dtype}, and only float32 and quantized tensors are offloaded"
        if value.quant and value.quant.bits > 16:
            return f"it holds {value.quant.bits}-bit codes, as dynamic quantization does; the limit is 16 bits"
    return None if all(value.size for value in node.inputs) else "one of its operands is empty"


def _reals(node: Node) -> Sequence[Value]:
    """The node's operands and results, indices aside."""
    if node.op in INDEXED:
        return (node.inputs[0], *node.inputs[2:], node.output)
    if node.op in _FIND_INDICES:
        return node.inputs
    return () if behind_views(node.outputs[0]).producer(*_FIND_INDICES) else (*node.inputs, *node.outputs)


@constraint(remedy="remove the infinite or NaN values from the model")
def finite_constants(node: Node, limits: Limits) -> str | None:
    """Constants are finite."""
    rounded = (value for slot, value in enumerate(node.inputs) if not value.quant and not stays_float(node, slot))
    for data in (node.attrs.get("value", 0), *(value.data for value in rounded)):
        if data is not None and not (finite := np.isfinite(data)).all():
            return f"a constant holds {np.asarray(data)[~finite].flat[0]}, which no scale can represent"
    return None


@constraint(*_ACTIVATED, remedy="use ReLU instead")
def activation(node: Node, limits: Limits) -> str | None:
    """An activation is one of {activations}."""
    found = node.attrs.get("activation")
    return f"the accelerator has no {found.kind}" if found and found.kind not in limits.activations else None


@constraint(*_ACTIVATED, key="clip_spans_zero", remedy="clip to a range that holds zero")
def clip_range(node: Node, limits: Limits) -> str | None:
    """A clip has min <= 0 < max."""
    clip = node.attrs.get("activation")
    if not clip or clip.kind != "clip" or clip.alpha <= 0 < clip.beta:
        return None
    return f"it clips to {clip.alpha:g} .. {clip.beta:g}, and a clip must have min <= 0 < max"


@constraint("activation", key="unit_elu", remedy="use an alpha of 1")
def elu_alpha(node: Node, limits: Limits) -> str | None:
    """An ELU has an alpha of 1."""
    elu = node.attrs["activation"]
    return f"it is an ELU with an alpha of {elu.alpha:g}" if elu.kind == "elu" and elu.alpha != 1 else None


@constraint(key="only_8_bit", wide_only=True, remedy="compile for 8 bits")
def only_8_bit(node: Node, limits: Limits) -> str | None:
    """These have no 16-bit form: {only_8_bit}."""
    fused = node.attrs.get("activation")
    names = (operator_name(node), fused.kind if fused else None)
    return next((f"the accelerator has no 16-bit {name}" for name in names if name in (limits.only_8_bit or ())), None)


@constraint(*WEIGHTED, "prelu", remedy="export the weights as constants")
def constant_weights(node: Node, limits: Limits) -> str | None:
    """Weights and biases are constant."""
    live = [value for value in node.inputs[1:] if not value.is_constant]
    return f"its weights or bias ({by(live[0].shape)}) are computed at run time" if live else None


@constraint("pow", remedy="raise to one constant power")
def scalar_exponent(node: Node, limits: Limits) -> str | None:
    """The exponent is one constant."""
    exponent = node.inputs[1]
    if not exponent.is_constant:
        return "its exponent is computed at run time"
    return f"it has {exponent.size} exponents" if exponent.size > 1 else None


@constraint(*WEIGHTED, remedy="quantize the weights per output channel")
def weight_scales(node: Node, limits: Limits) -> str | None:
    """Pre-quantized weights have one scale, or one per output channel."""
    weights = node.inputs[1].quant
    if node.inputs[0].quant and weights and weights.axis:
        return f"its weights have {len(weights.scales)} scales along axis {weights.axis}"
    return None


@constraint(*WEIGHTED, key="codes_only", remedy="export the float model, and give calibration data")
def tflite_kernel(node: Node, limits: Limits) -> str | None:
    """If it is pre-quantized, its weights have 8 bits, and its result is rounded before any activation but a clip."""
    weights, fused = node.inputs[1].quant, node.attrs.get("activation")
    if not node.output.quant:
        return None
    if weights and weights.bits != 8:
        return f"its weights have {weights.bits} bits, and TFLite's have 8"
    return f"the model does not round its sums before the {fused.kind}" if fused and fused.kind != "clip" else None


@constraint(*MATRIX_PRODUCTS, key="product_depth", remedy="pool or split its input")
def product_depth(node: Node, limits: Limits) -> str | None:
    """It sums over at most {product_depth} channels, and a matmul gives no more."""
    depth = max(node.inputs[0].shape[-1], node.output.shape[-1] if node.op == "matmul" else 0)
    return f"it has {depth} channels; the limit is {most}" if depth > (most := limits.product_depth or depth) else None


@constraint(*WEIGHTED, key="weight_sum", remedy="pool or split its input")
def weight_sum(node: Node, limits: Limits) -> str | None:
    """The absolute codes of one filter add up to at most {weight_sum}."""
    weights, most = node.inputs[1], limits.weight_sum or 0
    if 255 * weights.size // weights.shape[0] <= most:
        return None
    filters = np.abs(weights.array).reshape(weights.shape[0], -1)
    steps = np.array(weights.quant.scales) if weights.quant else filters.max(1, initial=1e-30) / 127
    largest = (filters.sum(1, dtype=np.float64) / steps).max()
    return f"the codes of a filter add up to {largest:.0f}; the limit is {most}" if largest > most else None


@constraint("dense", "matmul", key="matmul_rank", remedy="merge the leading axes")
def matmul_rank(node: Node, limits: Limits) -> str | None:
    """Operands have at most {matmul_rank} axes."""
    return _too_many_axes(node.output.rank, limits.matmul_rank)


@constraint(key="movement_rank", remedy="merge axes that move together")
def rank(node: Node, limits: Limits) -> str | None:
    """Tensors have at most {movement_rank} axes."""
    return _too_many_axes(max(value.rank for value in (*node.inputs, node.output)), limits.movement_rank)


def _too_many_axes(count: int, most: int | None) -> str | None:
    return f"it has {count} axes; the limit is {most}" if most and count > most else None
