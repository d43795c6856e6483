"""Layers that are within the accelerator's limits, but whose values cannot be given a scale.

These show in the graph alone, so `check` can report them. The quantizer's planner finds the others from samples.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from offramp.ir import Array, Function, Node, Value
from offramp.ir.attention import mask_nodes
from offramp.ir.cost import tail
from offramp.ir.graph import nodes_behind
from offramp.ir.ops.elementwise import ARITHMETIC
from offramp.ir.passes.matching import scalar_of
from offramp.ir.probes import rearranges
from offramp.ir.traits import MATRIX_PRODUCTS, SOFTMAXES, WEIGHTED, computes, is_pointwise_or_movement, stays_float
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
_LOGGED = Fallback("dynamic-range", "it leads to a logarithm, to which small values matter that one scale would lose")
_DECODING = Fallback("dynamic-range", "it decodes the last layer's results, and one scale would coarsen or erase some")
_READINGS = Fallback("dynamic-range", "the channels of its input differ in size by more than one scale can hold")
_LARGE = 8  # a layer's results are about 1, so a constant this large costs them three bits
_STRIDES_SPREAD = 3  # a detector's strides span a factor of 4 or more
_READINGS_SPREAD = 256  # this leaves the smallest channel no bit. A lesser spread may only mean an unimportant one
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


def unquantizable(function: Function, soc: Soc, bits: int) -> dict[Node, Fallback]:
    """The arithmetic that rounding would make wrong rather than noisy."""
    wide = dict.fromkeys(_before_logs(function), _LOGGED)
    if soc.numerics.results == "whole":  # such a format has one scale for each port, and cannot mix widths freely
        wide |= dict.fromkeys(_decoding(function, bits), _DECODING) | dict.fromkeys(_raw_readers(function), _READINGS)
    return (
        {node: why for node, why in wide.items() if bits != 32 and not node.outputs[0].quant}
        | dict.fromkeys(_count_arithmetic(function), _EXACT)
        | _around_huge_constants(function)
        | dict.fromkeys(mask_nodes(function), MASK)
    )


def _before_logs(function: Function) -> Iterator[Node]:
    """From the squares of a spectrum, or from probabilities, to their logarithm."""
    positive: set[Value] = set()
    for node in function.nodes:
        live = [value for value in node.inputs if not value.is_constant]
        if _is_square(node) or _gives_probabilities(node) or (_sums_up(node) and positive.issuperset(live)):
            positive.add(node.output)
    logged: set[Value] = set()
    for node in reversed(function.nodes):
        if (node.op == "log" and node.inputs[0] in positive) or not logged.isdisjoint(node.outputs):
            logged.update(() if _is_square(node) or _gives_probabilities(node) else positive.intersection(node.inputs))
            yield node


def _is_square(node: Node) -> bool:
    return scalar_of(node.inputs[1]) == 2 if node.op == "pow" else node.op == "mul" and len({*node.inputs}) == 1


def _gives_probabilities(node: Node) -> bool:
    return node.op in SOFTMAXES or ("activation" in node.attrs and node.attrs["activation"].kind == "sigmoid")


def _sums_up(node: Node) -> bool:
    """Whether a node only scales, sums, limits or moves what it is given."""
    if node.op in MATRIX_PRODUCTS:
        return any(value.is_constant and value.array.min(initial=0) >= 0 for value in node.inputs[:2])
    is_clip = node.op == "activation" and node.attrs["activation"].kind == "clip"
    return is_clip or node.op in (*ARITHMETIC, "sqrt", "reduce", "avg_pool2d") or rearranges(node)


def _sizes(node: Node) -> Array:
    """The sizes of the numbers that a node adds or multiplies by, zeros aside."""
    constants = [value.array for value in node.inputs if value.is_constant and value.dtype == "float32"]
    sizes = np.abs(constants[0][constants[0] != 0]) if constants and node.op in ("add", "sub", "mul", "div") else []
    return np.asarray(sizes, np.float64) ** (-1 if node.op == "div" else 1)


def _spread(sizes: Array) -> float:
    return float(sizes.max() / sizes.min()) if sizes.size else 1.0


def _decoding(function: Function, bits: int) -> Iterator[Node]:
    """After the last layer: a grid or strides that coarsen boxes, a concat of boxes with scores, and what follows."""
    enlarged: set[Value] = set()
    floats: set[Value] = set()
    for node in tail(function.nodes):
        sizes, live = _sizes(node), [value for value in node.inputs if not value.is_constant]
        is_large = sizes.max(initial=0) >= _LARGE
        coarsens = _spread(sizes) > _STRIDES_SPREAD and (is_large or node.op in ("mul", "div"))
        joins_unlike = node.op == "concat" and len({value in enlarged for value in live}) > 1
        if (coarsens and bits == 8) or joins_unlike or not floats.isdisjoint(live):
            floats.update(node.outputs)
            yield node
        elif (is_large or node.op == "exp" or not enlarged.isdisjoint(live)) and not _gives_probabilities(node):
            enlarged.update(node.outputs)


def _raw_readers(function: Function) -> Iterator[Node]:
    """A first layer that weighs its input's channels very unlike: they are raw readings, and it standardises them."""
    raw = set(function.params)
    for node in function.nodes:
        if not raw.issuperset(value for value in node.inputs if not value.is_constant):
            continue
        sizes = _sizes(node)
        if node.op in WEIGHTED and node.inputs[1].is_constant and not node.inputs[1].quant:
            weights, groups = np.abs(node.inputs[1].array), node.attrs.get("groups", 1)
            sizes = weights.reshape(groups, -1, weights.shape[-1]).max(1)
        if is_unlike := _spread(sizes[sizes > 0]) > _READINGS_SPREAD and node.op not in ("add", "sub"):
            yield from nodes_behind(node.outputs)
        if not is_unlike and (rearranges(node) or node.op in ("add", "sub")):
            raw.update(node.outputs)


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
