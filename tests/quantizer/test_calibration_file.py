import json
from dataclasses import replace

import numpy as np
import pytest

from offramp import OfframpError, ir, pipeline
from offramp.ir.passes import simplify
from offramp.options import CompileOptions
from offramp.quantizer import Calibration
from offramp.runners import native_runner
from support.calibration import (
    HARD_SWISH,
    conv,
    decibels,
    fidelity,
    mobile_net,
    module_of,
    noise,
    offloaded,
    pictures,
    quantized,
)

MODULE = mobile_net(HARD_SWISH)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("calibration") / "calibration.json"
    quantized(MODULE, pictures(MODULE, 8)).calibration.save(path)
    return path


def edited(saved, folder, change):
    table = json.loads(saved.read_text())
    change(table)
    (folder / "edited.json").write_text(json.dumps(table))
    return Calibration.load(folder / "edited.json")


@pytest.mark.parametrize(("soc", "options"), [("am68a", {}), ("tda4vm", {"widen": ["stem"]})])
def test_reuse_gives_the_same_model_without_samples(soc, options, tmp_path):
    first = quantized(MODULE, pictures(MODULE, 8), soc, **options)
    first.calibration.save(tmp_path / "calibration.json")
    again = quantized(mobile_net(HARD_SWISH), [], soc, calibration=Calibration.load(tmp_path / "calibration.json"))
    (feed,) = pictures(MODULE, 1, seed=1)
    np.testing.assert_array_equal(ir.evaluate_module(first.module, feed), ir.evaluate_module(again.module, feed))
    assert again.widened == first.widened


def test_preprocessing_is_kept_as_it_was_given(saved, tmp_path):
    recipe = {"mean": [1.0, 2.0, 3.0], "fit": "stretch", "crop": None}
    assert Calibration.load(saved).preprocess is None
    replace(Calibration.load(saved), preprocess=recipe).save(tmp_path / "again.json")
    assert Calibration.load(tmp_path / "again.json").preprocess == recipe


def test_an_edited_range_is_used(saved, tmp_path):
    calibration = edited(saved, tmp_path, lambda table: table["ranges"]["stem_out"].update(low=-51, high=204))
    stem = offloaded(quantized(MODULE, [], calibration=calibration).module, "conv2d")[0]
    assert stem.output.quant == ir.Quant.of("uint8", 1, 51)


def test_an_edited_width_widens_the_layer_that_reads_it(saved, tmp_path):
    calibration = edited(saved, tmp_path, lambda table: table["ranges"]["expand0_out"].update(bits=16))
    module = quantized(MODULE, [], calibration=calibration).module
    assert {node.inputs[0].quant.bits for node in offloaded(module, "conv2d") if node.name == "depthwise0"} == {16}
    assert fidelity(MODULE, module, pictures(MODULE, 4, seed=1)) > 28


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.update(version=3), "has version 3"),
        (lambda table: table.pop("format"), "is not a calibration file"),
        (lambda table: table.pop("gains"), "missing required field `gains`"),
        (lambda table: table["ranges"].pop("stem_out"), "has no range for 'stem_out'"),
        (
            lambda table: table["ranges"].update(typo=table["ranges"]["stem_out"]),
            "do not fit 'typo'",
        ),
        (lambda table: table["ranges"]["stem_out"].update(low=1e9), "low < high"),
        (lambda table: table["ranges"]["stem_out"].update(bits=12), "8 or 16"),
        (lambda table: table["gains"]["stem_out"].pop(), "gains that do not fit 'stem_out'"),
        (lambda table: table["gains"].update(stem_out=[0] * 8), r"> 0.0 - at `\$.gains"),
        (lambda table: table["weights"]["stem_out"].update(codes="AAAA"), "is damaged"),
        (lambda table: table["weights"]["stem_out"]["bias"].pop(), "weights that do not fit 'stem_out'"),
    ],
)
def test_a_bad_edit_is_refused(saved, tmp_path, change, message):
    with pytest.raises(OfframpError, match=message):
        quantized(MODULE, [], calibration=edited(saved, tmp_path, change))


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (mobile_net(HARD_SWISH, seed=1), {}, "another model"),
        (mobile_net(HARD_SWISH, spread=20), {}, "another model"),
        (MODULE, {"soc": "tda4vm"}, "other arithmetic"),
        (MODULE, {"bits": 16}, "bits=8"),
        (MODULE, {"latency_budget": 1.3}, "already fixes"),
    ],
)
def test_reuse_for_something_else_is_refused(saved, module, options, message):
    with pytest.raises(OfframpError, match=message):
        quantized(module, [], calibration=Calibration.load(saved), **options)


@pytest.mark.parametrize("soc", ["am68a", "tda4vm", "cpu"])
@pytest.mark.parametrize("denied", ["layer0", "layer2", "layer4"])
def test_a_calibrated_layer_may_move_to_the_cpu(soc, denied, tmp_path):
    """The tensors around it become a subgraph's edges, where their gains must be undone or applied."""
    rng, x = np.random.default_rng(0), ir.parameter(ir.TensorType((1, 6, 6, 8)), "x")
    y, spreads = x, [np.ones(8), *30 ** rng.random((4, 8)), np.ones(8)]
    for depth in range(5):
        weights = rng.normal(0, 0.5, (8, 1, 1, 8)) * spreads[depth + 1].reshape(8, 1, 1, 1) / spreads[depth]
        y = conv(y, f"layer{depth}", weights, activation=ir.RELU)
    module = module_of(x, y)
    quantized(module, noise(module, 16), soc).calibration.save(tmp_path / "saved.json")
    options = CompileOptions(soc=soc, policy="coverage", deny=[denied], saved_calibration=tmp_path / "saved.json")
    result = pipeline.lower(simplify(module), None, options).quantized.module
    assert len(offloaded(result, "conv2d")) == 4
    feeds = noise(module, 4, seed=1)
    assert fidelity(module, result, feeds) > 24
    if denied == "layer2" and soc == "am68a":
        with native_runner(result) as runner:
            assert decibels(ir.evaluate_module(module, feeds[0])[0], runner(feeds[0])["y0"]) > 24


def test_an_unreadable_file_is_refused(saved, tmp_path):
    with pytest.raises(OfframpError, match="cannot read"):
        Calibration.load(tmp_path / "missing.json")
    (tmp_path / "cut.json").write_bytes(saved.read_bytes()[:500])
    with pytest.raises(OfframpError, match="not valid JSON"):
        Calibration.load(tmp_path / "cut.json")
