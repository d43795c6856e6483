"""Makes values: checks a node's types, records where it came from, and folds it if its operands are constant."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from offramp.errors import GraphError
from offramp.ir.evaluator import evaluate_node
from offramp.ir.graph import Node, Origin, Value, set_label
from offramp.ir.ops import OPS
from offramp.ir.types import Array, Quant, TensorType

MAX_TENSOR_BYTES = 2**31 - 1  # generated code may index a tensor with 32 bits
MAX_RANK = 16

_origins: ContextVar[tuple[Origin, ...]] = ContextVar("origins", default=())


@contextlib.contextmanager
def originating_from(*origins: Origin) -> Iterator[None]:
    """Nodes made inside remember these source nodes."""
    token = _origins.set(origins)
    try:
        yield
    finally:
        _origins.reset(token)


def _within_limits(type: TensorType) -> TensorType:
    if type.rank > MAX_RANK:
        raise GraphError(f"a tensor has {type.rank} axes; the limit is {MAX_RANK}")
    if type.nbytes > MAX_TENSOR_BYTES:
        raise GraphError(f"a tensor {type} needs {type.nbytes / 2**30:.1f} GiB; the limit is 2 GiB")
    return type


def parameter(type: TensorType, name: str | None = None) -> Value:
    value = Value(_within_limits(type))
    return value if name is None else set_label(value, name)


def constant(data: ArrayLike, dtype: str | None = None, quant: Quant | None = None) -> Value:
    """With `quant`, `data` holds the codes. Python floats become float32. The array must not be changed later."""
    if dtype is None and not isinstance(data, np.ndarray | np.generic) and np.asarray(data).dtype.kind == "f":
        dtype = "float32"
    array = np.asarray(data, quant.dtype if quant else dtype).view()
    array.flags.writeable = False
    return Value(TensorType(array.shape, "float32" if quant else array.dtype.name, quant), data=array)


def infer_types(op: str, inputs: Sequence[Value], attrs: Mapping[str, Any]) -> list[TensorType]:
    """The result types, before a float32 result is given its quantization."""
    if op not in OPS:
        raise GraphError(f"unknown operator {op!r}")
    try:
        inferred = OPS[op].infer(*(value.type for value in inputs), **attrs)
    except (GraphError, TypeError) as error:  # a TypeError is a missing or unknown operand or attribute
        raise GraphError(f"{op}: {error}") from None
    return [inferred] if isinstance(inferred, TensorType) else list(inferred)


def inherited_quant(op: str, inputs: Sequence[Value]) -> Quant | None:
    """How a result is stored by default: as its operands are if it only picks from them, and else as floats."""
    quants = {value.quant for value in inputs if value.dtype == "float32"}
    quant = quants.pop() if OPS[op].keeps_quant and len(quants) == 1 else None
    return quant if quant and quant.axis is None else None


def apply_all(
    op: str, inputs: Sequence[Value], attrs: Mapping[str, Any], quant: Quant | None = None
) -> tuple[Value, ...]:
    """The outputs of a new node. `quant` says how a single float32 result is stored."""
    attrs = {name: attr for name, attr in attrs.items() if attr is not None}
    types = infer_types(op, inputs, attrs)
    if quant:
        (type,) = types
        types = [type.with_quant(quant)]
    if op == "bitcast" and np.dtype(types[0].storage).itemsize != np.dtype(inputs[0].type.storage).itemsize:
        raise GraphError(f"bitcast: {inputs[0].type.storage} and {types[0].storage} differ in width")
    node = Node(op, inputs, attrs, [_within_limits(type) for type in types], _origins.get())
    if OPS[op].kind == "control":
        return node.outputs
    if node.output.size == 0:
        return (constant(np.empty(node.output.shape, node.output.type.storage), quant=quant),)
    operands = [value.data for value in inputs if value.data is not None]
    return (_fold(node, operands),) if len(operands) == len(inputs) else node.outputs


def apply(op: str, *inputs: Value, **attrs: Any) -> Value:
    """The result of a one-output operator, stored in the default way."""
    return apply_all(op, inputs, attrs, inherited_quant(op, inputs) if op in OPS else None)[0]


def _fold(node: Node, operands: list[Array]) -> Value:
    source = node.inputs[0].quant
    moves = node.op in ("reshape", "transpose", "slice") and not node.output.quant
    if moves and source and (moved := _move_per_axis_codes(node, operands[0], source)):
        return moved
    return constant(evaluate_node(node, operands)[0], quant=node.output.quant)


def _move_per_axis_codes(node: Node, codes: Array, quant: Quant) -> Value | None:
    """Keeps weights quantized through a change of layout, if their scales still run along one axis afterwards."""
    move = OPS[node.op].evaluate
    assert move is not None
    if quant.block:
        if node.op != "transpose":
            return None
        scales, points = (move(part, **node.attrs) for part in quant.grid(codes.shape))
        turned = Quant.in_blocks(quant.dtype, scales, points, node.attrs["axes"].index(quant.axis), quant.block)
        return constant(move(codes, **node.attrs), quant=turned)
    along = np.arange(len(quant.scales), dtype=np.int32).reshape(quant.spread(codes.ndim)[0].shape)
    channels = move(np.broadcast_to(along, codes.shape), **node.attrs)
    for axis in range(channels.ndim):
        line = channels[tuple(slice(None) if other == axis else slice(1) for other in range(channels.ndim))]
        if (channels == line).all():
            scales, points = np.take(quant.scales, line), np.take(quant.zero_points, line)
            return constant(move(codes, **node.attrs), quant=Quant.of(quant.dtype, scales, points, axis))
    return None
