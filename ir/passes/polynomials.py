"""Expands scalar arithmetic into a polynomial, so that a pattern matches however an exporter has spelled it."""

import math
from collections import defaultdict

from offramp.ir.graph import Node, Value
from offramp.ir.passes.matching import plain_producer, scalar_of

Polynomial = dict[tuple[int, int], float]  # coefficients, by the powers of two variables
_ARITHMETIC = ("add", "sub", "mul", "div", "neg", "pow")
_DEPTH = 5  # of the longest spelling that a pattern has
_TOLERANCE = 3e-5  # exporters write constants such as 1/6 and the root of 2 with as few as five digits


def ancestors(value: Value) -> list[Value]:
    """`value`, and the live values that it is computed from by a little arithmetic, nearest first."""
    levels = [[value]]
    for _ in range(_DEPTH):
        nodes = [node for known in levels[-1] if (node := plain_producer(known, *_ARITHMETIC))]
        levels.append(list(dict.fromkeys(x for node in nodes for x in node.inputs if not x.is_constant)))
    return list(dict.fromkeys(known for level in levels for known in level))


def expand(value: Value, x: Value, y: Value | None, visited: list[Node], depth: int = _DEPTH) -> Polynomial | None:
    """`value` as a polynomial in `x` and `y`, if it is one. The nodes that make it are added to `visited`."""
    if value is x or value is y:
        return {(1, 0) if value is x else (0, 1): 1.0}
    if (number := scalar_of(value)) is not None:
        return {(0, 0): number} if math.isfinite(number) else None
    if not depth or not (node := plain_producer(value, *_ARITHMETIC)):
        return None
    terms = []
    for operand in node.inputs:
        if (term := expand(operand, x, y, visited, depth - 1)) is None:
            return None
        terms.append(term)
    visited.append(node)
    first, last, number = terms[0], terms[-1], scalar_of(node.inputs[-1])
    match node.op:
        case "add" | "sub":
            sign = 1 if node.op == "add" else -1
            return {powers: first.get(powers, 0) + sign * last.get(powers, 0) for powers in first | last}
        case "mul":
            return _product(first, last)
        case "neg":
            return _product(first, {(0, 0): -1})
        case "div" if number:
            return _product(first, {(0, 0): 1 / number})
        case "pow" if number == 3:
            return _product(first, _product(first, first))
    return None


def _product(first: Polynomial, second: Polynomial) -> Polynomial:
    product: Polynomial = defaultdict(float)
    for (i, j), a in first.items():
        for (k, m), c in second.items():
            product[i + k, j + m] += a * c
    return dict(product)


def is_close(found: float, wanted: float) -> bool:
    return math.isclose(found, wanted, rel_tol=_TOLERANCE)


def matches(found: Polynomial | None, wanted: Polynomial) -> bool:
    return found is not None and all(is_close(found.get(powers, 0), wanted.get(powers, 0)) for powers in found | wanted)
