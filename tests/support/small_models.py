"""A small ONNX classifier with data for it, and the `offramp` command run in this process."""

import numpy as np
import onnx
from click.testing import CliRunner
from onnx import TensorProto, helper, numpy_helper

from offramp.cli import main

SHAPE = (1, 3, 16, 16)
AWKWARD_NAME = "[bold]conv/3, <é>"


def save_classifier(path, seed=0):
    """Three convolutions with a residual sum, then an Erf, which the accelerator lacks, and a dense layer."""
    random = np.random.default_rng(seed)
    shapes = {"w1": (8, 3, 3, 3), "w2": (8, 8, 3, 3), "w3": (8, 8, 3, 3), "w4": (6, 8)}
    weights = {name: random.normal(size=shape) / np.sqrt(np.prod(shape[1:])) for name, shape in shapes.items()}
    layers = [
        ("conv1", "Conv", ["image", "w1"], "c1", {"pads": [1] * 4}),
        ("relu1", "Relu", ["c1"], "r1", {}),
        ("conv2", "Conv", ["r1", "w2"], "c2", {"pads": [1] * 4}),
        ("relu2", "Relu", ["c2"], "r2", {}),
        (AWKWARD_NAME, "Conv", ["r2", "w3"], "../c3", {"pads": [1] * 4}),
        ("sum", "Add", ["../c3", "r1"], "s", {}),
        ("erf", "Erf", ["s"], "a", {}),
        ("pool", "GlobalAveragePool", ["a"], "p", {}),
        ("flatten", "Flatten", ["p"], "f", {}),
        ("dense", "Gemm", ["f", "w4"], "scores", {"transB": 1}),
    ]
    graph = helper.make_graph(
        [helper.make_node(op, inputs, [output], name, **attrs) for name, op, inputs, output, attrs in layers],
        "classifier",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, SHAPE)],
        [helper.make_tensor_value_info("scores", TensorProto.FLOAT, (1, 6))],
        [numpy_helper.from_array(array.astype(np.float32), name) for name, array in weights.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)
    return path


def pictures(count, seed=0):
    """Noise with a different tint in each, as [count, H, W, 3] bytes."""
    random = np.random.default_rng(seed)
    return (random.uniform(0, 255, (count, *SHAPE[2:], 3)) * random.uniform(0, 1, (count, 1, 1, 3))).astype(np.uint8)


def as_inputs(images):
    """What `--mean 128 --std 64` makes of pictures."""
    return ((images.astype(np.float32) - 128) / 64).transpose(0, 3, 1, 2)[:, None].copy()


def command(*words, status=0):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result
