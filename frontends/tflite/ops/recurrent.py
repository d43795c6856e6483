"""The recurrent layers. Their state lives in variable tensors, and so lasts from one run to the next.

Quantized ones run their gates in float, and round their state to its own codes after each step.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from offramp.errors import GraphError
from offramp.frontends.tflite import tensors
from offramp.frontends.tflite.activations import activate
from offramp.frontends.tflite.graph import Context
from offramp.frontends.tflite.table import converts
from offramp.ir import Value
from offramp.ir import builder as b
from offramp.ir.compose import indexing
from offramp.ir.compose.loops import plain, scan
from offramp.ir.refusals import Unsupported

_HYBRID = ("asymmetric_quantize_inputs",)
_NORM_EPSILON = 1e-8


class _Slots:
    """An operator's many inputs, by position."""

    def __init__(self, op: Context, operands: Sequence[Value | None]) -> None:
        self.op, self.operands = op, operands

    def optional(self, slot: int) -> Value | None:
        value = self.operands[slot] if slot < len(self.operands) else None
        if value is None or not value.size:
            return None
        tensor = self.op.operator.inputs[slot]
        quant = tensors.declared_quant(tensor) if tensor and value.dtype == "int32" else None
        if quant:
            return plain(b.bitcast(value, quant))
        return tensors.signed_weights(value) if slot and not self[0].quant else value

    def __getitem__(self, slot: int) -> Value:
        if (value := self.optional(slot)) is None:
            raise GraphError(f"it lacks input {slot}")
        return value

    def stacked(self, slots: Sequence[int]) -> Value:
        return b.concat([self[slot] for slot in slots], 0)

    def keep(self, slot: int, state: Value) -> None:
        tensor = self.op.operator.inputs[slot]
        if tensor is None or not tensor.is_variable:
            raise GraphError(f"its input {slot} holds its state, and must be a variable tensor")
        self.op.importer.variables[tensor] = tensors.store(b.reshape(state, self[slot].shape), tensor)


@dataclass(frozen=True)
class _Cell:
    """`step` takes the input's share of the gates, which is computed for all steps at once, and then the state.

    It returns the new state, of which the first item is also the output.
    """

    weights: Sequence[int]
    bias: Value | None
    state: Sequence[int]
    step: Callable[..., list[Value]]


