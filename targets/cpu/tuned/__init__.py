"""Chooses, shapes and packs the hand-written kernels in `../kernels`."""

from offramp.targets.cpu.tuned.context import KernelOptions
from offramp.targets.cpu.tuned.selection import tuned_kernels

__all__ = ["KernelOptions", "tuned_kernels"]
