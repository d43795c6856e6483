"""Estimates for a bare Cortex-A core, and for the steps before and after the network."""

from pathlib import Path

import pytest

import offramp
from offramp.demo import files
from support.calibration import mobile_net

PIXELS = offramp.Preprocess(std=255)


def test_a_cortex_a_target_gives_a_labelled_estimate_and_moves_no_layer():
    module = mobile_net(size=64)
    bare = offramp.check(module, soc="cpu")
    a53, a55, a76 = (offramp.check(module, soc="cpu", target=f"cortex-{core}") for core in ("a53", "a55", "a76"))
    assert bare.estimated_ms is None
    assert a53.estimated_ms > a55.estimated_ms > a76.estimated_ms
    assert "on one Cortex-A55 at 1.8 GHz" in str(a55)
    assert [layer.device for layer in a53.layers] == [layer.device for layer in bare.layers]
    # The A55 multiplies at most 16 bytes a cycle, or 4 floats.
    in_floats = offramp.check(module, soc="cpu", target="cortex-a55", offload=False)
    assert a55.total_macs / 16 / 1.8e6 < a55.estimated_ms < in_floats.estimated_ms
    assert in_floats.estimated_ms > a55.total_macs / 4 / 1.8e6


def test_a_description_with_a_cpu_keeps_its_own():
    assert offramp.check(mobile_net(), target="cortex-a76").estimated_ms == offramp.check(mobile_net()).estimated_ms


@pytest.mark.parametrize("chip", [{"soc": "am62a"}, {"soc": "cpu", "target": "cortex-a72"}])
def test_an_estimate_counts_the_frame_and_the_head(chip):
    model, ends = Path(files.__file__).with_name(files.DETECTOR), {"task": "detect", "preprocess": PIXELS}
    bare = offramp.check(model, **chip)
    small, large = (offramp.check(model, frame=f"nv12:{size}", **ends, **chip) for size in ("640x480", "3840x2160"))
    assert small.estimated_frame_ms > 0 and small.estimated_head_ms > 0
    assert small.estimated_ms == pytest.approx(bare.estimated_ms + small.estimated_frame_ms + small.estimated_head_ms)
    assert large.estimated_frame_ms == pytest.approx(
        small.estimated_frame_ms
    )  # only the pixels that are needed are read
    assert "to prepare the frame and" in str(small)
