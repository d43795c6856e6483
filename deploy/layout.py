"""Where each tensor of a program lives while it runs, and the order that this forces on its routines."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import itemgetter
from typing import Literal

from offramp.ir import Value
from offramp.targets.cpu.kernel import aligned
from offramp.targets.memory import Buffer, plan
from offramp.targets.program import Entry, Program, State


@dataclass(frozen=True)
class Placed:
    """A tensor in the arena, alive from the routine that writes it to the last one that reads it."""

    value: Value
    offset: int
    first: int
    last: int


# With a port's number, or else an offset.
Place = tuple[Literal["port", "arena", "state", "next_state", "state_in_place"], int]


@dataclass(frozen=True)
class EntryLayout:
    places: dict[Value, Place]
    arena: tuple[Placed, ...]
    arena_bytes: int
    predecessors: tuple[frozenset[int], ...]  # for each routine, those that must finish before it starts


@dataclass(frozen=True)
class Layout:
    """One entry runs at a time, so they all use the same memory."""

    entries: tuple[EntryLayout, ...]
    state_offsets: tuple[int, ...]
    state_bytes: int
    arena_bytes: int
    scratch_bytes: int
    workspace_bytes: int


def lay_out(program: Program) -> Layout:
    *state_offsets, state_bytes = accumulate((aligned(state.nbytes) for state in program.states), initial=0)
    entries = tuple(_lay_out_entry(entry, program.states, state_offsets) for entry in program.entries)
    routines = [routine for entry in program.entries for routine in entry.routines]
    return Layout(
        entries,
        tuple(state_offsets),
        state_bytes,
        max(entry.arena_bytes for entry in entries),
        max((routine.scratch_bytes for routine in routines), default=0),
        max((routine.workspace_bytes for routine in routines), default=0),
    )


def _lay_out_entry(entry: Entry, states: Sequence[State], state_offsets: Sequence[int]) -> EntryLayout:
    module, routines = entry.module, entry.routines
    params, inputs, outputs = module.main.params, len(module.input_names), len(module.output_names)
    places: dict[Value, Place] = {}
    for number, value in enumerate([*params[:inputs], *entry.results[:outputs]]):
        places[value] = "port", number
    for slot, offset in enumerate(state_offsets):
        current, following = params[inputs + slot], entry.results[outputs + slot]
        if states[slot].in_place:
            places[current] = places[following] = "state_in_place", offset
        else:
            places[current], places[following] = ("state", offset), ("next_state", offset)
    journals = {journal for slot, journal in entry.journals.items() if states[slot].in_place}

    users = {value: [index] for index, routine in enumerate(routines) for value in routine.outputs}  # the writer first
    for index, routine in enumerate(routines):
        for value in routine.inputs:
            if value in users:
                users[value].append(index)
    inside = [value for value in users if value not in places]
    # Any later routine may fail, so a journal lasts to the end of the run. A held input's conversion lasts beyond it.
    lives = {value: (users[value][0], len(routines) - 1 if value in journals else users[value][-1]) for value in inside}
    lives |= {value: (0, len(routines) - 1) for index in entry.conversions for value in routines[index].outputs}
    buffers = [Buffer(value.type.nbytes, *lives[value]) for value in inside]
    planned = plan(buffers)
    arena = tuple(
        Placed(value, offset, users[value][0], buffer.last)
        for value, offset, buffer in zip(inside, planned.offsets, buffers, strict=True)
    )
    places |= {placed.value: ("arena", placed.offset) for placed in arena}

    predecessors = [{users[value][0] for value in routine.inputs if value in users} for routine in routines]
    last_writers = _LastWriters()
    for placed in arena:
        for overwritten in last_writers.record_write(placed):
            predecessors[placed.first].update(users[overwritten])
    return EntryLayout(places, arena, planned.size, tuple(map(frozenset, predecessors)))


class _LastWriters:
    """Which tensor was the last to be written to each stretch of the arena."""

    def __init__(self) -> None:
        self._stretches: list[tuple[int, int, Value]] = []

    def record_write(self, placed: Placed) -> set[Value]:
        """Returns the tensors that it overwrites."""
        start, end = placed.offset, placed.offset + placed.value.type.nbytes
        if start == end:
            return set()
        low = bisect_right(self._stretches, start, key=itemgetter(1))
        high = bisect_left(self._stretches, end, key=itemgetter(0))
        covered = self._stretches[low:high]
        before = [(left, start, value) for left, _, value in covered[:1] if left < start]
        after = [(end, right, value) for _, right, value in covered[-1:] if right > end]
        self._stretches[low:high] = [*before, (start, end, placed.value), *after]
        return {value for _, _, value in covered}
