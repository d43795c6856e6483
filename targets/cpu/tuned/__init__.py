"""Chooses, shapes and packs the hand-written kernels in `../kernels`."""

from offramp.ir import Function
from offramp.targets.cpu.kernel import Kernel
from offramp.targets.cpu.target import Target


def tuned_kernels(function: Function, target: Target) -> list[Kernel]:
    """Kernels for those of the function's own nodes that have one. No node is in two kernels."""
    return []
