"""A quantized module obeys its SoC's rules. The rules are written out here, apart from the descriptions."""

from dataclasses import replace

import numpy as np
import pytest

from offramp import ir
from offramp.ir import builder as b
from offramp.ir.passes import simplify
from offramp.ir.traits import computes
from offramp.partitioner import partition
from offramp.quantizer import QuantizeOptions, quantize
from offramp.targets.soc import load_soc
from support.calibration import HARD_SWISH, conv, fidelity, mobile_net, module_of, noise, offloaded, pictures, quantized
from support.random_graphs import random_module

SILU = ir.Activation("silu")
TAKE_A_ZERO_POINT = ("conv2d", "dense", "add", "concat", "softmax", "normalize", "reshape", "transpose", "convert")
CHANGE_WIDTH = ("conv2d", "avg_pool2d", "add", "sub", "mul", "div", "minimum", "maximum", "convert")


def formats(node):
    operands = node.inputs[:1] if node.op in ("conv2d", "dense") else node.inputs
    return [value.quant for value in (*operands, node.output) if value.quant]


def fused(node):
    return node.attrs["activation"].kind if node.op != "activation" and "activation" in node.attrs else None


def image(channels=4):
    return ir.parameter(ir.TensorType((1, 8, 8, channels)), "x")


def filters(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape) / np.sqrt(np.prod(shape[1:]))


@pytest.mark.parametrize("options", [{}, {"latency_budget": 1.05}])
@pytest.mark.parametrize("seed", range(8))
def test_tis_rules(seed, options):
    module = random_module(seed)
    result = quantized(module, noise(module, 3), "am68a", effort="minmax", **options)
    for node in offloaded(result.module):
        assert fused(node) in (None, "clip")
        assert not computes(node) or node.output.quant or node.output.dtype != "float32"
        is_input = node.op == "convert" and not node.inputs[0].quant
        if node.output.quant and (is_input or node.op not in TAKE_A_ZERO_POINT):
            assert not any(quant.zero_point for quant in formats(node))
        if node.output.quant and node.op not in CHANGE_WIDTH:
            assert len({quant.bits for quant in formats(node)}) == 1


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("seed", range(8))
def test_tflites_rules(seed, bits):
    module = random_module(seed)
    samples = noise(module, 3)
    result = quantized(module, samples, "ethos-u65", effort="balanced", bits=bits)
    assert fidelity(module, result.module, samples) > 15
    for node in offloaded(result.module):
        assert fused(node) in (None, "clip")
        assert {quant.dtype for quant in formats(node)} <= {f"int{bits}"}
        assert node.output.quant or node.op in ("convert", "transpose") or node.output.dtype != "float32"
        if node.op in ("conv2d", "dense"):
            assert node.inputs[1].quant.dtype == "int8"
        if node.op in ("concat", "max_pool2d", "resize2d", "minimum", "maximum"):
            assert len(set(formats(node))) == 1


@pytest.mark.parametrize(
    ("kind", "bits", "expected"),
    [
        ("sigmoid", 8, ir.Quant.of("int8", 1 / 256, -128)),
        ("tanh", 8, ir.Quant.of("int8", 1 / 128, 0)),
        ("sigmoid", 16, ir.Quant.of("int16", 1 / 32768, 0)),
        ("tanh", 16, ir.Quant.of("int16", 1 / 32768, 0)),
    ],
)
def test_a_fixed_scale_holds_even_before_a_concat(kind, bits, expected):
    x = image()
    bounded = conv(x, "bounded", filters(4, 1, 1, 4) / 8, activation=ir.Activation(kind))
    module = module_of(x, b.concat([bounded, conv(x, "free", filters(4, 1, 1, 4, seed=1))], 3))
    (activation,) = offloaded(quantized(module, noise(module, 2), "ethos-u65", bits=bits).module, "activation")
    assert activation.output.quant == expected


