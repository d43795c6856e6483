"""What a description holds. Each class is a table of the file, and each field a key, optional if it has a default."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta

from offramp.targets.soc.limits import NO_LIMITS, Limits
from offramp.targets.soc.numerics import Numerics
from offramp.targets.soc.schema import Amount, Count, Delay, Name, Share


@dataclass(frozen=True)
class Accelerator:
    clock_ghz: Amount
    matrix_size: Count
    macs_per_cycle_16bit: Count
    vector_bytes: Count
    dispatch_ms: Delay
    matrix_efficiency: Share
    depthwise_efficiency: Share
    vector_efficiency: Share
    dma_gb_per_s: Amount
    layer_setup_us: Delay
    group_setup_us: Delay
    macs_per_cycle_8bit: Count | None = None  # by default, the square of matrix_size


@dataclass(frozen=True)
class Memory:
    l2_kb: Count
    l3_kb: Annotated[int, Meta(ge=0, le=10**9)]
    ddr_gb_per_s: Amount


@dataclass(frozen=True)
class Arm:
    cores: Count
    clock_ghz: Amount
    cache_kb: Count
    gmacs_per_s: Amount
    int8_gmacs_per_s: Amount | None = None


@dataclass(frozen=True)
class Soc:
    name: Name
    numerics: Numerics
    limits: Limits = NO_LIMITS
    exports: tuple[Name, ...] = ("tidl",)
    compiler_options: Mapping[Name, Name] = field(default_factory=dict)  # for the maker's compiler
    accelerator: Accelerator | None = None
    memory: Memory | None = None
    arm: Arm | None = None

    @property
    def has_accelerator(self) -> bool:
        """Without one, the offloaded layers are those that the CPU runs in integers."""
        return self.accelerator is not None

    @property
    def can_estimate(self) -> bool:
        """Whether the CPU is described. If not, the timing model's figures only rank choices, and are never shown."""
        return self.arm is not None

    @property
    def on_chip_bytes(self) -> int:
        return (self.memory.l2_kb + self.memory.l3_kb) * 1024 if self.memory else 0
