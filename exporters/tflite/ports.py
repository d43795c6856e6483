"""Moves the file's inputs and outputs inward, past the steps that only lead into and out of the integer network."""

from offramp import ir
from offramp.exporters.names import port_names
from offramp.ir import Function, Module, Node, Value
from offramp.ir.rewrite import replay

_CHANNELS_LAST = (0, 2, 3, 1)


def move_ports(module: Module) -> tuple[Function, list[str]]:
    """The function that the file holds, and the inputs that became channels-last. Outputs keep their layout.

    Recurrent state stays as it is, since each run's output must fit the next run's input.
    """
    main, entries, transposed = module.main, {}, []
    for name, value in module.inputs.items():
        param, is_transposed = value, False
        while user := main.sole_user(value):
            if not is_transposed and _makes_channels_last(user):
                is_transposed = True
                transposed.append(name)
            elif not (user.op in ("convert", "bitcast") and user.output.quant and not value.quant):
                break
            value = user.output
        entries[param] = value
    starts = [entries.get(param, param) for param in main.params]
    results = [*map(_codes_behind, module.outputs), *main.results[len(module.outputs) :]]
    params = {value: ir.parameter(value.type, name) for value, name in zip(starts, port_names(module)[0], strict=True)}
    new = replay([node for node in main.nodes if params.keys().isdisjoint(node.outputs)], params)
    return Function(main.name, list(params.values()), [new.get(value, value) for value in results]), transposed


def _makes_channels_last(node: Node) -> bool:
    """With one channel or one pixel, that transpose is a reshape."""
    shape = node.inputs[0].shape
    if node.op == "reshape" and len(shape) == 4 and 1 in (shape[1], shape[2] * shape[3]):
        return node.output.shape == tuple(shape[axis] for axis in _CHANNELS_LAST)
    return node.op == "transpose" and node.attrs["axes"] == _CHANNELS_LAST


def _codes_behind(result: Value) -> Value:
    step = result.producer("convert", "bitcast")
    return step.inputs[0] if step and step.inputs[0].quant and not result.quant else result
