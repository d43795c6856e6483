"""Rewrites a function until each node is one TFLite operator, with operands and a result that its kernel takes.

After: no call is left, a fused activation is a ReLU or a ReLU6, and a node computes wholly in codes or wholly in
floats. What has no such form is left as it is, for the writer to refuse.

The partitioner's allowlist judges each operator in codes once more, and its rewrites mend those that the spelling in
TFLite has taken over a limit. So the file obeys the rules by which its layers were offloaded.
"""

import itertools
import math
from collections.abc import Sequence
from functools import partial

from offramp import ir
from offramp.exporters.tflite import decompose
from offramp.exporters.tflite.codes import (
    LARGEST_MULTIPLIER,
    largest_sums,
    live_formats,
    rescale_filters,
    stored_as,
    to_one_width,
)
from offramp.exporters.tflite.operators import (
    FUSED_ACTIVATIONS,
    Builtin,
    builtin_of,
    fixed_format,
    is_symmetric,
    with_code_type,
)
from offramp.ir import RELU, RELU6, Activation, Function, Node, Quant, Value
from offramp.ir import builder as b
from offramp.ir.passes.decompose import decompose_indexing
from offramp.ir.passes.patterns import Uses, apply_patterns
from offramp.ir.passes.rearrangements import merge_rearrangements
from offramp.ir.passes.storage import keep_values_quantized
from offramp.ir.passes.subexpressions import merge_subexpressions
from offramp.ir.rewrite import clone, inline, map_bodies, rewrite
from offramp.ir.traits import WEIGHTED, computes
from offramp.partitioner.legalize import LegalForm, legal_form
from offramp.targets.soc import Soc

_MOVES = ("reshape", "transpose", "slice", "concat", "pad", "broadcast")
# Older runtimes have no kernel for codes that break the first two of these constraints, and Vela fails on the others.
_IN_FLOATS = ("operator", "only-8-bit", "product-depth", "axis-length", "long-stride")
_ROUNDS_WITH_LIMITS = 16  # a user's description could have limits that undo TFLite's own spellings
_HEADROOM_OF_ADD = {8: 2**20, 16: 2**15}  # LiteRT's ADD and SUB shift codes left by this much, and may not scale up


def flatten(function: Function) -> Function:
    """Inlines every call, so that nothing is turned into floats only to cross from one subgraph to the next."""

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        return inline(node.attrs["function"], inputs, rule) if node.op == "call" else None

    function = apply_patterns(map_bodies(decompose_indexing(rewrite(function, rule)), flatten), _bytes_as_codes)
    function = merge_subexpressions(merge_rearrangements(keep_values_quantized(function)))
    while (rewritten := apply_patterns(function, _quantize_before_moving)) is not function:
        function = rewritten
    return merge_subexpressions(function)


def _quantize_before_moving(node: Node, uses: Uses) -> Value | None:
    """It gives the same codes, and an NPU moves only those."""
    if node.op != "convert" or not (quant := node.output.quant) or node.inputs[0].quant:
        return None
    if not (move := uses.sole_producer(node.inputs[0], *_MOVES)):
        return None
    operands = [b.convert(value, quant) for value in move.inputs]
    with ir.originating_from(*move.origins):
        return stored_as(quant, move.op, *operands, **move.attrs)


def _bytes_as_codes(node: Node, _uses: Uses) -> Value | None:
    """Pixels are codes with a scale of 1, which an NPU can read, where it has no cast."""
    if node.op != "cast" or node.inputs[0].dtype not in ("int8", "uint8") or node.output.dtype != "float32":
        return None
    return b.convert(b.bitcast(node.inputs[0], Quant.of(node.inputs[0].dtype, 1)), node.output.quant)


def legalize(function: Function, soc: Soc) -> Function:
    function, rounds = map_bodies(function, lambda body: legalize(body, soc)), itertools.count()
    while True:
        pattern = partial(_legalize_node, soc, next(rounds) < _ROUNDS_WITH_LIMITS)
        before, function = function, apply_patterns(function, pattern)
        if function is before:
            return merge_subexpressions(function)


def _legalize_node(soc: Soc, with_limits: bool, node: Node, _uses: Uses) -> Value | None:
    """The first step that has work to do. What it builds is judged in the next round."""
    steps: list[decompose.Rule | None] = [None if soc.has_accelerator else _for_runtimes]
    if node.op not in ("convert", "bitcast"):
        steps += [
            _split_activation,
            decompose.RULES.get(node.op),
            partial(_within_limits, soc) if with_limits else None,
        ]
        steps += [to_one_width, rescale_filters, _fit_builtin]
    result = next(filter(None, (step(node) for step in steps if step)), None)
    return result and b.convert(result, node.output.quant)


def _within_limits(soc: Soc, node: Node) -> Value | None:
    if not live_formats(node):
        return None
    if isinstance(form := legal_form(node, soc), LegalForm):
        return form.result if form.cause else None
    return _in_floats(node) if form.rule in _IN_FLOATS and computes(node) and node.op != "arg_reduce" else None


