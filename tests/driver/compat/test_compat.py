"""TVM + TIDL scripts, with only their imports changed."""

import json
import runpy
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tflite
from PIL import Image

from offramp.compat import dlr, relay, tidl
from offramp.compat.keywords import compile_options
from offramp.demo import files
from offramp.errors import OfframpError
from offramp.quantizer import EFFORTS
from support.tflite_models import RELU, Graph, litert, options

SCRIPTS = Path(__file__).parents[3] / "scripts"
EM_AARCH64 = 183
rng = np.random.default_rng(0)
FEED = {"x0": rng.random((1, 8, 8, 3), np.float32)}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    files.write_files(folder := tmp_path_factory.mktemp("demo"))
    return folder


@pytest.fixture(scope="module")
def small_tflite():
    graph, conv = Graph(), options("Conv2D", stride_h=1, stride_w=1, fused_activation_function=RELU)
    weights = [rng.normal(size=shape).astype(np.float32) for shape in ((4, 3, 3, 3), (4,))]
    return graph.finish(
        graph.op("CONV_2D", [graph.input(FEED["x0"]), *weights], conv, graph.tensor("float32", name="y"))
    )


@pytest.fixture
def imported(small_tflite):
    return relay.frontend.from_tflite(
        tflite.Model.GetRootAsModel(small_tflite, 0), {"x0": (1, 8, 8, 3)}, {"x0": "float32"}
    )


