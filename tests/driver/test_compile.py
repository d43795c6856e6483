"""`offramp.compile` from end to end, against ONNX Runtime."""

import dataclasses
import inspect
import json
import random
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

import offramp
from offramp import ir
from offramp.ir import builder as b
from offramp.ir import control
from offramp.options import CompileOptions
from support.small_models import as_inputs, pictures, save_classifier

INPUTS = as_inputs(pictures(12))
QUICK = {"calibration": INPUTS[:8], "policy": "coverage", "effort": "minmax"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_classifier(tmp_path_factory.mktemp("model") / "net.onnx")


@pytest.fixture(scope="module")
def bundle(model):
    offramp.compile(model, model.parent / "out", offload=False)
    return model.parent / "out"


def sqnr_db(model, bundle, inputs):
    session, ours = onnxruntime.InferenceSession(model), offramp.load(bundle)
    wanted, got = (
        np.array([run({"image": x})[0] for x in inputs]) for run in (lambda f: session.run(None, f), ours.run)
    )
    return 10 * np.log10(np.sum(wanted**2) / np.sum((wanted - got) ** 2))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("bits", "low", "high"), [(8, 30, 70), (16, 60, 110), (32, 100, 200)])
def test_a_compile_is_quiet_and_reports_the_error_that_the_bundle_has(model, tmp_path, capfd, bits, low, high):
    report = offramp.compile(model, tmp_path, bits=bits, **QUICK | {"calibration": ({"image": x} for x in INPUTS[:8])})
    assert capfd.readouterr() == ("", "")
    judged = INPUTS[:8] if bits == 32 else [np.load(tmp_path / "tempDir/sample.npz")["image"]]
    measured = sqnr_db(model, tmp_path, judged)
    assert low < measured < high
    assert min(report.fidelity.outputs[0].sqnr_db, 100) == pytest.approx(min(measured, 100), abs=0.5)
    assert f"{len(judged)} held-out sample" in report.fidelity.method and not report.fidelity.warnings
    assert len(report.subgraphs) == 2 and [layer.name for layer in report.fallbacks] == ["erf"]
    assert json.loads((tmp_path / "tempDir" / "report.json").read_text()) == report.to_dict()
    left = {path.name for path in (tmp_path / "tempDir").iterdir()}
    assert {"report.html", "relay.gv.svg", "module.ir", "src"} <= left and ("calibration.json" in left) == (bits < 32)
    assert bits == 32 or report.layers[0].added_db or report.layers[1].added_db


def test_a_saved_calibration_gives_the_same_bundle_without_data(model, tmp_path):
    offramp.compile(model, tmp_path, **QUICK)
    first = (tmp_path / "deploy_lib.so").read_bytes()
    offramp.compile(model, tmp_path, policy="coverage", saved_calibration=tmp_path / "tempDir" / "calibration.json")
    assert (tmp_path / "deploy_lib.so").read_bytes() == first


def test_a_bundle_for_another_cpu_says_how_it_was_checked(model, tmp_path, monkeypatch):
    monkeypatch.setattr("offramp.analysis.verification.runs_natively", lambda _: False)
    fidelity = offramp.compile(model, tmp_path, **QUICK).fidelity
    assert "was not run" in fidelity.method
    assert fidelity.outputs[0].sqnr_db == pytest.approx(sqnr_db(model, tmp_path, INPUTS[:8]), abs=3)


