"""The CPUs that a bundle can be built for."""

import functools
import platform
from dataclasses import dataclass
from pathlib import Path

from offramp.errors import OfframpError

_AVX2 = ("avx", "avx2", "fma", "f16c", "bmi1", "bmi2", "movbe")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")


@dataclass(frozen=True)
class Target:
    name: str
    machine: str  # as `uname -m` prints it
    cpu: str  # for zig's -mcpu
    features: tuple[str, ...]  # what the running CPU must have, as /proc/cpuinfo spells it
    isa: str  # the kernels' instruction-set header, kernels/isa/<isa>.h
    lanes: int  # 32-bit lanes in a vector
    registers: int
    byte_dot: bool = False  # sums four 8-bit products into a lane without saturating

    @property
    def triple(self) -> str:
        return f"{self.machine}-linux-gnu.2.27"


def _portable(machine: str) -> Target:
    return Target("portable", machine, "baseline", (), "portable", 4, 16)


# Within a machine, each target is faster than those before it.
TARGETS = {
    target.name: target
    for target in (
        Target("x86-64-avx2", "x86_64", "x86_64_v3", _AVX2, "avx2", 8, 16),
        Target("x86-64-avx512", "x86_64", "x86_64_v4-prefer_256_bit", _AVX512, "avx512", 16, 32),
        Target(
            "x86-64-vnni",
            "x86_64",
            "x86_64_v4+avx512vnni-prefer_256_bit",
            (*_AVX512, "avx512_vnni"),
            "avx512",
            16,
            32,
            True,
        ),
        Target("aarch64", "aarch64", "cortex_a72-aes-sha2-crypto-crc", ("asimd",), "neon", 4, 32),
        Target("aarch64-dotprod", "aarch64", "generic+dotprod", ("asimd", "asimddp"), "neon", 4, 32, True),
    )
}
TARGET_NAMES = ("host", "portable", *TARGETS)


@functools.cache
def host_features() -> frozenset[str]:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return frozenset()
    return frozenset(
        next((line.partition(":")[2].split() for line in lines if line.startswith(("flags", "Features"))), ())
    )


def runs_here(target: Target) -> bool:
    return target.machine == platform.machine() and host_features().issuperset(target.features)


def find_target(name: str) -> Target:
    """`host` is the fastest target that this CPU runs; `portable` is plain C for this CPU's architecture."""
    if name == "portable":
        return _portable(platform.machine())
    if name == "host":
        return next(filter(runs_here, reversed(TARGETS.values())), _portable(platform.machine()))
    if name not in TARGETS:
        raise OfframpError(f"unknown target {name!r}; use one of {', '.join(TARGET_NAMES)}")
    return TARGETS[name]
