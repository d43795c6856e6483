"""Selections whose length depends on the data, into buffers of a fixed size."""

from offramp.ir import builder as b
from offramp.ir.compose.arithmetic import full, iota
from offramp.ir.graph import Value


def first_true(mask: Value, bound: int) -> tuple[Value, Value]:
    """The first `bound` positions at which a vector is true, padded with zeros, and how many there are in all."""
    totals = b.cumulate("sum", b.cast(mask, "int32"), 0)
    slots = b.where(mask & (totals <= bound), totals, 0)  # slot 0 takes all that is not kept
    positions = b.scatter(full((bound + 1,), 0, "int32"), slots, iota(mask.size, "int32"))
    return b.slice_axis(positions, 0, 1, None), b.cast(b.reshape(b.slice_axis(totals, 0, -1, None), ()), "int64")
