"""Small networks with the traits that make real ones hard to quantize, and short ways to quantize and judge them."""

import numpy as np

from offramp import ir, loading, pipeline
from offramp.ir import builder as b
from offramp.ir.passes import expand_transposed_convolutions, simplify
from offramp.options import CompileOptions
from offramp.partitioner import partition
from offramp.quantizer import NeedsFloat, QuantizeOptions, quantize
from offramp.targets.soc import load_soc
from support.onnx_models import run_onnxruntime

HARD_SWISH = ir.Activation("hard_swish")


def module_of(x, *results):
    return ir.Module(ir.Function("main", [x], results), ("x",), tuple(f"y{slot}" for slot in range(len(results))))


def conv(x, name, weights, bias=None, activation=None, groups=1):
    kernel = weights.shape[1]
    window = ir.Window((kernel, kernel), pads=((kernel // 2,) * 2,) * 2)
    with ir.originating_from(ir.Origin(name, "Conv")):
        bias = None if bias is None else ir.constant(bias, "float32")
        y = b.conv2d(x, ir.constant(weights, "float32"), bias, window, groups)
        return ir.set_label(b.activate(y, activation) if activation else y, f"{name}_out")


def mobile_net(activation=ir.RELU, spread=30.0, size=12, blocks=2, seed=0):
    """Inverted residual blocks whose channels differ in range by up to `spread`, as after batch-norm folding."""
    rng = np.random.default_rng(seed)

    def filters(*shape):
        return rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))

    x = ir.parameter(ir.TensorType((1, 3, size, size)), "x")
    y = conv(b.transpose(x, (0, 2, 3, 1)), "stem", filters(8, 3, 3, 3), rng.normal(0, 0.2, 8))
    for block in range(blocks):
        first, second = spread ** rng.random((2, 24, 1, 1, 1))
        z = conv(y, f"expand{block}", filters(24, 1, 1, 8) * first, first.ravel() * 0.3, activation)
        z = conv(z, f"depthwise{block}", filters(24, 3, 3, 1) * second / first, second.ravel() * 0.3, activation, 24)
        y = y + conv(z, f"project{block}", filters(8, 1, 1, 24) / second.ravel())
    return module_of(x, conv(y, "head", filters(10, 1, 1, 8)))


def pictures(module, count, seed=0, mean=127.5, std=127.5):
    """Smooth 8-bit images, normalised. Neighbours and colours are alike, as in photographs."""
    rng, (_, colours, height, width) = np.random.default_rng(seed), module.inputs["x"].shape
    waves = rng.standard_normal((count, 1, 1, height, width)).cumsum(3).cumsum(4) * 200 / np.sqrt(height * width)
    pixels = np.rint(128 + waves + rng.normal(0, 12, (count, 1, colours, height, width))).clip(0, 255)
    mean, std = (np.reshape(numbers, (-1, 1, 1)).astype(np.float32) for numbers in (mean, std))
    return [{"x": (image.astype(np.float32) - mean) / std} for image in pixels]


def noise(module, count, seed=0):
    rng = np.random.default_rng(seed)
    return [
        {name: rng.standard_normal(value.shape).astype(np.float32) for name, value in module.inputs.items()}
        for _ in range(count)
    ]


def partitioned(module, soc="am68a", **options):
    parts = partition(simplify(module), load_soc(soc), policy="coverage", **options)
    return expand_transposed_convolutions(parts.module)


def quantized(module, samples, soc="am68a", deny=(), **options):
    parts = partitioned(module, soc, deny=deny, bits=options.get("bits", 8))
    try:
        result = quantize(parts, load_soc(soc), samples, QuantizeOptions(**options))
    except NeedsFloat as refusal:  # the driver, too, tries again with those layers on the CPU
        return quantized(module, samples, soc, [*deny, *refusal.layers], **options)
    ir.verify(result.module)
    return result


def lowered(path, samples, **keywords):
    options = CompileOptions(policy="coverage", **keywords)
    return pipeline.lower(loading.load_source(path, options), samples, options)


def closeness(path, module, feeds):
    return decibels([run_onnxruntime(path, f) for f in feeds], [ir.evaluate_module(module, f) for f in feeds])


def offloaded(module, *ops):
    calls = [node for node in module.main.nodes if node.attrs.get("device") == "accelerator"]
    return [node for call in calls for node in call.attrs["function"].nodes if not ops or node.op in ops]


def decibels(expected, actual):
    expected, actual = (np.asarray(arrays, np.float64) for arrays in (expected, actual))
    return 10 * np.log10((np.sum(expected**2) + 1e-30) / (np.sum((expected - actual) ** 2) + 1e-40))


def fidelity(reference, module, feeds):
    """The signal-to-error ratio of the worst output."""
    runs = (zip(*(ir.evaluate_module(one, feed) for feed in feeds), strict=True) for one in (reference, module))
    return min(map(decibels, *runs))
