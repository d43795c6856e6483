"""What docs/deploying.md says of NaN and infinity, and what is said when memory runs out."""

import re
import subprocess

import numpy as np
import onnx
import pytest

import offramp
from offramp import ir
from offramp.deploy.kit.build import build_runner
from offramp.deploy.loader.bundle import read_bundle
from offramp.ir import builder as b
from offramp.ir.passes.fusion import fuse_into_producers
from support.dlr import dlr_runs
from support.native import compile_all, trace
from support.small_models import command, save_classifier

ODD = np.float32([np.nan, -np.inf, -1e9, np.inf, 1e9] * 8).reshape(1, 1, -1, 1)
TOLD = "NaN reached an integer layer.*Input 'x' holds NaN"


def compile_doubling(folder, **keywords):
    g = offramp.Builder()
    model = g.build(g.conv(g.parameter("x", ODD.shape, "float32"), np.full((1, 1, 1, 1), 2, np.float32)))
    samples = np.linspace(-1, 3, ODD.size, dtype=np.float32).reshape(ODD.shape)
    offramp.compile(model, folder, calibration=samples, policy="coverage", effort="minmax", **keywords)
    return offramp.load(folder)


@pytest.mark.parametrize("bits", [8, 16])
def test_an_integer_layer_saturates_infinity_and_refuses_nan(tmp_path, bits):
    model, numbers = compile_doubling(tmp_path, bits=bits), np.where(np.isnan(ODD), np.float32(0), ODD)
    for at in range(ODD.size):
        with pytest.raises(offramp.OfframpError, match=TOLD):
            model.run({"x": np.where(np.arange(ODD.size).reshape(ODD.shape) == at, np.float32("nan"), numbers)})
    assert re.search(TOLD, str(model.submit({"x": ODD}).exception()))
    _, minus_infinity, lowest, infinity, highest = model.run({"x": numbers})[0].reshape(-1, 5).T
    assert (minus_infinity == lowest).all() and (infinity == highest).all()
    assert lowest[0] < -1.9 and 5.9 < highest[0] < 20


def test_a_float_layer_passes_it_on(tmp_path):
    np.testing.assert_array_equal(compile_doubling(tmp_path, offload=False).run({"x": ODD})[0], 2 * ODD)


def test_c_and_dlr_refuse_it_too(tmp_path):
    ports = compile_doubling(tmp_path / "out").outputs
    build_runner(read_bundle(tmp_path / "out"), tmp_path / "run")
    np.save(tmp_path / "x.npy", ODD)
    done = subprocess.run(["./run", "out", "x.npy"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and re.search(TOLD, done.stderr)
    with pytest.raises(RuntimeError, match=TOLD):
        dlr_runs(tmp_path / "out", [{"x": ODD}], ports)


def test_any_float_operator_that_stores_codes_refuses_it_unless_it_replaces_it():
    x, codes = np.ones((2, 32), np.float32), ir.Quant.of("int8", 0.1, 0)
    builds = [lambda x: x + x, lambda x: b.matmul(x, ir.constant(np.eye(32, dtype="f4"))), lambda x: b.reduce("sum", x)]
    builds.append(lambda x: b.where(b.equal(x, x), x, 0.0))
    functions = [fuse_into_producers(trace(lambda x, f=f: b.convert(f(x), codes), x)) for f in builds]
    assert all(function.nodes[-1].op != "convert" for function in functions)
    *refusing, repairing = compile_all(functions)
    spoilt = x.copy()
    spoilt[1, 31] = np.nan
    for native in refusing:
        assert native(x)[0].any()
        with pytest.raises(offramp.OfframpError, match="NaN reached"):
            native(spoilt)
    assert repairing(spoilt)[0][1, 30:].tolist() == [10, 0]


def test_weights_that_do_not_fit_in_memory_are_not_called_damaged(tmp_path, monkeypatch):
    def run_out(*_):
        raise MemoryError

    model = save_classifier(tmp_path / "model.onnx")
    monkeypatch.setattr(onnx.numpy_helper, "to_array", run_out)
    assert "error: out of memory" in command("check", model, status=1).stderr
