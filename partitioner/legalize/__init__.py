"""Rewrites a layer that is just outside the accelerator's limits into layers that are inside them.

Each rewrite computes the same real values, and takes one step: what it builds is checked, and rewritten in turn.
"""

from collections.abc import Callable
from dataclasses import dataclass

from offramp.ir import Node, Value, originating_from
from offramp.ir import builder as b
from offramp.ir.graph import next_serial, nodes_behind
from offramp.ir.rewrite import clone, replay
from offramp.partitioner.allowlist import Fallback, violation
from offramp.partitioner.legalize import arithmetic, axes, convolution, movement, pooling
from offramp.targets.soc import Limits, Soc

Rewrite = Callable[[Node, Limits], Value | None]

# By the constraint that the node breaks. A rewrite runs only for a SoC whose description has that constraint.
REWRITES: dict[str, Rewrite] = {
    "operator": lambda *args: (
        arithmetic.multiply_by_reciprocal(*args)
        or arithmetic.rms_as_layer_norm(*args)
        or pooling.reduction_as_pool(*args)
    ),
    "clip-range": arithmetic.clip_by_arithmetic,
    "only-8-bit": convolution.expand_transposed,
    "equal-strides": convolution.restride,
    "strided-kernel": convolution.restride,
    "refused-kernel": convolution.restride,
    "wide-padding": convolution.pad_beforehand,
    "depthwise": convolution.refit_depthwise,
    "long-stride": convolution.unstride,
    "transposed-kernel": convolution.expand_transposed,
    "pool-window": pooling.split_window,
    "pool-stride": pooling.split_window,
    "refused-pool": pooling.separate_window,
    "padded-average": pooling.pad_beforehand,
    "global-pool-size": pooling.average_of_averages,
    "product-depth": convolution.dense_as_window,
    "matmul-rank": movement.merge_leading_axes,
    "innermost-axis": axes.move_axes_last,
    "adjacent-axes": axes.move_axes_last,
    "last-axis": axes.move_axes_last,
    "axis": axes.view_along_allowed_axis,
    "axis-length": pooling.reduce_in_runs,
    "softmax-rows": axes.softmax_in_pieces,
    "batch-axis": movement.add_batch_axis,
    "slice-step": movement.unstride_slice,
    "slice-rank": movement.slice_in_4d,
    "concat-axis": movement.concat_in_4d,
    "transpose-order": movement.transpose_in_two_steps,
    "transpose-size": movement.transpose_in_pieces,
    "zero-padding": movement.pad_by_concat,
    "resize-scale": movement.resize_by_copying,
    "resize-factor": movement.resize_by_copying,
}
_MAX_STEPS = 8


@dataclass(frozen=True)
class LegalForm:
    """Layers that compute a node's output from the node's own inputs. `cause` is what was wrong with the node."""

    nodes: tuple[Node, ...]
    result: Value
    cause: Fallback | None = None


class _NoLegalForm(Exception):
    pass


def legal_form(node: Node, soc: Soc, bits: int = 8) -> LegalForm | Fallback:
    cause = violation(node, soc, bits)
    if not cause:
        return LegalForm((node,), node.output)
    mark = next_serial()
    try:
        with originating_from(*node.origins):
            result = _legalized(node, soc, bits, _MAX_STEPS)
    except _NoLegalForm:
        return cause
    nodes = nodes_behind([result], mark)
    return LegalForm(nodes, result, cause) if nodes else cause


def _legalized(node: Node, soc: Soc, bits: int, steps: int) -> Value:
    if not (cause := violation(node, soc, bits)):
        return node.output
    mark = next_serial()
    built = REWRITES[cause.rule](node, soc.limits) if steps and cause.rule in REWRITES else None
    if built is None:
        raise _NoLegalForm
    result = b.convert(built, node.output.quant)

    def legalize(part: Node, inputs: tuple[Value, ...]) -> Value:
        (copy,) = clone(part, inputs)
        return _legalized(copy.node, soc, bits, steps - 1) if copy.node else copy

    return replay(nodes_behind([result], mark), {}, legalize).get(result, result)
