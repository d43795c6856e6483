"""A placement of nodes in numbered segments, which run in order, with its estimated time kept current as nodes move.

Even segments run on the CPU and each odd one is a subgraph. No edge goes to a lower number, so subgraphs cannot cycle.
"""

import bisect
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from offramp.ir import Function, Node, Value
from offramp.ir.traits import computes

_OUTSIDE = -2  # the segment of the function's caller


@dataclass(frozen=True)
class Problem:
    """All that the search knows. Times are estimated milliseconds."""

    function: Function
    on_cpu: Mapping[Node, float]
    on_accelerator: Mapping[Node, float]  # only the nodes that may go there
    crossing: Mapping[Value, float]
    dispatch: float
    max_subgraphs: int
    max_ports: int  # a subgraph has at most this many inputs, and as many outputs


def anchors(node: Node) -> bool:
    """Whether a node is reason enough for a subgraph. One that only moves or sorts data merely joins its neighbours."""
    return computes(node) and node.op != "argsort"


def live_inputs(node: Node) -> list[Value]:
    return [value for value in dict.fromkeys(node.inputs) if not value.is_constant]


class Placement:
    """`move` takes time in proportion to the node's edges. Keeping segments in order is the caller's job."""

    def __init__(self, problem: Problem, segments: Mapping[Node, int]) -> None:
        self.problem = problem
        nodes = problem.function.nodes
        self.segment = dict.fromkeys(nodes, 0)
        self.ms = sum(problem.on_cpu.values())
        self.subgraphs: dict[int, set[Node]] = {}
        self._order: list[int] = []  # the keys of `subgraphs`, sorted
        self._ports: Counter[tuple[int, bool]] = Counter()  # by segment, and by whether they are outputs
        self._computing: Counter[int] = Counter()
        self._journal: list[tuple[Node, int]] = []
        self._inputs = {node: live_inputs(node) for node in nodes}
        self._readers: defaultdict[Value, Counter[int]] = defaultdict(Counter)
        for node in nodes:
            for value in self._inputs[node]:
                self._readers[value][0] += 1
        for value in problem.function.results:
            self._readers[value][_OUTSIDE] = 1
        for node, segment in segments.items():
            self._place(node, segment)

    def members(self, segment: int) -> list[Node]:
        """A subgraph's nodes, in an order that can run."""
        return sorted(self.subgraphs.get(segment, ()), key=lambda node: node.serial)

    def neighbours(self, segment: int) -> list[int]:
        """The last subgraph before a segment, and the first one after it."""
        before, after = bisect.bisect_left(self._order, segment), bisect.bisect_right(self._order, segment)
        return [*self._order[max(before - 1, 0) : before], *self._order[after : after + 1]]

    def is_valid(self, segment: int) -> bool:
        """A subgraph must compute something and keep within the port limit. A CPU segment is always valid."""
        ports = max(self._ports[segment, False], self._ports[segment, True])
        return segment not in self.subgraphs or (self._computing[segment] > 0 and ports <= self.problem.max_ports)

    def mark(self) -> int:
        """A point in the history of moves, to which `undo` can return."""
        return len(self._journal)

    def touched(self, mark: int) -> set[int]:
        """The segments that have gained or lost a node since `mark`."""
        return {segment for node, before in self._journal[mark:] for segment in (before, self.segment[node])}

    def move(self, node: Node, segment: int) -> None:
        self._journal.append((node, self.segment[node]))
        self._place(node, segment)

    def move_all(self, segments: Mapping[Node, int]) -> None:
        for node, segment in segments.items():
            self.move(node, segment)

    def undo(self, mark: int) -> None:
        while len(self._journal) > mark:
            self._place(*self._journal.pop())

    def _place(self, node: Node, segment: int) -> None:
        before = self.segment[node]
        if before == segment:
            return
        values, segments = (*self._inputs[node], *node.outputs), (before, segment)
        self._count_crossings(values, segments, -1)
        self._count_node(node, before, -1)
        self.segment[node] = segment
        self._count_node(node, segment, 1)
        self._count_crossings(values, segments, 1)

    def _count_node(self, node: Node, segment: int, sign: int) -> None:
        for value in self._inputs[node]:
            readers = self._readers[value]
            readers[segment] += sign
            if not readers[segment]:
                del readers[segment]
        if segment % 2 == 0:
            self.ms += sign * self.problem.on_cpu[node]
            return
        self.ms += sign * self.problem.on_accelerator[node]
        self._computing[segment] += sign * anchors(node)
        if segment not in self.subgraphs:
            self.subgraphs[segment] = set()
            bisect.insort(self._order, segment)
            self.ms += self.problem.dispatch
        self.subgraphs[segment] ^= {node}
        if not self.subgraphs[segment]:
            del self.subgraphs[segment], self._order[bisect.bisect_left(self._order, segment)]
            self.ms -= self.problem.dispatch

    def _count_crossings(self, values: tuple[Value, ...], segments: tuple[int, int], sign: int) -> None:
        """A value is a port of a subgraph if it is made inside and read elsewhere, or the other way round."""
        for segment in segments:
            for value in values if segment % 2 else ():
                readers = self._readers[value]
                made_here = value.node is not None and self.segment[value.node] == segment
                is_port = len(readers) > (segment in readers) if made_here else segment in readers
                if is_port:
                    self._ports[segment, made_here] += sign
                    self.ms += sign * self.problem.crossing[value]
