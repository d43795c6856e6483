"""Branches, loops, calls and resource variables."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from offramp.frontends.tflite.graph import Context
from offramp.frontends.tflite.table import Operand, Virtual, converts
from offramp.ir import Value, control
from offramp.ir import builder as b
from offramp.ir.refusals import Unsupported


@dataclass(frozen=True)
class Handle(Virtual):
    objection = "a variable's handle can only be read, assigned, or handed to a branch or loop"
    container: bytes
    name: bytes


@converts("VAR_HANDLE")
def var_handle(*, container: bytes | None = None, shared_name: bytes | None = None) -> Handle:
    return Handle(container or b"", shared_name or b"")


@converts("READ_VARIABLE", takes=(Handle,), copies_codes=True)
def read_variable(handle: Handle, *, op: Context) -> Value:
    if handle not in op.importer.variables:
        raise Unsupported(f"the variable {handle.name.decode(errors='replace')!r} is read before it is given a value")
    return op.importer.variables[handle]


@converts("ASSIGN_VARIABLE", takes=(Handle,), note="a variable keeps its shape")
def assign_variable(handle: Handle, value: Value, *, op: Context) -> list[Value]:
    if held := op.importer.variables.get(handle):
        if (held.shape, held.type.storage) != (value.shape, value.type.storage):
            raise Unsupported(f"it changes a variable from {held.type} to {value.type}; types must be static")
        value = b.bitcast(value, held.quant or held.dtype)
    op.importer.variables[handle] = value
    return []


@converts("CALL_ONCE", note="runs at compile time")
def call_once(*, init_subgraph_index: int, op: Context) -> list[Value]:
    """What it assigns is the state before the first run."""
    before = dict(op.importer.variables)
    op.importer.call(init_subgraph_index, [])
    for key, value in list(op.importer.variables.items()):
        if value is not before.get(key):
            if key in before or not value.is_constant:
                raise Unsupported("it must give each variable its first value, and a constant one")
            op.importer.declare(key, value)
    return []


@converts("STABLEHLO_COMPOSITE", ignores=("name", "composite_attributes", "version"), note="as its decomposition")
def composite(*operands: Value, decomposition_subgraph_index: int, op: Context) -> list[Operand]:
    return op.importer.call(decomposition_subgraph_index, operands)


def _changing_variables(op: Context) -> list[Hashable]:
    """The variables that have to pass through an operator's subgraphs, as extra results."""
    inside = list(op.importer.within([op.operator]))
    handles: dict[object, Handle] = {
        inner.outputs[0]: var_handle(**inner.options) for inner in inside if inner.type == "VAR_HANDLE"
    }
    written: set[Hashable] = {tensor for inner in inside for tensor in inner.inputs if tensor and tensor.is_variable}
    written |= {handles.get(inner.inputs[0]) for inner in inside if inner.type == "ASSIGN_VARIABLE"}
    handed_in = None in written  # such a handle could be any variable's
    return [key for key in op.importer.variables if handed_in or key in written]


def _values(operands: Sequence[Operand]) -> list[Value]:
    for operand in operands:
        if isinstance(operand, Virtual):
            raise Unsupported(operand.objection)
    return [operand for operand in operands if isinstance(operand, Value)]


def _require_static(what: str, first: Sequence[Value], second: Sequence[Value]) -> None:
    for one, other in zip(first, second, strict=True):
        if one.shape != other.shape:
            raise Unsupported(f"{what} {list(one.shape)} and {list(other.shape)}; shapes must be static")


def _isolated(
    op: Context, index: int, arguments: Sequence[Operand], variables: dict[Hashable, Value]
) -> tuple[list[Operand], list[Value]]:
    """A subgraph's results and what it leaves in `variables`, with no effect on those outside."""
    outside = op.importer.variables
    op.importer.variables = outside | variables
    try:
        results = op.importer.call(index, arguments)
        if op.importer.variables.keys() != outside.keys():
            raise Unsupported("a variable gets its first value inside it; initialize the variable beforehand")
        return results, [op.importer.variables[key] for key in variables]
    finally:
        op.importer.variables = outside


def _without_variables(op: Context, keys: Sequence[Hashable], results: Sequence[Value]) -> list[Value]:
    count = len(results) - len(keys)
    op.importer.variables.update(zip(keys, results[count:], strict=True))
    return list(results[:count])


@converts("IF", takes=(Handle,), note="both branches give the same shapes")
def if_(
    flag: Value, *operands: Operand, then_subgraph_index: int, else_subgraph_index: int, op: Context
) -> list[Value]:
    keys, traced = _changing_variables(op), []

    def branch(index: int) -> list[Value]:
        results, variables = _isolated(op, index, operands, {key: op.importer.variables[key] for key in keys})
        traced.append(_values([*results, *variables]))
        _require_static("its branches give", traced[0], traced[-1])
        return traced[-1]

    results = control.cond(flag, lambda: branch(then_subgraph_index), lambda: branch(else_subgraph_index))
    return _without_variables(op, keys, results)


@converts("WHILE", takes=(Handle,), note="what it carries keeps its shape")
def while_(*operands: Operand, cond_subgraph_index: int, body_subgraph_index: int, op: Context) -> list[Operand]:
    """What the body only passes on is not carried, so weights and shapes stay constants inside it."""
    graph, keys = op.importer.subgraph(body_subgraph_index), _changing_variables(op)
    slots = [at for at, (old, new) in enumerate(zip(graph.inputs, graph.outputs, strict=True)) if old is not new]

    def merged(carried: Sequence[Value]) -> list[Operand]:
        changing = dict(zip(slots, carried, strict=False))
        return [changing.get(at, operand) for at, operand in enumerate(operands)]

    def trace(index: int, carried: Sequence[Value]) -> tuple[list[Operand], list[Value]]:
        return _isolated(op, index, merged(carried), dict(zip(keys, carried[len(slots) :], strict=True)))

    def condition(*carried: Value) -> Value:
        results, variables = trace(cond_subgraph_index, carried)
        if variables != list(carried[len(slots) :]):
            raise Unsupported("its condition changes a variable")
        (flag,) = _values(results)
        return flag

    def body(*carried: Value) -> list[Value]:
        results, variables = trace(body_subgraph_index, carried)
        updated = _values([*(results[at] for at in slots), *variables])
        _require_static("one pass takes and gives", carried, updated)
        return updated

    initial = _values([*(operands[at] for at in slots), *(op.importer.variables[key] for key in keys)])
    return merged(_without_variables(op, keys, control.while_loop(condition, body, initial)))
