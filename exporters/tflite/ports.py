"""Moves the file's inputs and outputs inward, past the steps that only lead into and out of the integer network."""

import numpy as np

from offramp import ir
from offramp.exporters.names import port_names
from offramp.exporters.tflite.codes import as_codes
from offramp.ir import Function, Module, Node, Value
from offramp.ir import builder as b
from offramp.ir.passes.rearrangements import merge_rearrangements
from offramp.ir.passes.storage import keep_values_quantized
from offramp.ir.rewrite import clone, inline, replay
from offramp.ir.traits import computes

CHANNELS_LAST = (0, 2, 3, 1)


def move_ports(module: Module) -> tuple[Function, list[str]]:
    """The function that the file holds, and the inputs that became channels-last. Outputs keep their layout.

    Recurrent state leaves in the layout and the format in which it enters, so that it can be fed back as it is.
    """
    main, names = module.main, port_names(module)[0]
    formats = {node.outputs[0].type.storage for node in main.nodes if computes(node)}
    # Where a few layers were widened and the CPU works in floats anyway, an input is either bytes or floats.
    widest = 8 if "float32" in formats and not formats.isdisjoint(("int8", "uint8")) else 16
    steps = {param: _steps_in(main, param, widest) for param in main.params}
    starts = {param: nodes[-1].output if nodes else param for param, nodes in steps.items()}
    count = len(module.outputs)
    results = [_codes_behind(starts.get(value, value)) for value in main.results[:count]]
    for param, result in zip(main.params[len(module.input_names) :], main.results[count:], strict=True):
        results.append(starts[param] if result is param else _like_an_input(result, steps[param]))
    params = {value: ir.parameter(value.type, name) for value, name in zip(starts.values(), names, strict=True)}
    nodes = Function(main.name, main.params, results).nodes
    new = replay([node for node in nodes if params.keys().isdisjoint(node.outputs)], params)
    moved = Function(main.name, list(params.values()), [new.get(value, value) for value in results])
    transposed = [
        name for name, path in zip(names, steps.values(), strict=True) if any(map(_makes_channels_last, path))
    ]
    return merge_rearrangements(keep_values_quantized(moved)) if module.state else moved, transposed


def _steps_in(main: Function, param: Value, widest: int) -> list[Node]:
    """The conversion and the change of layout that all of an input goes through first.

    An input that is also an output keeps its layout, and leaves as the codes that it came in.
    """
    steps: list[Node] = []
    value, may_transpose = param, not main.is_result(param)
    while len(users := main.users[value]) == 1 and (value is param or not main.is_result(value)):
        (user,) = users
        if may_transpose and _makes_channels_last(user):
            may_transpose = False
        elif (
            user.op not in ("convert", "bitcast")
            or value.quant
            or not (quant := user.output.quant)
            or (user.op == "convert" and quant.bits > widest)
        ):
            break
        steps.append(user)
        value = user.output
    return steps


def _like_an_input(result: Value, steps: list[Node]) -> Value:
    """The layout changes first, so that it can cancel the change that made the result."""
    for step in filter(_makes_channels_last, steps):
        result = ir.apply(step.op, result, **step.attrs)
    for step in steps:
        result = result if _makes_channels_last(step) else clone(step, [result])[0]
    return result


def _makes_channels_last(node: Node) -> bool:
    """With one channel or one pixel, that transpose is a reshape."""
    shape = node.inputs[0].shape
    if node.op == "reshape" and len(shape) == 4 and 1 in (shape[1], shape[2] * shape[3]):
        return node.output.shape == tuple(shape[axis] for axis in CHANNELS_LAST)
    return node.op == "transpose" and node.attrs["axes"] == CHANNELS_LAST


def _codes_behind(result: Value) -> Value:
    step = result.producer("convert", "bitcast")
    return step.inputs[0] if step and step.inputs[0].quant and not result.quant else result


def with_ports_for_npu(function: Function) -> Function:
    """Vela fails on a port of booleans, so each holds 0 or 1 in int8. And an NPU can hand out only codes."""
    params = [ir.parameter(ir.TensorType(old.shape, "int8")) if old.dtype == "bool" else old for old in function.params]
    pairs = zip(params, function.params, strict=True)
    results = inline(function, [new if new is old else b.cast(new, "float32") > 0 for new, old in pairs])
    results = [b.cast(value, "int8") if value.dtype == "bool" else _constant_as_codes(value) for value in results]
    return Function(function.name, params, results)


def _constant_as_codes(value: Value) -> Value:
    """In 16 bits, if each element then keeps 8 of its own."""
    if not value.is_constant or value.type.storage != "float32" or not value.size:
        return value
    codes = as_codes(value.array, 16)
    return codes if np.allclose(codes.array, value.array, rtol=2**-9, atol=0) else value
