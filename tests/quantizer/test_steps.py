"""Each step of the recipe earns its place, judged on samples that calibration never saw."""

from dataclasses import fields
from types import MappingProxyType

import numpy as np
import pytest

from offramp import ir
from offramp.ir import builder as b
from offramp.quantizer import EFFORTS, Recipe
from offramp.quantizer.pipeline import STEPS
from support.calibration import HARD_SWISH, conv, fidelity, mobile_net, module_of, noise, offloaded, pictures, quantized

IMAGENET = {"mean": (123.675, 116.28, 103.53), "std": (58.395, 57.12, 57.375)}


def held_out(module, soc="am68a", count=16, **options):
    return fidelity(module, quantized(module, pictures(module, count), soc, **options).module, pictures(module, 16, 1))


@pytest.mark.parametrize(("soc", "activation"), [("am68a", ir.RELU), ("tda4vm", ir.RELU), ("cpu", HARD_SWISH)])
def test_equalization_recovers_uneven_channels(soc, activation):
    """Over several networks, since without bias correction the luck of one's rounding is worth a decibel."""
    modules = [mobile_net(activation, seed=seed) for seed in range(5)]
    equalized, plain = (
        np.mean([held_out(module, soc, effort=effort) for module in modules])
        for effort in (Recipe(equalize=True, fill_powers_of_two=True), "minmax")
    )
    assert equalized > plain + 8


@pytest.mark.parametrize("step", ["correct_bias", "refit", "compensate_rounding"])
def test_fitting_recovers_coarse_weights(step):
    module = mobile_net(spread=8)
    assert held_out(module, "tda4vm", effort=Recipe(**{step: True})) > held_out(module, "tda4vm", effort="minmax") + 1


def test_more_effort_is_closer():
    figures = [held_out(mobile_net(), "tda4vm", effort=effort) for effort in EFFORTS]
    assert figures == sorted(figures) and figures[-1] > 30


@pytest.mark.parametrize("count", [1, 2])
def test_one_or_two_samples_are_enough(count):
    module = mobile_net()
    assert held_out(module, count=count) > max(held_out(module, count=count, effort="minmax"), 22)


def test_trimming_gives_up_a_rare_outlier():
    x = ir.parameter(ir.TensorType((1, 256, 256, 1)), "x")
    module = module_of(x, conv(x, "only", np.ones((1, 1, 1, 1))))
    samples, others = noise(module, 64), noise(module, 2, seed=1)
    samples[0]["x"][0, 0, 0] = 12
    trimmed, whole = (quantized(module, samples, effort=Recipe(trim_ranges=trim)).module for trim in (True, False))
    assert fidelity(module, trimmed, others) > fidelity(module, whole, others) + 1


@pytest.mark.parametrize(
    ("soc", "recipe"),
    [
        *(("cpu", recipe) for recipe in ({}, IMAGENET, {"mean": 100, "std": 64}, {"mean": 0, "std": 255})),
        *((soc, {"mean": 0, "std": 1}) for soc in ("cpu", "am68a", "tda4vm", "ethos-u65")),
        ("am68a", {"mean": 0, "std": 255}),
        ("tda4vm", {"mean": 128, "std": 64}),
    ],
)
def test_eight_bit_pixels_are_stored_exactly(soc, recipe):
    module = mobile_net(size=16, blocks=0)
    result = quantized(module, pictures(module, 8, **recipe), soc)
    rounded, exact = (offloaded(one, "conv2d")[0].inputs[0] for one in (result.module, result.equalized))
    (feed,), seen = pictures(module, 1, seed=1, **recipe), {}
    for one in (result.module, result.equalized):
        ir.evaluate_module(one, feed, seen.__setitem__)
    errors = np.abs(rounded.quant.decode(seen[rounded]) - seen[exact])[:, 1:-1, 1:-1] / rounded.quant.scale
    assert errors.max() < 0.02
    assert fidelity(module, result.equalized, [feed]) > 50


