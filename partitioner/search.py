"""The two policies. Each starts from the first plan and moves nodes between its stages."""

import heapq
from collections.abc import Callable

from offramp.ir import Node
from offramp.ir.cost import macs
from offramp.partitioner.plan import Plan, Problem
from offramp.partitioner.regions import consumers, first_plan, producers

_WORTHWHILE = 0.06  # of a dispatch: a smaller gain is lost in the timing model's error, and moves no layer
_MAX_DRAGGED = 12  # nodes that one push may take along
_MAX_ROUNDS = 4


def widest(problem: Problem) -> Plan:
    """Offloads all that it may. Where there are too many subgraphs, those that hold the fewest MACs go."""
    plan = first_plan(problem)

    def loss(stage: int) -> tuple[float, ...]:
        members, before = plan.members(stage), plan.ms
        _dissolve(plan, stage)
        return sum(macs(node) for node in members if plan.stage[node] % 2 == 0), plan.ms - before

    _dissolve_cheapest(plan, loss, lambda _: len(plan.subgraphs) > problem.max_subgraphs)
    return plan


def fastest(problem: Problem) -> Plan:
    """A local search for the lowest estimate. It is never above that of `widest`, or of offloading nothing."""
    plans = [Plan(problem, {}), first_plan(problem)]
    if len(plans[1].subgraphs) > problem.max_subgraphs:
        plans.append(widest(problem))
    for plan in plans[1:]:
        _improve(plan)
    return min(plans, key=lambda plan: plan.ms)


def _improve(plan: Plan) -> None:
    def loss(stage: int) -> tuple[float, ...]:
        before = plan.ms
        _dissolve(plan, stage)
        return (plan.ms - before,)

    for _ in range(_MAX_ROUNDS):
        start = plan.mark()
        for stage in sorted(plan.subgraphs):
            _trim(plan, stage, -1)
            _trim(plan, stage, 1)
        _dissolve_cheapest(plan, loss, lambda cost: cost < 0 or len(plan.subgraphs) > plan.problem.max_subgraphs)
        for node in plan.problem.on_accelerator:
            stage = plan.stage[node]
            for target in (*plan.neighbours(stage), *((stage - 1, stage + 1) if stage % 2 else ())):
                _push(plan, node, target)
        if plan.mark() == start:
            break


def _to_beat(plan: Plan) -> float:
    return plan.ms - _WORTHWHILE * plan.problem.dispatch - 1e-9


def _trim(plan: Plan, stage: int, direction: int) -> None:
    """Hands the CPU the best run of layers from a subgraph's front (-1) or back (1), short of all of them."""
    best, lowest = plan.mark(), _to_beat(plan)
    for node in plan.members(stage)[::-direction][:-1]:
        plan.move(node, stage + direction)
        if plan.ms < lowest and plan.is_sound(stage):
            best, lowest = plan.mark(), plan.ms
    plan.undo(best)


def _dissolve_cheapest(plan: Plan, loss: Callable[[int], tuple[float, ...]], goes: Callable[[float], bool]) -> None:
    """Removes subgraphs, least loss first, for as long as `goes` says. `loss` dissolves one and tells the damage."""

    def trial(stage: int) -> tuple[float, ...]:
        mark = plan.mark()
        found = loss(stage)
        plan.undo(mark)
        return found

    queue = sorted((trial(stage), stage) for stage in list(plan.subgraphs))
    while queue:
        expected, stage = heapq.heappop(queue)
        found = trial(stage)
        if found[-1] > expected[-1] + 1e-9 or found[:-1] > expected[:-1]:  # it has taken in a neighbour's layers
            heapq.heappush(queue, (found, stage))
        elif goes(found[-1]):
            _dissolve(plan, stage)


def _dissolve(plan: Plan, stage: int) -> None:
    """Empties a subgraph in the cheapest way: its layers join the next or the previous one if they can, or the CPU."""
    merges = [_merged_into(plan, stage, host) for host in plan.neighbours(stage)]
    start, best = plan.mark(), dict.fromkeys(plan.members(stage), stage + 1)
    plan.move_all(best)
    for moves in (moves for moves in merges if any(destination % 2 for destination in moves.values())):
        lowest = plan.ms
        plan.undo(start)
        plan.move_all(moves)
        if plan.ms < lowest and all(map(plan.is_sound, plan.touched(start))):
            best = moves
        else:
            plan.undo(start)
            plan.move_all(best)


def _ahead(plan: Plan, node: Node, direction: int) -> list[Node]:
    return consumers(plan.problem.function, node) if direction > 0 else producers(node)


def _merged_into(plan: Plan, stage: int, host: int) -> dict[Node, int]:
    """Where a subgraph's nodes go: to `host`, unless they are tied to it through a CPU node that runs in between.

    CPU nodes that are merely in the way move to the far side of `host`.
    """
    direction = 1 if host > stage else -1
    found = plan.members(stage)
    seen, most = set(found), len(found) + _MAX_DRAGGED
    for node in found:
        for other in _ahead(plan, node, direction):
            if other not in seen and (host - plan.stage[other]) * direction > 0 and len(found) < most:
                seen.add(other)
                found.append(other)
    moves: dict[Node, int] = {}
    for node in sorted(found, key=lambda node: -direction * node.serial):
        inside = plan.stage[node] == stage
        wanted = host if inside else host + direction
        if all(
            (moves.get(other, plan.stage[other]) - wanted) * direction >= 0 for other in _ahead(plan, node, direction)
        ):
            moves[node] = wanted
        elif inside:
            moves[node] = stage + direction
    return moves


def _push(plan: Plan, node: Node, target: int) -> None:
    """Moves a node to another stage, with whatever must follow it to keep the order, if that lowers the estimate."""
    if target % 2 and target not in plan.subgraphs:
        return
    direction = 1 if target > plan.stage[node] else -1
    moves, pending = {node: target}, [node]
    while pending:
        current = pending.pop()
        for other in _ahead(plan, current, direction):
            stage = moves[current]
            if (moves.get(other, plan.stage[other]) - stage) * direction < 0:
                moves[other] = stage + direction * (stage % 2 > plan.stage[other] % 2)  # a CPU node stays one
                pending.append(other)
                if len(moves) > _MAX_DRAGGED:
                    return
    mark, to_beat = plan.mark(), _to_beat(plan)
    plan.move_all(moves)
    if plan.ms >= to_beat or not all(map(plan.is_sound, plan.touched(mark))):
        plan.undo(mark)
