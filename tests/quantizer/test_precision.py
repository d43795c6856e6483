import pytest

from offramp import OfframpError
from offramp.quantizer import QuantizeOptions
from offramp.targets.mma.timing import estimate
from offramp.targets.soc import load_soc
from support.calibration import HARD_SWISH, fidelity, mobile_net, offloaded, pictures, quantized


def wide_layers(module):
    return {node.name for node in offloaded(module, "conv2d") if node.inputs[1].quant.bits == 16}


@pytest.mark.parametrize("soc", ["am68a", "tda4vm"])
def test_a_budget_buys_accuracy_and_is_kept(soc):
    module = mobile_net(HARD_SWISH, size=64)
    samples, others = pictures(module, 3), pictures(module, 2, seed=1)
    narrow, wide = (quantized(module, samples, soc, effort="balanced", bits=bits).module for bits in (8, 16))
    fastest, slowest = (estimate(one, load_soc(soc)).total_ms for one in (narrow, wide))
    budget = (1 + slowest / fastest) / 2
    mixed = quantized(module, samples, soc, effort="balanced", latency_budget=budget)
    assert fastest < estimate(mixed.module, load_soc(soc)).total_ms <= budget * fastest
    assert fidelity(module, mixed.module, others) > fidelity(module, narrow, others) + 1
    assert wide_layers(mixed.module) <= {entry.layer for entry in mixed.widened}
    assert all("of the output error" in entry.reason for entry in mixed.widened)


@pytest.mark.parametrize("name", ["depthwise0", "depthwise0_out"])
def test_a_layer_is_widened_by_its_name_or_its_results(name):
    module = mobile_net()
    result = quantized(module, pictures(module, 2), effort="minmax", widen=[name])
    assert wide_layers(result.module) == {"depthwise0", "project0"}
    assert result.widened[0].layer == name
    assert "project0" in {entry.layer for entry in result.widened}


@pytest.mark.parametrize(("name", "message"), [("depthwis0", "did you mean 'depthwise0'"), ("head", "runs on the CPU")])
def test_a_name_that_cannot_be_widened_is_refused(name, message):
    module = mobile_net()
    with pytest.raises(OfframpError, match=message):
        quantized(module, pictures(module, 1), deny=["head"], widen=[name])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"effort": "best"}, "minmax, balanced, full"),
        ({"latency_budget": 0.5}, "multiple of the 8-bit time"),
        ({"latency_budget": float("nan")}, "multiple of the 8-bit time"),
        ({"bits": 16, "widen": ["stem"]}, "only an 8-bit model"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(OfframpError, match=message):
        QuantizeOptions(**options)


def test_layers_are_ranked_by_harm_and_widening_the_worst_helps():
    module = mobile_net(HARD_SWISH)
    samples, others = pictures(module, 4), pictures(module, 4, seed=1)
    plain = quantized(module, samples, effort="balanced")
    shares = list(plain.harms.values())
    assert shares == sorted(shares, reverse=True)
    worst, least = (
        fidelity(module, quantized(module, samples, effort="balanced", widen=names).module, others)
        for names in ([*plain.harms][:2], [*plain.harms][-1:])
    )
    assert worst > max(least, fidelity(module, plain.module, others)) + 1


def test_an_inputs_name_widens_the_layer_that_reads_it():
    module = mobile_net()
    assert wide_layers(quantized(module, pictures(module, 2), effort="minmax", widen=["x"]).module) == {"stem"}
