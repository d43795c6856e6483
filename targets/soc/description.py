"""What a description holds. Each class is a table of the file, and each field a key; am68a.toml explains them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

from offramp.ir.activation import FORMULAS

# The operators that the simulator has integer kernels for. A description may leave some out.
SIMULATED_OPERATORS = (
    *("conv2d", "conv2d_transpose", "dense", "matmul", "max_pool2d", "avg_pool2d", "resize2d"),
    *("add", "sub", "mul", "div", "minimum", "maximum", "prelu", "activation", "softmax", "normalize", "arg_reduce"),
    *("concat", "slice", "pad", "reshape", "transpose", "broadcast"),
)

OperatorName = Annotated[str, SIMULATED_OPERATORS]
ActivationName = Annotated[str, tuple(FORMULAS)]


@dataclass(frozen=True)
class Numerics:
    power_of_two: bool
    per_channel_weights: bool
    asymmetric_activations: bool
    takes_prequantized: bool


@dataclass(frozen=True)
class Limits:
    operators: tuple[OperatorName, ...]
    activations: tuple[ActivationName, ...]
    conv_kernels: Mapping[int, tuple[int, ...]]
    depthwise_kernels: Mapping[int, tuple[tuple[int, int], ...]]
    transposed_kernels: Mapping[int, tuple[int, ...]]
    pool_kernel: int
    pool_stride: int
    global_pool_cells: int
    matmul_rank: int
    movement_rank: int
    subgraph_ports: int
    subgraphs: int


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


@dataclass(frozen=True)
class Memory:
    l2_kb: int
    l3_kb: int
    ddr_gb_per_s: float

    @property
    def on_chip_bytes(self) -> int:
        return (self.l2_kb + self.l3_kb) * 1024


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
    limits: Limits
    accelerator: Accelerator
    memory: Memory
    arm: Arm
