"""Makes small TFLite models, and runs them in LiteRT."""

from dataclasses import dataclass

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from flatbuffers import flexbuffers

SAME, VALID = schema.Padding.SAME, schema.Padding.VALID
RELU, RELU_N1_TO_1, RELU6, TANH = 1, 2, 3, 4


@dataclass(frozen=True)
class Spec:
    """How a tensor is stored."""

    dtype: str = "float32"
    scale: object = None
    zero_point: object = 0
    axis: int = 0


@dataclass(frozen=True)
class Tensor:
    index: int
    spec: Spec


def options(kind, **fields):
    """An options table. Fields have the schema's names."""
    table = getattr(schema, kind + "OptionsT")()
    for name, value in fields.items():
        first, *rest = name.split("_")
        attribute = first + "".join(map(str.capitalize, rest))
        assert hasattr(table, attribute), attribute
        setattr(table, attribute, value)
    return table


class Graph:
    """A subgraph under construction. `Graph()` is a new model's first one, and `graph.subgraph()` adds another."""

    def __init__(self, model=None):
        self.model = model or schema.ModelT()
        if model is None:
            self.model.version, self.model.buffers = 3, [schema.BufferT()]
            self.model.subgraphs, self.model.operatorCodes = [], []
        self.index, self.table = len(self.model.subgraphs), schema.SubGraphT()
        self.table.tensors, self.table.operators, self.table.inputs, self.table.outputs = [], [], [], []
        self.model.subgraphs.append(self.table)
        self.feed = {}

    def subgraph(self):
        return Graph(self.model)

    def tensor(self, spec, shape=(), name=None, **fields):
        """Results may keep the default shape: LiteRT works it out, as Offramp must."""
        spec = Spec(spec) if isinstance(spec, str) else spec
        table = schema.TensorT()
        table.name = f"t{len(self.table.tensors)}" if name is None else name
        table.shape, table.type = list(shape), getattr(schema.TensorType, spec.dtype.upper())
        if spec.scale is not None:
            scales, points = np.broadcast_arrays(np.ravel(spec.scale), spec.zero_point)
            table.quantization = schema.QuantizationParametersT()
            table.quantization.scale, table.quantization.zeroPoint = scales.tolist(), points.tolist()
            table.quantization.quantizedDimension = spec.axis
        for field, value in fields.items():
            setattr(table, field, value)
        self.table.tensors.append(table)
        return Tensor(len(self.table.tensors) - 1, spec)

    def parameter(self, spec, shape=(), name=None, **fields):
        tensor = self.tensor(spec, shape, name, **fields)
        self.table.inputs.append(tensor.index)
        return tensor

    def input(self, array, spec=None, name=None):
        """An input, for which `feed` holds `array`."""
        array, name = _array(array), name or f"x{len(self.feed)}"
        self.feed[name] = array
        return self.parameter(spec or array.dtype.name, array.shape, name)

    def constant(self, array, spec=None, shape=None, **fields):
        array, buffer = _array(array), schema.BufferT()
        buffer.data = np.frombuffer(array.tobytes(), np.uint8)
        self.model.buffers.append(buffer)
        shape = array.shape if shape is None else shape
        return self.tensor(spec or array.dtype.name, shape, buffer=len(self.model.buffers) - 1, **fields)

    def variable(self, shape, spec="float32"):
        return self.tensor(spec, shape, isVariable=True)

    def op(self, type, inputs, options=None, out=None, version=1, intermediates=()):
        """Arrays among `inputs` become constants. `out` is a tensor, a spec or a list of them; by default it is
        stored as the first input is. A `type` that is no builtin is custom, and its `options` a dict or bytes."""
        inputs = [x if x is None or isinstance(x, Tensor) else self.constant(x) for x in inputs]
        wanted = inputs[0].spec if out is None else out
        outputs = [x if isinstance(x, Tensor) else self.tensor(x) for x in (out if isinstance(out, list) else [wanted])]
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, type, schema.BuiltinOperator.CUSTOM)
        code.deprecatedBuiltinCode, code.version = min(code.builtinCode, 127), version
        if code.builtinCode == schema.BuiltinOperator.CUSTOM:
            code.customCode = type
            raw = flexbuffers.Dumps(options) if isinstance(options, dict) else options
            operator.customOptions = list(raw) if raw else None
        elif options is not None:
            kind = options.__class__.__name__.removesuffix("T")
            if hasattr(schema.BuiltinOptions, kind):
                operator.builtinOptionsType, operator.builtinOptions = getattr(schema.BuiltinOptions, kind), options
            else:
                operator.builtinOptions2Type, operator.builtinOptions2 = getattr(schema.BuiltinOptions2, kind), options
        operator.opcodeIndex = len(self.model.operatorCodes)
        operator.inputs = [-1 if x is None else x.index for x in inputs]
        operator.outputs, operator.intermediates = [x.index for x in outputs], [x.index for x in intermediates]
        self.model.operatorCodes.append(code)
        self.table.operators.append(operator)
        return outputs if isinstance(out, list) else outputs[0]

    def returns(self, *outputs):
        """Ends a subgraph, and gives its index."""
        self.table.outputs = [tensor.index for tensor in outputs]
        return self.index

    def finish(self, *outputs):
        """Ends the first subgraph, and gives the model's file."""
        self.returns(*outputs)
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())


def _array(data):
    """Python numbers are 32 bits wide, as TensorFlow makes them."""
    array = np.asarray(data)
    plain = not isinstance(data, np.ndarray | np.generic)
    return array.astype({"i": "int32", "f": "float32"}.get(array.dtype.kind, array.dtype)) if plain else array


def litert(data, feeds, resolver="BUILTIN_REF"):
    """The outputs of consecutive runs of one interpreter."""
    interpreter = Interpreter(model_content=data, experimental_op_resolver_type=OpResolverType[resolver])
    ports = {port["name"]: port["index"] for port in interpreter.get_input_details()}
    for name, array in feeds[0].items():
        interpreter.resize_tensor_input(ports[name], array.shape)
    interpreter.allocate_tensors()
    runs = []
    for feed in feeds:
        for name, array in feed.items():
            interpreter.set_tensor(ports[name], array)
        interpreter.invoke()
        runs.append([interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()])
    return runs