def test_made_up_data_never_enters_a_loop_or_fails_a_compile(tmp_path):
    x = ir.parameter(ir.TensorType(()), "x")
    endless = control.while_loop(lambda v: v > 0, lambda v: [v * 1.5], [x])
    at = ir.parameter(ir.TensorType((4,), "int32"), "x")
    outside = [b.gather(ir.constant([1.0, 2.0]), at + 5)]
    for param, results, reason in ((x, endless, "has a loop"), (at, outside, "out of range")):
        module = ir.Module(ir.Function("main", [param], results), ("x",), ("y",))
        method = offramp.compile(module, tmp_path).fidelity.method
        assert method.startswith("not run") and reason in method


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "a float model needs calibration data"),
        ({"calibration": []}, "is empty"),
        ({"calibration": INPUTS * 0}, "is constant"),
        ({"bits": 4}, "bits must be 8, 16 or 32"),
        ({"soc": "tda5"}, "unknown SoC"),
        ({"target": "riscv"}, "unknown target"),
        ({"policy": "fast"}, "policy must be"),
        ({"effort": "max"}, "effort must be"),
        ({"latency_budget": 0.5}, "latency_budget"),
        ({"max_subgraphs": -1}, "max_subgraphs must be"),
        ({"deny": [1]}, "deny must be a list of names"),
        ({"debug_level": 5}, "debug_level must be"),
        ({"preprocess": {"mean": 0}}, "must be an offramp.Preprocess"),
        ({"labels": ["a", "b"], "offload": False}, "labels names 2"),
        ({"labels": "gone.txt"}, "gone.txt: No such file"),
        ({"input_shapes": {"img": (1,)}}, "not an input"),
    ],
)
def test_a_mistake_is_explained_and_leaves_the_previous_bundle(model, bundle, keywords, message):
    before = contents(bundle)
    with pytest.raises(offramp.OfframpError, match=message):
        offramp.compile(model, bundle, **keywords)
    assert contents(bundle) == before


def test_an_interrupt_at_the_last_step_leaves_the_previous_bundle(bundle, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    before, neighbours = contents(bundle), set(bundle.parent.iterdir())
    monkeypatch.setattr("offramp.api.compile.record_source", interrupt)
    with pytest.raises(KeyboardInterrupt):
        offramp.compile(save_classifier(tmp_path / "other.onnx", seed=1), bundle, offload=False)
    assert contents(bundle) == before and set(bundle.parent.iterdir()) == neighbours


def test_mutated_models_give_a_bundle_or_an_offramp_error(model, tmp_path):
    """Weights are most of the file and any bytes suit them, so the mutations fall on the rest."""
    original, chooser = model.read_bytes(), random.Random(0)
    structure = [*range(original.index(b"classifier") + 30), *range(len(original) - 70, len(original))]
    built = refused = 0
    for _ in range(250):
        mutant = bytearray(original)
        for at in chooser.sample(structure, chooser.randint(1, 3)):
            mutant[at] = chooser.choice([mutant[at] ^ 1, mutant[at] ^ 2, chooser.randrange(256)])
        (tmp_path / "mutant.onnx").write_bytes(mutant[: chooser.choice([None] * 9 + [chooser.randrange(len(mutant))])])
        try:
            offramp.check(tmp_path / "mutant.onnx")
            if built < 3:  # the C compiler is too slow to meet them all
                offramp.compile(tmp_path / "mutant.onnx", tmp_path / "out", **QUICK)
                assert offramp.load(tmp_path / "out").outputs
                built += 1
        except offramp.OfframpError:
            refused += 1
    assert built == 3 and refused > 100


def test_loading_and_running_imports_nothing_heavier_than_numpy(bundle):
    program = f"""
import sys, numpy
before = set(sys.modules)
import offramp
offramp.load({str(bundle)!r}).run({{"image": numpy.zeros((1, 3, 16, 16), "float32")}})
print(*(name for name in set(sys.modules) - before if name.partition(".")[0] not in sys.stdlib_module_names))
"""
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "offramp.deploy.loader.model" in loaded
    light = ("offramp.deploy", "offramp.atomic", "offramp.errors", "offramp.host", "offramp.messages", "numpy")
    assert [name for name in loaded if not name.startswith(light)] == ["offramp"]


def test_the_signature_and_the_options_have_the_same_defaults():
    keywords = list(inspect.signature(offramp.compile).parameters.values())[3:-1]
    assert [(k.name, k.default) for k in keywords] == [(f.name, f.default) for f in dataclasses.fields(CompileOptions)]
