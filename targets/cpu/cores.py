"""What instructions cost on each kind of core, and what its caches hold. Tiles are chosen by these estimates."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from offramp.targets.cpu.isa import DOT2_I16, DOT4_I8, DOT8_I8, DOT16_I8, FMA_F32, MATRIX_I8, Product


@dataclass(frozen=True, eq=False)
class Core:
    """Costs are in cycles."""

    products: Mapping[Product, tuple[float, float]]  # a step of one vector of sums: its cost, and its latency
    vector: float  # any other vector instruction
    load: float  # of a vector, while the load pipes are the limit
    issue: float  # what a load or a loop's instruction adds, while the arithmetic is the limit
    stall: float = 0  # how long an in-order core waits for the result of the instruction before
    vectors_per_load: int = 2  # 2 or 4: the widest load that is no slower than narrower ones
    splits_loads: bool = False  # it loads a vector sooner in halves: see `kernels/isa/neon_in_order.h`
    first_level_bytes: int = 24 << 10  # what a kernel may count on keeping in each cache
    second_level_bytes: int = 256 << 10


# Two multiply pipes and two load pipes, as AMD's Zen 3 and Intel's Skylake have. AVX2 has a third pipe for additions.
X86_AVX512 = Core({FMA_F32: (0.5, 4.5), DOT2_I16: (1, 1.5), DOT4_I8: (1.5, 1.5)}, vector=0.5, load=0.5, issue=0.08)
X86_AVX2 = replace(
    X86_AVX512, products={FMA_F32: (0.5, 4.5), DOT2_I16: (0.69, 1.5), DOT4_I8: (1.03, 1.5)}, vector=0.345
)
# AMD's Zen 4, where a multiplication costs twice what another instruction does.
X86_VNNI = Core(
    dict.fromkeys((FMA_F32, DOT2_I16, DOT4_I8), (1, 5)), vector=0.5, load=0.75, issue=0.16, second_level_bytes=384 << 10
)
# Intel's Sapphire Rapids. A step of MATRIX_I8 is a whole product, with its loads.
X86_AMX = Core(
    {**dict.fromkeys((FMA_F32, DOT2_I16, DOT4_I8), (0.5, 4.5)), MATRIX_I8: (20, 52)},
    vector=0.5,
    load=0.5,
    issue=0.08,
    first_level_bytes=32 << 10,
    second_level_bytes=768 << 10,
)

# In order, with one 128-bit vector instruction a cycle. A load takes two cycles, of which one can overlap it.
CORTEX_A53 = Core(
    {FMA_F32: (1, 8), DOT2_I16: (2, 8), DOT4_I8: (3, 4), DOT16_I8: (3, 4)},
    vector=1,
    load=2,
    issue=1.2,
    stall=6,
    splits_loads=True,
    second_level_bytes=128 << 10,
)
CORTEX_A55 = Core(
    {FMA_F32: (1, 4), DOT2_I16: (2, 4), DOT4_I8: (1, 4)},
    vector=1,
    load=2,
    issue=0.4,
    stall=4,
    splits_loads=True,
    second_level_bytes=96 << 10,
)

# Out of order. Integer multiplications have one of the two vector pipes, and a byte chain's additions the other.
CORTEX_A72 = Core(
    {FMA_F32: (1, 7), DOT2_I16: (2, 4), DOT4_I8: (2, 4), DOT16_I8: (2, 4)},
    vector=0.8,
    load=1,
    issue=0.5,
    vectors_per_load=4,
)
CORTEX_A76 = Core(
    {FMA_F32: (0.5, 4), DOT2_I16: (2, 4), DOT4_I8: (0.5, 2), DOT8_I8: (0.25, 2)},
    vector=0.6,
    load=0.5,
    issue=0.25,
    vectors_per_load=4,
    first_level_bytes=48 << 10,
    second_level_bytes=192 << 10,
)

# For boards that mix both kinds of core, or have either: the out-of-order core's arithmetic in the small one's caches.
CORTEX_A53_OR_A72 = replace(
    CORTEX_A72, issue=1, stall=6, vectors_per_load=2, second_level_bytes=CORTEX_A53.second_level_bytes
)
CORTEX_A55_OR_A76 = replace(CORTEX_A76, issue=0.5, first_level_bytes=24 << 10, second_level_bytes=128 << 10)

# Cores that we know little about.
SMALL_CORE = replace(CORTEX_A53, issue=1.5, splits_loads=False)
UNKNOWN = Core({FMA_F32: (0.5, 4.5), DOT2_I16: (1, 1.5)}, vector=0.5, load=0.5, issue=0.08)
