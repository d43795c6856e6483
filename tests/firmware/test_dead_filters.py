"""Dropping dead filters changes no code, on any target."""

import numpy as np
import pytest

import offramp
from offramp import ir
from offramp.ir import Window
from offramp.ir.cost import macs
from offramp.ir.passes.dead_filters import drop_dead_filters
from offramp.targets.layers.lowering import run_layer, simulate
from support.firmware import CORES, SAME, Bytes, assert_gives_the_definitions_bytes, emulated

ONE_BY_ONE = Window((1, 1))


class Decayed(Bytes):
    """Half the filters are zeros, or are so small that the bias decides, as converters store them."""

    def filters(self, x, shape, *dtypes):
        weights, bias = super().filters(x, shape, *dtypes)
        dead = self.rng.random(shape[0]) < 0.5
        return ir.constant(weights.data * ~dead.reshape(-1, *[1] * (len(shape) - 1)), quant=weights.quant), bias

    def mobile(self):
        x = self.layer(self.live((1, 8, 6, 3), self.codes()), 24)
        for _ in range(3):
            y = self.layer(self.table(self.layer(x, x.shape[3], groups=x.shape[3])), 24, self.pick(ONE_BY_ONE, SAME))
            x = self.pick(y, self.add(x, y), self.node("max_pool2d", y, window=SAME, quant=y.quant))
        x = self.node("avg_pool2d", x, window=Window((8, 6)), counted_pads=((0, 0), (0, 0)), quant=x.quant)
        return self.module([self.weighted("dense", ir.apply("reshape", x, shape=(1, 24)), (10, 24), plain=True), y])


def work(function):
    return sum(map(macs, function.nodes))


def test_random_networks_keep_their_codes_with_less_work():
    shares = []
    for seed in range(25):
        draw = Decayed(seed)
        module = draw.mobile()
        arguments, dropped = list(draw.feed(module).values()), drop_dead_filters(module.main, run_layer)
        for actual, wanted in zip(simulate(dropped, arguments), simulate(module.main, arguments), strict=True):
            np.testing.assert_array_equal(actual, wanted)
        shares.append(work(dropped) / work(module.main))
    assert np.mean(shares) < 0.8


def tiny_filters():
    """As TFLite's converter stores them: a scale at which the bias just fits, and weights of a code or two."""
    draw = Bytes(0)
    x, dead = draw.live((1, 6, 6, 16), ir.Quant.of("int8", 0.02, -128)), np.arange(16) % 2 == 1
    for groups, window in ((1, ONE_BY_ONE), (16, SAME), (1, ONE_BY_ONE)):
        codes = draw.rng.integers(-127, 128, (16, *window.kernel, 16 // groups))
        codes[dead] //= 64
        weights = ir.constant(codes, quant=ir.Quant.of("int8", np.where(dead, 5e-8, 3e-3), axis=0))
        bias = ir.constant(draw.rng.uniform(-1, 1, 16), "float32")
        x = draw.node("conv2d", x, weights, bias, window=window, groups=groups, activation=ir.RELU, quant=x.quant)
    return draw, draw.module([x])


@pytest.mark.parametrize("core", CORES)
def test_filters_that_their_bias_outweighs(core, tmp_path):
    draw, module = tiny_filters()
    assert work(drop_dead_filters(module.main, run_layer)) == work(module.main) / 2
    with emulated(module, core, tmp_path) as model:
        assert_gives_the_definitions_bytes(model, module, draw.feed(module))


def test_a_float_bundle_is_smaller_and_its_calibration_fits_either_way(tmp_path):
    rng, x = np.random.default_rng(0), ir.parameter(ir.TensorType((1, 256)))
    first, second = rng.normal(size=(64, 256)) * (np.arange(64) % 2)[:, None], rng.normal(size=(8, 64))
    y = x
    for weights in (first, second):
        y = ir.apply("dense", y, ir.constant(weights, "float32"), ir.constant(rng.normal(size=len(weights)), "float32"))
        y = ir.apply("activation", y, activation=ir.RELU)
    module, samples = ir.Module(ir.Function("main", [x], [y]), ("x",), ("y",)), rng.normal(size=(8, 1, 256)).astype("f")

    def built(name, **keywords):
        report = offramp.compile(module, tmp_path / name, soc="cpu", **keywords)
        with offramp.load(tmp_path / name) as model:
            return model.run({"x": samples[0]})[0], report.files["deploy_param.params"]

    floats, size = built("float", offload=False)
    np.testing.assert_allclose(floats, ir.evaluate_module(module, {"x": samples[0]})[0], rtol=1e-4, atol=1e-4)
    assert size < 0.6 * first.size * 4
    whole, whole_size = built("whole", calibration=[{"x": each} for each in samples], effort="minmax", tap_all=True)
    codes, size = built("codes", saved_calibration=tmp_path / "whole" / "tempDir" / "calibration.json")
    assert codes.tobytes() == whole.tobytes() and size < 0.7 * whole_size