def _run(
    slots: _Slots, cell: _Cell, x: Value, time_major: bool, reverse: bool = False, extra: Value | None = None
) -> Value:
    """A matrix `x` is a single step. `extra` is added to the gates."""
    shares = b.dense(x, slots.stacked(cell.weights), cell.bias)
    shares = shares if extra is None else shares + extra
    time_axis = 0 if time_major or x.rank == 2 else 1
    shares = b.expand_dims(shares, 0) if x.rank == 2 else b.move_axis(shares, time_axis, 0)
    initial = [b.reshape(slots[slot], (shares.shape[1], -1)) for slot in cell.state]

    def step(index: Value, state: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        updated = cell.step(b.gather(shares, index), *state)
        updated = [plain(b.convert(new, old.quant)) for new, old in zip(updated, initial, strict=True)]
        return updated, updated[:1]

    final, (outputs,) = scan(step, initial, shares.shape[0], reverse)
    for slot, value in zip(cell.state, final, strict=True):
        slots.keep(slot, value)
    return b.squeeze(outputs, 0) if x.rank == 2 else b.move_axis(outputs, 0, time_axis)


def _both_ways(
    slots: _Slots, cells: Sequence[_Cell], auxiliary: int, time_major: bool, merge: bool
) -> Value | list[Value]:
    """The auxiliary input is followed by its weights for each direction. Without those, it is the backward input."""
    other, outputs = slots.optional(auxiliary), []
    per_cell = 1 if len(cells[0].state) == 1 else 4
    for backward, cell in enumerate(cells):
        first = auxiliary + 1 + backward * per_cell
        weights = [slot for slot in range(first, first + per_cell) if slots.optional(slot)]
        extra = b.dense(other, slots.stacked(weights)) if other and weights else None
        x = other if other and backward and not weights else slots[0]
        outputs.append(_run(slots, cell, x, time_major, bool(backward), extra))
    return b.concat(outputs, -1) if merge else outputs


def _clipped(x: Value, bound: float) -> Value:
    return b.activate(x, "clip", -bound, bound) if bound > 0 else x


def _lstm_cell(
    slots: _Slots, first: int, state: int, norms: int | None, activation: int, cell_clip: float, proj_clip: float
) -> _Cell:
    """From `first` on come 4 input weights, 4 recurrent weights, 3 peepholes, 4 biases and a projection with its bias.

    Each group is in the order input, forget, cell, output. With no input gate, one minus the forget gate is used.
    """
    input_gate, forget_gate, cell_gate, output_gate = range(4)
    gates = range(0 if slots.optional(first) else 1, 4)
    peepholes = {gate: slots.optional(first + 8 + at) for at, gate in enumerate((input_gate, forget_gate, output_gate))}
    recurrent, projection = slots.stacked([first + 4 + gate for gate in gates]), slots.optional(first + 15)
    gains = {gate: slots[norms + gate] for gate in gates} if norms and slots.optional(norms + forget_gate) else {}

    def step(share: Value, hidden: Value, memory: Value) -> list[Value]:
        parts = indexing.split(share + b.dense(hidden, recurrent), [memory.shape[1]] * len(gates), 1)

        def total(gate: int, seen: Value) -> Value:
            x = parts[gates.index(gate)]
            if peephole := peepholes.get(gate):
                x = x + peephole * seen
            return b.normalize(x, 1, _NORM_EPSILON) * gains[gate] + slots[first + 11 + gate] if gains else x

        forget = b.activate(total(forget_gate, memory), "sigmoid")
        admit = b.activate(total(input_gate, memory), "sigmoid") if input_gate in gates else 1 - forget
        memory = _clipped(forget * memory + admit * activate(total(cell_gate, memory), activation), cell_clip)
        hidden = b.activate(total(output_gate, memory), "sigmoid") * activate(memory, activation)
        if projection:
            hidden = _clipped(b.dense(hidden, projection, slots.optional(first + 16)), proj_clip)
        return [hidden, memory]

    bias = None if gains else slots.stacked([first + 11 + gate for gate in gates])
    return _Cell([first + gate for gate in gates], bias, (state, state + 1), step)


@converts("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", ignores=_HYBRID)
def lstm(
    *operands: Value | None,
    fused_activation_function: int,
    cell_clip: float,
    proj_clip: float,
    time_major: bool,
    op: Context,
) -> Value:
    slots = _Slots(op, operands)
    return _run(
        slots, _lstm_cell(slots, 1, 18, 20, fused_activation_function, cell_clip, proj_clip), slots[0], time_major
    )


@converts("BIDIRECTIONAL_SEQUENCE_LSTM", ignores=_HYBRID)
def bidirectional_lstm(
    *operands: Value | None,
    fused_activation_function: int,
    cell_clip: float,
    proj_clip: float,
    merge_outputs: bool,
    time_major: bool,
    op: Context,
) -> Value | list[Value]:
    slots, settings = _Slots(op, operands), (fused_activation_function, cell_clip, proj_clip)
    cells = [_lstm_cell(slots, first, state, None, *settings) for first, state in ((1, 35), (18, 37))]
    return _both_ways(slots, cells, 39, time_major, merge_outputs)


def _rnn_cell(slots: _Slots, first: int, activation: int) -> _Cell:
    """From `first` on come the input weights, the recurrent weights, the bias and the state."""

    def step(share: Value, hidden: Value) -> list[Value]:
        return [activate(share + b.dense(hidden, slots[first + 1]), activation)]

    return _Cell([first], slots[first + 2], [first + 3], step)


@converts("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", ignores=_HYBRID)
def rnn(*operands: Value | None, fused_activation_function: int, time_major: bool, op: Context) -> Value:
    slots = _Slots(op, operands)
    return _run(slots, _rnn_cell(slots, 1, fused_activation_function), slots[0], time_major)


@converts("BIDIRECTIONAL_SEQUENCE_RNN", ignores=_HYBRID)
def bidirectional_rnn(
    *operands: Value | None, fused_activation_function: int, time_major: bool, merge_outputs: bool, op: Context
) -> Value | list[Value]:
    slots = _Slots(op, operands)
    if slots.optional(9) and not slots.optional(10) and not time_major:
        raise Unsupported("LiteRT's result for a separate backward input depends on the layout; make it time-major")
    cells = [_rnn_cell(slots, first, fused_activation_function) for first in (1, 5)]
    return _both_ways(slots, cells, 9, time_major, merge_outputs)


@converts("SVDF", ignores=_HYBRID)
def svdf(*operands: Value | None, rank: int, fused_activation_function: int, op: Context) -> Value:
    """Each filter keeps its last few responses, and weighs them over time. LiteRT's integer kernel never activates."""
    slots = _Slots(op, operands)
    x, over_time, bias, state = slots[0], slots[2], slots.optional(3), slots[4]
    newest = b.expand_dims(b.convert(b.dense(x, slots[1]), state.quant), 2)
    history = b.concat([b.slice_axis(b.reshape(state, (x.shape[0], *over_time.shape)), 2, 1, None), newest], 2)
    slots.keep(4, history)
    total = b.reduce("sum", b.reshape(history * over_time, (x.shape[0], -1, rank * over_time.shape[1])), 2)
    total = total if bias is None else total + bias
    return total if x.quant else activate(total, fused_activation_function)
