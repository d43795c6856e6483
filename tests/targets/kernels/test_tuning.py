import json

import numpy as np
import pytest

import offramp
from offramp import ir
from offramp.errors import OfframpError
from offramp.targets.cpu.target import TARGETS, find_target, runs_here
from offramp.targets.cpu.tuned import KernelOptions, tuned_kernels, tuning
from offramp.targets.cpu.tuned.tuning import Tuner

HOST = find_target("host")
FOREIGN = next(target for target in TARGETS.values() if not runs_here(target))


def convolution(size=12, kernel=1, channels=16):
    x = ir.parameter(ir.TensorType((1, size, size, channels)))
    weights = np.random.default_rng(0).standard_normal((32, kernel, kernel, channels))
    operands = [x, ir.constant(weights, "float32"), ir.constant(np.zeros(32, "float32"))]
    window = ir.Window((kernel, kernel), pads=((kernel // 2,) * 2,) * 2)
    return ir.Function("main", [x], ir.apply_all("conv2d", operands, {"window": window, "groups": 1}, None))


def source_of(target, choose=None):
    (kernel,) = tuned_kernels(convolution(), target, KernelOptions(choose=choose) if choose else None)
    return kernel.source


def test_a_compile_measures_once_and_a_later_one_follows_the_file(tmp_path, monkeypatch):
    path, module = tmp_path / "tiles.json", ir.Module(convolution(), ("x",), ("y",))
    offramp.compile(module, tmp_path / "bundle", offload=False, tuning=path, tune=True)
    ((layer, tile),) = json.loads(path.read_text())["targets"][HOST.name].items()
    assert "1x12x12x16" in layer and tile.startswith("conv FMA_F32")
    monkeypatch.setattr(tuning, "least_seconds", None)
    assert source_of(HOST, Tuner(path, HOST, measures=True)) == source_of(HOST, Tuner(path, HOST, measures=False))


@pytest.mark.parametrize(("last_seconds", "changes"), [(0.5, True), (0.99, False)])
def test_only_a_clear_gain_overrules_the_estimate(tmp_path, monkeypatch, last_seconds, changes):
    monkeypatch.setattr(tuning, "least_seconds", lambda plans, *_: [1] * (len(plans) - 1) + [last_seconds])
    assert (source_of(HOST, Tuner(tmp_path / "tiles.json", HOST, measures=True)) != source_of(HOST)) == changes


def stored(tmp_path, target, tile):
    layer = "float32 1x12x12x16 to float32 1x12x12x32 kernel 1x1 strides 1x1 dilations 1x1 groups 1"
    content = {"format": "offramp-tuning", "version": 1, "targets": {target.name: {layer: tile}}}
    (tmp_path / "tiles.json").write_text(json.dumps(content))
    return tmp_path / "tiles.json"


def test_a_cross_compile_follows_a_version_1_file(tmp_path):
    source = source_of(FOREIGN, Tuner(stored(tmp_path, FOREIGN, "conv FMA_F32 3x1"), FOREIGN, measures=False))
    assert ".mr = 3," in source and ".nv = 1," in source


@pytest.mark.parametrize("tile", ["conv FMA_F32 16x8", "conv DOT4_I8 3x1", None])
def test_a_tile_that_cannot_run_the_layer_is_ignored(tmp_path, tile):
    assert source_of(HOST, Tuner(stored(tmp_path, HOST, tile), HOST, measures=False)) == source_of(HOST)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("my notes", "not a tuning file"),
        ('{"format": "offramp-tuning", "version": 2}', "newer Offramp"),
        ('{"format": "offramp-tuning", "version": 1, "targets": [1]}', "damaged"),
    ],
)
def test_another_file_is_refused_and_kept(tmp_path, text, said):
    (tmp_path / "file").write_text(text)
    with pytest.raises(OfframpError, match=said):
        Tuner(tmp_path / "file", HOST, measures=True)
    assert (tmp_path / "file").read_text() == text


def test_what_cannot_be_tuned_or_followed_is_refused(tmp_path):
    with pytest.raises(OfframpError, match="tune on the board"):
        Tuner(tmp_path / "tiles.json", FOREIGN, measures=True)
    with pytest.raises(OfframpError, match="cannot read"):
        Tuner(tmp_path / "tiles.json", HOST, measures=False)
    with pytest.raises(OfframpError, match=f"none for {FOREIGN.name}"):
        Tuner(stored(tmp_path, HOST, "conv FMA_F32 3x1"), FOREIGN, measures=False)
    with pytest.raises(OfframpError, match="needs a file"):
        offramp.compile("model.onnx", tmp_path / "bundle", tune=True)
