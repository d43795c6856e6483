"""The two policies. Each starts from the first placement and moves nodes between its segments."""

import heapq
from collections.abc import Callable

from offramp.ir import Node
from offramp.ir.cost import macs
from offramp.partitioner.placement import Placement, Problem
from offramp.partitioner.regions import consumers, first_placement, producers

_WORTHWHILE = 0.06  # of one dispatch; a smaller gain is within the timing model's error, so no layer moves for it
_MAX_DRAGGED = 12  # how many other nodes may follow one that moves, to keep the segments in order
_MAX_ROUNDS = 4


def widest(problem: Problem) -> Placement:
    """Offloads all that it may. Where there are too many subgraphs, those that hold the fewest MACs go."""
    placement = first_placement(problem)

    def loss(segment: int) -> tuple[float, ...]:
        members, before = placement.members(segment), placement.ms
        _dissolve(placement, segment)
        return sum(macs(node) for node in members if placement.segment[node] % 2 == 0), placement.ms - before

    _dissolve_cheapest(placement, loss, lambda _: len(placement.subgraphs) > problem.max_subgraphs)
    return placement


def fastest(problem: Problem) -> Placement:
    """A local search for the lowest estimate. It is never above that of `widest`, or of offloading nothing."""
    placements = [Placement(problem, {}), first_placement(problem)]
    if len(placements[1].subgraphs) > problem.max_subgraphs:
        placements.append(widest(problem))
    for placement in placements[1:]:
        _improve(placement)
    return min(placements, key=lambda placement: placement.ms)


def _improve(placement: Placement) -> None:
    def loss(segment: int) -> tuple[float, ...]:
        before = placement.ms
        _dissolve(placement, segment)
        return (placement.ms - before,)

    for _ in range(_MAX_ROUNDS):
        start = placement.mark()
        for segment in sorted(placement.subgraphs):
            _trim(placement, segment, -1)
            _trim(placement, segment, 1)
        _dissolve_cheapest(
            placement, loss, lambda cost: cost < 0 or len(placement.subgraphs) > placement.problem.max_subgraphs
        )
        for node in placement.problem.on_accelerator:
            segment = placement.segment[node]
            for target in (*placement.neighbours(segment), *((segment - 1, segment + 1) if segment % 2 else ())):
                _push(placement, node, target)
        if placement.mark() == start:
            break


def _to_beat(placement: Placement) -> float:
    """The estimate that a move must get under to be kept."""
    return placement.ms - _WORTHWHILE * placement.problem.dispatch - 1e-9


def _trim(placement: Placement, segment: int, direction: int) -> None:
    """Hands the CPU the best run of layers from a subgraph's front (-1) or back (1), short of all of them."""
    best, lowest = placement.mark(), _to_beat(placement)
    for node in placement.members(segment)[::-direction][:-1]:
        placement.move(node, segment + direction)
        if placement.ms < lowest and placement.is_valid(segment):
            best, lowest = placement.mark(), placement.ms
    placement.undo(best)


def _dissolve_cheapest(
    placement: Placement, loss: Callable[[int], tuple[float, ...]], should_go: Callable[[float], bool]
) -> None:
    """Dissolves subgraphs, least loss first.

    `loss` dissolves one and returns what that costs, with milliseconds last. `should_go` judges those milliseconds.
    """

    def trial(segment: int) -> tuple[float, ...]:
        mark = placement.mark()
        found = loss(segment)
        placement.undo(mark)
        return found

    queue = sorted((trial(segment), segment) for segment in list(placement.subgraphs))
    while queue:
        expected, segment = heapq.heappop(queue)
        found = trial(segment)
        if found[-1] > expected[-1] + 1e-9 or found[:-1] > expected[:-1]:
            # It has taken in a neighbour's layers since it was queued.
            heapq.heappush(queue, (found, segment))
        elif should_go(found[-1]):
            _dissolve(placement, segment)


def _dissolve(placement: Placement, segment: int) -> None:
    """Empties a subgraph in the cheapest way: its layers join the next or the previous one if they can, or the CPU."""
    merges = [_merged_into(placement, segment, host) for host in placement.neighbours(segment)]
    start, best = placement.mark(), dict.fromkeys(placement.members(segment), segment + 1)
    placement.move_all(best)
    for moves in (moves for moves in merges if any(destination % 2 for destination in moves.values())):
        lowest = placement.ms
        placement.undo(start)
        placement.move_all(moves)
        if placement.ms < lowest and all(map(placement.is_valid, placement.touched(start))):
            best = moves
        else:
            placement.undo(start)
            placement.move_all(best)


def _ahead(placement: Placement, node: Node, direction: int) -> list[Node]:
    """The neighbours that a node meets as it moves later (1) or earlier (-1)."""
    return consumers(placement.problem.function, node) if direction > 0 else producers(node)


def _merged_into(placement: Placement, segment: int, host: int) -> dict[Node, int]:
    """Where a subgraph's nodes go: to `host`, unless they are tied to it through a CPU node that runs in between.

    CPU nodes that are merely in the way move to the far side of `host`.
    """
    direction = 1 if host > segment else -1
    found = placement.members(segment)
    seen, most = set(found), len(found) + _MAX_DRAGGED
    for node in found:
        for other in _ahead(placement, node, direction):
            if other not in seen and (host - placement.segment[other]) * direction > 0 and len(found) < most:
                seen.add(other)
                found.append(other)
    moves: dict[Node, int] = {}
    for node in sorted(found, key=lambda node: -direction * node.serial):
        inside = placement.segment[node] == segment
        wanted = host if inside else host + direction
        if all(
            (moves.get(other, placement.segment[other]) - wanted) * direction >= 0
            for other in _ahead(placement, node, direction)
        ):
            moves[node] = wanted
        elif inside:
            moves[node] = segment + direction
    return moves


def _push(placement: Placement, node: Node, target: int) -> None:
    """Moves a node to another segment, with whatever must follow it to keep the order, if that lowers the estimate."""
    if target % 2 and target not in placement.subgraphs:
        return
    direction = 1 if target > placement.segment[node] else -1
    moves, pending = {node: target}, [node]
    while pending:
        current = pending.pop()
        for other in _ahead(placement, current, direction):
            segment = moves[current]
            if (moves.get(other, placement.segment[other]) - segment) * direction < 0:
                # A node that was on the CPU goes one segment further, so that it stays on the CPU.
                moves[other] = segment + direction * (segment % 2 > placement.segment[other] % 2)
                pending.append(other)
                if len(moves) > _MAX_DRAGGED:
                    return
    mark, to_beat = placement.mark(), _to_beat(placement)
    placement.move_all(moves)
    if placement.ms >= to_beat or not all(map(placement.is_valid, placement.touched(mark))):
        placement.undo(mark)
