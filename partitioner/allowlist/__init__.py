"""What an accelerator takes, as a table of small named constraints over a SoC's description.

A constraint with a `key` holds only where the description's `[limits]` has that key. The others are the simulator's
own, and hold for every SoC. They are tried in the order of the modules below.
"""

from offramp.ir import Node
from offramp.partitioner.allowlist import axes, general, movement, windows
from offramp.partitioner.allowlist.constraint import Constraint, Fallback
from offramp.targets.mma.timing import operand_bytes
from offramp.targets.soc import Soc
from offramp.targets.soc.operators import operator_name

__all__ = ["CONSTRAINTS", "Constraint", "Fallback", "constraints_of", "describe", "violation"]

CONSTRAINTS = [
    found for part in (general, windows, axes, movement) for found in vars(part).values() if type(found) is Constraint
]


def constraints_of(soc: Soc) -> list[Constraint]:
    return [constraint for constraint in CONSTRAINTS if constraint.holds_for(soc.limits)]


def describe(soc: Soc) -> dict[str, list[str]]:
    """Each operator that the accelerator has, with the limits in words that are its own."""
    return {
        name: [one.statement(soc.limits) for one in constraints_of(soc) if name in one.operators(soc.limits)]
        for name in (*soc.limits.operators, "convert")
    }


def violation(node: Node, soc: Soc, bits: int = 8) -> Fallback | None:
    """The first constraint that the node, as it stands, does not meet. `bits` is the width that floats will get."""
    name, limits = operator_name(node), soc.limits
    for constraint in CONSTRAINTS:
        if not constraint.covers(name, limits) or (constraint.wide_only and operand_bytes(node, bits) == 1):
            continue
        if reason := constraint.check(node, limits):
            return Fallback(constraint.name, reason, constraint.remedy)
    return None
