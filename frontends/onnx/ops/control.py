"""If, Loop and Scan."""

from collections.abc import Iterable, Sequence
from typing import Any

from offramp.errors import GraphError, UnsupportedError
from offramp.frontends.bounded import operators
from offramp.frontends.onnx.registry import Item, NodeInfo, Subgraph, converts, integer
from offramp.ir import Value, constant, control
from offramp.ir import builder as b
from offramp.ir.compose import indexing
from offramp.ir.compose.loops import plain, scan
from offramp.ir.refusals import CUT_HINT, DATA_DEPENDENT_SHAPE, Unsupported

MAX_UNROLLED_STEPS = 1024


def _tensors(items: Sequence[Item]) -> list[Value]:
    values = [item for item in items if isinstance(item, Value)]
    if len(values) != len(items):
        raise Unsupported(f"the length of a sequence depends on the data; {CUT_HINT}")
    return values


def _same_shapes(found: Sequence[Value], wanted: Sequence[Value], what: str) -> list[Value]:
    for new, old in zip(found, wanted, strict=True):
        if new.shape != old.shape:
            raise Unsupported(f"{what} {list(old.shape)} and {list(new.shape)}, so {DATA_DEPENDENT_SHAPE}")
    return list(found)


@converts("If", note="with a live condition, both branches give the same shapes, or one is bounded")
def branch(flag: Value, *, node: NodeInfo, then_branch: Subgraph, else_branch: Subgraph) -> Sequence[Item]:
    if flag.is_constant:
        return then_branch() if flag.array.item() else else_branch()
    return operators.cond(node.bounds, flag, lambda: _tensors(then_branch()), lambda: _tensors(else_branch()))


@converts("Loop", note="stacked outputs need a constant trip count and no early exit")
def loop(limit: Value | None = None, going: Value | None = None, *initial: Item, body: Subgraph) -> Sequence[Item]:
    """A native loop where one body serves every step. Otherwise a copy per step, if they can be counted now."""
    try:
        return _native_loop(limit, going, [plain(value) for value in _tensors(initial)], body)
    except (Unsupported, UnsupportedError):
        if (results := _unrolled(limit, going, initial, body)) is None:
            raise
        return results


def _native_loop(limit: Value | None, going: Value | None, initial: list[Value], body: Subgraph) -> list[Value]:
    stacks_outputs = stops_early = False

    def step(index: Value, state: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        """The state starts with the condition, which is true whenever the body runs."""
        nonlocal stacks_outputs, stops_early
        again, *results = _tensors(body(index, constant(True), *state[1:]))
        again = constant(True) if going is None else b.reshape(again, ())
        stacks_outputs, stops_early = len(results) > len(initial), not _always(again)
        carried = _same_shapes(results[: len(initial)], initial, "a value that it carries has the shapes")
        return [again, *carried], results[len(initial) :]

    def unfinished(index: Value, again: Value, *_: Value) -> Value:
        return again if limit is None else again & (index < b.reshape(limit, ()))

    start = [constant(True) if going is None else b.reshape(going, ()), *initial]
    _, _, *final = control.while_loop(
        unfinished, lambda index, *state: [index + 1, *step(index, state)[0]], [constant(0, "int64"), *start]
    )
    if limit is None and not stops_early:
        raise GraphError("it has no trip count and no condition that can end it")
    if not stacks_outputs:
        return final
    if limit is None or not limit.is_constant or stops_early or not _always(start[0]):
        raise Unsupported(f"it stacks the outputs of a number of steps that is not fixed, so {DATA_DEPENDENT_SHAPE}")
    (_, *final), stacks = scan(step, start, max(integer(limit, "trip count"), 0))
    return [*final, *stacks]


def _always(flag: Value) -> bool:
    return flag.is_constant and bool(flag.array.all())


def _unrolled(limit: Value | None, going: Value | None, initial: Sequence[Item], body: Subgraph) -> list[Item] | None:
    """None if the number of steps is not known now, or is too large."""
    if limit is not None and not limit.is_constant:
        return None
    count = MAX_UNROLLED_STEPS + 1 if limit is None else integer(limit, "trip count")
    state, rows, again = list(initial), [], constant(True) if going is None else going
    for index in range(count):
        if not again.is_constant or index == MAX_UNROLLED_STEPS:
            return None
        if not _always(again):
            break
        flag, *results = body(constant(index, "int64"), constant(True), *state)
        state, again = results[: len(initial)], again if going is None else _tensors([flag])[0]
        rows.append(_tensors(results[len(initial) :]))
    return [*state, *(indexing.stack(column, 0) for column in zip(*rows, strict=True))] if rows else None


@converts("Scan")
def scan_node(*operands: Value, node: NodeInfo, directions: Sequence[int] = (), **attributes: Any) -> list[Value]:
    """Opset 8 has a batch axis in front of everything, and a first input for the length of each item."""
    if node.opset >= 9:
        return _scan(operands, **attributes)
    if operands[0] is not None:
        raise Unsupported("sequence_lens is not supported; export the model with opset 9 or later")
    items = zip(*(indexing.unstack(operand, 0) for operand in operands[1:]), strict=True)
    results = [_scan(item, scan_input_directions=directions, **attributes) for item in items]
    return [indexing.stack(column, 0) for column in zip(*results, strict=True)]


def _scan(
    operands: Sequence[Value],
    *,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    def each(values: Sequence[Value], *settings: Sequence[int]) -> Iterable[tuple[Any, ...]]:
        return zip(values, *(setting or [0] * len(values) for setting in settings), strict=True)

    def directed(x: Value, backwards: int) -> Value:
        return b.slice_axis(x, 0, None, None, -1 if backwards else 1)

    initial, scanned = operands[:-num_scan_inputs], operands[-num_scan_inputs:]
    sequences = [
        directed(b.move_axis(x, axis, 0), back)
        for x, axis, back in each(scanned, scan_input_axes, scan_input_directions)
    ]
    if len({x.shape[0] for x in sequences}) != 1:
        raise ValueError("its scanned inputs differ in length")

    def step(index: Value, state: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        results = _tensors(body(*state, *(b.gather(x, index) for x in sequences)))
        return results[: len(state)], results[len(state) :]

    final, stacks = scan(step, initial, sequences[0].shape[0])
    outputs = each(stacks, scan_output_axes, scan_output_directions)
    return [*final, *(b.move_axis(directed(y, back), 0, axis) for y, axis, back in outputs)]
