"""Which layers share a convolution's kernel. `test_kernels.py` checks what those kernels compute."""

import numpy as np
import pytest

from offramp import ir
from offramp.targets.cpu.target import find_target
from offramp.targets.cpu.tuned import KernelOptions, tuned_kernels

CODES = ir.Quant.of("int8", 0.1, 3)


def apply(op, *inputs, quant=CODES, **attrs):
    return ir.apply_all(op, inputs, attrs, quant)[0]


def block():
    """A pre-quantized bottleneck: x + silu(conv(x)). Returns x, and each result."""
    x = ir.parameter(ir.TensorType((1, 4, 4, 8), quant=CODES))
    weights, bias = ir.constant(np.ones((8, 1, 1, 8)), quant=CODES), ir.constant(np.zeros(8, "float32"))
    y = apply("conv2d", x, weights, bias, window=ir.Window((1, 1)), groups=1)
    gate = apply("activation", y, activation=ir.Activation("sigmoid"), quant=ir.Quant.of("int8", 1 / 256, -128))
    product = apply("mul", y, gate)
    return x, [y, gate, product, apply("add", x, product)]


def steps(function, **options):
    kernels = tuned_kernels(function, find_target("host"), KernelOptions(**options))
    return ["+".join(node.op for node in kernel.nodes) for kernel in kernels]


@pytest.mark.parametrize(
    ("kept", "wanted"),
    [
        ([3], ["conv2d+activation+mul+add"]),
        ([2, 3], ["conv2d+activation+mul", "add"]),
        ([0, 3], ["conv2d", "activation+mul", "add"]),
    ],
)
def test_a_tensor_that_something_else_needs_is_stored(kept, wanted):
    x, results = block()
    assert steps(ir.Function("block", [x], [results[index] for index in kept])) == wanted


def test_tap_all_stores_every_quantized_tensor():
    x, results = block()
    assert steps(ir.Function("block", [x], results[-1:]), tap_all=True) == ["conv2d", "activation", "mul", "add"]
