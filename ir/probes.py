"""Which tensors to judge a graph by, when two runs of it differ by rounding.

Outputs alone mislead in two ways. A sort turns a tiny change of its keys into another order of rows, so sorted outputs
cannot be compared by position. And where boxes and scores are concatenated, the larger numbers hide the error of the
smaller ones.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Protocol

import numpy as np

from offramp.ir.evaluator import Resolve, itself
from offramp.ir.graph import Function, Node, Value
from offramp.ir.ops import OPS
from offramp.ir.traits import INDEXED
from offramp.ir.types import FLOATS, Array

# With an integer result: TopK, argmax, the loop of non-maximum suppression, and the running count behind NonZero.
_SELECTORS = ("argsort", "arg_reduce", "while", "cumulate")


class Graph(Protocol):
    """A function, or a flattened view of one, in which case a `Resolve` maps each operand to the value that it is."""

    @property
    def nodes(self) -> Sequence[Node]: ...

    @property
    def results(self) -> Sequence[Value]: ...


def rearranges(node: Node) -> bool:
    """Whether a node only copies elements, to places that are known at compile time."""
    return node.op == "convert" or (OPS[node.op].kind == "movement" and node.op not in INDEXED)


def selections(graph: Graph, resolve: Resolve = itself) -> set[Value]:
    """The indices that a graph chooses by comparing floats, and that rounding can therefore change."""
    from_floats: set[Value] = set()
    found: set[Value] = set()
    for node in graph.nodes:
        live = [resolve(value) for value in node.inputs if not value.is_constant]
        if any(value.dtype in FLOATS or value in from_floats for value in live):
            from_floats.update(node.outputs)
            if node.op in _SELECTORS:
                found.update(value for value in node.outputs if value.dtype not in FLOATS)
    return found


def reordered(graph: Graph, resolve: Resolve = itself) -> set[Value]:
    """The selections, and all that is computed from them. These cannot be compared by position."""
    found = selections(graph, resolve)
    for node in graph.nodes:
        if not found.isdisjoint(map(resolve, node.inputs)):
            found.update(node.outputs)
    return found


def split_into_parts(graph: Graph, values: Iterable[Value], resolve: Resolve = itself) -> list[Value]:
    """The computed float tensors of which `values` are only rearrangements, concatenations or softmaxes."""
    parts = set(values)
    for node in reversed(graph.nodes):
        if (rearranges(node) or node.op == "softmax") and node.output in parts:
            parts.remove(node.output)
            parts.update(map(resolve, node.inputs))
    return [value for node in graph.nodes for value in node.outputs if value in parts and value.dtype == "float32"]


def find_probes(graph: Graph, opaque: Collection[Value] | None = None, resolve: Resolve = itself) -> list[Value]:
    """The tensors to compare by position: each part of each result, and of what the `opaque` values are made from.

    Those are the values that cannot be judged themselves: by default, the `reordered` ones.
    """
    hidden = reordered(graph, resolve) if opaque is None else set(opaque)
    ends, needed = set(graph.results), set(graph.results)
    for node in reversed(graph.nodes):
        needed.update(map(resolve, node.inputs))
        if any(value in hidden and value in needed for value in node.outputs):
            ends.update(map(resolve, node.inputs))
    return [value for value in split_into_parts(graph, ends, resolve) if value not in hidden]


def output_parts(function: Function, slot: int) -> Array:
    """For each element of an output, the number of the computed tensor that it is a copy of, counting from zero."""
    output = function.results[slot]
    wanted, steps = {output}, []
    for node in reversed(function.nodes):
        if rearranges(node) and node.output in wanted and node.op != "pad":
            steps.append(node)
            wanted.update(node.inputs)
    numbers: dict[Value, Array] = {}

    def numbered(value: Value) -> Array:
        if value not in numbers:
            numbers[value] = np.broadcast_to(np.int32(len(numbers)), value.shape)
        return numbers[value]

    for node in reversed(steps):
        move = OPS[node.op].evaluate
        assert move is not None
        numbers[node.output] = move(*map(numbered, node.inputs), **node.attrs)
    return np.unique(numbered(output), return_inverse=True)[1].reshape(output.shape)
