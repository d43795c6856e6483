"""A module as a TFLite model."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from offramp.exporters.names import Names, port_names
from offramp.exporters.tflite.codes import live_formats
from offramp.exporters.tflite.flatbuffer import Operator, Subgraph, Tensor, serialize
from offramp.exporters.tflite.legalize import flatten, legalize
from offramp.exporters.tflite.operands import operands_and_options
from offramp.exporters.tflite.operators import Builtin, builtin_of, is_symmetric
from offramp.exporters.tflite.ports import move_ports, with_ports_for_npu
from offramp.exporters.tflite.rules import LITERT
from offramp.exporters.tflite.writer import Writer
from offramp.ir import Function, Module, Node, Origin, Value
from offramp.ir.refusals import CUT_HINT, Refusals, Unsupported
from offramp.ir.traits import WEIGHTED
from offramp.ir.types import FLOATS
from offramp.partitioner.allowlist import violation
from offramp.targets.soc import Soc


@dataclass(frozen=True)
class Written:
    """`main` is the function that the file holds. `on_cpu` has the operators of each node that no NPU takes."""

    content: bytes
    main: Function
    subgraphs: Sequence[Subgraph]
    on_cpu: Mapping[Node, Sequence[Operator]]
    channels_last: Sequence[str]  # the inputs that the source has channels-first


def with_ports(module: Module) -> tuple[Function, list[str]]:
    """The function that the file computes, and the inputs that it takes channels-last."""
    return move_ports(replace(module, main=flatten(module.main)))


def to_tflite(module: Module, soc: Soc = LITERT) -> Written:
    """A chip whose compiler reads the file sets its limits. For any other, they are LiteRT's."""
    soc = soc if soc.limits.codes_only else LITERT
    main, channels_last = with_ports(module)
    main = legalize(with_ports_for_npu(main) if soc.has_accelerator else main, soc)
    input_names, output_names = port_names(module)
    walker = _Walker(Names([*input_names, *output_names]), _byte_of(main), len(module.outputs), soc.has_accelerator)
    walker.subgraph(main, walker.bytes_of(module.main.params), walker.bytes_of(module.main.results))
    walker.refusals.raise_if_any()
    model = walker.subgraphs[0]
    for tensor, name in zip((*model.outputs, *model.inputs), (*output_names, *input_names), strict=True):
        tensor.name = name
    kept = {operator for subgraph in walker.subgraphs for operator in subgraph.operators}
    on_cpu = {
        node: operators
        for node, emitted in walker.emitted.items()
        if (operators := [operator for operator in emitted if operator in kept])
        and not (soc.has_accelerator and live_formats(node) and not violation(node, soc))
    }
    return Written(serialize(walker.subgraphs, output_names), main, walker.subgraphs, on_cpu, channels_last)


def _byte_of(function: Function) -> str:
    """The type of 8-bit codes: int8, but only the older uint8 kernels take weights with a zero point."""
    formats = (node.inputs[1].quant for node in function.walk() if node.op in WEIGHTED)
    return "int8" if all(is_symmetric(quant) for quant in formats if quant) else "uint8"


