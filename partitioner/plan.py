"""A placement of nodes in stages, with its estimated time kept current as nodes move.

Even stages run on the CPU and each odd one is a subgraph. No edge goes to a lower stage, so subgraphs cannot cycle.
"""

import bisect
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from offramp.ir import Function, Node, Value
from offramp.ir.traits import computes

_OUTSIDE = -2  # the stage of the function's caller


@dataclass(frozen=True)
class Problem:
    """All that the search knows. Times are estimated milliseconds."""

    function: Function
    on_cpu: Mapping[Node, float]
    on_accelerator: Mapping[Node, float]  # only the nodes that may go there
    crossing: Mapping[Value, float]
    dispatch: float
    max_subgraphs: int
    max_ports: int


def live_inputs(node: Node) -> list[Value]:
    return [value for value in dict.fromkeys(node.inputs) if not value.is_constant]


class Plan:
    """`move` takes time in proportion to the node's edges. Keeping stages in order is the caller's job."""

    def __init__(self, problem: Problem, stages: Mapping[Node, int]) -> None:
        self.problem = problem
        nodes = problem.function.nodes
        self.stage = dict.fromkeys(nodes, 0)
        self.ms = sum(problem.on_cpu.values())
        self.subgraphs: dict[int, set[Node]] = {}
        self._order: list[int] = []  # the keys of `subgraphs`, sorted
        self.ports: Counter[int] = Counter()
        self._computing: Counter[int] = Counter()
        self._journal: list[tuple[Node, int]] = []
        self._inputs = {node: live_inputs(node) for node in nodes}
        self._readers: defaultdict[Value, Counter[int]] = defaultdict(Counter)
        for node in nodes:
            for value in self._inputs[node]:
                self._readers[value][0] += 1
        for value in problem.function.results:
            self._readers[value][_OUTSIDE] = 1
        for node, stage in stages.items():
            self._place(node, stage)

    def members(self, stage: int) -> list[Node]:
        """A subgraph's nodes, in an order that can run."""
        return sorted(self.subgraphs.get(stage, ()), key=lambda node: node.serial)

    def neighbours(self, stage: int) -> list[int]:
        """The last subgraph before a stage, and the first one after it."""
        before, after = bisect.bisect_left(self._order, stage), bisect.bisect_right(self._order, stage)
        return [*self._order[max(before - 1, 0) : before], *self._order[after : after + 1]]

    def is_sound(self, stage: int) -> bool:
        """Whether a stage is no subgraph, or one that computes and fits its ports."""
        return stage not in self.subgraphs or (
            self._computing[stage] > 0 and self.ports[stage] <= self.problem.max_ports
        )

    def mark(self) -> int:
        return len(self._journal)

    def touched(self, mark: int) -> set[int]:
        """The stages that have gained or lost a node since `mark`."""
        return {stage for node, before in self._journal[mark:] for stage in (before, self.stage[node])}

    def move(self, node: Node, stage: int) -> None:
        self._journal.append((node, self.stage[node]))
        self._place(node, stage)

    def move_all(self, stages: Mapping[Node, int]) -> None:
        for node, stage in stages.items():
            self.move(node, stage)

    def undo(self, mark: int) -> None:
        while len(self._journal) > mark:
            self._place(*self._journal.pop())

    def _place(self, node: Node, stage: int) -> None:
        before = self.stage[node]
        if before == stage:
            return
        values, stages = (*self._inputs[node], *node.outputs), (before, stage)
        self._count_crossings(values, stages, -1)
        self._count_node(node, before, -1)
        self.stage[node] = stage
        self._count_node(node, stage, 1)
        self._count_crossings(values, stages, 1)

    def _count_node(self, node: Node, stage: int, sign: int) -> None:
        for value in self._inputs[node]:
            readers = self._readers[value]
            readers[stage] += sign
            if not readers[stage]:
                del readers[stage]
        if stage % 2 == 0:
            self.ms += sign * self.problem.on_cpu[node]
            return
        self.ms += sign * self.problem.on_accelerator[node]
        self._computing[stage] += sign * computes(node)
        if stage not in self.subgraphs:
            self.subgraphs[stage] = set()
            bisect.insort(self._order, stage)
            self.ms += self.problem.dispatch
        self.subgraphs[stage] ^= {node}
        if not self.subgraphs[stage]:
            del self.subgraphs[stage], self._order[bisect.bisect_left(self._order, stage)]
            self.ms -= self.problem.dispatch

    def _count_crossings(self, values: tuple[Value, ...], stages: tuple[int, int], sign: int) -> None:
        for stage in stages:
            for value in values if stage % 2 else ():
                readers = self._readers[value]
                made_here = value.node is not None and self.stage[value.node] == stage
                if len(readers) > (stage in readers) if made_here else stage in readers:
                    self.ports[stage] += sign
                    self.ms += sign * self.problem.crossing[value]