@pytest.mark.parametrize(("soc", "scales"), [("am68a", 1), ("cpu", 16)])
def test_a_transposed_convolution_has_one_weight_scale_on_tis_chips(soc, scales):
    x = image()
    weights, bias = ir.constant(filters(4, 2, 2, 4), "float32"), ir.constant(np.zeros(4), "float32")
    module = module_of(x, ir.apply("conv2d_transpose", x, weights, bias, window=ir.Window((2, 2), (2, 2)), groups=1))
    parts = partition(simplify(module), load_soc(soc), policy="coverage")
    (layer,) = offloaded(quantize(parts.module, parts.soc, noise(module, 2)).module, "conv2d")
    assert len(layer.inputs[1].quant.scales) == scales


def test_a_product_on_the_tda4vm_has_no_unsigned_operand():
    x = ir.parameter(ir.TensorType((1, 8, 8)), "x")
    module = module_of(x, b.matmul(b.softmax(x, 2), x))
    (product,) = offloaded(quantized(module, noise(module, 2), "tda4vm").module, "matmul")
    assert [quant.dtype for quant in formats(product)] == ["int8"] * 3


def test_an_edited_range_cannot_break_a_rule():
    module = mobile_net(HARD_SWISH, blocks=1)
    first = quantized(module, pictures(module, 2), effort="minmax").calibration
    edited = replace(first.ranges["expand0_out"], low=-1, bits=16, symmetric=False)
    calibration = replace(first, ranges={**first.ranges, "expand0_out": edited})
    activation = offloaded(quantized(module, [], calibration=calibration).module, "activation")[0]
    assert [quant.dtype for quant in formats(activation)] == ["int16"] * 2


def test_a_range_before_an_activation_stops_where_it_is_flat():
    x = image()
    module = module_of(
        x, conv(x, "gate", 100 * filters(4, 1, 1, 4), activation=ir.Activation("hard_sigmoid", 1 / 6, 0.5))
    )
    (layer,) = offloaded(quantized(module, noise(module, 4)).module, "conv2d")
    assert 3 <= 127 * layer.output.quant.scale < 3.5


def test_a_flat_tail_is_known_through_a_concat():
    x = image()
    levels = [b.reshape(conv(x, f"level{at}", 100 * filters(4, 1, 1, 4, seed=at)), (1, 64, 4)) for at in range(2)]
    module = module_of(x, b.activate(b.concat(levels, 1), "sigmoid"))
    layers = offloaded(quantized(module, noise(module, 4)).module, "conv2d")
    assert len(layers) == 2 and all(layer.output.quant.scale < 0.07 for layer in layers)


def test_boxes_are_decoded_on_the_cpu_unless_they_get_16_bits():
    x = image()
    anchors = np.arange(64, dtype=np.float32).reshape(1, 8, 8, 1) * 10
    with ir.originating_from(ir.Origin("decode", "Add")):
        boxes = conv(x, "offsets", filters(4, 1, 1, 4)) + anchors
    module = module_of(x, boxes)
    narrow = quantized(module, noise(module, 2)).module
    assert offloaded(narrow, "conv2d") and not offloaded(narrow, "add")
    assert offloaded(quantized(module, noise(module, 2), latency_budget=1.3).module, "add")


@pytest.mark.parametrize("soc", ["am68a", "tda4vm", "ethos-u65"])
@pytest.mark.parametrize("activation", [HARD_SWISH, SILU], ids=["hard_swish", "silu"])
def test_the_gated_form_keeps_weak_channels(soc, activation):
    module = mobile_net(activation, spread=100, blocks=1)
    samples, others = pictures(module, 8), pictures(module, 4, seed=1)
    chip = load_soc(soc)
    chip = replace(chip, accelerator=replace(chip.accelerator, dispatch_ms=10))  # which leaves time for every gate
    parts = partition(simplify(module), chip, policy="coverage").module
    gated, plain = (quantize(parts, chip, samples, QuantizeOptions(effort=one)) for one in ("balanced", "minmax"))
    assert gated.calibration.gated and "computed twice" in gated.notices[0]
    assert fidelity(module, gated.equalized, others) > 60
    assert fidelity(module, gated.module, others) > fidelity(module, plain.module, others) + 6


def test_nothing_is_gated_where_the_activation_is_fused():
    module = mobile_net(HARD_SWISH, blocks=1)
    result = quantized(module, pictures(module, 2), "cpu", effort="balanced")
    assert not result.calibration.gated and not offloaded(result.module, "activation")
