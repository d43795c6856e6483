"""Einstein summation, as transposes, sums and matrix products."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from offramp.errors import GraphError
from offramp.ir import builder as b
from offramp.ir.graph import Value

Labels = list[str]
Term = tuple[Value, Labels]


def einsum(equation: str, *operands: Value) -> Value:
    """`numpy.einsum`. Operands are contracted from left to right."""
    inputs, output = _parse(equation.replace(" ", ""), operands)
    terms = [_diagonal(x, labels) for x, labels in zip(operands, inputs, strict=True)]
    extents: dict[str, int] = {}
    for x, labels in terms:
        for label, extent in zip(labels, x.shape, strict=True):
            if extent != 1 and extents.setdefault(label, extent) != extent:
                raise GraphError(f"einsum {equation!r}: an index has the extents {extents[label]} and {extent}")
    term, *rest = (_without_unit_axes(term) for term in terms)
    while rest:
        other, *rest = rest
        term = _contract(term, other, {*output, *(label for _, labels in rest for label in labels)}, extents)
    x = _arranged(_summed(term, output), [label for label in output if label in extents])
    return b.reshape(x, [extents.get(label, 1) for label in output])


def _parse(equation: str, operands: Sequence[Value]) -> tuple[list[Labels], Labels]:
    """The axes under an ellipsis are labelled by their distance from its end, so that they broadcast."""
    left, arrow, right = equation.partition("->")
    texts = left.split(",")
    if len(texts) != len(operands) or not all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", t) for t in [*texts, right]):
        raise GraphError(f"{equation!r} is not an einsum equation for {len(operands)} operands")

    def labels(text: str, hidden: int) -> Labels:
        before, dots, after = text.partition("...")
        return [*before, *(str(axis) for axis in range(hidden, 0, -1) if dots), *after]

    hidden = [x.rank - len(text.replace("...", "")) for x, text in zip(operands, texts, strict=True)]
    inputs = [labels(text, count) for text, count in zip(texts, hidden, strict=True)]
    counts = Counter(label for term in inputs for label in term)
    once = "".join(sorted(label for label, count in counts.items() if count == 1 and label.isalpha()))
    output = labels(right if arrow else "..." + once, max(hidden))
    fits = [len(term) for term in inputs] == [x.rank for x in operands]
    if not fits or len(set(output)) < len(output) or not set(output) <= set(counts):
        raise GraphError(f"einsum {equation!r} does not fit operands {[x.shape for x in operands]}")
    return inputs, output


def _diagonal(x: Value, labels: Labels) -> Term:
    distinct = list(dict.fromkeys(labels))
    if distinct == labels:
        return x, labels
    letters = {label: chr(ord("a") + position) for position, label in enumerate(distinct)}
    equation = f"{''.join(map(letters.__getitem__, labels))}->{''.join(letters.values())}"
    return b.gather(b.reshape(x, (x.size,)), np.einsum(equation, np.arange(x.size).reshape(x.shape))), distinct


def _without_unit_axes(term: Term) -> Term:
    """An axis of extent 1 broadcasts, which is the same as not being there."""
    x, labels = term
    kept = [axis for axis in range(x.rank) if x.shape[axis] != 1]
    return b.reshape(x, [x.shape[axis] for axis in kept]), [labels[axis] for axis in kept]


def _summed(term: Term, needed: Collection[str]) -> Term:
    x, labels = term
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    return b.reduce("sum", x, axes), [label for label in labels if label in needed]


def _arranged(term: Term, order: Labels) -> Value:
    return b.transpose(term[0], [term[1].index(label) for label in order])


def _contract(left: Term, right: Term, needed: set[str], extents: dict[str, int]) -> Term:
    left, right = _summed(left, needed | set(right[1])), _summed(right, needed | set(left[1]))
    shared = [label for label in left[1] if label in right[1]]
    batch, inner = [label for label in shared if label in needed], [label for label in shared if label not in needed]
    rows, columns = ([label for label in labels if label not in shared] for _, labels in (left, right))

    def matrices(term: Term, *groups: Labels) -> Value:
        leading = [batch] if inner and batch else [[label] for label in batch]
        shape = [math.prod(extents[label] for label in group) for group in (*leading, *groups)]
        return b.reshape(_arranged(term, [*batch, *groups[0], *groups[1]]), shape)

    first, second = matrices(left, rows, inner), matrices(right, inner, columns)
    labels = [*batch, *rows, *columns]
    return b.reshape(b.matmul(first, second) if inner else first * second, [extents[label] for label in labels]), labels
