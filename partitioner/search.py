"""The two policies. Each starts from the first plan and moves nodes between its stages."""

import heapq
from collections.abc import Callable

from offramp.ir import Node
from offramp.ir.cost import macs
from offramp.partitioner.plan import Plan, Problem
from offramp.partitioner.regions import consumers, first_plan, producers

_WORTHWHILE_MS = 0.01  # the timing model resolves nothing finer, so a smaller gain moves no layer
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
    plans = [Plan(problem, {}), widest(problem), first_plan(problem)]
    if plans[1].stage == plans[2].stage:
        plans.pop()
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
            for step in (-1, 1, -2, 2):
                _push(plan, node, plan.stage[node] + step)
        if plan.mark() == start:
            break


def _trim(plan: Plan, stage: int, direction: int) -> None:
    """Hands the CPU the best run of layers from a subgraph's front (-1) or back (1), short of all of them."""
    best, lowest = plan.mark(), plan.ms - _WORTHWHILE_MS
    for node in plan.members(stage)[::-direction][:-1]:
        plan.move(node, stage + direction)
        if plan.ms < lowest and plan.is_sound(stage):
            best, lowest = plan.mark(), plan.ms - _WORTHWHILE_MS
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
    start, outcomes = plan.mark(), []
    for host in (stage, *plan.neighbours(stage)):
        moves = _merged_into(plan, stage, host)
        for node, destination in moves.items():
            plan.move(node, destination)
        if plan.is_sound(host):
            outcomes.append((plan.ms, moves))
        plan.undo(start)
    for node, destination in min(outcomes, key=lambda outcome: outcome[0])[1].items():
        plan.move(node, destination)


def _merged_into(plan: Plan, stage: int, host: int) -> dict[Node, int]:
    """Where a subgraph's nodes go: to `host`, unless a node that runs in between depends on them or feeds them."""
    function, moves = plan.problem.function, {}
    if host == stage:
        return dict.fromkeys(plan.members(stage), stage + 1)
    direction = 1 if host > stage else -1
    for node in plan.members(stage)[::-direction]:
        ahead = consumers(function, node) if direction > 0 else producers(node)
        free = all((moves.get(other, plan.stage[other]) - host) * direction >= 0 for other in ahead)
        moves[node] = host if free else stage + direction
    return moves


def _push(plan: Plan, node: Node, target: int) -> None:
    """Moves a node to another stage, with whatever must follow it to keep the order, if that lowers the estimate."""
    if target < 0 or (target % 2 and target not in plan.subgraphs) or target % 2 == plan.stage[node] % 2 == 0:
        return
    direction = 1 if target > plan.stage[node] else -1
    moves, pending = {node: target}, [node]
    while pending:
        current = pending.pop()
        for other in consumers(plan.problem.function, current) if direction > 0 else producers(current):
            stage = moves[current]
            if (moves.get(other, plan.stage[other]) - stage) * direction < 0:
                moves[other] = stage + direction * (stage % 2 and other not in plan.problem.on_accelerator)
                pending.append(other)
                if len(moves) > _MAX_DRAGGED:
                    return
    mark, before = plan.mark(), plan.ms
    for moved, stage in moves.items():
        plan.move(moved, stage)
    if plan.ms > before - _WORTHWHILE_MS or not all(map(plan.is_sound, plan.touched(mark))):
        plan.undo(mark)
