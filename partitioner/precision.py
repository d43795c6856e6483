"""Layers that are within the accelerator's limits, but whose values cannot be given a scale."""

from collections.abc import Iterator, Mapping

import numpy as np

from offramp.ir import Function, Node, Value
from offramp.ir.attention import mask_nodes
from offramp.ir.traits import WEIGHTED, computes, is_pointwise_or_movement, stays_float
from offramp.partitioner.allowlist import Fallback
from offramp.partitioner.regions import producers
from offramp.targets.soc import Soc

NEEDS_DATA = {"calibration": "float", "pre-quantized": "pre-quantized"}  # by rule, the kind of layer that it refuses

MASK = Fallback(
    "mask",
    "it builds or applies a mask, which would leave no resolution for the real values",
    "export the model without the mask, if its inputs are never padded",
)

_EXACT = Fallback("exact-values", "it computes on counts or flags, which must stay exact")
_HUGE = 1e8  # a constant this large swamps ordinary values wherever it goes, even at 16 bits
_COUNTS = ("bool", "int32", "uint32", "int64", "uint64")


def missing_scales(node: Node, soc: Soc, calibrated: bool, in_float: bool) -> Fallback | None:
    """Why neither the model nor calibration gives this node the scales that the SoC needs."""
    if calibrated:
        return None
    reals = (
        value for slot, value in enumerate(node.inputs) if value.dtype == "float32" and not stays_float(node, slot)
    )
    live = [value for value in reals if not value.is_constant]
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
    """The arithmetic of masks, counts, flags and huge constants, which rounding would make wrong rather than noisy."""
    return (
        dict.fromkeys(_count_arithmetic(function), _EXACT)
        | _around_huge_constants(function)
        | dict.fromkeys(mask_nodes(function), MASK)
    )


def _carries(node: Node) -> bool:
    """Whether an operand that is exact, or huge, makes the result so too."""
    return is_pointwise_or_movement(node) and node.op not in ("activation", "prelu")


def _count_arithmetic(function: Function) -> Iterator[Node]:
    exact: set[Value] = set()
    for node in function.nodes:
        live = [value for value in node.inputs if not value.is_constant]
        carries = _carries(node) and not node.op.startswith("gather")  # a table holds ordinary values
        if carries and not node.output.quant and all(value in exact or value.dtype in _COUNTS for value in live):
            exact.add(node.output)
            if node.output.dtype == "float32":
                yield node


def _around_huge_constants(function: Function) -> dict[Node, Fallback]:
    """The nodes that bring in a huge constant, and those that read a value which may still hold it."""
    holds: dict[Value, float] = {}
    found: dict[Node, float] = {}
    for node in function.nodes:
        rounded = (value for slot, value in enumerate(node.inputs) if not stays_float(node, slot))
        inherited = [holds[value] for value in rounded if value in holds]
        if huge := inherited + _huge_constants(node):
            found[node] = max(huge, key=abs)
            if (_carries(node) or not inherited) and not node.output.quant:
                holds[node.output] = found[node]
    # A huge factor would also blow up the rounding error of the zeros and ones that it multiplies.
    factors = {node for node in found if node.op == "mul"}
    for node in reversed(function.nodes):
        for producer in producers(node) if node in factors else ():
            if _carries(producer) and producer not in found:
                found[producer] = found[node]
                factors.add(producer)
    reason = "it meets a constant of {:.3g}, which would leave no resolution for the real values"
    return {node: Fallback("mask", reason.format(huge), MASK.remedy) for node, huge in found.items()}


def _huge_constants(node: Node) -> list[float]:
    if node.op in ("add", "sub", "mul", "where", "concat", "pad"):
        operands = [value.array for value in node.inputs if value.is_constant and value.dtype == "float32"]
    elif node.op == "dense" and node.inputs[2].data is not None:  # a mask over classes may be folded into the bias
        operands = [np.minimum(node.inputs[2].data, 0)]
    else:
        return []
    extremes = [float(extreme(data)) for data in operands if data.size for extreme in (np.min, np.max)]
    return [number for number in (*extremes, node.attrs.get("value", 0)) if abs(number) >= _HUGE]
