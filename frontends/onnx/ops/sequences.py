"""Sequences of tensors. They are taken apart at import, so positions in them must be constants."""

from offramp.frontends.onnx.registry import Subgraph, TensorSequence, converts, integer, integers
from offramp.ir import Value, constant
from offramp.ir import builder as b
from offramp.ir.compose import indexing

_FIXED = "constant position"

converts("SequenceEmpty")(lambda *, dtype=1: TensorSequence())
converts("SequenceConstruct")(lambda *items: TensorSequence(items))
converts("SequenceLength")(lambda items: constant(len(items), "int64"))
converts("SequenceAt", note=_FIXED)(lambda items, position: items[integer(position, "position")])


@converts("SequenceInsert", note=_FIXED)
def insert(items: TensorSequence, x: Value, position: Value | None = None) -> TensorSequence:
    at = len(items) if position is None else integer(position, "position")
    if abs(at) > len(items):
        raise ValueError(f"the position {at} is outside a sequence of {len(items)}")
    return TensorSequence((*items[:at], x, *items[at:]))


@converts("SequenceErase", note=_FIXED)
def erase(items: TensorSequence, position: Value | None = None) -> TensorSequence:
    kept = list(items)
    del kept[-1 if position is None else integer(position, "position")]
    return TensorSequence(kept)


@converts("SplitToSequence")
def split_to_sequence(x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> TensorSequence:
    if split is None and not keepdims:
        return TensorSequence(indexing.unstack(x, axis))
    if split is not None and split.rank:
        return TensorSequence(indexing.split(x, integers(split, "split"), axis))
    size = 1 if split is None else integer(split, "split")
    return TensorSequence(b.slice_axis(x, axis, start, start + size) for start in range(0, x.shape[axis], size))


@converts("ConcatFromSequence")
def concat_from_sequence(items: TensorSequence, *, axis: int, new_axis: int = 0) -> Value:
    return indexing.stack(items, axis) if new_axis else b.concat(items, axis)


@converts("SequenceMap")
def sequence_map(items: TensorSequence, *others: Value | TensorSequence, body: Subgraph) -> list[TensorSequence]:
    columns = [other if isinstance(other, TensorSequence) else [other] * len(items) for other in others]
    rows = [body(*arguments) for arguments in zip(items, *columns, strict=True)]
    return [TensorSequence(column) for column in zip(*rows, strict=True)]