@pytest.fixture
def script(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(SCRIPTS / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_onnx_example_compiles_what_the_inference_example_runs(demo, script, tmp_path):
    script("tidl_compile.py", demo / files.MODEL, demo / files.CALIBRATION, tmp_path, "--pc-inference")
    printed = script("dlr_inference.py", tmp_path, demo / files.SAMPLE, "--size=80", "--labels", demo / files.LABELS)
    assert printed.startswith("star: ")
    report = json.loads((tmp_path / "tempDir" / "report.json").read_text())
    assert (report["soc"], report["bits"], len(report["subgraphs"])) == ("tda4vm", 8, 2)

    image = np.asarray(Image.open(demo / files.SAMPLE)).transpose(2, 0, 1)[None] / np.float32(255)
    (expected,) = onnxruntime.InferenceSession(demo / files.MODEL).run(None, {"image": image})
    np.testing.assert_allclose(
        dlr.DLRModel(tmp_path, "cpu").run({"image": image}), [expected], atol=0.05 * np.ptp(expected)
    )


def test_the_tflite_example_builds_for_the_board_by_default(demo, small_tflite, script, tmp_path):
    (tmp_path / "model.tflite").write_bytes(small_tflite)
    printed = script("tidl_compile.py", tmp_path / "model.tflite", demo / files.CALIBRATION, tmp_path / "out")
    assert "accelerator subgraphs" in printed
    assert (tmp_path / "out" / "deploy_lib.so").read_bytes()[18] == EM_AARCH64


def test_an_sdk_7_script(imported, small_tflite, tmp_path):
    mod, params = imported
    with pytest.warns(UserWarning, match="tidl_tools_path has no effect"):
        compiler = tidl.TIDLCompiler("J7", (7, 1), artifacts_folder=str(tmp_path), tidl_tools_path="tools")
    mod, status = compiler.enable(mod, params, FEED)
    with tidl.build_config(tidl_compiler=compiler):
        graph, lib, params = relay.build_module.build(mod, target="llvm", params=params)
    tidl.remove_tidl_params(params)
    with pytest.warns(UserWarning, match="cc has no effect"):
        lib.export_library(str(tmp_path / "deploy_lib.so"), cc="gcc")
    (tmp_path / "deploy_graph.json").write_text(graph)
    (tmp_path / "deploy_param.params").write_bytes(relay.save_param_dict(params))

    model = dlr.DLRModel(str(tmp_path), "cpu")
    assert status == 1
    np.testing.assert_allclose(model.run(FEED["x0"]), litert(small_tflite, [FEED])[0], atol=2e-3)  # 16 bits by default
    assert (model.get_input_names(), model.get_output_names()) == (["x0"], ["y"])
    assert model.get_input_dtypes() == model.get_output_dtypes() == ["float32"]
    np.testing.assert_array_equal(model.get_input("x0"), FEED["x0"])


@pytest.mark.parametrize(
    ("keywords", "data", "status", "cause"),
    [({"tidl_denylist": ["nn.conv2d"]}, FEED, 0, "deny list"), ({}, [{"other": FEED["x0"]}], -1, "x0")],
)
def test_a_model_never_lands_on_the_cpu_without_a_word(imported, keywords, data, status, cause):
    with pytest.warns(UserWarning, match=f"nothing is offloaded.*{cause}"):
        assert tidl.TIDLCompiler("J7", (7, 1), **keywords).enable(*imported, data)[1] == status


def test_each_generation_has_its_own_defaults_and_keywords():
    def chosen(version, **keywords):
        found = compile_options("J7", version, keywords)
        return found.max_subgraphs, found.bits, found.deny

    assert (chosen((7, 1)), chosen("08.02")) == ((1, 16, ()), (None, 8, ()))  # None is the SoC's limit, 16
    old = chosen((7, 1), num_tidl_subgraphs=3, tidl_tensor_bits=32, tidl_denylist=["nn.conv2d", "add"])
    assert (
        old
        == chosen("8.0", max_num_subgraphs=3, tensor_bits=32, deny_list="nn.conv2d, add")
        == (3, 32, ("nn.conv2d", "add"))
    )


def test_calibration_options_choose_the_recipe():
    def chosen(**keywords):
        return compile_options("AM68A", "9.1", keywords)

    with warnings.catch_warnings(action="error"):
        assert [chosen(accuracy_level=level).effort for level in (0, 1)] == [EFFORTS["minmax"], EFFORTS["full"]]
        recipe = chosen(tidl_calibration_options={"activation_range": "off", "bias_calibration": "on"}).effort
        assert (recipe.trim_ranges, recipe.correct_bias) == (False, True)
        assert not chosen(accuracy_level=9, advanced_options={"bias_calibration": 0}).effort.fits_layers
        lists = {"output_feature_16bit_names_list": "a, b", "params_16bit_names_list": "c"}
        mixed = chosen(advanced_options={"mixed_precision_factor": 1.2, **lists})
    assert (mixed.latency_budget, mixed.widen) == (1.2, ("a", "b", "c"))


@pytest.mark.parametrize(
    "keywords",
    [
        {"tidl_calibration_options": {"iterations": 3}},
        {"advanced_options": {"quantization_scale_type": 1}},
        {"accuracy_level": 1, "advanced_options": {"bias_calibration": 0}},
        {"tensor_bits": 16, "advanced_options": {"params_16bit_names_list": "a"}},
    ],
)
def test_an_option_that_is_not_acted_on_warns(keywords):
    with pytest.warns(UserWarning, match="has no effect"):
        tidl.TIDLCompiler("J7", "8.0", **keywords)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"tensor_bit": 8}, "did you mean 'tensor_bits'"),
        ({"advanced_options": {"speed": 1}}, "advanced_options has no option 'speed'"),
        ({"tensor_bits": 8, "tidl_tensor_bits": 8}, "one option"),
        ({"accuracy_level": 3}, "0, 1, 2 or 9"),
        ({"tidl_calibration_options": {"bias_calibration": "yes"}}, "'on', 'off'"),
        ({"platform": "AM57"}, "unknown platform"),
    ],
)
def test_an_unknown_option_is_an_error(keywords, message):
    with pytest.raises(OfframpError, match=message):
        tidl.TIDLCompiler(**keywords)


def test_other_mistakes_are_named(demo, imported):
    with pytest.raises(OfframpError, match="the model takes float32"):
        relay.frontend.from_onnx(onnx.load(demo / files.MODEL), dtype={"image": "uint8"})
    with pytest.raises(OfframpError, match=r"onnx\.load"):
        relay.frontend.from_onnx(str(demo / files.MODEL))
    for target in ("cuda", "llvm -mtriple=armv7l-linux-gnueabihf"):
        with pytest.raises(OfframpError, match="cannot build for"):
            relay.build(imported[0], target)
    with pytest.raises(OfframpError, match="params"):
        relay.build(imported[0], "llvm", params={"weights": 1})
