"""The Ethos-U descriptions against Arm's own compiler: a layer is offloaded exactly if Vela gives it to the NPU."""

import numpy as np
import pytest

import offramp
from offramp import ir
from offramp.exporters.tflite.model import to_tflite
from offramp.ir import builder as b
from offramp.ir.passes import expand_transposed_convolutions
from offramp.ir.rewrite import inline
from offramp.ir.traits import computes
from offramp.targets.soc import load_soc
from support.calibration import noise
from support.graphs import module_of, tensor
from support.partitions import partitioned
from support.tflite_exports import ACCELERATORS, left_on_the_cpu, run_in_reals

SEEDS = 6


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def window(rng, largest):
    kernel, strides = rng.integers(1, largest + 1, 2), pick(rng, [rng.integers(1, 6)] * 2, rng.integers(1, 6, 2))
    pads = pick(rng, [(0, 0)] * 2, [((extent - 1) // 2, extent // 2) for extent in kernel])
    return ir.Window(kernel, strides, pads=pads)


def filtered(layer, rng, x, groups):
    shape = window(rng, 7)
    codes = rng.integers(-127, 128, (groups * pick(rng, 1, 2), *shape.kernel, x.shape[3] // groups))
    weights = ir.constant(codes, quant=ir.Quant.of("int8", 1e-3))
    return layer(x, weights, None, shape, groups)


def resized(rng, x):
    factor, mode = pick(rng, 2, 3, 4, 16), pick(rng, "nearest", "half_pixel", "asymmetric", "corners")

    def coordinates(extent):
        at = np.arange(extent * factor)
        return {
            "nearest": at // factor,
            "half_pixel": ((at + 0.5) / factor - 0.5).clip(0, extent - 1),
            "asymmetric": (at / factor).clip(0, extent - 1),
            "corners": np.linspace(0, extent - 1, len(at)),
        }[mode]

    return b.resize2d(x, *map(coordinates, x.shape[1:3]))


def average_pool(rng, x):
    return b.avg_pool2d(x, window(rng, 11))


ACTIVATIONS = ("leaky_relu", "sigmoid", "silu", "tanh", "hard_swish", "gelu", "mish")
LAYERS = {
    "convolution": lambda rng, x: filtered(b.conv2d, rng, x, pick(rng, 1, 2)),
    "depthwise": lambda rng, x: filtered(b.conv2d, rng, x, x.shape[3]),
    "transposed": lambda rng, x: filtered(b.conv2d_transpose, rng, x, 1),
    "max pool": lambda rng, x: b.max_pool2d(x, window(rng, 11)),
    "average pool": average_pool,
    "resize": resized,
    "arithmetic": lambda rng, x: b.elementwise(pick(rng, "add", "sub", "mul", "div", "minimum", "maximum"), x, x),
    "activation": lambda rng, x: b.activate(x, pick(rng, *ACTIVATIONS), 0.1),
    "elu": lambda rng, x: b.activate(x, "elu", pick(rng, 1, 0.5)),
    "function": lambda rng, x: b.elementwise(pick(rng, "abs", "neg", "exp", "log", "sqrt", "sin", "floor"), x),
    "softmax": lambda rng, x: b.softmax(x, pick(rng, 1, 2, 3)),
    "norm": lambda rng, x: b.normalize(x, 3, 1e-5),
    "matmul": lambda rng, x: b.matmul(x, b.transpose(x, (0, 1, 3, 2))),
    "reduce": lambda rng, x: b.reduce(pick(rng, "sum", "mean", "min", "max"), x, pick(rng, 1, 3, (1, 2)), True),
    "arg": lambda rng, x: b.arg_reduce(pick(rng, "min", "max", "max"), x, pick(rng, 1, 3, 3), True),
}


def quantized_layer(rng, kind):
    """A quarter have 16 bits. An argmax does not: it would be written in floats, and Vela refuses such a file whole."""
    is_wide = rng.random() < 0.25 and kind != "arg"
    codes = ir.Quant.of("int16", 2e-4) if is_wide else ir.Quant.of("int8", 0.05, 3)
    x = tensor(1, 12, 14, pick(rng, 4, 4, 130), quant=codes)
    node = LAYERS[kind](rng, x).node
    (y,) = ir.apply_all(node.op, node.inputs, node.attrs, codes if node.output.dtype == "float32" else None)
    return module_of(x, y)


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_is_offloaded_if_vela_takes_it(kind, seed, tmp_path):
    """Where we rewrite a layer, Vela is given what it became, as in an export."""
    soc = list(ACCELERATORS)[seed % 3]
    module = quantized_layer(np.random.default_rng([seed, list(LAYERS).index(kind)]), kind)
    parts = partitioned(module, load_soc(soc), calibrated=False)
    refused = [why for node, why in parts.fallbacks.items() if computes(node) and why.rule != "no-compute"]
    written = to_tflite(expand_transposed_convolutions(parts.module), load_soc(soc))
    left = left_on_the_cpu(written.content, tmp_path, ACCELERATORS[soc])
    assert bool(left) == bool(refused), (soc, module.main.nodes[-1], refused, left)


def dense(x, count, code):
    return b.dense(x, ir.constant(np.full((count, x.shape[-1]), code), quant=ir.Quant.of("int8", 1e-5)))


def pooled_frames(x):
    return b.max_pool2d(b.reshape(b.slice_axis(x + x, 1, 1, 4), (3, 7, 5, 8)), ir.Window((3, 3)))


# Each is just past a limit of Vela's. The last field says whether a rewrite brings it within.
LARGE = {
    "softmax of many rows": ((1, 260, 260, 2), b.softmax, True),
    "softmax of a long row": ((1, 66000), b.softmax, False),
    "long transpose": ((1, 66000, 2), lambda x: b.transpose(x + x, (0, 2, 1)), True),
    "transpose of a batch": ((2, 260, 260, 2), lambda x: b.transpose(x + x, (0, 2, 1, 3)), True),
    "global average of a tall map": ((2, 300, 1, 2), lambda x: b.avg_pool2d(x, ir.Window((300, 1))), True),
    "global average of a large map": ((1, 260, 260, 2), lambda x: b.avg_pool2d(x, ir.Window((260, 260))), True),
    "long mean": ((2, 70, 70, 2), lambda x: b.reduce("mean", x, (1, 2), True), True),
    "long sum": ((1, 66000), lambda x: b.reduce("sum", x, 1, True), False),
    "deep dense layer": ((1, 66000), lambda x: dense(x, 2, 1), True),
    "heavy dense layer": ((1, 66000), lambda x: dense(x, 2, 127), False),
    "slice of five axes before a pool": ((1, 4, 7, 5, 8), pooled_frames, True),
    "division by a constant": ((1, 8), lambda x: x / 3, True),
    "reversal": ((1, 8), lambda x: b.slice_axis(x + x, 1, None, None, -1), False),
}


@pytest.mark.parametrize("name", LARGE)
def test_a_layer_past_a_limit_is_rewritten_or_reported(name, tmp_path):
    (shape, build, is_taken), codes, soc = LARGE[name], ir.Quant.of("int8", 0.05, 3), load_soc("ethos-u65")
    x = tensor(*shape, quant=codes)

    def in_codes(node, inputs):
        return ir.apply_all(node.op, inputs, node.attrs, codes)[0]

    module = module_of(x, *inline(ir.Function("main", [x], [build(x)]), [x], in_codes))
    parts = partitioned(module, soc, calibrated=False)
    content = to_tflite(parts.module, soc).content
    assert any(map(parts.is_work, parts.fallbacks)) == bool(left_on_the_cpu(content, tmp_path)) == (not is_taken)
    feed = {module.input_names[0]: np.random.default_rng(0).integers(-20, 40, shape, np.int8)}
    (expected,), (actual,) = ir.evaluate_module(module, feed), run_in_reals(content, feed)
    np.testing.assert_allclose(actual, codes.decode(expected), atol=1.01 * codes.scale)


@pytest.mark.parametrize("shape", [(1, 2, 40), (1, 2, 4, 5, 6)])
def test_a_change_of_layout_at_a_port_is_made_in_codes(shape, tmp_path):
    x = tensor(*shape)
    y = b.move_axis(b.activate(b.dense(b.move_axis(x, 1, -1), ir.constant(np.eye(2), "float32")), ir.RELU), -1, 1)
    module = module_of([x, idle := tensor(1, 5)], y, x, idle, ir.constant([1.5, 40.0]))
    assert not offramp.check(module, soc="ethos-u65", policy="coverage").fallbacks
    offramp.export(module, tmp_path, soc="ethos-u65", policy="coverage", calibration=noise(module, 4), effort="minmax")
    assert left_on_the_cpu((tmp_path / "int8.tflite").read_bytes(), tmp_path) == []
