"""A module as a standard ONNX model. Quantized tensors become QuantizeLinear and DequantizeLinear pairs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx
from onnx import helper, numpy_helper

from offramp import __version__
from offramp.exporters.names import port_names
from offramp.exporters.onnx.operators import RULES, activate
from offramp.exporters.onnx.writer import INT16_OPSET, Dialect, Held, Writer, describe, element_type
from offramp.ir import Array, Function, Module, Node, Origin, TensorType, Value, constant
from offramp.ir.refusals import Refusals, Unsupported
from offramp.ir.rewrite import clone
from offramp.ir.types import FLOATS

STANDARD = Dialect()


@dataclass(frozen=True)
class Written:
    """A model, with the names that each value and node of the module got in it.

    A value that has a ceiling for each channel is two tensors: `tensors` has the first, and `capped` the second.
    """

    model: onnx.ModelProto
    tensors: Mapping[Value, str]
    nodes: Mapping[Node, Sequence[str]]
    capped: Mapping[Value, str]


def to_onnx(module: Module, dialect: Dialect = STANDARD, ceilings: Mapping[Node, Array] | None = None) -> Written:
    """The inputs that carry recurrent state default to its initial values. `ceilings` replace clips' upper bounds."""
    main, (input_names, output_names) = module.main, port_names(module)
    walker = _Walker(Writer([*input_names, *output_names], dialect), ceilings or {})
    writer = walker.writer
    writer.initializers += map(numpy_helper.from_array, module.state, input_names[len(module.input_names) :])
    for param, name in zip(main.params, input_names, strict=True):
        writer.layer = name
        writer.bind(param, name)
    walker.emit_nodes(main)
    walker.refusals.raise_if_any()
    if writer.opset >= INT16_OPSET and 8 not in dialect.unsigned_bits:
        # From this opset on, ONNX Runtime's optimiser mistypes int8 codes as it makes them uint8, and fails.
        return to_onnx(module, replace(dialect, unsigned_bits=(8, *dialect.unsigned_bits)), ceilings)

    renamed: dict[str, str] = {}
    for result, name in zip(main.results, output_names, strict=True):
        writer.layer = name
        tensor = writer.read_stored(result)
        if tensor != name:
            has_a_name = tensor in (*input_names, *renamed) or result.is_constant
            renamed[writer.add("Identity", tensor) if has_a_name else tensor] = name
    inputs, outputs = (
        [describe(name, value.type) for name, value in zip(names, values, strict=True)]
        for names, values in ((input_names, main.params), (output_names, main.results))
    )
    graph = helper.make_graph(writer.nodes, "offramp", inputs, outputs, writer.initializers)
    for node in _all_nodes(graph):
        for side in (node.input, node.output):
            side[:] = [renamed.get(name, name) for name in side]
    drop_unread(graph)
    made = (name for node in graph.node for name in node.output)
    graph.value_info.extend(describe(name, walker.shapes[name]) for name in made if name in walker.shapes)
    tensors = {value: renamed.get(held.tensor, held.tensor) for value, held in writer.held.items()}
    capped = {value: tensors[value] for value in walker.uncapped}
    return Written(_model_of(graph, writer.opset), tensors | walker.uncapped, walker.names, capped)


def _model_of(graph: onnx.GraphProto, opset: int) -> onnx.ModelProto:
    """With every tensor's shape, which TI's tools need. Opset 19 came with IR version 9, but only for 8-bit floats."""
    model = helper.make_model(
        graph,
        ir_version=8 if opset < INT16_OPSET else 10,
        opset_imports=[helper.make_opsetid("", opset)],
        producer_name="offramp",
        producer_version=__version__,
    )
    return onnx.shape_inference.infer_shapes(model)


def _all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _all_nodes(attribute.g)


def reads(node: onnx.NodeProto) -> list[str]:
    """Its operands, and those of the nodes in its branches or its body."""
    inner = (one for attribute in node.attribute for one in _all_nodes(attribute.g))
    return [name for one in (node, *inner) for name in one.input]


def drop_unread(graph: onnx.GraphProto) -> None:
    """Every quantized tensor is decoded as it is made, and every argsort written whole, though not all are read so."""
    read = {port.name for port in (*graph.input, *graph.output)}
    for at in reversed(range(len(graph.node))):
        if read.isdisjoint(graph.node[at].output):
            del graph.node[at]
        else:
            read.update(reads(graph.node[at]))
    for at in reversed(range(len(graph.initializer))):
        if graph.initializer[at].name not in read:
            del graph.initializer[at]


