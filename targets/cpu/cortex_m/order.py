"""Orders calls for the lowest peak of RAM.

What is alive depends only on which calls are done, and not on their order. So a search over those sets is exact, as
long as it need not drop any of them.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from offramp.ir import Value
from offramp.targets.cpu.cortex_m.calls import Call, Tensors

_KEPT_SETS = 8192  # in all, shared among their sizes, which bounds the time


class _Start(NamedTuple):
    """The first calls of an order."""

    peak: int
    alive: int  # bytes, after them
    order: tuple[int, ...]
    ready: frozenset[int]


def lowest_peak_order(calls: Sequence[Call], tensors: Tensors) -> list[Call]:
    """Of equally good orders, it is the nearest to the given one."""
    writers = {value: index for index, call in enumerate(calls) for value in call.outputs}
    needs = [_as_bits({writers[value] for value in call.inputs if value in writers}) for call in calls]
    readers: dict[Value, set[int]] = defaultdict(set)
    for index, call in enumerate(calls):
        for value in call.inputs:
            readers[value].add(index)
    read_by = defaultdict(int, {value: _as_bits(indices) for value, indices in readers.items()})

    alive = tensors.total(value for value in tensors.inputs if read_by[value] or value in tensors.lasting)
    starts = {0: _Start(0, alive, (), frozenset(index for index, needed in enumerate(needs) if not needed))}
    for _ in calls:
        longer: dict[int, _Start] = {}
        for before, start in starts.items():
            for index in start.ready:
                call, done = calls[index], before | 1 << index
                dying = {
                    v for v in (*call.inputs, *call.outputs) if not read_by[v] & ~done and v not in tensors.lasting
                }
                freed = {reader for value in call.outputs for reader in readers[value] if not needs[reader] & ~done}
                option = _Start(
                    max(start.peak, start.alive + tensors.added_by(call, dying)),
                    start.alive + tensors.total(call.outputs) - tensors.total(dying),
                    (*start.order, index),
                    start.ready - {index} | freed,
                )
                longer[done] = min(longer.get(done, option), option)
        starts = dict(sorted(longer.items(), key=lambda item: item[1])[: 1 + _KEPT_SETS // len(calls)])
    (best,) = starts.values()
    return [calls[index] for index in best.order]


def _as_bits(indices: set[int]) -> int:
    return sum(1 << index for index in indices)
