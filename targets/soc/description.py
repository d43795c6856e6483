"""What a description holds. Each class is a table of the file, and each field a key, optional if it has a default."""

from dataclasses import dataclass, field

from offramp.targets.soc.limits import Limits
from offramp.targets.soc.numerics import Numerics


@dataclass(frozen=True)
class Accelerator:
    clock_ghz: float
    matrix_size: int
    macs_per_cycle_16bit: int
    vector_bytes: int
    dispatch_ms: float
    matrix_efficiency: float
    depthwise_efficiency: float
    vector_efficiency: float
    dma_gb_per_s: float
    layer_setup_us: float
    group_setup_us: float
    macs_per_cycle_8bit: int | None = None  # by default, the square of matrix_size


@dataclass(frozen=True)
class Memory:
    l2_kb: int
    l3_kb: int
    ddr_gb_per_s: float


@dataclass(frozen=True)
class Arm:
    cores: int
    clock_ghz: float
    cache_kb: int
    gmacs_per_s: float


@dataclass(frozen=True)
class Soc:
    name: str
    numerics: Numerics
    limits: Limits = field(default_factory=Limits)
    exports: tuple[str, ...] = ("tidl",)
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
