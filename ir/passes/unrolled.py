"""Joins what TFLite converters unroll: a batched matmul into dense layers, and a grouped convolution into many.

After: no dense layer has weights that are computed at run time. No concat joins like matmuls, or like convolutions,
that each read their own slice of the same tensors. Every code stays as it was.
"""

from collections.abc import Sequence

import numpy as np

from offramp.ir import builder as b
from offramp.ir.graph import Function, Node, Value
from offramp.ir.make import apply_all, constant
from offramp.ir.passes.matching import is_plain, moving_producer, scalar_of
from offramp.ir.passes.patterns import Uses, apply_patterns, merging
from offramp.ir.passes.views import trace
from offramp.ir.rewrite import clone
from offramp.ir.types import Quant


def merge_unrolled(function: Function) -> Function:
    return apply_patterns(function, _dense_as_matmul, _batch_matmuls, _group_convolutions)


def _dense_as_matmul(node: Node, uses: Uses) -> Value | None:
    if node.op != "dense" or node.inputs[1].is_constant or not is_plain(node):
        return None
    x, weights, bias = node.inputs
    product = b.matmul(x, b.transpose(weights, (1, 0)))
    return product if scalar_of(bias) == 0 else product + bias


def _sliced_axis(parts: Sequence[Value]) -> tuple[Value, int] | None:
    """The tensor that the parts cut into equal slices, in order, and the axis along which they do."""
    slices = [node for part in parts if (node := moving_producer(part, "slice"))]
    if len(slices) < len(parts) or len({(node.inputs[0], node.output.shape) for node in slices}) > 1:
        return None
    whole, shape = slices[0].inputs[0], parts[0].shape
    cut = [axis for axis in range(whole.rank) if shape[axis] != whole.shape[axis]]
    if len(cut) != 1 or shape[cut[0]] * len(parts) != whole.shape[cut[0]]:
        return None
    for index, node in enumerate(slices):
        starts = tuple(index * shape[axis] if axis == cut[0] else 0 for axis in range(whole.rank))
        if node.attrs["starts"] != starts or set(node.attrs["steps"]) != {1}:
            return None
    return whole, cut[0]


def _stacked(matrices: Sequence[Value]) -> Value | None:
    """The matrices along a new first axis, if each is the same view of its own slice of one tensor."""
    sources, views, _ = zip(*map(trace, matrices), strict=True)
    if len(set(views)) > 1 or not (sliced := _sliced_axis(sources)):
        return None
    (whole, axis), count, shape = sliced, len(matrices), sources[0].shape
    stack = b.move_axis(b.reshape(whole, (*shape[:axis], count, *shape[axis:])), axis, 0)
    split, order = views[0].factored()
    moved = b.transpose(b.reshape(stack, (count, *split)), (0, *(position + 1 for position in order)))
    return b.reshape(moved, (count, *matrices[0].shape))


def _batch_matmuls(node: Node, uses: Uses) -> Value | None:
    if node.op != "concat" or len(node.inputs) < 2 or set(node.output.shape[: node.attrs["axis"]]) - {1}:
        return None
    sources, views, _ = zip(*map(trace, node.inputs), strict=True)
    products = [product for source in sources if (product := uses.sole_producer(source, "matmul"))]
    if len(products) < len(sources) or len({source.type for source in sources}) > 1 or sources[0].rank != 2:
        return None
    if not all(view.in_order for view in views):
        return None
    left, right = (_stacked([product.inputs[side] for product in products]) for side in (0, 1))
    if not left or not right:
        return None
    with merging(*products, node):
        (batched,) = apply_all("matmul", [left, right], {}, sources[0].quant)
        return b.convert(b.reshape(batched, node.output.shape), node.output.quant)


def _joined_filters(weights: Sequence[Value]) -> Value | None:
    """Quantized filters keep their codes, each with its own scale."""
    quants = [value.quant for value in weights if value.quant]
    data = np.concatenate([value.data for value in weights if value.data is not None])
    if not quants:
        return constant(data)
    if (
        len(quants) < len(weights)
        or len({quant.dtype for quant in quants}) > 1
        or any(q.axis or q.block for q in quants)
    ):
        return None
    filters = weights[0].shape[0]
    scales = [np.broadcast_to(quant.scales, filters) for quant in quants]
    zero_points = [np.broadcast_to(quant.zero_points, filters) for quant in quants]
    return constant(data, quant=Quant.of(quants[0].dtype, np.ravel(scales), np.ravel(zero_points), axis=0))


def _group_convolutions(node: Node, uses: Uses) -> Value | None:
    if node.op != "concat" or len(node.inputs) < 2 or node.attrs["axis"] != 3:
        return None
    layers = [layer for part in node.inputs if (layer := uses.sole_producer(part, "conv2d"))]
    if len(layers) < len(node.inputs):
        return None
    first = layers[0]
    for layer in layers:
        alike = layer.attrs == first.attrs and layer.output.type == first.output.type
        if not alike or not all(value.is_constant for value in layer.inputs[1:]):
            return None
    sliced = _sliced_axis([layer.inputs[0] for layer in layers])
    if not sliced or sliced[1] != 3 or not (weights := _joined_filters([layer.inputs[1] for layer in layers])):
        return None
    bias = constant(np.concatenate([layer.inputs[2].array for layer in layers]))
    with merging(*layers, node):
        (grouped,) = clone(first, [sliced[0], weights, bias], groups=first.attrs["groups"] * len(layers))
        return b.convert(grouped, node.output.quant)
