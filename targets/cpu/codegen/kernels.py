"""The kernels that are not tuned: fused groups of tensor expressions, sorting and copying."""

import math

import numpy as np

from offramp.ir import Node, TensorType, Value
from offramp.ir.loops.autoschedule import stages_of
from offramp.ir.loops.fusion import Group
from offramp.ir.te.affine import ravel
from offramp.ir.te.expr import Expr
from offramp.ir.te.nodes import express
from offramp.ir.te.storage import constant_tensor
from offramp.ir.te.tensor import Buffer, Tensor, buffers_behind, indices_of, reshaped, stored
from offramp.ir.types import FLOATS
from offramp.targets.c.scalars import c_type
from offramp.targets.cpu.codegen.emitter import emit_kernel, routine
from offramp.targets.cpu.kernel import Kernel, Weights, aligned

_SHORT_LINE = 64  # keys, which are sorted sooner by insertion than by their bytes


def group_kernel(group: Group, in_place: bool = False) -> Kernel:
    """A scatter that works `in_place` finds its first operand already in its output."""
    root = group.nodes[-1]
    if root.op == "argsort":
        return _argsort_kernel(root)
    tensors: dict[Value, Tensor] = {}
    inputs: dict[Value, Buffer] = {}
    for node in group.nodes:
        for value in node.inputs:
            if value not in tensors and value.data is not None:
                # Kernels share code only if their sources are equal, so a float is written into the source only
                # where the C compiler gains by seeing it.
                inline = value.dtype not in FLOATS or node.op in ("pow", "minimum", "maximum")
                tensors[value] = constant_tensor(value.data, inline)
            elif value not in tensors:
                tensors[value] = inputs[value] = Buffer(value.shape, value.type.storage)
        tensors[node.output] = express(node, [tensors[value] for value in node.inputs])
    shape = (group.anchor or root).output.shape
    result = _without_copy(stored(shape, reshaped(tensors[root.output], shape).at))
    if in_place:
        del result.assignments[0], inputs[root.inputs[0]]

    places: dict[Buffer | Expr, str] = {
        b: f"frame->tensors[{slot}]" for slot, b in enumerate([*inputs.values(), result])
    }
    buffers, weights, scratch = buffers_behind([result]), Weights(), 0
    for buffer in buffers:
        if buffer.data is not None:
            places[buffer] = f"(const void *)(frame->weights + {weights.add(buffer.data.tobytes())})"
        elif buffer not in places:
            places[buffer] = f"(void *)(frame->scratch + {scratch})"
            scratch += aligned(math.prod(buffer.shape) * np.dtype(buffer.dtype).itemsize)
    source = emit_kernel(
        [stage for buffer in buffers for stage in stages_of(buffer)], places, root.attrs.get("failure")
    )
    return Kernel(tuple(group.nodes), tuple(inputs), root.outputs, source, weights.pack(), scratch)


def _without_copy(result: Buffer) -> Buffer:
    """If `result` only copies another computed buffer, that buffer, so that it is computed in place."""
    value = result.assignments[0].value
    copies = value.op == "load" and value.args[0] is ravel(indices_of(result.axes), result.shape)
    original: Buffer = value.value
    return original if copies and original.assignments and original.size == result.size else result


def _argsort_kernel(node: Node) -> Kernel:
    (x,), axis = node.inputs, node.attrs["axis"]
    length, stride = x.shape[axis], math.prod(x.shape[axis + 1 :])
    is_short = length <= _SHORT_LINE
    source = (
        f"typedef {c_type(x.type.storage)} KERNEL(key);\n"
        f"enum {{ KERNEL(lines) = {x.size // length}, KERNEL(length) = {length}, KERNEL(stride) = {stride}, "
        f"KERNEL(is_short) = {int(is_short)}, KERNEL(descending) = {int(node.attrs['descending'])} }};\n"
        '#include "argsort.inc"\n'
    )
    return Kernel(
        (node,), node.inputs, node.outputs, source, workspace_bytes=aligned(16 * length + 1024 * (not is_short))
    )


def replaces_rows(node: Node) -> bool:
    """Whether `rows_kernel` can compute the node: a scatter that moves stored rows unchanged."""
    if node.op != "scatter" or node.attrs["reduction"] != "replace":
        return False
    state, indices, rows = node.inputs
    alike = state.type == node.output.type and rows.type == state.type.with_shape(rows.shape)
    return alike and indices.dtype in ("int32", "int64") and rows.size > 0


def rows_kernel(node: Node) -> Kernel:
    """Its second output is the `ofr_journal`."""
    state, indices, rows = node.inputs
    journal = Value(TensorType((2 + indices.size + -(-rows.type.nbytes // 4),), "uint32"))
    sizes = state.shape[0], indices.size, rows.type.nbytes // indices.size, indices.type.nbytes // indices.size
    body = f"    ofr_write_rows(context, tensors, {', '.join(map(str, sizes))});"
    source = f'#include "rows_in_place.h"\n\nOFR_DEFINE_ROUTINE(KERNEL(run)) {{\n{body}\n}}\n'
    return Kernel((node,), node.inputs, (node.output, journal), source)


def copy_kernel(source: Value, copy: Value) -> Kernel:
    body = routine([f"ofr_copy(frame->tensors[1], frame->tensors[0], {copy.type.nbytes});"])
    return Kernel((), (source,), (copy,), f'#include "sequence.h"\n\n{body}')
