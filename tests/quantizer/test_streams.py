"""Models with state, and models at several input shapes. The float model in the IR's evaluator is the reference."""

from dataclasses import replace

import numpy as np
import pytest

from offramp import ir
from offramp.ir import builder as b
from offramp.quantizer import EFFORTS, QuantizeOptions, quantize
from offramp.quantizer.graph.network import Frames
from offramp.targets.soc import load_soc
from support.calibration import conv, decibels, fidelity, module_of, noise, offloaded, partitioned, quantized

SHAPE = (1, 3, 3, 8)


def recurrent(step):
    x, state = (ir.parameter(ir.TensorType(SHAPE), name) for name in ("x", "state"))
    return ir.Module(ir.Function("main", [x, state], step(x, state)), ("x",), ("y",), (np.zeros(SHAPE, np.float32),))


def mixed(x, name):
    return conv(x, name, np.random.default_rng(len(name)).normal(0, 0.35, (8, 1, 1, 8)))


def integrator(x, state):
    with ir.originating_from(ir.Origin("update", "Add")):
        new = b.activate(mixed(x, "encode"), "tanh") * 0.1 + state * 0.98
    return [mixed(new, "head"), new]


def stream(module, frames):
    state, outputs = module.state, []
    for frame in frames:
        output, *state = ir.evaluate(module.main, [frame["x"], *state])
        outputs.append(output)
    return outputs


@pytest.mark.parametrize("soc", ["am68a", "ethos-u65"])
def test_error_that_builds_up_in_the_state_is_widened_away(soc):
    module = recurrent(integrator)
    frames, others = noise(module, 80), noise(module, 80, seed=1)
    steady, drifting = (
        decibels(stream(module, others), stream(quantized(module, frames, soc, effort=effort).module, others))
        for effort in ("balanced", replace(EFFORTS["balanced"], steady_state=False))
    )
    assert steady > 37 and drifting < 27


@pytest.mark.parametrize("soc", ["am68a", "ethos-u65"])
def test_state_that_forgets_keeps_8_bits_and_one_format(soc):
    module = recurrent(lambda x, state: [mixed(x + state, "head"), mixed(x, "encode") * 3.0])
    result = quantized(module, noise(module, 12), soc)
    (call,) = result.module.main.nodes
    function = call.attrs["function"]
    (entering,) = function.users[function.params[call.inputs.index(result.module.main.params[1])]]
    leaving = function.results[call.outputs.index(result.module.main.results[1])].node.inputs[0]
    assert entering.output.quant == leaving.quant and leaving.quant.bits == 8 and not result.widened


def test_each_stream_starts_from_the_initial_state():
    module = recurrent(lambda x, state: [state, x + state])
    frames = Frames(module, [{"x": np.ones(SHAPE, np.float32)}] * 5, starts={3})
    assert [max(array.max() for name, array in frame.items() if name != "x") for frame in frames] == [0, 1, 2, 0, 1]


def test_one_calibration_suits_a_shape_whose_values_are_larger():
    """The mean of a small map varies more than that of a large one."""

    def pooled(side):
        x = ir.parameter(ir.TensorType((1, side, side, 8)), "x")
        with ir.originating_from(ir.Origin("pool", "AveragePool")):
            y = mixed(b.avg_pool2d(mixed(x, "encode"), ir.Window((side, side))), "head")
        return replace(module_of(x, y), digests=("one model",))

    large, small, soc = pooled(24), pooled(3), load_soc("am68a")

    def on_small(others):
        made = quantize(partitioned(large), soc, noise(large, 16), other_shapes=others)
        rebuilt = quantize(partitioned(small), soc, None, QuantizeOptions(calibration=made.calibration)).module
        for first, second in zip(offloaded(made.module, "conv2d"), offloaded(rebuilt, "conv2d"), strict=True):
            assert not others or np.array_equal(first.inputs[1].data, second.inputs[1].data)
        return fidelity(small, rebuilt, noise(small, 8, seed=1))

    assert on_small([(partitioned(small), noise(small, 16))]) > 27 > on_small([]) + 12
