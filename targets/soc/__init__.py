"""Descriptions of systems-on-chip. Each is a TOML file; those beside this one are built in."""

from offramp.targets.soc.description import Accelerator, Arm, Memory, Soc
from offramp.targets.soc.limits import NO_LIMITS, Limits
from offramp.targets.soc.numerics import Numerics
from offramp.targets.soc.reader import built_in_socs, load_soc

__all__ = ["NO_LIMITS", "Accelerator", "Arm", "Limits", "Memory", "Numerics", "Soc", "built_in_socs", "load_soc"]
