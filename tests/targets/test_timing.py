"""The timing model: against published figures, and each of its mechanisms alone."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from offramp import ir
from offramp.ir import builder as b
from offramp.ir.rewrite import clone
from offramp.targets.mma import timing
from support.graphs import conv, module_of, numbers, tensor
from support.partitions import AM68A, partitioned

ROOT = Path(__file__).parents[2]


def terms(y, soc=AM68A, bits=8):
    return timing.layer_terms(y.node, soc, bits)


def test_estimates_are_close_to_the_published_figures_and_the_manual_is_current():
    script = [sys.executable, "-B", ROOT / "scripts" / "fit_timing.py"]
    table = subprocess.run(script, capture_output=True, text=True, check=True).stdout
    errors = [abs(int(error)) for error in re.findall(r"([+-]\d+)% \|", table)]
    assert len(errors) == 23
    assert max(errors) < 20
    mean, largest = re.findall(r"[\d.]+%", table.splitlines()[-1])
    assert f"| {mean} | {largest} |" in (ROOT / "docs" / "socs.md").read_text()


def test_the_matrix_unit_works_in_whole_tiles():
    x = tensor(1, 32, 32, 64)
    few, full, spilling = (terms(conv(x, filters, 1))["matrix unit"] for filters in (8, 64, 65))
    assert few == full == pytest.approx(spilling / 2)
    assert full == pytest.approx(32 * 32 / AM68A.accelerator.matrix_efficiency / 1e6)


def test_a_group_waits_for_its_setup_only_if_it_is_done_sooner():
    def matrix_ms(side, groups):
        x = tensor(1, side, side, 16 * groups)
        return terms(b.conv2d(x, numbers(16 * groups, 1, 1, 16), None, ir.Window((1, 1)), groups))["matrix unit"]

    assert matrix_ms(7, 9) == pytest.approx(matrix_ms(7, 1) + 8 * AM68A.accelerator.group_setup_us / 1e3)
    assert matrix_ms(128, 9) == pytest.approx(9 * matrix_ms(128, 1))


def test_an_activation_that_is_not_fused_costs_what_a_layer_of_its_own_does():
    y, silu = conv(tensor(1, 32, 32, 64), 64, 1), ir.Activation("silu")
    fused, relu = (clone(y.node, y.node.inputs, activation=kind)[0].node for kind in (silu, ir.RELU))
    plain = timing.layer_ms(y.node, AM68A)
    assert timing.layer_ms(relu, AM68A) == plain
    assert timing.layer_ms(fused, AM68A) == pytest.approx(plain + timing.layer_ms(b.activate(y, silu).node, AM68A))


def test_maps_reach_ddr_only_when_they_do_not_fit_on_the_chip():
    y = b.activate(tensor(1, 128, 128, 64), ir.RELU)
    small = replace(AM68A, memory=replace(AM68A.memory, l2_kb=1024, l3_kb=0, ddr_gb_per_s=1))
    assert terms(y)["DDR"] == 0
    assert terms(y, small)["DDR"] == pytest.approx(2**20 / 1e6)


def test_a_large_dense_layer_waits_for_its_weights():
    y = b.dense(tensor(1, 1024), numbers(1000, 1024))
    assert timing.layer_ms(y.node, AM68A) == pytest.approx(terms(y)["DDR"] + AM68A.accelerator.layer_setup_us / 1e3)


def test_types_decide_the_width_once_a_layer_is_quantized():
    def matrix_ms(quant, bits):
        weights = b.convert(numbers(64, 1, 1, 64), quant and ir.Quant.of("int8", 1))
        return terms(b.conv2d(tensor(1, 32, 32, 64, quant=quant), weights, None, ir.Window((1, 1))), bits=bits)[
            "matrix unit"
        ]

    narrow = matrix_ms(None, 8)
    assert matrix_ms(None, 16) == matrix_ms(ir.Quant.of("int16", 1), 8) == pytest.approx(4 * narrow)
    assert matrix_ms(ir.Quant.of("uint8", 1), 16) == matrix_ms(None, 32) == narrow


def test_each_subgraph_pays_a_dispatch_and_its_boundary():
    x = tensor(1, 32, 32, 4)
    estimate = timing.estimate(
        partitioned(module_of(x, conv(b.elementwise("erf", conv(x, pad=1)), pad=1))).module, AM68A
    )
    assert estimate.handover_ms == pytest.approx(2 * 0.54 + 4 * x.type.nbytes / AM68A.accelerator.dma_gb_per_s / 1e6)
    assert estimate.total_ms == pytest.approx(sum(estimate.layers.values()))


def test_arm_runs_a_convolution_at_the_described_rate():
    y = conv(tensor(1, 56, 56, 64), 64, pad=1)
    assert timing.arm_ms(y.node, AM68A) == pytest.approx(y.size * 9 * 64 / 7.5e6, rel=0.01)
