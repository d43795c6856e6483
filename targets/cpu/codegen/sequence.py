"""Kernels that run other kernels: one after another, as a branch, or in a loop. `sequence.h` does the running."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from offramp.ir import Node, Value
from offramp.targets import memory
from offramp.targets.cpu.codegen.emitter import routine
from offramp.targets.cpu.codegen.sources import Sources
from offramp.targets.cpu.kernel import Kernel, aligned

Home = Callable[[Value], Value]  # from a value to the one whose memory holds it


@dataclass(frozen=True)
class Caller(Kernel):
    """A kernel that runs others. Their weights are already in the pool, so it has none of its own."""

    pieces: frozenset[tuple[int, int]] = frozenset()  # the offset and size of each piece of the pool that it reads


def _pieces(item: Kernel | bytes, sources: Sources) -> frozenset[tuple[int, int]]:
    """Where the weights of a kernel, or a constant, lie in the pool."""
    if isinstance(item, Caller):
        return item.pieces
    data = item if isinstance(item, bytes) else item.weights
    return frozenset([(sources.weights.add(data), len(data))] if data else [])


def first_offset(pieces: Iterable[tuple[int, int]], otherwise: int = 0) -> int:
    """A kernel counts its offsets from its first piece, so that kernels that differ only in weights share code."""
    return min((offset for offset, _ in pieces), default=otherwise)


def _place(items: Sequence[Kernel | bytes], sources: Sources) -> tuple[list[int], frozenset[tuple[int, int]]]:
    """The offset of each item's weights from the first of them all, and the pieces that they lie in."""
    each = [_pieces(item, sources) for item in items]
    pieces = frozenset().union(*each)
    first = first_offset(pieces)
    return [first_offset(own, first) - first for own in each], pieces


def _array(declaration: str, items: Iterable[object]) -> str:
    """With a spare item, since C has no empty arrays."""
    return "".join([f"static const {declaration}[] = {{\n", *(f"    {item},\n" for item in items), "    {0}};\n"])


def _source(tables: str, call: str) -> str:
    return f'#include "sequence.h"\n\n{tables}{routine([f"{call};"])}'


def _floats_to_check(kernel: Kernel, operand: Value) -> int:
    """A NaN must not become a code unnoticed. Conversions look for it as they go, and other kernels get a search first.

    A `where` is left alone, since that is how a model replaces NaN.
    """
    if isinstance(kernel, Caller) or kernel.checks_floats or not any(output.quant for output in kernel.outputs):
        return 0
    is_live_float = operand.type.storage == "float32" and not operand.is_constant and operand in kernel.inputs
    return operand.size if is_live_float and all(node.op != "where" for node in kernel.nodes) else 0


def sequence_kernel(
    kernels: Sequence[Kernel],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    home: Home,
    sources: Sources,
    reports: bool = False,
) -> Caller:
    """Runs `kernels` in order. With `reports`, it tells the context after each one, for profiles and taps.

    A value that is no input or output goes into the weights if it is constant, and otherwise into scratch memory.
    """
    slots = {value: f"{slot}, 0" for slot, value in enumerate([*inputs, *outputs])}
    operands = [[home(value) for value in (*kernel.inputs, *kernel.outputs)] for kernel in kernels]
    constants: dict[Value, bytes] = {}
    lifetimes: dict[Value, tuple[int, int]] = {}
    for step, values in enumerate(operands):
        for value in values:
            if value not in slots and value.data is not None:
                constants[value] = value.data.tobytes()
            elif value not in slots:
                lifetimes[value] = lifetimes.get(value, (step, step))[0], step
    buffers = [memory.Buffer(kernel.scratch_bytes, step, step) for step, kernel in enumerate(kernels)]
    plan = memory.plan(buffers + [memory.Buffer(value.type.nbytes, *life) for value, life in lifetimes.items()])
    slots |= {value: f"OFR_IN_SCRATCH, {at}" for value, at in zip(lifetimes, plan.offsets[len(kernels) :], strict=True)}
    offsets, pieces = _place([*kernels, *constants.values()], sources)
    slots |= {value: f"OFR_IN_WEIGHTS, {at}" for value, at in zip(constants, offsets[len(kernels) :], strict=True)}

    steps = [
        f"{{{{{sources.symbol(k.source)}, {weights}, {at}}}, {len(k.inputs)}, {len(k.outputs)}}}"
        for k, weights, at in zip(kernels, offsets, plan.offsets, strict=False)
    ]
    rows = (
        ", ".join(f"{{{slots[home(x)]}, {_floats_to_check(k, x)}}}" for x in (*k.inputs, *k.outputs)) for k in kernels
    )
    tables = _array("struct ofr_slot KERNEL(slots)", rows)
    tables += _array("struct ofr_step KERNEL(steps)", steps)
    source = _source(tables, f"ofr_run_steps(frame, KERNEL(steps), KERNEL(slots), {int(reports)})")
    nodes, workspace = tuple(n for k in kernels for n in k.nodes), max((k.workspace_bytes for k in kernels), default=0)
    return Caller(
        nodes, tuple(inputs), tuple(outputs), source, scratch_bytes=plan.size, workspace_bytes=workspace, pieces=pieces
    )


def _control_kernel(node: Node, bodies: Sequence[Kernel], sources: Sources, call: str, tables: str = "") -> Kernel:
    """The bodies never run at once, so they share their scratch memory."""
    offsets, pieces = _place(bodies, sources)
    callees = [f"{{{sources.symbol(body.source)}, {at}, 0}}" for body, at in zip(bodies, offsets, strict=True)]
    source = _source(tables + _array("struct ofr_callee KERNEL(bodies)", callees), call)
    scratch, workspace = max(body.scratch_bytes for body in bodies), max(body.workspace_bytes for body in bodies)
    return Caller(
        (node,), node.inputs, node.outputs, source, scratch_bytes=scratch, workspace_bytes=workspace, pieces=pieces
    )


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