class _Walker:
    def __init__(self, writer: Writer, ceilings: Mapping[Node, Array]) -> None:
        self.writer, self.ceilings, self.refusals = writer, ceilings, Refusals()
        self.shapes: dict[str, TensorType] = {}
        self.uncapped: dict[Value, str] = {}
        self.names: dict[Node, list[str]] = {}

    def emit_nodes(self, function: Function) -> None:
        w = self.writer
        for node in function.nodes:
            w.layer, first = node.name, len(w.nodes)
            try:
                self._emit(node)
            except Unsupported as reason:
                self.refusals.add(node.origins[0] if node.origins else Origin(node.op, node.op), str(reason))
                for value in node.outputs:
                    w.bind(value, "")
            self.names[node] = [made.name for made in w.nodes[first:]]

    def _inline(self, function: Function, arguments: Sequence[str]) -> list[str]:
        """Takes and gives stored tensors."""
        for param, argument in zip(function.params, arguments, strict=True):
            self.writer.bind(param, argument)
        self.emit_nodes(function)
        return [self.writer.read_stored(result) for result in function.results]

    def _emit(self, node: Node) -> None:
        w = self.writer
        if node.op == "call":
            outer, w.limits = w.limits, w.dialect.limits if node.attrs.get("device") == "accelerator" else w.limits
            self._call(node.attrs["function"], node.inputs, node.outputs)
            w.limits = outer
        elif node.op in ("if", "while"):
            # ONNX Runtime aborts if it has to add a format itself to a tensor that a body reads.
            operands = [w.round_again(w.read_stored(value)) for value in node.inputs]
            results = self._branch(node, operands) if node.op == "if" else self._loop(node, operands)
            for value, result in zip(node.outputs, results, strict=True):
                self.shapes[result] = value.type  # inference gives up on a loop
                w.bind(value, result)
        elif node.op == "bitcast":
            w.held[node.output] = self._bitcast(node.inputs[0], node.output)
        elif node in self.ceilings:
            w.held[node.output] = self._compute_capped(node, self.ceilings[node])
        elif node.op in RULES:
            w.held[node.output] = self._compute(node)
        else:
            raise Unsupported(f"ONNX has no operator for {node.op}")

    def _compute(self, node: Node) -> Held:
        w, output, first = self.writer, node.output, len(self.writer.nodes)
        in_codes = output.quant and all(value.quant or value.is_constant for value in node.inputs)
        held = ((in_codes and w.dialect.rules.get(node.op)) or RULES[node.op])(w, node)
        tensor, computed = held.tensor, len(w.nodes) > first and held.tensor in w.nodes[-1].output
        if computed and node.op not in ("convert", "activation"):
            w.name_node(w.nodes[-1], w.layer)
        if node.op != "activation" and (activation := node.attrs.get("activation")):
            tensor, computed = activate(w, tensor, activation, output.dtype), True
        if computed and output.label:
            tensor = w.name_result(tensor, output.label.name)
        is_rounded = not computed and w.is_decoded(tensor) and output.quant == node.inputs[0].quant
        return Held(tensor if is_rounded else w.round(tensor, output.quant), held.axes)

    def _compute_capped(self, node: Node, ceilings: Array) -> Held:
        """A Clip at the highest ceiling, and then a Min with each channel's own."""
        (loose,) = clone(node, node.inputs, activation=replace(node.attrs["activation"], beta=float(ceilings.max())))
        assert loose.node
        loose.label = node.output.label
        held = self._compute(loose.node)
        self.uncapped[node.output] = held.tensor
        bounds = self.writer.read(constant(ceilings, "float32"), held.axes)
        return Held(self.writer.add("Min", held.tensor, bounds), held.axes)

    def _bitcast(self, x: Value, result: Value) -> Held:
        w, storages = self.writer, {x.type.storage, result.type.storage}
        codes = w.read_stored(x, axes := w.axes_of(x))
        if len(storages) > 1:
            if not storages.isdisjoint(FLOATS):
                raise Unsupported("ONNX cannot read a float's bits")
            codes = w.add("Cast", codes, to=element_type(result.type.storage))
        return Held(w.take(codes, result.quant), axes)

    def _call(self, function: Function, arguments: Sequence[Value], outputs: Sequence[Value]) -> None:
        """Values cross a subgraph's boundary in whatever order of axes they have."""
        w = self.writer

        def pass_on(sources: Sequence[Value], targets: Sequence[Value]) -> None:
            for source, target in zip(sources, targets, strict=True):
                w.held[target] = Held(w.read(source, axes := w.axes_of(source)), axes)

        pass_on(arguments, function.params)
        self.emit_nodes(function)
        pass_on(function.results, outputs)

    def _subgraph(
        self,
        nodes: list[onnx.NodeProto],
        inputs: Mapping[str, TensorType],
        results: Sequence[str],
        types: Sequence[TensorType],
    ) -> onnx.GraphProto:
        """A subgraph's results must be made inside it."""
        outputs = [describe(self.writer.add("Identity", name), type) for name, type in zip(results, types, strict=True)]
        return helper.make_graph(nodes, "body", [describe(name, type) for name, type in inputs.items()], outputs)

    def _branch(self, node: Node, operands: list[str]) -> list[str]:
        w, branches = self.writer, {}
        for attribute, function in (("then_branch", node.attrs["then"]), ("else_branch", node.attrs["otherwise"])):
            with w.scope() as nodes:
                results = self._inline(function, operands[1:])
                branches[attribute] = self._subgraph(nodes, {}, results, [value.type for value in node.outputs])
        w.layer = node.name
        return w.add_many("If", operands[:1], len(node.outputs), **branches)

    def _loop(self, node: Node, operands: list[str]) -> list[str]:
        """ONNX tests a loop's condition before it, and again at the end of its body."""
        w, count = self.writer, len(node.outputs)
        types = [TensorType((), "bool"), *(value.type for value in node.outputs)]
        inputs = {w.tensor_names.fresh(f"{node.name}/carried"): type for type in (TensorType((), "int64"), *types)}
        (entered,) = self._inline(node.attrs["condition"], operands)
        with w.scope() as nodes:
            updated = self._inline(node.attrs["body"], [*list(inputs)[2:], *operands[count:]])
            again = self._inline(node.attrs["condition"], [*updated, *operands[count:]])
            body = self._subgraph(nodes, inputs, [*again, *updated], types)
        w.layer = node.name
        return w.add_many("Loop", ["", entered, *operands[:count]], count, body=body)
