"""Turns a decoder that takes its past keys and values into one that keeps them, in a cache of a fixed size.

The model is imported as if its past filled the whole cache. Each run then writes its new rows after the valid ones, and
each attention over them becomes a `cached_attention`. Its mask is taken to be causal, which `decoder.py` then checks.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from offramp.errors import OfframpError
from offramp.ir import Function, Module, Node, TensorType, Value, apply, originating_from, parameter, set_label
from offramp.ir import builder as b
from offramp.ir.compose.arithmetic import full, iota
from offramp.ir.ops import OPS
from offramp.ir.passes.matching import scalar_of
from offramp.ir.rewrite import clone, replay
from offramp.ir.types import FLOATS

HELD = "tokens held"  # an input that a model gets if its past was imported with a live length
MASK, POSITIONS = "attention_mask", ("position_ids", "cache_position")
_MOVING = ("reshape", "transpose", "broadcast", "slice", "cast")
_MASKING = ("softmax", "add", "sub", "where", "minimum", "maximum")
_PADDING = ("where", "gather")  # how the importer joins and masks tensors of a live length


@dataclass(frozen=True)
class _Attention:
    """`softmax(scale * queries @ keys) @ values`, where the last two are some of the model's ports, rearranged."""

    queries: Value
    keys: Value
    values: Value
    scale: float


def _behind(value: Value, ends: Mapping[Value, object], ops: Sequence[str] = ()) -> tuple[Value, float]:
    """Walks back through movement, `ops` and constant factors. Returns where it stopped, and their product."""
    factor = 1.0
    while value not in ends and (node := value.producer(*_MOVING, *ops, "mul", "div")):
        if node.op in ("mul", "div"):
            live, other = sorted(node.inputs, key=lambda x: x.is_constant)
            if not (number := scalar_of(other)) or (node.op == "div" and live is not node.inputs[0]):
                break
            factor *= number if node.op == "mul" else 1 / number
        floats = [x for x in node.inputs if x.dtype in FLOATS and not x.is_constant]
        if not floats:
            break
        value = max(floats, key=_follows_product)
    return value, factor


def _follows_product(value: Value, depth: int = 12) -> bool:
    """Tells scores from their mask, which no product of matrices computes."""
    node = value.node
    if not node or not depth or value.dtype == "bool":
        return False
    return node.op == "matmul" or any(_follows_product(x, depth - 1) for x in node.inputs if x.size >= value.size)


def _find_attention(blend: Node, sources: Mapping[Value, object]) -> _Attention | None:
    if blend.op != "matmul":
        return None
    values, gain = _behind(blend.inputs[1], sources, _PADDING)
    scores, scale = _behind(blend.inputs[0], {}, _MASKING)
    if values not in sources or gain != 1 or not (score := scores.producer("matmul")):
        return None
    keys, key_scale = _behind(score.inputs[1], sources, _PADDING)
    if keys not in sources or keys.rank != 4 or keys.shape[:3] != values.shape[:3] or scale * key_scale <= 0:
        return None
    return _Attention(score.inputs[0], keys, values, scale * key_scale)


def _appended(name: str, present: Value) -> tuple[Value, Value]:
    """The past with a run's new rows in it, before any cast or masking, and those rows."""
    whole = present
    while node := present.producer("cast", "reshape", *_PADDING):
        present = next(x for x in node.inputs if x.dtype in FLOATS)
        whole = present if present.rank == 4 else whole
    if not (node := present.producer("concat", "scatter")):
        raise OfframpError(f"the output {name!r} is not the past with new rows after it, so context cannot keep it")
    return whole, node.inputs[-1]


