"""Builds tensor expressions into a library of their own, around `include/standalone.c`."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from offramp.ir.loops.autoschedule import stages_of
from offramp.ir.loops.function import LoweredFunction, lower_function
from offramp.ir.loops.schedule import Loops
from offramp.ir.te.affine import Extent
from offramp.ir.te.expr import Expr
from offramp.ir.te.tensor import Buffer
from offramp.targets import toolchain
from offramp.targets.cpu.codegen.emitter import emit_kernel
from offramp.targets.cpu.standalone import Signature, describe_arguments, seal
from offramp.targets.cpu.target import Target

ENTRY_POINT = Path(__file__).parents[1] / "include" / "standalone.c"


def library_source(function: LoweredFunction) -> str:
    arguments, temporaries, sizes = function.arguments, function.temporaries, function.sizes
    tensors = [*arguments, *temporaries]
    slots: list[Buffer | Expr] = [*tensors, *sizes]
    kernel = emit_kernel(function.stages, {item: f"frame->tensors[{slot}]" for slot, item in enumerate(slots)})
    counts = f"{len(arguments)}, {len(temporaries)}, {len(sizes)}"
    lines = ['#include "standalone.h"', "#define KERNEL(name) function_##name", kernel]
    lines += ["static const struct ofr_declared declared[] = {", *(_declaration(x, function) for x in tensors), "};"]
    return "\n".join([*lines, f"const struct ofr_function ofr_function = {{KERNEL(run), {counts}, declared}};", ""])


def _declaration(x: Buffer, function: LoweredFunction) -> str:
    def extent(length: Extent) -> str:
        size, scale, offset = function.linear(length)
        return f"{{{'OFR_FIXED' if size is None else size}, {scale}, {offset}}}"

    fields = f'"{x.name}", "{x.dtype}", {np.dtype(x.dtype).itemsize}, {int(bool(x.assignments))}, {x.rank}'
    return f"    {{{fields}, {{{', '.join(map(extent, x.shape)) or '{0}'}}}}},"


def build_function(name: str, arguments: Sequence[Buffer], schedules: Mapping[Buffer, Loops], target: Target) -> bytes:
    """The contents of the library file."""
    source = library_source(lower_function(arguments, schedules, stages_of))
    with tempfile.TemporaryDirectory(prefix="offramp-") as folder:
        sources = [*toolchain.write_sources({"function.c": source}, Path(folder)), toolchain.Source(ENTRY_POINT)]
        toolchain.build_library(sources, target, Path(folder, "function.so"))
        library = Path(folder, "function.so").read_bytes()
    return seal(
        library, Signature(name, target.name, target.machine, target.features, describe_arguments(arguments), source)
    )
