"""Prints each stage as one GPU kernel, and works out how it is launched.

A loop that is spread over blocks or threads steps by their number (a grid-stride loop). So any launch gives the right
result, and the launcher may shrink one to the device's limits.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from offramp.errors import OfframpError
from offramp.ir.loops.autoschedule import gpu_stages_of
from offramp.ir.loops.function import LoweredFunction, lower_function
from offramp.ir.loops.schedule import Loops
from offramp.ir.loops.statements import BINDINGS, Local, Loop, Mark, Stage, expressions, statements
from offramp.ir.te.affine import index
from offramp.ir.te.expr import Expr, walk
from offramp.ir.te.tensor import Buffer
from offramp.targets.c.printer import INDENT, Printer
from offramp.targets.c.scalars import c_type
from offramp.targets.cpu.standalone import Signature, describe_arguments, seal
from offramp.targets.gpu.cuda import compile_to_ptx
from offramp.targets.gpu.program import Declared, Launch, Program, to_formula

GPU_TARGETS = ("opencl", "cuda")  # each has a prelude of its name, which defines the OFR_ macros
BLOCK_THREADS = 256  # for a parallel loop: a multiple of every warp and wavefront
MAX_LOCAL = 256  # running totals in one thread's private memory
_SCALAR_HEADER = Path(__file__).parents[1] / "cpu" / "include" / "scalar.h"


class _GpuPrinter(Printer):
    """Many GPUs cannot compute in float16, so it is held in a float, and rounded after each operation."""

    def kernel(self, name: str) -> list[str]:
        lines = [*self.body(), "if (failed) *status = 1;"]
        declared = [
            f"OFR_GLOBAL {'' if buffer is self.stage.buffer else 'const '}"
            f"{'ofr_half' if buffer.dtype == 'float16' else c_type(buffer.dtype)} *OFR_RESTRICT {pointer}"
            for buffer, pointer in self.buffers.items()
        ]
        declared += [*(f"const int64_t {length}" for length in self.sizes.values()), "OFR_GLOBAL int *status"]
        return [f"OFR_KERNEL void {name}({', '.join(declared)}) {{", *(INDENT + line for line in lines), "}", ""]

    def loop_header(self, name: str, stop: str, mark: Mark | None, shared: bool) -> str:
        start, step = "0", "1"
        if shared:
            start, step = "OFR_BLOCK(x) * OFR_THREADS(x) + OFR_THREAD(x)", "OFR_BLOCKS(x) * OFR_THREADS(x)"
        elif mark in BINDINGS:
            level, dimension = mark.split("Idx.")
            start, step = f"OFR_{level.upper()}({dimension})", f"OFR_{level.upper()}S({dimension})"
        hint = '_Pragma("unroll") ' if mark == "unroll" else ""
        return f"{hint}for (int64_t {name} = {start}; {name} < {stop}; {name} += {step})"

    def value_type(self, dtype: str) -> str:
        return "float" if dtype == "float16" else c_type(dtype)

    def operation(self, expr: Expr, operands: Sequence[str]) -> str:
        if expr.dtype != "float16":
            return super().operation(expr, operands)
        if expr.op == "cast":
            return f"ofr_round_half_{'float64' if expr.args[0].dtype == 'float64' else 'float32'}({operands[0]})"
        return f"ofr_round_half_float32({super().operation(expr, operands)})"

    def load(self, buffer: Buffer, at: str) -> str:
        packed = buffer.dtype == "float16" and not self.is_local(buffer)
        return f"ofr_load_half({at}, {self.pointer(buffer)})" if packed else super().load(buffer, at)

    def store(self, buffer: Buffer, at: str, value: str) -> str:
        packed = buffer.dtype == "float16" and not self.is_local(buffer)
        return f"ofr_store_half({value}, {at}, {self.pointer(buffer)});" if packed else super().store(buffer, at, value)


def build_gpu_function(name: str, arguments: Sequence[Buffer], schedules: Mapping[Buffer, Loops], target: str) -> bytes:
    """The contents of the exported file. Needs no GPU."""
    function = lower_function(arguments, schedules, gpu_stages_of)
    tensors = [*function.arguments, *function.temporaries]
    size_numbers = {size: number for number, size in enumerate(function.sizes)}
    lines, launches = [], []
    for number, stage in enumerate(function.stages):
        _require_small_locals(stage)
        printer, kernel = _GpuPrinter(stage), f"{name}_kernel{number}"
        lines += printer.kernel(kernel)
        blocks, threads = ([to_formula(extent, function.sizes) for extent in level] for level in _geometry(stage))
        slots, sizes = list(map(tensors.index, printer.buffers)), [size_numbers[size] for size in printer.sizes]
        launches.append(Launch(kernel, slots, sizes, blocks, threads))
    source = "\n".join(lines)
    code = _with_prelude(source, target)
    declared = [Declared(x.name, x.dtype, list(map(function.linear, x.shape)), bool(x.assignments)) for x in tensors]
    program = Program(compile_to_ptx(code) if target == "cuda" else code, declared, launches, _uses_float64(function))
    return seal(b"", Signature(name, target, "gpu", (), describe_arguments(arguments), source, asdict(program)))


def _geometry(stage: Stage) -> tuple[list[Expr], list[Expr]]:
    """How many blocks, and how many threads in each, give every point of the spread loops a thread."""
    loops = [statement for statement in statements(stage.body) if isinstance(statement, Loop)]
    extents = {loop.mark: loop.axis.extent for loop in loops}
    if stage.parallel:
        blocks = (loops[0].stop + (BLOCK_THREADS - 1)) // BLOCK_THREADS
        extents = {"blockIdx.x": blocks, "threadIdx.x": index(BLOCK_THREADS)}
    counts = [extents.get(binding, index(1)) for binding in BINDINGS]
    return counts[:3], counts[3:]


def _require_small_locals(stage: Stage) -> None:
    if any(isinstance(one, Local) and one.buffer.size > MAX_LOCAL for one in statements(stage.body)):
        raise OfframpError(
            f"illegal schedule: the loops inside the reduction of {stage.buffer.name} need more than {MAX_LOCAL} "
            "running totals in each GPU thread; split them"
        )


def _uses_float64(function: LoweredFunction) -> bool:
    return any(expr.dtype == "float64" for stage in function.stages for expr in walk(expressions(stage.body)))


def _with_prelude(source: str, target: str) -> str:
    """Both dialects overload the C library's functions under their plain names, where Clang has built-ins."""

    def plain(found: re.Match[str]) -> str:
        return f"ofr_{found[1]}" if found[1] in ("inf", "nan") else found[1]

    portable = re.sub(r"\b__builtin_(inf|erf|\w+?)f?(?=\()", plain, _SCALAR_HEADER.read_text("utf-8") + source)
    return Path(__file__).with_name(f"{target}.h").read_text("utf-8") + portable