def _for_runtimes(node: Node) -> Value | None:
    """Two operators that an NPU takes as they are, and that are better spelt out for a CPU."""
    x, quant = node.inputs[0], node.output.quant
    if node.op == "convert" and x.quant and quant and x.quant.bits < quant.bits:  # older runtimes do not widen codes
        return b.convert(b.convert(x, None), quant)
    if node.op == "activation" and node.attrs["activation"].kind == "hard_swish":  # XNNPACK has none for codes
        return decompose.gated_hard_swish(node)
    return None


def _split_activation(node: Node) -> Value | None:
    """Leaves a ReLU or a ReLU6 at most. A clip commutes with rounding, so what is left of one stays in codes."""
    activation: Activation | None = node.attrs.get("activation")
    fuses = node.op not in ("minimum", "maximum")
    whole = (RELU,) if node.op == "activation" and node.output.quant else FUSED_ACTIVATIONS
    if activation is None or (fuses and activation in whole):
        return None
    if activation.kind != "clip":
        if node.op == "activation":
            return None
        return b.activate(stored_as(None, node.op, *node.inputs, **{**node.attrs, "activation": None}), activation)
    quant, low, high = node.output.quant, activation.alpha, activation.beta
    kept = (RELU6 if high == RELU6.beta and RELU6 in whole else RELU) if low >= 0 and fuses else None
    if node.op == "activation" and not kept:
        result = b.convert(node.inputs[0], quant)
    else:
        (result,) = clone(node, node.inputs, activation=kept)
    reached = (kept.alpha, kept.beta) if kept else (-math.inf, math.inf)
    for op, bound, extreme in zip(("maximum", "minimum"), (low, high), reached, strict=True):
        wanted, already = (b.convert(ir.constant(value, "float32"), quant) for value in (bound, extreme))
        if wanted.array != already.array:
            result = stored_as(quant, op, result, wanted)
    return result


def _fit_builtin(node: Node) -> Value | None:
    builtin, quant = builtin_of(node), node.output.quant
    operands = [value for value in node.inputs[: 2 if node.op in WEIGHTED else None] if value.dtype == "float32"]
    if builtin is None or not (quant or any(value.quant for value in node.inputs)):
        return None
    if not _runs_on_codes(node, builtin, operands):
        return _in_floats(node)
    if quant is None or builtin.result == "any":
        return None
    if builtin.result == "same" and (len(operands) > 1 or node.op == "pad"):
        # These only pick among their operands, so converting the operands first gives the very same codes.
        if all(_equal(value.quant, quant) for value in operands):
            return None
        return clone(node, [b.convert(value, quant) for value in operands])[0]
    needed = operands[0].quant if builtin.result == "same" else fixed_format(builtin.result, quant.bits)
    return None if _equal(needed, quant) else stored_as(needed, node.op, *node.inputs, **node.attrs)


def _in_floats(node: Node) -> Value:
    return stored_as(None, node.op, *(b.convert(value, None) for value in node.inputs), **node.attrs)


def _equal(first: Quant | None, second: Quant) -> bool:
    return first is not None and with_code_type(first, "int8") == with_code_type(second, "int8")


def _runs_on_codes(node: Node, builtin: Builtin, operands: list[Value]) -> bool:
    """`operands` are those that hold reals, a bias aside."""
    tensors = [*(operands[:1] if node.op in WEIGHTED else operands), *(v for v in node.outputs if v.dtype == "float32")]
    formats = [value.quant for value in tensors if value.quant and value.quant.axis is None]
    if not operands or len(formats) < len(tensors) or len({quant.bits for quant in formats}) > 1:
        return False
    source, result = formats[0], formats[-1]
    if not builtin.version_for(source) or not all(map(is_tflite_format, formats)):
        return False
    if node.op in ("add", "sub"):
        return 2 * max(quant.scale for quant in formats[:-1]) < _HEADROOM_OF_ADD[result.bits] * result.scale
    return node.op not in WEIGHTED or _weights_fit(node, source, result)


def is_tflite_format(quant: Quant) -> bool:
    return quant.bits == 8 or (quant.dtype == "int16" and is_symmetric(quant))


def _weights_fit(node: Node, source: Quant, result: Quant) -> bool:
    """Weights have 8 bits. They are symmetric, or else have one scale, as in TFLite's older uint8 models."""
    _, weights, bias = node.inputs
    if not (weights.is_constant and bias.is_constant and (quant := weights.quant) and quant.bits == 8):
        return False
    legal = quant.axis in (None, 0) if is_symmetric(quant) else quant.axis is None and source.bits == 8
    is_in_range = source.scale * max(quant.scales) <= LARGEST_MULTIPLIER * result.scale
    return legal and is_in_range and bool(largest_sums(source, weights, bias).max() <= 1)
