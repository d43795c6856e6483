"""What must hold for any graph."""

import math

import numpy as np
import pytest

from offramp import ir
from support.calibration import decibels, fidelity, noise, offloaded, partitioned, quantized
from support.random_graphs import random_module

SOCS = ("am68a", "tda4vm")
SEEDS = range(24)


def labelled(module, feed):
    found = {}

    def keep(value, stored):
        if value.label and value.dtype == "float32":
            found[value.label.name] = value.label.restore(value.quant.decode(stored) if value.quant else stored)

    ir.evaluate_module(module, feed, keep)
    return found


@pytest.mark.parametrize("soc", SOCS)
@pytest.mark.parametrize("seed", SEEDS)
def test_float_graph(seed, soc):
    module = random_module(seed)
    samples = noise(module, 6)
    result = quantized(module, samples, soc)

    assert fidelity(module, result.equalized, samples) > 80
    source, rescaled = labelled(partitioned(module, soc), samples[0]), labelled(result.equalized, samples[0])
    assert source.keys() <= rescaled.keys()
    assert all(decibels(tensor, rescaled[name]) > 70 for name, tensor in source.items())

    assert fidelity(module, result.module, samples) > 18
    for node in offloaded(result.module, "conv2d", "dense", "matmul"):
        assert [value.quant.bits for value in node.inputs[:2]] == [8, 8]
    for node in offloaded(result.module):
        assert node.origins
        for quant in (value.quant for value in (*node.inputs, node.output) if value.quant and soc == "tda4vm"):
            assert (quant.axis, quant.zero_point, quant.rounding) == (None, 0, "half_up")
            assert math.frexp(quant.scale)[0] == 0.5


@pytest.mark.parametrize("soc", SOCS)
@pytest.mark.parametrize("seed", SEEDS[:10])
def test_sixteen_bits_have_headroom(seed, soc):
    module = random_module(seed)
    result = quantized(module, noise(module, 6), soc, bits=16)
    assert fidelity(module, result.module, noise(module, 4, seed=1)) > 42
    for node in offloaded(result.module, "conv2d", "dense"):
        assert node.inputs[0].quant.bits == 16 and np.abs(node.inputs[1].data).max() <= 2047


@pytest.mark.parametrize("soc", SOCS)
@pytest.mark.parametrize("seed", SEEDS[:20])
def test_partly_quantized_graph(seed, soc):
    module = random_module(seed, quantized=True)
    samples = noise(module, 6)
    result = quantized(module, samples, soc)
    assert fidelity(module, result.module, samples) > 12
    if soc == "am68a":
        before, after = ({node.output.quant for node in offloaded(one)} for one in (partitioned(module), result.module))
        assert before - {None} <= after
