"""Layers that are within the accelerator's limits, but whose values cannot be given a scale."""

from collections.abc import Iterator, Mapping

import numpy as np

from offramp.ir import Function, Node, Value
from offramp.ir.attention import mask_nodes
from offramp.ir.ops import OPS
from offramp.ir.traits import WEIGHTED, computes
from offramp.partitioner.allowlist import Fallback
from offramp.targets.soc import Soc

NEEDS_DATA = {"calibration": "float", "pre-quantized": "pre-quantized"}  # by rule, the kind of layer that it refuses

_HOPELESS = 1e8  # a constant this large swamps ordinary values wherever it goes
_MASKING = (-100, 1e3)  # a constant beyond these is taken for a mask if its result reaches a softmax
_CARRIERS = ("add", "sub", "mul", "div", "minimum", "maximum", "where", "neg", "cast", "convert")
_COUNTS = ("bool", "int32", "uint32", "int64", "uint64")


def missing_scales(node: Node, soc: Soc, calibrated: bool, in_float: bool) -> Fallback | None:
    """Why neither the model nor calibration gives this node the scales that the SoC needs."""
    if calibrated:
        return None
    live = [value for value in node.inputs if not value.is_constant]
    if not soc.numerics.takes_prequantized and any(value.quant for value in (*live, *node.outputs)):
        reason = f"it is pre-quantized, and the {soc.name} cannot use the model's own scales"
        return Fallback("pre-quantized", reason, "give calibration data, so that it is recalibrated")
    weights = node.inputs[1:2] if node.op in WEIGHTED else ()
    if in_float or node.op in ("convert", "reshape", "transpose") or all(value.quant for value in (*live, *weights)):
        return None
    return Fallback("calibration", "it is a float layer, and no calibration data was given", "give calibration data")


def missing_data_notices(fallbacks: Mapping[Node, Fallback]) -> Iterator[str]:
    for rule, kind in NEEDS_DATA.items():
        if names := [node.name for node, why in fallbacks.items() if why.rule == rule and computes(node)]:
            count = len(set(names))
            layers = f"{count} {kind} layers stay" if count > 1 else f"1 {kind} layer stays"
            yield f"{layers} on the CPU because no calibration data was given (the first is {names[0]})"


def kept_in_float(function: Function, reasons: Mapping[str, str]) -> dict[Node, Fallback]:
    """The nodes of the source layers that `reasons` names."""
    return {
        node: Fallback("dynamic-range", reasons[origin.name])
        for node in function.nodes
        for origin in node.origins
        if origin.name in reasons
    }


def unquantizable(function: Function) -> dict[Node, Fallback]:
    """The arithmetic of masks, counts and flags, which rounding would make wrong rather than noisy."""
    masked = [node for node in function.nodes if node.op == "masked_softmax"]
    why = "it builds or applies a mask, which would leave no resolution for the real values"
    remedy = "export the model without the mask, if its inputs are never padded"
    masks = dict.fromkeys([*mask_nodes(function), *masked], Fallback("mask", why, remedy))
    reason = "it computes on counts or flags, which must stay exact"
    return dict.fromkeys(_count_arithmetic(function), Fallback("exact-values", reason)) | _masks(function) | masks


def _carries(node: Node) -> bool:
    return node.op in _CARRIERS or OPS[node.op].kind == "movement"


def _count_arithmetic(function: Function) -> Iterator[Node]:
    exact: set[Value] = set()
    for node in function.nodes:
        live = [value for value in node.inputs if not value.is_constant]
        carries = _carries(node) and node.op != "gather"  # what an index picks from a table is an ordinary value
        if carries and not node.output.quant and all(value in exact or value.dtype in _COUNTS for value in live):
            exact.add(node.output)
            yield node


def _masks(function: Function) -> dict[Node, Fallback]:
    """Follows each suspect constant forward. It is a mask if it is huge, or if it reaches a softmax."""
    masked: dict[Value, float] = {}  # with the constant to blame, which is NaN for a mask that is fed in
    found: dict[Node, float] = {}
    for node in function.nodes:
        inherited = [masked[value] for value in node.inputs if value in masked]
        if not (blamed := inherited + _suspects(node)):
            continue
        worst = max(blamed, key=abs)
        if abs(worst) >= _HOPELESS or node.op == "softmax":
            found[node] = worst
        if (_carries(node) or not inherited) and not node.output.quant:
            masked[node.output] = worst
    for node in reversed(function.nodes):
        if node in found:
            _claim_producers(node, found, masked)
    return {node: _mask_fallback(node, worst) for node, worst in found.items()}


def _claim_producers(node: Node, found: dict[Node, float], masked: dict[Value, float]) -> None:
    """The masked operands, and whatever computes the zeros and ones that a huge constant multiplies."""
    makes_mask = _carries(node) and (node.output not in masked or node.op == "mul")
    for value in node.inputs:
        if value.node and (value in masked or (makes_mask and _carries(value.node))):
            found.setdefault(value.node, found[node])


def _suspects(node: Node) -> list[float]:
    """The constants with which this node may be making a mask."""
    if node.op == "add" and any(map(_is_fed_in, node.inputs)) and any(map(_is_attention, node.inputs)):
        return [float("nan")]
    if node.op in ("add", "sub", "mul", "where", "concat", "pad"):
        operands = [value.array for value in node.inputs if value.is_constant and value.dtype == "float32"]
    else:
        bias = node.inputs[2].data if node.op == "dense" else None  # a mask over classes may have been folded into it
        operands = [] if bias is None else [bias[bias <= -_MASKING[1]]]
    ends = [float(end(data)) for data in operands if data.size for end in (np.min, np.max)]
    return [end for end in (*ends, node.attrs.get("value", 0)) if end <= _MASKING[0] or end >= _MASKING[1]]


def _behind(value: Value, *ops: str) -> Value:
    for _ in range(4):
        if node := value.producer(*ops):
            value = next(operand for operand in node.inputs if not operand.is_constant)
    return value


def _is_fed_in(value: Value) -> bool:
    source = _behind(value, "reshape", "transpose", "broadcast", "slice", "cast")
    return source.node is None and not source.is_constant


def _is_attention(value: Value) -> bool:
    return _behind(value, "mul", "div", "reshape").producer("matmul") is not None


def _mask_fallback(node: Node, worst: float) -> Fallback:
    mask = "a mask that is fed in" if np.isnan(worst) else f"a mask of {worst:.3g}"
    verb = "is part of" if _carries(node) else "works on values under"
    reason = f"it {verb} {mask}, which would leave no resolution for the real values"
    return Fallback("mask", reason, "export the model without the mask, if its inputs are never padded")
