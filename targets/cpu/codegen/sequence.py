"""Kernels that run other kernels: one after another, as a branch, or in a loop. `sequence.h` does the running."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate

from offramp.ir import Node, Value
from offramp.targets import memory
from offramp.targets.cpu.codegen.emitter import routine
from offramp.targets.cpu.codegen.kernels import Weights
from offramp.targets.cpu.codegen.sources import Sources
from offramp.targets.cpu.kernel import Kernel, aligned

Home = Callable[[Value], Value]  # from a value to the one whose memory holds it


def _array(declaration: str, items: Iterable[object]) -> str:
    """With a spare item, since C has no empty arrays."""
    return "".join([f"static const {declaration}[] = {{\n", *(f"    {item},\n" for item in items), "    {0}};\n"])


def _source(tables: str, call: str) -> str:
    return f'#include "sequence.h"\n\n{tables}{routine([f"{call};"])}'


def sequence_kernel(
    kernels: Sequence[Kernel],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    home: Home,
    sources: Sources,
    reports: bool = False,
) -> Kernel:
    """Whatever else the kernels read is a constant, which joins the weights, or lives in planned scratch."""
    slots = {value: f"{{{slot}, 0}}" for slot, value in enumerate([*inputs, *outputs])}
    operands = [[home(value) for value in (*kernel.inputs, *kernel.outputs)] for kernel in kernels]
    weights = Weights()
    lives: dict[Value, tuple[int, int]] = {}
    for step, values in enumerate(operands):
        for value in values:
            if value not in slots and value.data is not None:
                slots[value] = f"{{OFR_IN_WEIGHTS, {weights.add(value.data.tobytes())}}}"
            elif value not in slots:
                lives[value] = lives.get(value, (step, step))[0], step
    buffers = [memory.Buffer(kernel.scratch_bytes, step, step) for step, kernel in enumerate(kernels)]
    plan = memory.plan(buffers + [memory.Buffer(value.type.nbytes, *life) for value, life in lives.items()])
    slots |= {value: f"{{OFR_IN_SCRATCH, {at}}}" for value, at in zip(lives, plan.offsets[len(kernels) :], strict=True)}

    steps = [
        f"{{{{{sources.symbol(k.source)}, {weights.add(k.weights)}, {at}}}, {len(k.inputs)}, {len(k.outputs)}}}"
        for k, at in zip(kernels, plan.offsets, strict=False)
    ]
    tables = _array("struct ofr_slot KERNEL(slots)", (", ".join(map(slots.__getitem__, row)) for row in operands))
    tables += _array("struct ofr_step KERNEL(steps)", steps)
    source = _source(tables, f"ofr_run_steps(frame, KERNEL(steps), KERNEL(slots), {int(reports)})")
    nodes, workspace = tuple(n for k in kernels for n in k.nodes), max((k.workspace_bytes for k in kernels), default=0)
    return Kernel(nodes, tuple(inputs), tuple(outputs), source, weights.pack(), plan.size, workspace)


def control_kernel(node: Node, first: Kernel, second: Kernel, sources: Sources) -> Kernel:
    """An `if` of two branches, or a `while` of a condition and a body, which take turns with the same scratch."""
    weights, scratch = Weights(), aligned(max(first.scratch_bytes, second.scratch_bytes))
    callees = [f"{{{sources.symbol(body.source)}, {weights.add(body.weights)}, 0}}" for body in (first, second)]
    tables = _array("struct ofr_callee KERNEL(bodies)", callees)
    if node.op == "if":
        call = "ofr_run_if(frame, KERNEL(bodies))"
    else:
        sizes = [value.type.nbytes for value in node.outputs]
        *spares, scratch = accumulate(map(aligned, sizes), initial=scratch)
        tables += _array("struct ofr_carried KERNEL(carried)", map("{{{}, {}}}".format, sizes, spares))
        call = f"ofr_run_while(frame, KERNEL(bodies), {len(node.inputs)}, KERNEL(carried), {len(sizes)})"
    workspace = max(first.workspace_bytes, second.workspace_bytes)
    return Kernel((node,), node.inputs, node.outputs, _source(tables, call), weights.pack(), scratch, workspace)
