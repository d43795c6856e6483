"""Reads an exported model back with our own importer, and gives it the source's ports and names again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from offramp import ir, pipeline
from offramp.exporters.names import port_names
from offramp.frontends import ImportOptions, import_model
from offramp.frontends.onnx import import_onnx
from offramp.ir import Function, Label, Module, Node, Origin, Shape, TensorType, Value
from offramp.ir import builder as b
from offramp.ir.passes import simplify
from offramp.ir.rewrite import clone, inline, rewrite
from offramp.options import CompileOptions

MODEL_SUFFIXES = (".onnx", ".tflite")


@dataclass(frozen=True)
class SourceTensor:
    """A tensor of the source model as the compiler held it: its shape, the way back, and the layer that makes it."""

    shape: Shape
    label: Label
    origins: tuple[Origin, ...]


@dataclass(frozen=True)
class Legend:
    """What a file does not say of itself."""

    channels_last: tuple[str, ...]  # the inputs whose layout differs from the source's
    tensors: Mapping[str, SourceTensor]


def source_tensors(built: Module) -> dict[str, SourceTensor]:
    """Exporters give a source tensor's name to the first value that stands for it."""
    found: dict[str, SourceTensor] = {}
    for node in built.main.walk():
        if not node.bodies and (label := node.output.label) and label.name not in built.input_names:
            found.setdefault(label.name, SourceTensor(node.output.shape, label, node.origins))
    return found


@dataclass(frozen=True)
class Shipped:
    """A model file, as `imported`, beside the `source` that it was made from."""

    imported: Module
    source: Module
    legend: Legend

    @classmethod
    def read(cls, path: Path, source: Module, legend: Legend) -> "Shipped":
        if path.suffix != ".onnx":
            return cls(import_model(path), source, legend)
        model, inputs = onnx.load(path), port_names(source)[0]
        weights = [tensor for tensor in model.graph.initializer if tensor.name not in inputs]
        del model.graph.initializer[:]  # the importer would take an input's default for a constant
        model.graph.initializer.extend(weights)
        shapes = {name: param.shape for name, param in zip(inputs, source.main.params, strict=True)}  # 0 reads as open
        return cls(import_onnx(model, ImportOptions(shapes), path), source, legend)

    def entering(self, params: Sequence[Value]) -> dict[str, Value]:
        """The file's inputs, from the first of the source's parameters."""
        ports = self.imported.inputs
        return {
            name: _stored_as(b.move_axis(x, 1, 3) if name in self.legend.channels_last else x, ports[name].type)
            for name, x in zip(port_names(self.source)[0], params, strict=False)
        }

    def leaving(self, outputs: Sequence[Value]) -> list[Value]:
        """The first of the source's results, from the file's outputs. State leaves in the layout in which it enters."""
        states = port_names(self.source)[0][len(self.source.input_names) :]
        entered_as = [*(None for _ in self.source.outputs), *states]
        return [
            _stored_as(b.move_axis(y, 3, 1) if name in self.legend.channels_last else y, wanted.type)
            for y, wanted, name in zip(outputs, self.source.main.results, entered_as, strict=False)
        ]

    def module(self) -> Module:
        """What the file computes, in the source's place."""
        params = like(self.source.main.params)
        given = self.entering(params)
        results = self.leaving(inline(self.imported.main, [given[name] for name in self.imported.input_names]))
        main = Function("main", params, results)
        for node in main.nodes:  # a layer that is fused with its rounding goes by the name of the last step
            for value in node.outputs:
                if not value.label or value.label.name not in self.legend.tensors:
                    value.label = node.inputs[0].label if node.op in ("convert", "bitcast") else None
        whole = simplify(replace(self.source, main=main))
        return replace(whole, main=_with_source_names(whole, self.source, self.legend.tensors))


def like(params: Sequence[Value]) -> list[Value]:
    return [ir.parameter(value.type, value.label.name if value.label else None) for value in params]


def runnable(shipped: Module) -> Module:
    """Ready for code generation, with nothing quantized that was not before."""
    options = CompileOptions(soc="cpu", policy="coverage", offload=shipped.is_quantized)
    return pipeline.lower(shipped, None, options).quantized.module


def _stored_as(value: Value, type: TensorType) -> Value:
    """Where one side has codes and the other bare integers, they are the same bytes."""
    if value.dtype == type.dtype == "float32":
        return b.convert(value, type.quant)
    return b.bitcast(value, type.quant or type.dtype) if value.quant or type.quant else b.cast(value, type.dtype)


def _with_source_names(module: Module, source: Module, tensors: Mapping[str, SourceTensor]) -> Function:
    """A tensor of the file keeps its name only if its legend says how to restore the source's tensor from it."""
    named = {value: value.label for node in module.main.nodes for value in node.outputs if value.label}
    for value in named:
        value.label = None
    waiting = dict(tensors)
    for value, original in zip(module.outputs, source.outputs, strict=True):
        if original.label:
            ir.set_label(value, original.label)
            waiting.pop(original.label.name, None)
    for value, own in named.items():
        if not value.label and own.name in waiting and (label := _restoring(value, waiting[own.name])):
            value.label = label
            del waiting[own.name]

    def with_origins(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        label = node.outputs[0].label
        if not label or label.name not in tensors:
            return None
        with ir.originating_from(*tensors[label.name].origins):
            return clone(node, inputs)

    return rewrite(module.main, with_origins)


def _restoring(value: Value, tensor: SourceTensor) -> Label | None:
    if value.shape == tensor.shape:
        return tensor.label
    in_order = tensor.label.axes == tuple(range(len(tensor.shape)))
    is_view = value.shape[-1:] == tensor.shape[-1:] and value.size == TensorType(tensor.shape).size
    return replace(tensor.label, axes=tuple(range(value.rank))) if in_order and is_view else None
