"""A build's flags in a file, and models that are in no file."""

import importlib.util
import shutil
import subprocess
import sys
import tomllib

import numpy as np
import onnx
import pytest

import offramp
from support.small_models import as_inputs, command, pictures, save_classifier
from support.tools import require

SAMPLES = as_inputs(pictures(8))


def scores(bundle):
    return offramp.load(bundle).run({"image": SAMPLES[0]})[0]


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    save_classifier(tmp_path / "project/m.onnx")
    np.save(tmp_path / "project/x.npy", SAMPLES)
    return tmp_path / "project"


def test_a_file_gives_the_flags_and_the_record_repeats_the_build(project):
    lines = [
        'model = "m.onnx"',
        'output = "out"',
        'calibration = "x.npy"',
        'policy = "coverage"',
        "bits = 8",
        "std = 64",
    ]
    lines += ['deny = "conv1, conv2"', "input_shapes = { image = [1, 3, 16, 16] }", "require-offload = false"]
    (project / "build.toml").write_text("\r\n".join(lines), "utf-8-sig")
    assert "conv2" in command("check", "--config", project / "build.toml", "--brief").stdout
    command("compile", "--config", project / "build.toml", "--bits", 16)
    before, moved = scores(project / "out"), shutil.move(project, project.with_name("moved"))
    record = tomllib.loads((moved / "out/tempDir/build.toml").read_text())
    assert record == {
        "model": "../../m.onnx",
        "output": "..",
        "calibration": "../../x.npy",
        "policy": "coverage",
        "bits": 16,
        "std": [64],
        "deny": ["conv1", "conv2"],
        "input-shapes": {"image": [1, 3, 16, 16]},
    }
    (moved / "out/deploy_lib.so").unlink()
    command("compile", "--config", moved / "out/tempDir/build.toml")
    np.testing.assert_array_equal(scores(moved / "out"), before)


@pytest.mark.parametrize(
    "text, message",
    [
        ('calibraton = "x"', "unknown key 'calibraton'; did you mean 'calibration'?"),
        ("max-subgraphs = 1\nmax_subgraphs = 2", "gives max-subgraphs twice"),
        ("soc = am68a", "is not TOML"),
        ("bits = 8.5", "bits must be 8, 16 or 32"),
        ('bits = "many"', "bits in "),
    ],
)
def test_a_mistake_in_the_file_is_named(project, text, message):
    (project / "build.toml").write_text(text)
    assert message in command("check", project / "m.onnx", "--config", project / "build.toml", status=1).output


def test_a_model_in_memory_is_kept_for_compare_and_for_a_rebuild(project):
    path, out = project / "m.onnx", project / "out"
    proto = onnx.load(path)
    assert offramp.check(path).total_macs == offramp.check(path.read_bytes()).total_macs > 0
    path.unlink()
    assert offramp.export(proto, project / "export", calibration=SAMPLES).files
    offramp.compile(proto, out, calibration=SAMPLES, policy="coverage", labels=list("abcdef"))
    before = scores(out)
    command("compile", "--config", out / "tempDir/build.toml")
    np.testing.assert_array_equal(scores(out), before)
    moved = shutil.move(out, project / "moved")
    assert offramp.compare(moved, SAMPLES)["layers"] and offramp.evaluate(moved, SAMPLES)["outputs"][0]["sqnr_db"] > 25
    with pytest.raises(offramp.OfframpError, match="neither an ONNX nor a TFLite model"):
        offramp.check(b"no model at all")


PYTORCH = """
import sys, numpy as np, offramp, pytest
offramp.check("m.onnx")
assert "torch" not in sys.modules
import torch
net = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.ReLU())
x = torch.randn(1, 3, 8, 8)
with pytest.raises(offramp.OfframpError, match="eval"):
    offramp.check(net, example_inputs=x)
with pytest.raises(offramp.OfframpError, match="needs example_inputs"):
    offramp.check(net.eval())
program = torch.export.export(net, (x,))
torch.export.save(program, "net.pt2")
assert offramp.check(program).total_macs == offramp.check("net.pt2").total_macs == 4 * 27 * 36
offramp.compile(net, "out", example_inputs=x, offload=False)
model = offramp.load("out")
np.testing.assert_allclose(model.run({model.inputs[0].name: x.numpy()})[0], net(x).detach(), atol=1e-5)
assert offramp.evaluate("out", x.numpy())["outputs"][0]["sqnr_db"] > 100
"""


def test_pytorch_models_go_through_its_exporter(project):
    require(importlib.util.find_spec("torch"), "the torch extra")
    done = subprocess.run([sys.executable, "-c", PYTORCH], cwd=project, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr[-3000:]) == (0, "", "")
