"""The verifier. Nodes are checked as they are made; this checks them again, and what only a whole graph shows."""

from offramp.errors import GraphError
from offramp.ir.graph import Function, Module, Value
from offramp.ir.make import infer_types
from offramp.ir.ops import OPS
from offramp.ir.ops.registry import require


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
    main, inputs, outputs = module.main, len(module.input_names), len(module.output_names)
    verify_function(main)
    require(len(set(module.input_names)) == inputs, "two inputs have the same name")
    require(len(main.params) == inputs + len(module.state), "the inputs and the state do not match the parameters")
    require(len(main.results) == outputs + len(module.state), "the outputs and the state do not match the results")
    for before, after, initial in zip(main.params[inputs:], main.results[outputs:], module.state, strict=True):
        fits = before.type == after.type and (initial.shape, initial.dtype.name) == (before.shape, before.type.storage)
        require(fits, f"the state {before!r} changes type between runs")
