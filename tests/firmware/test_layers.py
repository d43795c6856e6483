"""The Cortex-M kernels give the layers' own bytes, alone and in networks whose tensors overlap."""

import os

import pytest

from offramp import ir
from offramp.targets.cpu.cortex_m.selection import cortex_m_kernels
from offramp.targets.cpu.cortex_m.streams import Streamed
from offramp.targets.cpu.cortex_m.targets import MICROCONTROLLERS
from support.firmware import CORES, Bytes, assert_gives_the_definitions_bytes, emulated

ROUNDS = int(os.environ.get("OFFRAMP_KERNEL_ROUNDS", "1"))


@pytest.mark.parametrize("seed", range(ROUNDS))
@pytest.mark.parametrize("core", CORES)
def test_random_layers(core, seed, tmp_path):
    draw = Bytes(2 * seed + CORES.index(core))
    module = draw.module([getattr(draw, kind)() for kind in 4 * Bytes.KINDS])
    assert all(isinstance(k, Streamed) for k in cortex_m_kernels(module.main, MICROCONTROLLERS[core], None))
    with emulated(module, core, tmp_path) as model:
        for _ in range(2):
            assert_gives_the_definitions_bytes(model, module, draw.feed(module))


@pytest.mark.parametrize("seed", range(ROUNDS))
@pytest.mark.parametrize("core", MICROCONTROLLERS)
def test_a_random_network(core, seed, tmp_path):
    draw = Bytes(5 * seed + list(MICROCONTROLLERS).index(core))
    last = draw.network()
    module = draw.module([last, last.node.inputs[0]])
    with emulated(module, core, tmp_path) as model:
        for _ in range(2):
            assert_gives_the_definitions_bytes(model, module, draw.feed(module))


@pytest.mark.parametrize("seed", range(ROUNDS))
@pytest.mark.parametrize("core", CORES)
def test_layers_that_have_no_kernel_of_their_own(core, seed, tmp_path):
    """Half have scales that are powers of two, which Clang has miscompiled for Helium."""
    draw, results = Bytes(2 * seed + CORES.index(core)), []
    for draw.power_of_two in (False, True):
        results += [getattr(draw, kind)() for kind in ("arithmetic", "convert", "movement", "transposition", "resize")]
        results.append(draw.layer(draw.live((1, 4, 4, 6), draw.quant("int16")), 6, groups=2))
    halves = ir.Quant.of("int16", 2**-8)
    results.append(draw.node("add", draw.live((1600,), halves), draw.live((1600,), halves), quant=None))
    module = draw.module(results)
    with emulated(module, core, tmp_path) as model:
        assert_gives_the_definitions_bytes(model, module, draw.feed(module))
