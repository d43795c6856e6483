"""The CPUs that a bundle can be built for. A target is an architecture, an instruction set and a kind of core."""

import ctypes
import functools
import platform
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from offramp.errors import OfframpError
from offramp.targets.cpu import cores
from offramp.targets.cpu import isa as sets
from offramp.targets.cpu.cores import Core
from offramp.targets.cpu.isa import InstructionSet, Product, ProductForm


@dataclass(frozen=True)
class Architecture:
    machine: str  # as `uname -m` prints it
    qemu: str  # as QEMU and zig name it
    abi: str = "gnu"
    baseline: str = "baseline"  # zig's -mcpu for code that must run on any CPU of the architecture

    @property
    def gnu_triple(self) -> str:
        return f"{self.qemu}-linux-{self.abi}"


_FIX_835769 = "+fix_cortex_a53_835769"
X86_64 = Architecture("x86_64", "x86_64")
AARCH64 = Architecture("aarch64", "aarch64", baseline="baseline" + _FIX_835769)
ARMV7 = Architecture("armv7l", "arm", "gnueabihf")
RISCV64 = Architecture("riscv64", "riscv64")
_ARCHITECTURES = {architecture.machine: architecture for architecture in (X86_64, AARCH64, ARMV7, RISCV64)}


@dataclass(frozen=True)
class Target:
    name: str
    architecture: Architecture
    cpu: str  # for zig's -mcpu
    features: tuple[str, ...]  # what the running CPU must have, as /proc/cpuinfo spells it
    isa: InstructionSet
    core: Core
    qemu_cpu: str = ""  # an emulated CPU with those features and few others; QEMU has no AVX-512
    part: str = ""  # the "CPU part" in /proc/cpuinfo, if the target is tuned for one Arm core

    @property
    def machine(self) -> str:
        return self.architecture.machine

    @property
    def triple(self) -> str:
        return f"{self.architecture.gnu_triple}.2.27"

    @property
    def lanes(self) -> int:
        return self.isa.lanes

    @property
    def registers(self) -> int:
        return self.isa.registers

    @property
    def products(self) -> Mapping[Product, ProductForm]:
        return self.isa.products

    @property
    def linker_flags(self) -> tuple[str, ...]:
        """Code that a Cortex-A53 may run avoids two of its errata: one when it is compiled, and one here."""
        return ("--fix-cortex-a53-843419",) if self.architecture is AARCH64 else ()

    @property
    def defines(self) -> tuple[str, ...]:
        """The compiler flags that tell the kernels' headers about these records."""
        return (
            f'-DOFR_ISA="isa/{self.isa.header}"',
            f"-DOFR_LANES={self.lanes}",
            f"-DOFR_VECTORS_PER_LOAD={self.core.vectors_per_load}",
            f"-DOFR_SPLITS_LOADS={int(self.core.splits_loads)}",
        )


_AVX2 = ("avx", "avx2", "fma", "f16c", "bmi1", "bmi2", "movbe")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_VNNI = (*_AVX512, "avx512_vnni")
_AMX = ("amx_tile", "amx_int8")
_V4 = "x86_64_v4-prefer_256_bit"
_DOT = ("asimd", "asimddp")
_RVV_CPU = "rv64,v=true,vlen=128,vext_spec=v1.0"


# Optional extensions are taken away from the compiler, so that checking `features` is enough.
def _armv8(name: str, cpu: str, core: Core, part: str = "") -> Target:
    cpu += "-aes-sha2-crypto-crc" + _FIX_835769
    return Target(name, AARCH64, cpu, ("asimd",), sets.NEON, core, name if part else "cortex-a53", part)


def _armv8_2(name: str, cpu: str, core: Core, part: str = "") -> Target:
    cpu += "-aes-sha2-crypto-fullfp16-rcpc"
    return Target(name, AARCH64, cpu, _DOT, sets.NEON_DOT, core, "cortex-a76", part)


