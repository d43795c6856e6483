"""What an estimate takes from outside the SoC's description: the Arm core, and the steps around the network."""

from dataclasses import replace
from typing import NamedTuple

from offramp.ir import Module
from offramp.partitioner.pipeline import Partition, priced
from offramp.targets.cpu.isa import FMA_F32
from offramp.targets.cpu.target import Target
from offramp.targets.mma import timing
from offramp.targets.soc import Arm, Soc

# Those of the AM62, the RK3568, and the Raspberry Pi 4 and 5.
_CLOCKS_GHZ = {"cortex-a53": 1.4, "cortex-a55": 1.8, "cortex-a72": 1.8, "cortex-a76": 2.4}
_SHARE_OF_PEAK = 0.65  # assumed for convolutions; the kernels reach about that share on x86


class Ends(NamedTuple):
    """Estimated milliseconds on the Arm cores, before the network and after it."""

    frame_ms: float = 0.0
    head_ms: float = 0.0


NO_ENDS = Ends()


def ends_of(network: Module, from_frame: Module, whole: Module, soc: Soc) -> Ends:
    """`from_frame` is the network behind a camera, and `whole` has the task's head as well."""
    bare, framed, both = (timing.estimate(module, soc).total_ms for module in (network, from_frame, whole))
    return Ends(max(framed - bare, 0.0), max(both - framed, 0.0))


def on_core(parts: Partition, target: Target) -> Partition:
    """The same partition, priced for one core of a Cortex-A target if the description has no CPU.

    No layer moves, so a bundle computes the same on every target.
    """
    if parts.soc.can_estimate or (clock := _CLOCKS_GHZ.get(target.name)) is None:
        return parts
    rates = {
        product: target.lanes * product.depth / cycles * clock * _SHARE_OF_PEAK
        for product, (cycles, _) in target.core.products.items()
        if product in target.products
    }
    int8 = max(rate for product, rate in rates.items() if product.dtype == "int8")
    soc = replace(parts.soc, arm=Arm(1, clock, target.core.second_level_bytes >> 10, rates[FMA_F32], int8))
    problem = priced(parts.source.main, parts.forms, soc, parts.bits, parts.problem.max_subgraphs)
    return replace(parts, soc=soc, problem=problem, core=f"one {target.name.title()} at {clock} GHz")
