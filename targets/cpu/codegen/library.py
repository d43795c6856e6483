"""Builds tensor expressions into a library of their own, around `include/standalone.c`."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from offramp.ir.loops.autoschedule import stages_of
from offramp.ir.loops.schedule import Loops
from offramp.ir.loops.statements import expressions, sizes_in
from offramp.ir.ops.registry import require
from offramp.ir.te.affine import Extent, index, terms_of
from offramp.ir.te.expr import Expr
from offramp.ir.te.tensor import Buffer, buffers_behind, describe_extent
from offramp.targets.cpu import toolchain
from offramp.targets.cpu.codegen.emitter import emit_kernel
from offramp.targets.cpu.standalone import Argument, Signature, seal
from offramp.targets.cpu.target import Target

ENTRY_POINT = Path(__file__).parents[1] / "include" / "standalone.c"


def library_source(arguments: Sequence[Buffer], schedules: Mapping[Buffer, Loops]) -> str:
    """The computed tensors among `arguments` are the outputs. One without a schedule gets the automatic one."""
    require(len(set(arguments)) == len(arguments), "a tensor is listed twice among the arguments")
    require(any(x.assignments for x in arguments), "no argument is computed; list the outputs after the inputs")
    needed = buffers_behind(arguments)
    temporaries = [x for x in needed if x not in arguments]
    for x in temporaries:
        require(x.assignments, f"the placeholder {x!r} is read, so it must be among the arguments")
    for x in schedules:
        require(x in needed, f"{x!r} has a schedule, but no output depends on it")
    stages = [stage for x in needed for stage in ([schedules[x].lower()] if x in schedules else stages_of(x))]
    sizes = sizes_in(index(extent) for x in arguments for extent in x.shape)
    used = [
        *(index(extent) for x in temporaries for extent in x.shape),
        *(e for s in stages for e in expressions(s.body)),
    ]
    for size in sizes_in(used):
        require(size in set(sizes), f"the size {size} is in no argument's shape, so a call could not decide it")

    tensors = [*arguments, *temporaries]
    slots: list[Buffer | Expr] = [*tensors, *sizes]
    kernel = emit_kernel(stages, {item: f"frame->tensors[{slot}]" for slot, item in enumerate(slots)})
    numbers = {size: number for number, size in enumerate(sizes)}
    counts = f"{len(arguments)}, {len(temporaries)}, {len(sizes)}"
    lines = ['#include "standalone.h"', "#define KERNEL(name) function_##name", kernel]
    lines += ["static const struct ofr_declared declared[] = {", *(_declaration(x, numbers) for x in tensors), "};"]
    return "\n".join([*lines, f"const struct ofr_function ofr_function = {{KERNEL(run), {counts}, declared}};", ""])


def _declaration(x: Buffer, sizes: Mapping[Expr, int]) -> str:
    def extent(length: Extent) -> str:
        terms, offset = terms_of(length)
        size, scale = next(((sizes[term], k) for term, k in terms.items()), ("OFR_FIXED", 0))
        return f"{{{size}, {scale}, {offset}}}"

    fields = f'"{x.name}", "{x.dtype}", {np.dtype(x.dtype).itemsize}, {int(bool(x.assignments))}, {x.rank}'
    return f"    {{{fields}, {{{', '.join(map(extent, x.shape)) or '{0}'}}}}},"


def build_function(name: str, arguments: Sequence[Buffer], schedules: Mapping[Buffer, Loops], target: Target) -> bytes:
    """The contents of the library file."""
    source = library_source(arguments, schedules)
    with tempfile.TemporaryDirectory(prefix="offramp-") as folder:
        sources = [*toolchain.write_sources({"function.c": source}, Path(folder)), toolchain.Source(ENTRY_POINT)]
        toolchain.build_library(sources, target, Path(folder, "function.so"))
        library = Path(folder, "function.so").read_bytes()
    shapes = [tuple(n if isinstance(n, int) else describe_extent(n) for n in x.shape) for x in arguments]
    described = (
        Argument(x.name, x.dtype, shape, bool(x.assignments)) for x, shape in zip(arguments, shapes, strict=True)
    )
    return seal(library, Signature(name, target.name, target.machine, target.features, tuple(described), source))
