"""`offramp export`, checked by running its files in ONNX Runtime."""

import dataclasses
import json

import numpy as np
import onnx
import onnxruntime
import pytest
from click.testing import CliRunner

import offramp
from offramp import ir
from offramp.cli import main
from offramp.demo import files
from offramp.demo.drawing import labelled_images
from offramp.options import CompileOptions
from support.calibration import HARD_SWISH, mobile_net, pictures
from support.tflite_exports import left_on_the_cpu, operator_names, run_in_reals
from support.tflite_models import RELU, Graph, Spec, litert, options

IMAGES = [image.transpose(2, 0, 1)[None] / np.float32(255) for image, _ in labelled_images(14, 7)]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    files.write_files(folder := tmp_path_factory.mktemp("demo"))
    np.save(folder / "few.npy", np.stack([*IMAGES[:6], IMAGES[7], IMAGES[6]]))  # the last but one is held out
    return folder


def export(*arguments, status=0):
    result = CliRunner().invoke(main, ["export", *map(str, arguments)])
    assert result.exit_code == status, result.output
    return result.output


def session(model):
    settings = onnxruntime.SessionOptions()
    settings.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model, settings)


def logits(run):
    return np.array([run({"image": image})[0] for image in IMAGES])


def onnx_logits(path):
    onnx.checker.check_model(path, full_check=True)
    runner = session(path)
    return logits(lambda feed: runner.run(None, feed))


def sqnr_db(expected, actual):
    return 10 * np.log10(np.sum(expected**2) / (np.sum((expected - actual) ** 2) + 1e-30))


def test_the_qdq_model_has_the_bundles_numbers(demo, tmp_path):
    """At the lowest effort on the tda4vm, the bundle is far enough from the float model to tell the two apart."""
    offramp.compile(
        demo / files.MODEL, tmp_path / "bundle", calibration=demo / "few.npy", soc="tda4vm", effort="minmax"
    )
    saved = tmp_path / "bundle" / "tempDir" / "calibration.json"
    export(demo / files.MODEL, "-o", tmp_path, "--soc=tda4vm", "--saved-calibration", saved)
    ours = logits(offramp.load(tmp_path / "bundle").run)
    assert sqnr_db(ours, onnx_logits(tmp_path / "qdq.onnx")) > sqnr_db(ours, onnx_logits(demo / files.MODEL)) + 6


def test_the_equalized_model_is_the_source_with_ranges_and_lists_that_name_its_parts(demo, tmp_path):
    export(demo / files.MODEL, "-o", tmp_path, "--calibration", demo / "few.npy", "--widen=conv2")
    source = onnx_logits(demo / files.MODEL)
    assert sqnr_db(source, onnx_logits(tmp_path / "equalized.onnx")) > 80
    assert sqnr_db(source, onnx_logits(tmp_path / "qdq.onnx")) > 30

    model = onnx.load(tmp_path / "equalized.onnx")
    nodes, ranges = (
        {node.name: node for node in model.graph.node},
        json.loads((tmp_path / "ranges.json").read_text())["tensors"],
    )
    assert not {"Transpose", "QuantizeLinear"} & {node.op_type for node in nodes.values()}
    assert {node.input[0] for node in nodes.values() if node.op_type == "Conv"} <= set(ranges)
    assert [nodes[name].op_type for name in (tmp_path / "deny_list.txt").read_text().split()] == ["Less", "Where"]
    wide = (tmp_path / "output_feature_16bit_names_list.txt").read_text().split()
    assert nodes["conv2"].input[0] in wide
    assert wide == [name for name, span in ranges.items() if span["dtype"].endswith("16")]
    assert (tmp_path / "params_16bit_names_list.txt").read_text().split() == ["norm2"]  # conv2 with its batch norm

    inner = [name for name in ranges if name != "image"]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, inner))
    runner = session(model.SerializeToString())
    for name, *tensors in zip(inner, *(runner.run(inner, {"image": image}) for image in IMAGES[:7]), strict=True):
        low, high, tensors = ranges[name]["min"], ranges[name]["max"], np.array(tensors)
        slack = ranges[name]["scale"]
        assert np.mean((tensors >= low - slack) & (tensors <= high + slack)) > 0.99, name
        assert np.abs(tensors).max() > max(-low, high) / 8, name


