"""Gives each layer its kernel, by one table of patterns. A fusion changes no bit of an integer result."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from offramp.ir import Function, Node
from offramp.ir.traits import WEIGHTED
from offramp.targets.cpu.kernel import Kernel
from offramp.targets.cpu.target import Target
from offramp.targets.cpu.tuned import attention, cached_attention, camera, convolutions, matmul, simple, small_weights
from offramp.targets.cpu.tuned.context import Context, KernelOptions


@dataclass(frozen=True)
class Pattern:
    """`match` is given the last node of a possible kernel, and may take in the nodes that feed it."""

    match: Callable[[Context, Node], Kernel | None]
    ops: tuple[str, ...] = ()  # what that node may be; empty for any
    hides_codes: bool = False  # a quantized layer's result is never stored


# The first that matches wins, so longer patterns come first.
PATTERNS = (
    Pattern(convolutions.with_integer_residual, ("add", "sub"), hides_codes=True),
    Pattern(convolutions.with_table, hides_codes=True),
    Pattern(convolutions.with_float_residual, ("add",)),
    Pattern(convolutions.with_gelu, ("activation",)),
    Pattern(convolutions.with_gains, ("mul",)),
    Pattern(convolutions.into_depthwise, ("conv2d",)),
    Pattern(convolutions.alone, WEIGHTED),
    Pattern(small_weights.gather, ("gather",)),
    Pattern(camera.resample_frame, ("resample_frame",)),
    Pattern(cached_attention.over_valid_rows, ("cached_attention",)),
    Pattern(attention.in_bands, ("matmul", "transpose")),
    Pattern(matmul.alone, ("matmul", "transpose")),
    Pattern(simple.table_chain, hides_codes=True),
    Pattern(simple.float_gelu, ("activation",)),
    Pattern(simple.alone),
)


def _select(context: Context, node: Node, taken: set[Node]) -> Kernel | None:
    for pattern in PATTERNS:
        applies = (not pattern.ops or node.op in pattern.ops) and not (pattern.hides_codes and context.options.tap_all)
        if applies and (kernel := pattern.match(context, node)) and taken.isdisjoint(kernel.nodes):
            return kernel
    return None


def tuned_kernels(
    function: Function, target: Target, options: KernelOptions | None = None, left_out: Iterable[Node] = ()
) -> list[Kernel]:
    """Kernels for those of the function's own nodes that have one. No node is in two kernels."""
    context = Context(function, target, options or KernelOptions())
    kernels: list[Kernel] = []
    taken = set(left_out)
    for node in reversed(function.nodes):  # so that a reader can absorb what feeds it
        if node not in taken and not node.bodies and (kernel := _select(context, node, taken)):
            kernels.append(kernel)
            taken.update(kernel.nodes)
    return kernels[::-1]
