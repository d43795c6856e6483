"""Kernels that run other kernels: one after another, as a branch, or in a loop. `sequence.h` does the running."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from offramp.ir import Node, Value
from offramp.targets import memory
from offramp.targets.cpu.codegen.emitter import routine
from offramp.targets.cpu.codegen.sources import Sources
from offramp.targets.cpu.kernel import Kernel, Weights, aligned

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
    """Runs `kernels` in order. With `reports`, it tells the context after each one, for profiles and taps.

    A value that is no input or output goes into the weights if it is constant, and otherwise into scratch memory.
    """
    slots = {value: f"{{{slot}, 0}}" for slot, value in enumerate([*inputs, *outputs])}
    operands = [[home(value) for value in (*kernel.inputs, *kernel.outputs)] for kernel in kernels]
    weights = Weights()
    lifetimes: dict[Value, tuple[int, int]] = {}
    for step, values in enumerate(operands):
        for value in values:
            if value not in slots and value.data is not None:
                slots[value] = f"{{OFR_IN_WEIGHTS, {weights.add(value.data.tobytes())}}}"
            elif value not in slots:
                lifetimes[value] = lifetimes.get(value, (step, step))[0], step
    buffers = [memory.Buffer(kernel.scratch_bytes, step, step) for step, kernel in enumerate(kernels)]
    plan = memory.plan(buffers + [memory.Buffer(value.type.nbytes, *life) for value, life in lifetimes.items()])
    slots |= {
        value: f"{{OFR_IN_SCRATCH, {at}}}" for value, at in zip(lifetimes, plan.offsets[len(kernels) :], strict=True)
    }

    steps = [
        f"{{{{{sources.symbol(k.source)}, {weights.add(k.weights)}, {at}}}, {len(k.inputs)}, {len(k.outputs)}}}"
        for k, at in zip(kernels, plan.offsets, strict=False)
    ]
    tables = _array("struct ofr_slot KERNEL(slots)", (", ".join(map(slots.__getitem__, row)) for row in operands))
    tables += _array("struct ofr_step KERNEL(steps)", steps)
    source = _source(tables, f"ofr_run_steps(frame, KERNEL(steps), KERNEL(slots), {int(reports)})")
    nodes, workspace = tuple(n for k in kernels for n in k.nodes), max((k.workspace_bytes for k in kernels), default=0)
    return Kernel(nodes, tuple(inputs), tuple(outputs), source, weights.pack(), plan.size, workspace)


def _control_kernel(node: Node, bodies: Sequence[Kernel], sources: Sources, call: str, tables: str = "") -> Kernel:
    """The bodies never run at once, so they share their scratch memory."""
    weights = Weights()
    callees = [f"{{{sources.symbol(body.source)}, {weights.add(body.weights)}, 0}}" for body in bodies]
    source = _source(tables + _array("struct ofr_callee KERNEL(bodies)", callees), call)
    scratch, workspace = max(body.scratch_bytes for body in bodies), max(body.workspace_bytes for body in bodies)
    return Kernel((node,), node.inputs, node.outputs, source, weights.pack(), scratch, workspace)


def if_kernel(node: Node, then: Kernel, otherwise: Kernel, sources: Sources) -> Kernel:
    return _control_kernel(node, [then, otherwise], sources, "ofr_run_if(frame, KERNEL(bodies))")


def while_kernel(node: Node, condition: Kernel, body: Kernel, in_place: Sequence[bool], sources: Sources) -> Kernel:
    """Each carried value has a spare copy in scratch, unless the body updates it `in_place`."""
    scratch, carried = aligned(max(condition.scratch_bytes, body.scratch_bytes)), []
    for value, updated in zip(node.outputs, in_place, strict=True):
        carried.append(f"{{{value.type.nbytes}, {scratch}, {int(updated)}}}")
        scratch += 0 if updated else aligned(value.type.nbytes)
    call = f"ofr_run_while(frame, KERNEL(bodies), {len(node.inputs)}, KERNEL(carried), {len(carried)})"
    tables = _array("struct ofr_carried KERNEL(carried)", carried)
    return replace(_control_kernel(node, [condition, body], sources, call, tables), scratch_bytes=scratch)
