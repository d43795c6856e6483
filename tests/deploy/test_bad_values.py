"""What docs/deploying.md says of NaN and infinity, and what is said when memory runs out."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import offramp
from offramp.deploy.emulation import load_anywhere
from support.small_models import command, save_classifier

ODD = np.float32([np.nan, -np.inf, -1e9, np.inf, 1e9] * 8).reshape(1, 1, -1, 1)


def compile_doubling(folder, **keywords):
    g = offramp.Builder()
    model = g.build(g.conv(g.parameter("x", ODD.shape, "float32"), np.full((1, 1, 1, 1), 2, np.float32)))
    samples = np.linspace(-1, 3, ODD.size, dtype=np.float32).reshape(ODD.shape)
    offramp.compile(model, folder, calibration=samples, policy="coverage", effort="minmax", **keywords)
    with load_anywhere(folder) as loaded:
        return loaded.run({"x": ODD})[0].reshape(-1, 5)


@pytest.mark.parametrize("bits", [8, 16])
def test_an_integer_layer_takes_nan_as_its_lowest_code(tmp_path, bits):
    nan, minus_infinity, lowest, infinity, highest = compile_doubling(tmp_path, bits=bits).T
    assert (nan == lowest).all() and (minus_infinity == lowest).all() and (infinity == highest).all()
    assert lowest[0] < -1.9 and 5.9 < highest[0] < 20


def test_a_float_layer_passes_it_on(tmp_path):
    np.testing.assert_array_equal(compile_doubling(tmp_path, offload=False), 2 * ODD.reshape(-1, 5))


def test_the_kits_runners_tell_of_it(tmp_path):
    compile_doubling(tmp_path / "out")
    command("package", tmp_path / "out", "-o", tmp_path / "kit")
    for array, told in ((ODD, True), (np.nan_to_num(ODD), False)):
        np.save(tmp_path / "kit" / "x.npy", array)
        for runner in (["./offramp-run"], [sys.executable, "offramp_run.py"]):
            done = subprocess.run([*runner, "bundle", "x.npy"], cwd=tmp_path / "kit", capture_output=True, check=True)
            assert (b"holds NaN" in done.stderr) == told


def test_weights_that_do_not_fit_in_memory_are_not_called_damaged(tmp_path, monkeypatch):
    def run_out(*_):
        raise MemoryError

    model = save_classifier(tmp_path / "model.onnx")
    monkeypatch.setattr(onnx.numpy_helper, "to_array", run_out)
    assert "error: out of memory" in command("check", model, status=1).stderr