class _Walker:
    def __init__(self, names: Names, byte: str, outputs: int, for_npu: bool) -> None:
        """`outputs` counts the model's own, which come before its state."""
        self.names, self.byte, self.outputs, self.for_npu = names, byte, outputs, for_npu
        self.subgraphs: list[Subgraph] = []
        self.emitted: dict[Node, list[Operator]] = {}
        self.refusals = Refusals()

    def bytes_of(self, ports: Sequence[Value]) -> list[str]:
        """A port that holds bytes in the source keeps their type."""
        return [port.type.storage if port.type.storage in ("int8", "uint8") else self.byte for port in ports]

    def subgraph(self, function: Function, input_bytes: Sequence[str], output_bytes: Sequence[str]) -> int:
        """Gives its index."""
        w, index = Writer(self.names), len(self.subgraphs)
        self.subgraphs.append(w.subgraph)
        for param, byte in zip(function.params, input_bytes, strict=True):
            with self._refusing(w, Origin(param.label.name if param.label else function.name, "input"), [param]):
                w.tensors[param] = w.tensor_of(param.type, byte)
            w.subgraph.inputs.append(w.tensors[param])
        for node in function.nodes:
            label, start = node.outputs[0].label, len(w.subgraph.operators)
            w.layer = f"{node.name}/{node.op}"
            with self._refusing(w, node.origins[0] if node.origins else Origin(node.op, node.op), node.outputs):
                w.tensors.update(zip(node.outputs, self._emit(w, node), strict=True))
            self.emitted[node] = w.subgraph.operators[start:]
            if label and self.emitted[node]:
                w.tensors[node.outputs[0]].name = self.names.fresh(label.name)
        for slot, (result, byte) in enumerate(zip(function.results, output_bytes, strict=True)):
            tensor = w.read(result, byte, narrow=not index and slot < self.outputs)
            # An NPU cannot copy floats, so there an input that is handed straight back is both ports.
            shared = self.for_npu and not index and not tensor.quant
            is_taken = tensor.data is not None or tensor in (
                *w.subgraph.outputs,
                *(() if shared else w.subgraph.inputs),
            )
            w.subgraph.outputs.append(w.copy(tensor, tensor.shape) if is_taken else tensor)
        w.subgraph.prune()
        return index

    @contextlib.contextmanager
    def _refusing(self, w: Writer, origin: Origin, made: Sequence[Value]) -> Iterator[None]:
        """Records a refusal, and leaves stand-ins for what was to be made, so that the walk finds the others too."""
        try:
            yield
        except Unsupported as reason:
            self.refusals.add(origin, f"{reason}; {CUT_HINT}")
            w.tensors.update((value, w.tensor(value.shape, value.dtype)) for value in made)

    def _emit(self, w: Writer, node: Node) -> list[Tensor]:
        match node.op:
            case "if" | "while":
                return self._control_flow(w, node)
            case "convert":
                return [w.convert(w.tensors[node.inputs[0]], w.tensor_of(node.output.type, self.byte))]
            case "bitcast":
                return [_bitcast(w, node)]
            case "cast" if (node.inputs[0].dtype, node.output.dtype) == ("int32", "int64"):
                return [w.read(node.inputs[0], self.byte)]  # the first reader that needs 64 bits casts it
        builtin = _checked_builtin(node)
        has_channel_scales = node.op in WEIGHTED and (quant := node.inputs[1].quant) and quant.axis is not None
        byte = self.byte if builtin.uint8 and not has_channel_scales else "int8"
        if node.op == "reshape":
            return [w.reshape(w.read(node.inputs[0], byte, narrow=True), node.output.shape)]
        operands, options = operands_and_options(w, node, builtin.name, byte)
        if node.op == "arg_reduce":  # TFLite drops the axis
            shape, axis = node.output.shape, node.attrs["axis"]
            w.add(builtin.name, operands, [indices := w.tensor(shape[:axis] + shape[axis + 1 :], "int32")], **options)
            return [w.reshape(indices, shape)]
        result = w.tensor_of(node.output.type, byte)
        if node.op == "argsort":  # TFLite gives the values too, and 32-bit indices
            indices = w.tensor(result.shape, "int32")
            w.add(builtin.name, operands, [w.tensor_of(node.inputs[0].type, byte), indices], **options)
            w.add("CAST", [indices], [result])
        else:
            w.add(builtin.name, operands, [result], **options)
        return [result]

    def _control_flow(self, w: Writer, node: Node) -> list[Tensor]:
        def body(function: Function) -> int:
            return self.subgraph(function, [self.byte] * len(function.params), [self.byte] * len(function.results))

        operands = [w.read(value, self.byte) for value in node.inputs]
        if node.op == "if":
            results = [w.tensor_of(value.type, self.byte) for value in node.outputs]
            then, otherwise = body(node.attrs["then"]), body(node.attrs["otherwise"])
            w.add("IF", operands, results, then_subgraph_index=then, else_subgraph_index=otherwise)
            return results
        # TFLite's loop carries all its operands, so the body hands on those that stay fixed.
        step, count = node.attrs["body"], len(node.outputs)
        step = Function(step.name, step.params, [*step.results, *step.params[count:]])
        results = [w.tensor_of(value.type, self.byte) for value in node.inputs]
        condition = body(node.attrs["condition"])
        w.add("WHILE", operands, results, cond_subgraph_index=condition, body_subgraph_index=body(step))
        return results[:count]


def _checked_builtin(node: Node) -> Builtin:
    if (builtin := builtin_of(node)) is None:
        raise Unsupported(f"TFLite has no operator for {node.op} on {node.output.dtype}")
    if (dtype := node.inputs[1 if node.op == "where" else 0].dtype) not in builtin.dtypes:
        raise Unsupported(f"TFLite's {builtin.name} does not take {dtype}")
    if (rank := max(value.rank for value in (*node.inputs, node.output))) > builtin.max_rank:
        raise Unsupported(f"TFLite's {builtin.name} takes up to {builtin.max_rank} axes, not {rank}")
    return builtin


def _bitcast(w: Writer, node: Node) -> Tensor:
    """A CAST between integers of one width keeps their bits, and takes no notice of scales."""
    (x,), type = node.inputs, node.output.type
    if {x.type.storage, type.storage} & set(FLOATS):
        raise Unsupported("TFLite cannot read a float's bits")
    result = w.tensor_of(type, type.storage)
    w.add("CAST", [w.read(x, x.type.storage)], [result])
    return result
