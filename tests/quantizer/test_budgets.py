"""What a latency budget is spent on, and what calibration holds in memory."""

import numpy as np

from offramp import ir
from offramp.ir import builder as b
from offramp.quantizer.statistics import tape
from support.calibration import conv, mobile_net, module_of, noise, pictures, quantized


def widths(result):
    return {name: span.bits for name, span in result.calibration.ranges.items()}


def test_a_part_with_large_numbers_gets_its_share_of_the_budget():
    """Two branches are alike, but one ends far from zero, as a box's corner does."""
    rng, x = np.random.default_rng(0), ir.parameter(ir.TensorType((1, 24, 24, 64)), "x")

    def branch(name, offset):
        y = x
        for depth in range(6):
            y = conv(y, f"{name}{depth}", rng.normal(0, 1 / 6, (64, 1, 1, 64)), activation=ir.RELU)
        return conv(y, name, rng.normal(0, 1 / 6, (4, 1, 1, 64)), np.full(4, offset))

    module = module_of(x, branch("scores", 0), branch("boxes", 15))
    bits = widths(quantized(module, noise(module, 8), "cpu", latency_budget=1.5))
    scores, boxes = (sum(bits[f"{name}{depth}_out"] == 16 for depth in range(6)) for name in ("scores", "boxes"))
    assert scores >= 2 and boxes >= 2


def test_a_layer_that_reads_a_vector_takes_16_bits_without_wider_weights():
    rng, x = np.random.default_rng(0), ir.parameter(ir.TensorType((1, 1, 1, 256)), "x")
    y = x
    for depth in range(4):
        y = conv(y, f"layer{depth}", rng.normal(0, 1 / 12, (256, 1, 1, 256)), activation=ir.RELU)
    module = module_of(x, y)
    tight, loose = (quantized(module, noise(module, 16), "cpu", latency_budget=budget) for budget in (1.05, 3))
    assert set(widths(tight).values()) == {16}
    assert {layer.values.quant.bits for layer in tight.calibration.weights.values()} == {8}
    assert {layer.values.quant.bits for layer in loose.calibration.weights.values()} == {16}


def test_a_tensor_with_gains_of_its_own_gets_no_adapter():
    module = mobile_net(size=24)
    result = quantized(module, pictures(module, 8), "cpu", latency_budget=1.3)
    assert result.widened and not result.calibration.adapters


def test_a_vector_of_scores_gets_little_more_range_than_was_seen():
    rng, x = np.random.default_rng(0), ir.parameter(ir.TensorType((1, 64)), "x")
    weights = ir.constant(rng.normal(0, 1 / 8, (1000, 64)), "float32")
    module = module_of(x, ir.set_label(b.dense(x, weights), "scores"))
    samples = noise(module, 64)
    seen = np.ptp([ir.evaluate_module(module, sample)[0] for sample in samples])
    span = quantized(module, samples).calibration.ranges["scores"]
    assert 0.7 * seen < span.high - span.low < seen


def test_tensors_that_go_to_disk_give_the_same_calibration(monkeypatch):
    module = mobile_net()
    held = quantized(module, pictures(module, 4)).calibration
    monkeypatch.setattr(tape, "_HELD_BYTES", 4096)
    spilled = quantized(module, pictures(module, 4)).calibration
    assert spilled.ranges == held.ranges
