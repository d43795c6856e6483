"""Merges chains of reshapes, transposes and slices.

After: a chain of reshapes and transposes has at most one transpose wherever one is enough, and none that moves only
axes of extent 1 or only shuffles the inputs of a dense layer. No slice reads a slice, or one part of a concat, and a
gather of evenly spaced constant positions is a slice.
"""

import numpy as np

from offramp.ir import builder as b
from offramp.ir.graph import Function, Node, Value
from offramp.ir.make import constant
from offramp.ir.passes.matching import moving_producer
from offramp.ir.passes.patterns import Uses, apply_patterns, merging
from offramp.ir.passes.views import REARRANGING, permuted, trace
from offramp.ir.rewrite import clone


def merge_rearrangements(function: Function) -> Function:
    return apply_patterns(
        function, _merge_chain, _shuffle_dense_weights, _merge_slices, _slice_one_part, _gather_as_slice
    )


def _merge_chain(node: Node, uses: Uses) -> Value | None:
    if node.op not in REARRANGING:
        return None
    source, view, chain = trace(node.output)
    split, order = view.spelling(source.shape)
    transposes = int(not view.in_order)
    reshapes = (split != source.shape) + (permuted(split, order) != view.shape)
    if (transposes, transposes + reshapes) >= (sum(link.op == "transpose" for link in chain), len(chain)):
        return None
    with merging(*chain):
        return view.build(source)


def _shuffle_dense_weights(node: Node, uses: Uses) -> Value | None:
    if node.op != "dense" or not node.inputs[0].size:
        return None
    x, weights, bias = node.inputs
    source, view, chain = trace(x)
    if view.in_order or weights.data is None or (weights.quant and (weights.quant.axis == 1 or weights.quant.block)):
        return None
    depth = x.shape[-1]
    rows = view.reshaped((x.size // depth, depth))
    if rows is None or rows.axes[0] not in ((), ((x.size // depth, depth),)):
        return None
    counts, strides = zip(*rows.axes[1], strict=True)
    columns = np.arange(depth).reshape(counts).transpose(np.argsort(strides)[::-1]).ravel()
    with merging(*chain):
        flat = b.reshape(source, x.shape)
    return clone(node, [flat, constant(weights.data.take(columns, 1), quant=weights.quant), bias])[0]


def _merge_slices(node: Node, uses: Uses) -> Value | None:
    if node.op != "slice" or not (first := moving_producer(node.inputs[0], "slice")):
        return None
    starts = np.multiply(node.attrs["starts"], first.attrs["steps"]) + first.attrs["starts"]
    steps = np.where(np.greater(node.output.shape, 1), np.multiply(node.attrs["steps"], first.attrs["steps"]), 1)
    with merging(first, node):
        return clone(node, first.inputs, starts=tuple(starts.tolist()), steps=tuple(steps.tolist()))[0]


def _slice_one_part(node: Node, uses: Uses) -> Value | None:
    if node.op != "slice" or not (concat := moving_producer(node.inputs[0], "concat")):
        return None
    axis, starts = concat.attrs["axis"], list(node.attrs["starts"])
    span = (node.output.shape[axis] - 1) * node.attrs["steps"][axis]
    for part in concat.inputs:
        if starts[axis] < part.shape[axis]:
            inside = 0 <= starts[axis] + span < part.shape[axis]
            return clone(node, [part], starts=tuple(starts))[0] if inside else None
        starts[axis] -= part.shape[axis]
    return None


def _gather_as_slice(node: Node, uses: Uses) -> Value | None:
    if node.op != "gather" or not node.inputs[1].is_constant or node.inputs[0].quant != node.output.quant:
        return None
    (x, indices), axis = node.inputs, node.attrs["axis"]
    positions, extent = indices.array.astype(np.int64).ravel(), x.shape[axis]
    if positions.min() < -extent or positions.max() >= extent:
        return None
    positions %= extent
    steps = np.diff(positions)
    step = int(steps[0]) if steps.size else 1
    if not step or (steps != step).any():
        return None
    stop = int(positions[-1]) + step
    return b.reshape(b.slice_axis(x, axis, int(positions[0]), stop if stop >= 0 else None, step), node.output.shape)
