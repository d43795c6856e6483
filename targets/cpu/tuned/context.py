"""What a user can choose about the tuned kernels, and what each of their patterns is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from offramp.ir import Function, Node, Value
from offramp.targets.cpu.kernel import Kernel
from offramp.targets.cpu.target import Target
from offramp.targets.cpu.tuned.epilogue import Tail
from offramp.targets.cpu.tuned.shape import KernelPlan, Tiling
from offramp.targets.layers.definitions import Convolution

Chooser = Callable[[Convolution, Tail, Sequence[Tiling]], Tiling]


def cheapest(layer: Convolution, tail: Tail, candidates: Sequence[Tiling]) -> Tiling:
    return min(candidates, key=lambda tiling: tiling.cost())


@dataclass(frozen=True)
class KernelOptions:
    tap_all: bool = False  # no fusion may hide a quantized tensor from `compare` or a dump
    choose: Chooser = cheapest


@dataclass(frozen=True)
class Context:
    function: Function
    target: Target
    options: KernelOptions


def kernel_of(plan: KernelPlan, nodes: Sequence[Node], inputs: Sequence[Value]) -> Kernel:
    return Kernel(tuple(nodes), tuple(inputs), nodes[-1].outputs, plan.source, plan.weights, 0, plan.workspace_bytes)