# Within an architecture, a target that the CPU runs is faster than those before it.
_TARGETS = (
    Target("x86-64-avx2", X86_64, "x86_64_v3", _AVX2, sets.AVX2, cores.X86_AVX2, "max"),
    Target("x86-64-avx512", X86_64, _V4, _AVX512, sets.AVX512, cores.X86_AVX512),
    Target("x86-64-vnni", X86_64, _V4 + "+avx512vnni", _VNNI, sets.AVX512_VNNI, cores.X86_VNNI),
    Target("x86-64-amx", X86_64, _V4 + "+avx512vnni+amx_tile+amx_int8", (*_VNNI, *_AMX), sets.AMX, cores.X86_AMX),
    _armv8("aarch64", "cortex_a53", cores.CORTEX_A53_OR_A72),
    _armv8_2("aarch64-dotprod", "generic+dotprod", cores.CORTEX_A55_OR_A76),
    Target("aarch64-i8mm", AARCH64, "generic+dotprod+i8mm", (*_DOT, "i8mm"), sets.NEON_I8MM, cores.CORTEX_A76, "max"),
    _armv8("cortex-a53", "cortex_a53", cores.CORTEX_A53, "0xd03"),
    _armv8("cortex-a72", "cortex_a72", cores.CORTEX_A72, "0xd08"),
    _armv8_2("cortex-a55", "cortex_a55+slow_paired_128", cores.CORTEX_A55, "0xd05"),
    _armv8_2("cortex-a76", "cortex_a76", cores.CORTEX_A76, "0xd0b"),
    Target("armv7", ARMV7, "baseline+neon+vfp4", ("neon", "vfpv4"), sets.NEON_ARMV7, cores.SMALL_CORE, "cortex-a15"),
    Target("riscv64", RISCV64, "baseline_rv64+v", ("v",), sets.RVV, cores.SMALL_CORE, _RVV_CPU),
)
TARGETS = {target.name: target for target in _TARGETS}
TARGET_NAMES = ("host", "portable", *TARGETS)


@functools.cache
def _cpu_info(*keys: str) -> tuple[str, ...]:
    """The values of those lines of /proc/cpuinfo, which has them for each core."""
    try:
        text = Path("/proc/cpuinfo").read_text()
    except OSError:
        return ()
    return tuple(re.findall(rf"^(?:{'|'.join(keys)})\s*:\s*(.*)$", text, re.MULTILINE))


@functools.cache
def _may_use_amx() -> bool:
    """Asks Linux for the matrix registers, as the runtime does. A sandbox may refuse them."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    return bool(ctypes.CDLL(None).syscall(*map(ctypes.c_long, (arch_prctl, request_permission, tile_data))) == 0)


def host_features() -> frozenset[str]:
    """RISC-V lists its one-letter extensions in a word such as rv64imafdcv."""
    words = [word for line in _cpu_info("flags", "Features")[:1] for word in line.split()]
    letters = [letter for line in _cpu_info("isa")[:1] for letter in line.partition("_")[0].removeprefix("rv64")]
    return frozenset(words + letters)


def runs_here(target: Target) -> bool:
    has_features = target.machine == platform.machine() and host_features().issuperset(target.features)
    return has_features and (target.isa is not sets.AMX or _may_use_amx())


def _portable() -> Target:
    machine = platform.machine()
    architecture = _ARCHITECTURES.get(machine, Architecture(machine, machine))
    return Target("portable", architecture, architecture.baseline, (), sets.PORTABLE, cores.UNKNOWN)


def _host() -> Target:
    parts = set(_cpu_info("CPU part"))
    fitting = [target for target in _TARGETS if runs_here(target) and (not target.part or parts == {target.part})]
    return fitting[-1] if fitting else _portable()


def find_target(name: str, others: Mapping[str, Target] | None = None) -> Target:
    """`host` is the fastest target that this CPU runs; `portable` is plain C for this CPU's architecture."""
    if name == "portable":
        return _portable()
    if name == "host":
        return _host()
    known = {**TARGETS, **(others or {})}
    if name not in known:
        raise OfframpError(f"unknown target {name!r}; use one of host, portable, {', '.join(known)}")
    return known[name]
