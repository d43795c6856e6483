"""Gives every tensor, and every call's scratch, its place in one arena, where an output may overlap its input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from offramp.ir import Value
from offramp.targets.cpu.cortex_m.calls import Call, Tensors
from offramp.targets.cpu.cortex_m.streams import aligned
from offramp.targets.memory import Buffer

Holder = Value | int  # a tensor, or the number of the call whose scratch it is

_ATTEMPTS = 24


@dataclass(frozen=True)
class Arena:
    buffers: Mapping[Holder, Buffer]
    offsets: Mapping[Holder, int]
    size: int
    peak: int  # the call that needs the most


def plan_arena(calls: Sequence[Call], tensors: Tensors) -> Arena:
    """Each buffer in turn takes the lowest place that is free for it.

    An output starts before the input that it overwrites, so a good order is from the last call back. Another is from
    the largest buffer down. After each attempt, the buffer that ended highest moves to the front.
    """
    last_uses = tensors.last_uses(calls)
    births = dict.fromkeys(tensors.inputs, -1) | {v: index for index, call in enumerate(calls) for v in call.outputs}
    buffers: dict[Holder, Buffer] = {v: Buffer(tensors.size(v), first, last_uses[v]) for v, first in births.items()}
    buffers |= {index: Buffer(call.scratch_bytes, index, index) for index, call in enumerate(calls)}
    leads: dict[tuple[Holder, Holder], int] = {
        (call.outputs[0], value): aligned(lead)
        for index, call in enumerate(calls)
        for value, lead in call.leads.items()
        if last_uses[value] == index
    }

    def reach(lower: Holder, upper: Holder) -> int:
        """How far above `lower` the other may start."""
        return min(buffers[lower].size, leads.get((lower, upper), buffers[lower].size))

    sized = [holder for holder, buffer in buffers.items() if buffer.size]
    rivals = {
        one: [
            (other, reach(one, other), reach(other, one))
            for other in sized
            if other != one and buffers[other].first <= buffers[one].last and buffers[one].first <= buffers[other].last
        ]
        for one in sized
    }

    def attempt(order: Sequence[Holder]) -> dict[Holder, int]:
        offsets: dict[Holder, int] = {}
        for one in order:
            offsets[one] = 0
            barred = [(offsets[o] - below, offsets[o] + above) for o, below, above in rivals[one] if o in offsets]
            for low, high in sorted(barred):
                offsets[one] = high if low < offsets[one] < high else offsets[one]
        return offsets

    best: tuple[int, dict[Holder, int]] = (sum(buffer.size for buffer in buffers.values()) + 1, {})
    for order in (
        sorted(sized, key=lambda one: (isinstance(one, int), -buffers[one].first)),
        sorted(sized, key=lambda one: (-buffers[one].size, -buffers[one].first)),
    ):
        for _ in range(_ATTEMPTS):
            offsets = attempt(order)
            ends = {one: offsets[one] + buffers[one].size for one in order}
            size = max(ends.values(), default=0)
            best = min(best, (size, offsets), key=lambda found: found[0])
            order.sort(key={one: end < size for one, end in ends.items()}.__getitem__)

    def need(index: int) -> int:
        before = [value for value, first in births.items() if first < index <= last_uses[value]]
        return tensors.total(before) + tensors.added_by(calls[index], [v for v in before if last_uses[v] == index])

    return Arena(buffers, dict.fromkeys(buffers, 0) | best[1], best[0], max(range(len(calls)), key=need))
