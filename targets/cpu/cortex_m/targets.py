"""The Cortex-M cores that a library can be built for. Each must have its options: the DSP extension and an FPU."""

from dataclasses import dataclass, replace

from offramp.targets.cpu import cores, isa
from offramp.targets.cpu.target import Architecture, Target

MACHINE = "cortex-m"
_ARCHITECTURE = Architecture(MACHINE, "thumb", "eabihf")
# The vector kernels size their workspaces by the caches, and here a workspace is RAM that the user must find.
_LITTLE_MEMORY = replace(cores.SMALL_CORE, first_level_bytes=2 << 10, second_level_bytes=4 << 10)


@dataclass(frozen=True)
class Microcontroller(Target):
    @property
    def triple(self) -> str:
        return "thumb-freestanding-eabihf"


def _core(name: str, cpu: str, *features: str) -> Microcontroller:
    return Microcontroller(name, _ARCHITECTURE, cpu, ("dsp", "fp", *features), isa.PORTABLE, _LITTLE_MEMORY)


# An FPU for doubles is optional on all of them, and so is the M85's pointer authentication.
MICROCONTROLLERS = {
    target.name: target
    for target in (
        _core("cortex-m4", "cortex_m4+vfp4d16sp"),
        _core("cortex-m7", "cortex_m7+fp_armv8d16sp"),
        _core("cortex-m33", "cortex_m33+dsp+fp_armv8d16sp"),
        _core("cortex-m55", "cortex_m55+mve_fp", "mve"),
        _core("cortex-m85", "cortex_m85+mve_fp-pacbti", "mve"),
    )
}
