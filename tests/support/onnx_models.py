"""Small ONNX models for tests, and ONNX Runtime as their oracle.

net = Net(opset=17)
x = net.input("x", (1, 3, 8, 8))
y = net.Relu(net.Conv(x, net.weights(4, 3, 3, 3), pads=[1, 1, 1, 1], name="conv"))
path = net.save(tmp_path / "model.onnx", y)
expected = run_onnxruntime(path, net.feed())
"""

import itertools
import os

import numpy as np
import onnx
from onnx import helper, numpy_helper

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

_serials = itertools.count()


class Net:
    """Any capitalised method adds that operator. Tensors are names; arrays, lists and numbers become initializers."""

    def __init__(self, opset=17, seed=0):
        self.opset, self.rng = opset, np.random.default_rng(seed)
        self.nodes, self.inputs, self.initializers, self.ports = [], [], [], {}

    def input(self, name, shape, dtype="float32"):
        self.ports[name] = (shape, dtype)
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape))
        return name

    def constant(self, data, dtype=None, name=None):
        """Python floats become float32."""
        array = np.asarray(data, dtype)
        if dtype is None and array.dtype == np.float64 and not isinstance(data, np.ndarray | np.generic):
            array = array.astype(np.float32)
        self.initializers.append(numpy_helper.from_array(array, name or f"const{next(_serials)}"))
        return self.initializers[-1].name

    def weights(self, *shape):
        """Random, and scaled so that a layer keeps its input's magnitude."""
        return self.constant(self.rng.normal(size=shape) / np.sqrt(np.prod(shape[1:])), "float32")

    def node(self, op, *operands, outputs=1, name=None, domain="", **attributes):
        """`outputs` is a count or a list of names. None skips an optional operand."""
        name = f"{op}_{len(self.nodes)}" if name is None else name
        inputs = ["" if x is None else x if isinstance(x, str) else self.constant(x) for x in operands]
        if isinstance(outputs, int):
            outputs = [f"{name}_out{next(_serials)}" for _ in range(outputs)]
        self.nodes.append(helper.make_node(op, inputs, outputs, name, domain=domain, **attributes))
        return outputs[0] if len(outputs) == 1 else outputs

    def __getattr__(self, op):
        if not op[0].isupper():
            raise AttributeError(op)
        return lambda *operands, **attributes: self.node(op, *operands, **attributes)

    def graph(self, *outputs):
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        return helper.make_graph(self.nodes, "test", self.inputs, results, self.initializers)

    def model(self, *outputs, functions=()):
        domains = sorted({node.domain for node in self.nodes} - {""})
        opsets = [helper.make_opsetid("", self.opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
        return helper.make_model(self.graph(*outputs), opset_imports=opsets, ir_version=10, functions=functions)

    def save(self, path, *outputs):
        onnx.save(self.model(*outputs), path)
        return path

    def feed(self, **shapes):
        """A new random sample. `shapes` binds the inputs whose shapes are symbolic."""
        return {name: self._sample(shapes.get(name, shape), dtype) for name, (shape, dtype) in self.ports.items()}

    def _sample(self, shape, dtype):
        if np.dtype(dtype).kind == "f":
            return np.asarray(self.rng.normal(size=shape), dtype)
        low, high = {"bool": (0, 2), "int8": (-128, 128), "uint8": (0, 256)}.get(dtype, (0, 10))
        return np.asarray(self.rng.integers(low, high, shape), dtype)


def run_onnxruntime(model, feed):
    return onnxruntime_session(model).run(None, feed)


def onnxruntime_session(model):
    """`model` is a path or a ModelProto. Graph optimizations are off, so each node means what the standard says.

    Without VNNI its uint8 x int8 kernels saturate, so keep int8 weights within 7 bits.
    """
    import onnxruntime as ort

    ort.disable_telemetry_events()
    ort.set_default_logger_severity(4)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def sqnr_db(expected, actual):
    """The signal-to-error ratio of the worst output. Shapes and dtypes must match."""
    ratios = []
    for wanted, got in zip(expected, actual, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        signal, noise = (np.square(x).sum() for x in (wanted.astype(float), wanted.astype(float) - got))
        ratios.append(np.inf if noise == 0 else 10 * np.log10(max(signal, 1e-30) / noise))
    return float(np.min(ratios))
