import subprocess
import sys

import numpy as np
import onnx.parser
import pytest

import offramp
from offramp import ir
from offramp.frontends import custom, import_model
from offramp.frontends.plugins import load_plugin
from offramp.ir.passes import simplify

MODEL = """
<ir_version: 10, opset_import: ["" : 17, "com.example" : 1]>
m (float[2, 2] x) => (float[2, 2] y, float[2] z) <float[2, 2] w = {1, 2, 3, 4}, float[2] offset = {10, 20}> {
    product = MatMul(x, w)
    y, z = com.example.Shift <gain = 3.0> (product, offset)
}
"""
PLUGIN = """
import offramp

@offramp.register_operator("com.example", "Shift")
def shift(g, x, offset, gain):
    return x * gain + offset.numpy()[::-1], g.sum(x, axis=1)

if __name__ == "__main__":
    raise SystemExit("a plugin is not run as a script")
"""
X, WANTED = np.eye(2, dtype=np.float32), [[[23, 16], [29, 22]], [3, 7]]


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(custom, "_converters", {})
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.parser.parse_model(MODEL), "model.onnx")
    (tmp_path / "shift.py").write_text(PLUGIN)
    return tmp_path / "model.onnx"


def test_the_error_for_an_unknown_operator_points_to_plugins(model):
    with pytest.raises(offramp.UnsupportedError, match=r"Shift.*--plugin"):
        import_model(model)


def test_a_composition_is_not_folded_into_the_layer_before_it(model):
    load_plugin("shift.py")
    module = simplify(import_model(model))
    layer, call = module.main.nodes
    assert (layer.op, call.attrs["device"], call.origins[0].op_type.endswith("Shift")) == ("dense", "cpu", True)
    assert [y.tolist() for y in ir.evaluate_module(module, {"x": X})] == WANTED


def test_the_command_line_loads_a_plugin(model):
    command = [sys.executable, "-m", "offramp", "compile", model, "-o", "out", "--no-offload", "--plugin", "shift.py"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert [y.tolist() for y in offramp.load("out").run({"x": X})] == WANTED


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda g, x, offset: x, "gain"),
        (lambda g, x, offset, gain: x + np.ones(3), "do not broadcast"),
        (lambda g, x, offset, gain: None, "neither a tensor"),
        (lambda g, x, offset, gain: (x, g.parameter("extra", (2,))), "not computed from its operands"),
    ],
)
def test_a_faulty_definition_refuses_its_node(model, define, message):
    offramp.register_operator("com.example", "Shift")(define)
    with pytest.raises(offramp.UnsupportedError, match=message):
        import_model(model)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "cannot read the plugin bad.py: No such file"),
        ("\ndef broken(:\n", r"SyntaxError.*line 2"),
        ("\n\nimport not_installed\n", "at line 3: ModuleNotFoundError"),
        ("raise SystemExit(0)", "at line 1: SystemExit"),
    ],
)
def test_a_faulty_plugin_is_named_with_its_line(model, source, message):
    if source:
        model.with_name("bad.py").write_text(source)
    with pytest.raises(offramp.OfframpError, match=message):
        load_plugin("bad.py")
