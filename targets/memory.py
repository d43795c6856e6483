"""Places buffers in one arena, so that those that are never alive together share memory."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter

from offramp.targets.cpu.kernel import aligned


@dataclass(frozen=True)
class Buffer:
    """Alive from step `first` to step `last`, both included. Steps count from zero."""

    size: int
    first: int
    last: int


@dataclass(frozen=True)
class Plan:
    offsets: tuple[int, ...]  # in the buffers' order, each on a 64-byte boundary
    size: int


Extent = tuple[int, int]


def plan(buffers: Sequence[Buffer]) -> Plan:
    """Largest first, each at the lowest offset that is free for all of its life."""
    taken = _Occupancy(max((buffer.last for buffer in buffers), default=0) + 1)
    offsets, total = [0] * len(buffers), 0
    for index, buffer in sorted(enumerate(buffers), key=lambda item: (-item[1].size, item[1].first)):
        size, offset = aligned(buffer.size), 0
        if size == 0:
            continue
        for start, end in sorted(taken.during(buffer)):
            if start - offset >= size:
                break
            offset = max(offset, end)
        taken.add(buffer, (offset, offset + size))
        offsets[index], total = offset, max(total, offset + size)
    return Plan(tuple(offsets), total)


class _Occupancy:
    """A segment tree over the steps. Its nodes merge touching extents, so thousands of live buffers stay cheap."""

    def __init__(self, steps: int) -> None:
        self._leaves = 1 << steps.bit_length()
        self._throughout: dict[int, list[Extent]] = defaultdict(list)  # taken during all of a node's steps
        self._sometime: dict[int, list[Extent]] = defaultdict(list)  # taken by buffers that start in them

    def _cover(self, buffer: Buffer) -> Iterator[int]:
        low, high = buffer.first + self._leaves, buffer.last + 1 + self._leaves
        while low < high:
            if low & 1:
                yield low
            if high & 1:
                yield high - 1
            low, high = (low + 1) // 2, high // 2

    def _path(self, step: int) -> list[int]:
        leaf = step + self._leaves
        return [leaf >> level for level in range(leaf.bit_length())]

    def during(self, buffer: Buffer) -> Iterator[Extent]:
        """What is alive at the buffer's first step, and what starts during its life."""
        for node in self._path(buffer.first):
            yield from self._throughout[node]
        for node in self._cover(buffer):
            yield from self._sometime[node]

    def add(self, buffer: Buffer, extent: Extent) -> None:
        for node in self._cover(buffer):
            _merge(self._throughout[node], extent)
        for node in self._path(buffer.first):
            _merge(self._sometime[node], extent)


def _merge(extents: list[Extent], extent: Extent) -> None:
    """Adds to a sorted list of extents that do not touch."""
    start, end = extent
    low = bisect_left(extents, start, key=itemgetter(1))
    high = bisect_right(extents, end, key=itemgetter(0))
    if low < high:
        start, end = min(start, extents[low][0]), max(end, extents[high - 1][1])
    extents[low:high] = [(start, end)]
