"""Prints stages as the C of one CPU kernel."""

from collections.abc import Mapping, Sequence

from offramp.ir.loops.statements import Loop, Mark, Stage
from offramp.ir.te.expr import Expr, walk
from offramp.ir.te.tensor import Buffer
from offramp.targets.c.printer import INDENT, Printer
from offramp.targets.c.scalars import c_type, operation

_HINTS: dict[Mark | None, str] = {
    "vectorize": "OFR_VECTORIZE ",
    "unroll": "OFR_UNROLL ",
    "around_vectors": "OFR_AROUND_VECTORS ",
}


def emit_kernel(stages: Sequence[Stage], places: Mapping[Buffer | Expr, str], failure: str | None = None) -> str:
    """A kernel's source. `places` says where each buffer and symbolic size is, as a pointer found from `frame`.

    `failure` replaces the usual message for an index that is out of range.
    """
    message = f'"{failure}"' if failure else "OFR_INDEX_MESSAGE"
    lines, calls = ['#include "expression.h"', ""], []
    for number, stage in enumerate(stages):
        printer = _CpuPrinter(stage)
        lines += printer.function(f"KERNEL(stage{number})")
        used: list[Buffer | Expr] = [*printer.buffers, *printer.sizes]
        arguments = [places[one] for one in used] + ["begin", "end"] * stage.parallel
        call = f"ofr_report(frame, KERNEL(stage{number})({', '.join(arguments)}), {message});"
        if stage.parallel:
            task = f"static void KERNEL(task{number})(const void *closure, int begin, int end, void *workspace) {{"
            lines += [task, f"{INDENT}const struct ofr_frame *frame = closure;", INDENT + call, "}", ""]
            calls += _share(stage, number, places)
        else:
            calls.append(call)
    return "\n".join([*lines, routine(calls)])


def routine(statements: Sequence[str]) -> str:
    """The definition of a kernel's `ofr_routine`, whose statements see its arguments as `frame`."""
    return "\n".join(["OFR_DEFINE_ROUTINE(KERNEL(run)) {", *(INDENT + s for s in ("OFR_FRAME;", *statements)), "}", ""])


def _share(stage: Stage, number: int, places: Mapping[Buffer | Expr, str]) -> list[str]:
    (loop,) = stage.body
    assert isinstance(loop, Loop)
    names: dict[Expr, str] = {}
    for expr in walk([loop.stop]):
        if expr.op == "size":
            names[expr] = f"*(const int64_t *){places[expr]}"
        else:
            names[expr] = f"({operation(expr, [names[arg] for arg in expr.args])})" if expr.args else str(expr.value)
    return [f"ofr_share(frame, KERNEL(task{number}), {names[loop.stop]});"]


class _CpuPrinter(Printer):
    def function(self, name: str) -> list[str]:
        body = self.body()
        declared = [
            f"{'' if buffer is self.stage.buffer else 'const '}{c_type(buffer.dtype)} *restrict {pointer}"
            for buffer, pointer in self.buffers.items()
        ]
        declared += [f"const int64_t *size{number}" for number in range(len(self.sizes))]
        declared += ["int64_t begin", "int64_t end"] * self.stage.parallel
        lengths = [f"const int64_t {length} = *size{number};" for number, length in enumerate(self.sizes.values())]
        lines = [*lengths, *body, "return failed;"]
        return [f"static int {name}({', '.join(declared)}) {{", *(INDENT + line for line in lines), "}", ""]

    def loop_header(self, name: str, stop: str, mark: Mark | None, shared: bool) -> str:
        start, stop = ("begin", "end") if shared else ("0", stop)
        return f"{_HINTS.get(mark, '')}for (int64_t {name} = {start}; {name} < {stop}; {name}++)"