@pytest.mark.parametrize(("soc", "effort"), [("am68a", "full"), ("tda4vm", "full"), ("cpu", "full"), ("cpu", "minmax")])
def test_an_input_that_is_a_photo_spans_black_to_white(soc, effort):
    module = mobile_net(blocks=0)
    mean, std = (np.float32(numbers).reshape(3, 1, 1) for numbers in IMAGENET.values())
    black, white = (np.broadcast_to((level - mean) / std, (1, 3, 12, 12)) for level in (0, 255))

    class Photos(list):
        bounds = MappingProxyType({"x": (black, white)})

    dim = [{"x": (np.rint(feed["x"] * 0.4) - mean) / std} for feed in pictures(module, 8, mean=0, std=1)]
    result = quantized(module, Photos(dim), soc, effort=effort)
    rounded, exact = (offloaded(one, "conv2d")[0].inputs[0] for one in (result.module, result.equalized))
    for picture in (black, white):
        seen = {}
        for one in (result.module, result.equalized):
            ir.evaluate_module(one, {"x": picture}, seen.__setitem__)
        assert np.abs(rounded.quant.decode(seen[rounded]) - seen[exact]).max() <= 0.51 * rounded.quant.scale


def test_a_ceiling_that_is_reached_stays_in_place():
    module = mobile_net(ir.RELU6, spread=10)
    samples = pictures(module, 16, mean=0, std=255)
    result = quantized(module, samples, "tda4vm")
    gains = [node.output.label.gains for node in offloaded(result.equalized, "conv2d") if "activation" in node.attrs]
    assert any(len(set(gain)) > 1 for gain in gains)
    assert fidelity(module, result.equalized, samples) > 80


def test_a_channel_that_is_rarely_strong_keeps_room():
    """Each channel's maxima have a long tail, so those of a few samples say little about the next one's."""
    rng = np.random.default_rng(0)
    x = ir.parameter(ir.TensorType((1, 3, 3, 64)), "x")
    module = module_of(x, conv(x, "mix", rng.standard_normal((8, 1, 1, 64))))
    samples = [{"x": (rng.exponential(size=64) * rng.random(x.shape)).astype(np.float32)} for _ in range(96)]
    assert fidelity(module, quantized(module, samples[:32]).module, samples[32:]) > 29


def test_the_parts_of_a_concat_are_copied_as_they_are():
    rng = np.random.default_rng(0)
    x = ir.parameter(ir.TensorType((1, 8, 8, 4)), "x")
    parts = [conv(x, f"part{k}", rng.standard_normal((4, k, k, 4)) * 30**k, activation=ir.RELU) for k in (1, 3)]
    weights = rng.standard_normal((4, 1, 1, 8)) / np.repeat([30, 30**3], 4)
    module = module_of(x, conv(b.concat(parts, 3), "join", weights))
    result = quantized(module, noise(module, 16))
    (joined,) = offloaded(result.module, "concat")
    assert {part.quant for part in joined.inputs} == {joined.output.quant}
    assert fidelity(module, result.module, noise(module, 8, seed=1)) > 30


def test_calibration_is_deterministic():
    module = mobile_net(HARD_SWISH)
    first, second = (quantized(module, pictures(module, 4)).module for _ in range(2))
    (feed,) = pictures(module, 1, seed=1)
    np.testing.assert_array_equal(ir.evaluate_module(first, feed), ir.evaluate_module(second, feed))


def test_every_switch_turns_on_a_step():
    listed = {switch for _, switch in STEPS} - {None, "fits_layers"}
    assert listed | {"correct_bias", "refit", "compensate_rounding"} == {switch.name for switch in fields(Recipe)}


def test_equalization_alone_gates_nothing():
    module = mobile_net(HARD_SWISH, spread=100, blocks=1)
    result = quantized(module, pictures(module, 4), effort=Recipe(equalize=True))
    assert result.calibration.gains and not (result.calibration.gated or result.harms)
