"""Matrix factorizations."""

import numpy as np

from offramp.errors import GraphError
from offramp.ir import builder as b
from offramp.ir import control
from offramp.ir.compose.arithmetic import iota
from offramp.ir.graph import Value
from offramp.ir.make import constant


def _reflector(column: Value, pivot: Value) -> tuple[Value, Value]:
    """v and tau such that (I - tau v v') clears `column` [..., M] below `pivot`, with LAPACK's choice of sign."""
    rows = iota(column.shape[-1])
    column = b.where(rows < pivot, 0, column)
    largest = b.reduce("max", b.elementwise("abs", column), -1, keepdims=True)
    column = column / b.where(largest > 0, largest, 1)  # neither depends on the scale, and squares could overflow
    head, tail = b.gather(column, b.reshape(pivot, (1,)), -1), b.where(rows > pivot, column, 0)
    rest = b.reduce("sum", tail * tail, -1, keepdims=True)
    norm = b.elementwise("sqrt", head * head + rest)
    is_clear = b.equal(rest, 0)
    new_head = b.where(head < 0, norm, -norm)
    v = b.where(b.equal(rows, pivot), 1, tail / b.where(is_clear, 1, head - new_head))
    return v, b.where(is_clear, 0, (new_head - head) / new_head)


def qr(a: Value) -> tuple[Value, Value]:
    """The reduced factors of `numpy.linalg.qr` for matrices [..., M, N], by one Householder reflection per column."""
    if a.rank < 2 or not a.size or not a.dtype.startswith("float"):
        raise GraphError(f"qr: takes matrices of floats, not {a.type}")
    *batch, height, width = a.shape
    steps = min(height, width)

    def reflect(pivot: Value, q: Value, r: Value) -> list[Value]:
        v, tau = _reflector(b.gather(r, pivot, -1), pivot)
        across, down = b.expand_dims(v, -2), b.expand_dims(v, -1)
        q = q - b.matmul(q, down) * b.expand_dims(tau * v, -2)
        return [pivot + 1, q, r - b.expand_dims(tau * v, -1) * b.matmul(across, r)]

    identity = b.broadcast(constant(np.eye(height), a.dtype), (*batch, height, height))
    _, q, r = control.while_loop(lambda pivot, *_: pivot < steps, reflect, [constant(0, "int64"), identity, a])
    upper = constant(np.triu(np.ones((steps, width), bool)))
    return b.slice_axis(q, -1, 0, steps), b.where(upper, b.slice_axis(r, -2, 0, steps), 0)