def with_cache(module: Module, tokens: str, pairs: Mapping[str, str], fuse: bool) -> Module:
    """`pairs` gives each present's past. Without `fuse`, attention stays as the model has it, and reads every row.

    The state is the number of tokens held, and then each cache as [heads * rows, depth].
    """
    inputs, outputs = module.inputs, dict(zip(module.output_names, module.outputs, strict=True))
    width, rows = inputs[tokens].shape[1], inputs[next(iter(pairs.values()))].shape[2]
    count = parameter(TensorType((1,), "int32"))
    full_message = f"the cache of {rows} tokens is full; call reset(), or compile with a larger --context"
    positions = b.require(count, count <= rows - width, full_message) + iota(width, "int32")
    new = {
        inputs[name]: _bookkeeping(name, inputs[name], positions, rows)
        for name in (MASK, HELD, *POSITIONS)
        if name in inputs
    }
    caches: dict[Value, tuple[Value, Value]] = {}  # for each present: its cache, and its new rows
    for name, past in pairs.items():
        _, heads, _, depth = inputs[past].shape
        cache = set_label(parameter(TensorType((heads * rows, depth))), past)
        present, added = _appended(name, outputs[name])
        caches[present] = cache, added
        new[inputs[past]] = b.cast(b.reshape(cache, inputs[past].shape), inputs[past].dtype)
    given = {name: value for name, value in ({tokens: inputs[tokens]} | inputs).items() if value not in new}
    sources: dict[Value, object] = {**caches, **dict.fromkeys(given.values(), True)}
    updated: dict[Value, Value] = {}

    def rows_of(source: Value) -> Value:
        """[heads, rows, depth], after this run's update."""
        if source not in caches:
            return b.reshape(b.cast(source, "float32"), source.shape[1:])
        if source not in updated:
            cache, added = caches[source]
            places = b.expand_dims(iota(source.shape[1], "int32") * rows, 1) + positions
            added = b.reshape(b.cast(new.get(added, added), "float32"), (places.size, -1))
            updated[source] = b.scatter(cache, b.reshape(places, (-1,)), added)
        return b.reshape(updated[source], (source.shape[1], rows, -1))

    def rule(node: Node, operands: tuple[Value, ...]) -> Sequence[Value]:
        found = _find_attention(node, sources) if fuse else None
        if found and found.queries.shape[-2] == width:
            keys = rows_of(found.keys)
            queries = b.reshape(new.get(found.queries, found.queries), (-1, width, keys.shape[2]))
            visible = positions + 1 if found.keys in caches else b.maximum(positions, keys.shape[1])
            tensors = b.transpose(queries, (1, 0, 2)), keys, rows_of(found.values), visible
            blended = apply("cached_attention", *tensors, scale=found.scale)
            results: Sequence[Value] = [b.reshape(b.transpose(blended, (1, 0, 2)), node.output.shape)]
        else:
            results = clone(node, operands)
        new.update(zip(node.outputs, results, strict=True))
        return results

    replay(module.main.nodes, new, rule)
    for present in caches:
        rows_of(present)
    names = [name for name in module.output_names[: module.visible_outputs] if name not in pairs]
    kept = {name: new.get(outputs[name], outputs[name]) for name in names}
    if odd := [name for name, value in kept.items() if value.shape[:2] != (1, width)]:
        raise OfframpError(f"the output {odd[0]!r} has no row for each token; leave it out with --outputs")
    kept = {name: set_label(_last_token(value), name) for name, value in kept.items()}
    state = [count, *(cache for cache, _ in caches.values())]
    results = [*kept.values(), b.slice_axis(positions, 0, -1, None) + 1, *(updated[x] for x in caches)]
    return replace(
        module,
        main=Function(module.main.name, [*given.values(), *state], results),
        input_names=tuple(given),
        output_names=tuple(kept),
        state=tuple(np.zeros(value.shape, value.dtype) for value in state),
        lengths={},
        context=rows,
    )


def _bookkeeping(name: str, port: Value, positions: Value, rows: int) -> Value:
    """A mask covers the cache with the new rows in it, or else the cache and then the new rows."""
    if name == HELD:
        return b.slice_axis(positions, 0, 0, 1)
    if name != MASK:
        return b.reshape(b.cast(positions, port.dtype), port.shape)
    last = b.slice_axis(positions, 0, -1, None)
    seen = iota(rows, "int32") <= last
    if port.size > rows:
        seen = b.concat([iota(rows, "int32") <= last - positions.size, full(positions.shape, True, "bool")], 0)
    return b.reshape(b.cast(seen, port.dtype), port.shape)


def _last_token(value: Value) -> Value:
    """The last layer scores the whole vocabulary, so the other tokens are dropped before it."""
    node = value.node
    if node and (node.op == "dense" or OPS[node.op].kind == "elementwise"):
        x, *others = node.inputs
        if x.shape[:2] == value.shape[:2] and all(c.is_constant and (c.rank < 2 or node.op == "dense") for c in others):
            with originating_from(*node.origins):
                return clone(node, [_last_token(x), *others])[0]
    return b.slice_axis(value, 1, -1, None)
