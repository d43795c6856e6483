"""The ONNX importer."""

import contextlib
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from offramp.errors import OfframpError
from offramp.frontends.bounded import Bounds, follow
from offramp.frontends.limits import check_tensor
from offramp.frontends.onnx import ops  # noqa: F401 (fills the table)
from offramp.frontends.onnx.model import check_model, needed_tensors, opsets_of, parse_model
from offramp.frontends.onnx.registry import Item
from offramp.frontends.onnx.scope import Importer, Scope
from offramp.frontends.onnx.tensors import TensorReader, boundary_dtype, check_total_size, computed
from offramp.frontends.options import DeclaredShape, ImportOptions
from offramp.frontends.streams.decoder import Decoder, Rebind
from offramp.frontends.streams.ports import constant_for, with_constants
from offramp.ir import Function, Module, Origin, TensorType, Value, parameter
from offramp.ir import builder as b
from offramp.ir.compose.loops import plain
from offramp.ir.refusals import Refusals, Unsupported

__all__ = ["import_onnx", "parse_model"]


def import_onnx(model: onnx.ModelProto, options: ImportOptions, path: Path | None = None) -> Module:
    """`path` is the model's file, beside which its external data lies."""
    check_model(model)
    if not options.context:
        return _import_graph(model, path, options)
    graph = model.graph
    inputs = {port.name: _declared_shape(port) for port in graph.input}
    in_place = any(node.op_type == "GroupQueryAttention" for node in graph.node)
    outputs = tuple(port.name for port in graph.output)
    decoder = Decoder(partial(_import_graph, model, path), inputs, outputs, in_place, options)
    return Module.join(decoder.entries(options.context))


def _import_graph(
    model: onnx.ModelProto, path: Path | None, options: ImportOptions, rebind: Rebind | None = None
) -> Module:
    graph, refusals = model.graph, Refusals()
    functions, bounds = {(f.domain, f.name, f.overload): f for f in model.functions}, Bounds(options.max_length)
    importer = Importer(TensorReader(path), functions, options.notify, bounds)
    scope = Scope(importer, opsets_of(model.opset_import), refusals)
    scope.add_initializers(graph)
    ports = [port for port in graph.input if port.name not in scope.initializers]
    tensors = [*(port.name for port in ports), *scope.initializers, *(name for n in graph.node for name in n.output)]
    names = options.choose_outputs([port.name for port in graph.output], dict.fromkeys(filter(None, tensors)))
    check_total_size(needed_tensors(graph, names))

    if len({port.name for port in ports}) < len(ports):
        raise OfframpError("the model is not valid: two of its inputs have the same name")
    dtypes = {}
    for port in ports:
        scope.refused.add(port.name)
        with refusals.converting(Origin(port.name, "input")):
            dtypes[port.name] = _input_dtype(port)
    shapes = options.bind_shapes({port.name: _declared_shape(port) if port.name in dtypes else () for port in ports})
    params = {name: _parameter(name, shapes[name], dtype) for name, dtype in dtypes.items()}
    for name, param in params.items():
        with refusals.converting(Origin(name, "input")):
            fixed = options.constants.get(name)  # bound now, since it may decide a branch or a shape
            scope.tensors[name] = computed(param if fixed is None else constant_for(name, param, fixed))
            scope.refused.remove(name)

    if rebind:
        params, padded = rebind(bounds, params)
        scope.tensors |= padded

    items = scope.run(graph.node, names)
    refusals.raise_if_any()
    declared, results = _declared_types(model, names), []
    for name, item in zip(names, items, strict=True):
        with refusals.converting(Origin(name, "output")):
            results += follow(bounds, partial(_result, item, declared.get(name)))
    refusals.raise_if_any()
    module = bounds.finish(Module(Function("main", list(params.values()), results), tuple(params), tuple(names)))
    return with_constants(module, options.constants)


def _input_dtype(port: onnx.ValueInfoProto) -> str:
    kind = port.type.WhichOneof("value")
    if kind is None:
        raise OfframpError(f"the input {port.name!r} has no type")
    if kind != "tensor_type":
        raise Unsupported(f"it is a {kind.removesuffix('_type').replace('_', ' ')}; only tensors can be inputs")
    return boundary_dtype(port.type.tensor_type.elem_type)


def _declared_shape(port: onnx.ValueInfoProto) -> DeclaredShape:
    """Exporters also write an open extent as 0, -1 or "?"."""
    if not port.type.tensor_type.HasField("shape"):
        return None
    dims = port.type.tensor_type.shape.dim
    return [dim.dim_value if dim.dim_value > 0 else str(dim.dim_param).strip("?") or None for dim in dims]


def _parameter(name: str, shape: tuple[int, ...], dtype: str) -> Value:
    check_tensor(name, shape, np.dtype(dtype).itemsize)
    return parameter(TensorType(shape, dtype), name)


def _declared_types(model: onnx.ModelProto, names: list[str]) -> dict[str, int]:
    """Narrow floats are computed as float32, so only the model's own types tell which outputs are narrow."""

    def listed(graph: onnx.GraphProto) -> dict[str, int]:
        ports = [*graph.input, *graph.value_info, *graph.output]
        return {port.name: code for port in ports if (code := port.type.tensor_type.elem_type)}

    types = listed(model.graph)
    casts = [attr.i for node in model.graph.node if node.op_type == "Cast" for attr in node.attribute]
    used = {*types.values(), *casts, *(tensor.data_type for tensor in model.graph.initializer)}
    if not set(names) <= set(types) and used & {onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16}:
        with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
            return listed(onnx.shape_inference.infer_shapes(model).graph)
    return types


def _result(item: Item | None, declared: int | None) -> list[Value]:
    if item is None:
        raise ValueError("it has no name")
    if not isinstance(item, Value):
        raise Unsupported("it is a sequence; only tensors can be outputs")
    narrow = declared and boundary_dtype(declared) == "float16" and item.dtype == "float32"
    return [b.cast(item, "float16") if narrow else plain(item)]
