"""The Ethos-U descriptions against Arm's own compiler: a layer is offloaded exactly if Vela gives it to the NPU."""

import numpy as np
import pytest

from offramp import ir
from offramp.exporters.tflite.model import to_tflite
from offramp.ir import builder as b
from offramp.ir.passes import expand_transposed_convolutions
from offramp.ir.traits import computes
from offramp.targets.soc import load_soc
from support.graphs import module_of, tensor
from support.partitions import partitioned
from support.tflite_exports import left_on_the_cpu

ACCELERATORS = {"ethos-u55": "ethos-u55-128", "ethos-u65": "ethos-u65-256", "ethos-u85": "ethos-u85-512"}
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
    left = left_on_the_cpu(to_tflite(expand_transposed_convolutions(parts.module)).content, tmp_path, ACCELERATORS[soc])
    left = [name for name in left if name != "RESHAPE"]  # of an argmax's result, which takes no time
    assert bool(left) == bool(refused), (soc, module.main.nodes[-1], refused, left)
