"""The verifier. Nodes are checked as they are made; this checks them again, and what only a whole graph shows."""

from offramp.errors import GraphError
from offramp.ir.graph import Function, Module, Value
from offramp.ir.make import infer_types
from offramp.ir.ops import OPS
from offramp.ir.ops.registry import require
from offramp.ir.types import TensorType


def verify_function(function: Function) -> None:
    defined = set(function.params)
    require(len(defined) == len(function.params), f"{function.name} lists a parameter twice")
    require(not any(value.node or value.is_constant for value in defined), f"{function.name} has a bound parameter")

    def check(value: Value) -> None:
        if value.data is not None:
            stored = (value.data.shape, value.data.dtype.name)
            require(stored == (value.shape, value.type.storage), f"a constant {value.type} holds {stored}")
        else:
            require(value in defined, f"{value!r} is read in {function.name} but belongs to another function")
            require(not value.quant or value.quant.axis is None, f"{value!r} has per-axis scales but is no constant")

    for node in function.nodes:
        try:
            for value in node.inputs:
                check(value)
            control = OPS[node.op].kind == "control"
            found = [value.type if control else value.type.with_quant(None) for value in node.outputs]
            require(found == infer_types(node.op, node.inputs, node.attrs), "its result types do not fit its operands")
            for body in node.bodies:
                verify_function(body)
        except GraphError as error:
            raise GraphError(f"{node.name}: {error}") from None
        defined.update(node.outputs)
    for value in function.results:
        check(value)


def verify(module: Module) -> None:
    shapes = {tuple(value.shape for value in entry.inputs.values()) for entry in module.entries}
    require(len(shapes) == len(module.entries), "two entries take inputs of the same shapes")
    for entry in module.entries:
        _verify_entry(entry)
    states = {tuple(value.type for value in entry.main.params[len(module.input_names) :]) for entry in module.entries}
    require(len(states) == 1, "the entries store their state in different ways")


def _verify_entry(module: Module) -> None:
    main, inputs, outputs = module.main, len(module.input_names), len(module.output_names)
    verify_function(main)
    require(len(set(module.input_names)) == inputs, "two inputs have the same name")
    require(len(main.params) == inputs + len(module.state), "the inputs and the state do not match the parameters")
    require(len(main.results) == outputs + len(module.state), "the outputs and the state do not match the results")
    for before, after, initial in zip(main.params[inputs:], main.results[outputs:], module.state, strict=True):
        fits = before.type == after.type and (initial.shape, initial.dtype.name) == (before.shape, before.type.storage)
        require(fits, f"the state {before!r} changes type between runs")
    for name, default in module.defaults.items():
        port = module.inputs.get(name)
        fits = port is not None and (default.shape, default.dtype.name) == (port.shape, port.type.storage)
        require(fits, f"the default of {name!r} does not fit an input of that name")
    if module.context:
        counts = bool(module.state) and main.params[inputs].type == TensorType((1,), "int32")
        require(
            counts and inputs and main.params[0].rank == 2,
            "a decoder takes [1, n] tokens, and counts them in its first state",
        )
    _verify_bookkeeping(module)


def _verify_bookkeeping(module: Module) -> None:
    named, visible = list(zip(module.output_names, module.outputs, strict=True)), module.visible_outputs
    wanted = {length.output for length in module.lengths.values()} | {module.overflow} - {None}
    found = {name for name, value in named[visible:] if value.type == TensorType((1,), "int32")}
    require(found == wanted, "valid lengths and the overflow flag must be the last outputs, each an int32[1]")
    ranks = {name: value.rank for name, value in named[:visible]}
    for name, length in module.lengths.items():
        require(length.axis < ranks.get(name, 0), f"the output {name!r} has no axis {length.axis} to be padded along")
