"""From a module to a program for a Cortex-M: a routine for each kernel, and a place for everything in one arena.

1. Subgraphs dissolve into `main`, so that one plan covers all the tensors, and dead filters go.
2. Each node gets a kernel (`selection.py`).
3. The kernels are put in the order of the lowest peak (`order.py`).
4. Those around the peak run together in bands of rows, if that saves enough (`bands.py`).
5. Tensors and scratch get their places, with outputs over their inputs (`arena.py`).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from offramp.errors import OfframpError
from offramp.ir import Function, Module, Node, Value
from offramp.ir.passes.dead_filters import drop_dead_filters
from offramp.ir.rewrite import inline, rewrite
from offramp.targets.cpu.codegen.generator import Generator, KernelOrder
from offramp.targets.cpu.codegen.sequence import first_offset, sequence_kernel
from offramp.targets.cpu.codegen.sources import Sources
from offramp.targets.cpu.cortex_m.arena import Arena, plan_arena
from offramp.targets.cpu.cortex_m.bands import Banded, in_bands
from offramp.targets.cpu.cortex_m.calls import Call, Tensors
from offramp.targets.cpu.cortex_m.order import lowest_peak_order
from offramp.targets.cpu.cortex_m.selection import cortex_m_kernels
from offramp.targets.cpu.cortex_m.streams import Streamed, aligned
from offramp.targets.cpu.target import Target
from offramp.targets.cpu.tuned import KernelOptions
from offramp.targets.cpu.tuned.context import cheapest
from offramp.targets.cpu.tuned.epilogue import Tail
from offramp.targets.cpu.tuned.shape import Tiling
from offramp.targets.layers.definitions import Convolution
from offramp.targets.layers.lowering import run_layer
from offramp.targets.program import Entry, Program, Routine, Step, store_states

_BANDS = (12, 24, 48, 96, 192)  # only a budget asks for more than the first
_WORTH_BANDS = 0.9  # of the RAM without them; they cost a few percent more instructions


@dataclass(frozen=True)
class Firmware:
    """A program of one entry. In the arena's `offsets`, a routine's number stands for its scratch and workspace."""

    program: Program
    arena: Arena


def generate_firmware(
    module: Module, target: Target, options: KernelOptions, arena_bytes: int | None = None
) -> Firmware:
    """It works harder to come within `arena_bytes`, and returns its smallest plan if it cannot."""
    if module.others:
        raise OfframpError(f"a {target.name} library has one shape for each input, so no list of shapes, nor --context")
    main = _without_subgraphs(module.main)
    module = replace(module, main=main if options.tap_all else drop_dead_filters(main, run_layer))
    generator = Generator(target, replace(options, choose=_without_winograd), cortex_m_kernels)
    order = generator.order_kernels(module.main)
    inputs, outputs = len(module.input_names), len(module.output_names)
    tensors = Tensors(
        module.main.params,
        {*order.results, *(module.inputs[name] for name in module.defaults)},
        {*module.main.params[inputs:], *order.results[outputs:]},
    )
    plain = calls = lowest_peak_order([Call.of(kernel, order.home) for kernel in order.kernels], tensors)
    arena = plan_arena(calls, tensors)
    for bands in () if options.tap_all else _BANDS:
        is_over = arena_bytes is not None and arena.size > arena_bytes
        if is_over or bands == _BANDS[0]:
            smaller = plan_arena(banded := in_bands(plain, tensors, bands), tensors)
            if smaller.size < arena.size * (1 if is_over else _WORTH_BANDS):
                calls, arena = banded, smaller

    sources = generator.sources
    routines = tuple(_routine(f"step_{number}", call, order, sources) for number, call in enumerate(calls))
    entries = (Entry(module, routines, order.results),)
    states = store_states(entries, sources.weights)
    return Firmware(Program(target, entries, states, sources.weights.pack(), sources.files()), arena)


def _without_winograd(layer: Convolution, tail: Tail, candidates: Sequence[Tiling]) -> Tiling:
    """Its transformed weights would take several times the flash."""
    return cheapest(layer, tail, [tiling for tiling in candidates if not tiling.name.startswith("winograd")])


def _without_subgraphs(main: Function) -> Function:
    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        return inline(node.attrs["function"], inputs) if node.attrs.get("device") == "accelerator" else None

    return rewrite(main, rule)


def _routine(name: str, call: Call, order: KernelOrder, sources: Sources) -> Routine:
    kernel = call.kernel(sources) if isinstance(call, Banded) else call.kernels[0]
    if isinstance(call, Banded) or isinstance(kernel, Streamed):
        offset, size = sources.weights.add(kernel.weights), len(kernel.weights)
    else:  # it may read constants, or run other kernels
        kernel = caller = sequence_kernel([kernel], call.inputs, call.outputs, order.home, sources)
        offset, size = first_offset(caller.pieces), sum(size for _, size in caller.pieces)
    scratch, symbol = call.scratch_bytes - aligned(kernel.workspace_bytes), sources.symbol(kernel.source)
    step = Step(kernel.nodes, call.kernels[-1].outputs)
    return Routine(
        name, symbol, "cpu", call.inputs, call.outputs, offset, size, scratch, kernel.workspace_bytes, (step,)
    )