def test_a_quantized_tflite_model_needs_no_data(tmp_path):
    rng, graph = np.random.default_rng(0), Graph()
    x = graph.input(rng.integers(-128, 128, (1, 6, 6, 3), np.int8), Spec("int8", 0.02, -7))
    weights = graph.constant(rng.integers(-127, 128, (2, 3, 3, 3), np.int8), Spec("int8", [0.002, 0.003]))
    conv = options("Conv2D", stride_h=1, stride_w=1, fused_activation_function=RELU)
    data = graph.finish(graph.op("CONV_2D", [x, weights, graph.constant([90, -90], Spec("int32", [4e-5, 6e-5]))], conv))
    (tmp_path / "model.tflite").write_bytes(data)
    assert "the same model" in export(tmp_path / "model.tflite", "-o", tmp_path)
    np.testing.assert_allclose(
        session(tmp_path / "qdq.onnx").run(None, graph.feed), litert(data, [graph.feed])[0], atol=1
    )


def test_each_flag_of_the_command_is_a_keyword_of_the_function(tmp_path):
    flags = {flag.name for flag in main.get_command(None, "export").params}
    keywords = flags & {field.name for field in dataclasses.fields(CompileOptions)}
    defaults = {name: getattr(CompileOptions(), name) for name in keywords}
    assert offramp.export(mobile_net(), tmp_path, **defaults | {"offload": False}).files


def test_a_failed_export_writes_nothing(demo, tmp_path):
    assert "needs calibration data" in export(demo / files.MODEL, "-o", tmp_path / "out", status=1)
    assert "not a folder" in export(demo / files.MODEL, "-o", demo / files.LABELS, status=1)
    assert "replace the model" in export(tmp_path / "qdq.onnx", "-o", tmp_path, status=1)
    assert not list(tmp_path.iterdir())


def test_an_ethos_u_gets_a_tflite_file_that_its_bundle_predicts(demo, tmp_path):
    chosen = {"soc": "ethos-u55", "policy": "coverage"}
    offramp.compile(demo / files.MODEL, tmp_path / "bundle", calibration=demo / "few.npy", effort="minmax", **chosen)
    saved = tmp_path / "bundle" / "tempDir" / "calibration.json"
    result = offramp.export(demo / files.MODEL, tmp_path / "out", saved_calibration=saved, **chosen)
    assert list(result.files) == [tmp_path / "out" / "int8.tflite"]
    assert "int8.tflite takes image channels-last, as [N, H, W, C]" in result.notices
    ours, content = logits(offramp.load(tmp_path / "bundle").run), (tmp_path / "out" / "int8.tflite").read_bytes()
    theirs = logits(lambda feed: run_in_reals(content, feed, channels_last=["image"]))
    assert sqnr_db(ours, theirs) > sqnr_db(ours, onnx_logits(demo / files.MODEL)) + 3
    assert "TRANSPOSE" not in operator_names(content)


def test_the_cpu_gets_onnx_and_a_tflite_file_that_is_calibrated_under_its_own_rules(tmp_path):
    module = mobile_net(HARD_SWISH, spread=3, blocks=1)
    samples = pictures(module, 4)
    offramp.compile(module, tmp_path / "bundle", soc="cpu", calibration=samples, effort="minmax")
    saved = {"soc": "cpu", "saved_calibration": tmp_path / "bundle" / "tempDir" / "calibration.json"}
    result = offramp.export(module, tmp_path / "out", calibration=samples, **saved)
    assert [path.name for path in result.files] == ["qdq.onnx", "equalized.onnx", "ranges.json", "int8.tflite"]
    content = (tmp_path / "out" / "int8.tflite").read_bytes()
    assert left_on_the_cpu(content, tmp_path) == []
    (actual,) = run_in_reals(content, samples[0], channels_last=["x"])
    assert sqnr_db(ir.evaluate_module(module, samples[0])[0], actual) > 25

    notices = offramp.export(module, tmp_path / "out", **saved).notices
    assert "int8.tflite could not be written" in notices[-1] and "give --calibration too" in notices[-1]
    assert not (tmp_path / "out" / "int8.tflite").exists()


def test_a_description_chooses_its_exporters(tmp_path):
    def export_for(exports):
        soc = tmp_path / "mine.toml"
        soc.write_text(f'format_version = 2\nname = "mine"\nbased_on = "am68a"\nexports = {exports}\n')
        return [path.name for path in offramp.export(mobile_net(), tmp_path / "out", soc=soc, offload=False).files]

    assert export_for(["tflite"]) == ["int8.tflite"]
    with pytest.raises(offramp.OfframpError, match="unknown export 'caffe'; use onnx, tflite, tidl"):
        export_for(["caffe"])
    with pytest.raises(offramp.OfframpError, match="takes no option 'tune'"):
        offramp.export(mobile_net(), tmp_path / "out", tune=True)
