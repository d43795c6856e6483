"""The commands as a user meets them, and the comparison of layers against ONNX Runtime's tensors."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

import offramp
from offramp.cli import COMMANDS
from support.small_models import AWKWARD_NAME, as_inputs, command, pictures, save_classifier

SCRIPTS = Path(__file__).parents[2] / "scripts"
NAMES = ["[red]ant", "bee", "cat", "dog", "eel", "fox"]
PICTURES = pictures(12)
INPUTS = as_inputs(PICTURES)
FLAGS = ("--calibration", "my images", "--mean", 128, "--std", 64, "--policy", "coverage", "--labels", "labels.txt")


@pytest.fixture(scope="module", autouse=True)
def work(tmp_path_factory):
    """The current folder holds net.onnx, its data, and its bundle `out`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("données"))
        save_classifier("net.onnx")
        Path("my images").mkdir()
        for index, picture in enumerate(PICTURES):
            Image.fromarray(picture).save(f"my images/{index:02}.png")
        Path("labels.txt").write_text("\n".join(NAMES))
        yield command("compile", "net.onnx", "-o", "out", *FLAGS, "--debug-level", 4)


def reference(name, x):
    model = onnx.load("net.onnx")
    model.graph.output.append(onnx.ValueInfoProto(name=name))
    return onnxruntime.InferenceSession(model.SerializeToString()).run([name], {"image": x})[0]


def figures(*words):
    return json.loads(command(*words, "--json").stdout)


def test_compile_says_what_fell_back_and_how_close_it_is(work):
    assert re.search(r"Erf layer.*: erf", work.stdout) and re.search(r"scores: \d+\.\d dB", work.stdout)
    assert "quantize took" in work.stderr
    assert {"import.ir", "quantize.ir", "layers.json", "tensors"} <= {
        p.name for p in Path("out/tempDir/debug").iterdir()
    }


def test_the_vendors_variable_sets_the_debug_level(monkeypatch):
    monkeypatch.setenv("TIDL_RELAY_IMPORT_DEBUG", "1")
    assert "import took" in command("compile", "net.onnx", "-o", "none", status=1).stderr
    monkeypatch.setenv("TIDL_RELAY_IMPORT_DEBUG", "yes")
    assert "TIDL_RELAY_IMPORT_DEBUG must be" in command("compile", "net.onnx", "-o", "none", status=1).stderr


def test_run_applies_the_stored_preprocessing_and_labels():
    wanted = reference("scores", INPUTS[3])
    printed = command("run", "out", "my images/03.png", "-o", "one", "--top", 6).stdout.splitlines()
    assert [line.split()[0] for line in printed[1:]] == [NAMES[at] for at in np.argsort(-wanted[0])]
    np.testing.assert_allclose(np.load("one")["scores"], wanted, atol=0.03)
    np.savez("in.npz", image=INPUTS.astype(np.float64))
    command("run", "out", "in.npz", "-o", "all.npz")
    np.testing.assert_array_equal(np.load("all.npz")["scores"][3], np.load("one")["scores"])


def test_eval_counts_what_the_bundle_predicts():
    model = offramp.load("out")
    ranked = [np.argsort(-model.run({"image": x})[0][0]) for x in INPUTS]
    truths = [order[rank] for order, rank in zip(ranked, [0] * 6 + [2] * 3 + [5] * 3, strict=True)]
    Path("val.csv").write_text("file;label\n" + "".join(f"my images/{at:02}.png;{c}\n" for at, c in enumerate(truths)))
    for at, truth in enumerate(truths):
        Path("val", NAMES[truth]).mkdir(parents=True, exist_ok=True)
        shutil.copy(f"my images/{at:02}.png", Path("val", NAMES[truth]))
    np.savez("val.npz", image=INPUTS, labels=truths)
    for data in ("val.csv", "val", "val.npz"):
        assert figures("eval", "out", data) == {"samples": 12, "top1": 0.5, "top5": 0.75}
    agreed = np.mean([reference("scores", x).argmax() == order[0] for x, order in zip(INPUTS, ranked, strict=True)])
    assert figures("eval", "out", "my images")["agreement"] == agreed
    assert "top-1 50.0% (source model" in command("eval", "out", "val", "--agreement").stdout


def test_inspect_and_bench_describe_the_bundle():
    facts = figures("inspect", "out")
    assert (facts["inputs"][0]["shape"], facts["soc"], len(facts["subgraphs"])) == ([1, 3, 16, 16], "am68a", 2)
    assert facts["files"]["deploy_lib.so"] == Path("out/deploy_lib.so").stat().st_size
    assert "6: [red]ant, bee" in command("inspect", "out").stdout
    timing = figures("bench", "out", "--runs", 7)
    assert timing["runs"] == 7 and 0 < timing["host_ms"]["min"] <= timing["host_ms"]["p50"] <= timing["host_ms"]["max"]
    assert AWKWARD_NAME in command("bench", "out", "--seconds", 0).stdout


def test_compare_shows_the_source_models_tensors_under_its_names():
    (layer,) = figures("compare", "out", "my images/05.png", "--layer", "r2", "--dump", "d", "--plot", "p.svg")[
        "layers"
    ]
    wanted, ours, theirs = (
        reference("r2", INPUTS[5]),
        *(np.load(*Path("d").glob(f"*.{k}.npy")) for k in ("quantized", "float")),
    )
    np.testing.assert_allclose(theirs, wanted, atol=1e-5)
    assert layer["name"] == "conv2" and layer["storage"].endswith("int8")
    assert (
        25
        < layer["sqnr_db"]
        == pytest.approx(10 * np.log10(np.sum(wanted**2) / np.sum((wanted - ours) ** 2)), abs=0.01)
    )
    assert layer["largest_error"] == pytest.approx(np.abs(wanted - ours).max(), abs=1e-4)
    assert "conv2 (Conv)" in "".join(ElementTree.parse("p.svg").getroot().itertext())


def test_the_api_compares_as_the_command_does():
    assert offramp.compare("out", "my images", samples=3, top=2, plot="worst.png") == figures(
        "compare", "out", "my images", "--samples", 3, "--top", 2
    )
    assert Image.open("worst.png").format == "PNG"
    with pytest.raises(offramp.OfframpError, match=r"must end in \.svg or \.png"):
        offramp.compare("out", plot="worst.pdf")


def test_the_table_of_compare_fits_a_terminal_however_long_the_names():
    model = onnx.load("net.onnx")
    for node in model.graph.node:
        node.name = "StatefulPartitionedCall/sequential/" * 6 + node.name
    onnx.save(model, "long.onnx")
    command("compile", "long.onnx", "-o", "long", *FLAGS)
    rows = [row for row in command("compare", "long").stdout.splitlines() if "tidl_" in row]
    assert any("sequential/conv2 " in row for row in rows) and max(map(len, rows)) <= 100
    assert offramp.compare("long", layer="...sequential/conv2")["layers"][0]["tensor"] == "r2"


def test_names_are_data_in_tables_plots_and_file_names():
    command("compile", "net.onnx", "-o", "tapped", *FLAGS, "--tap-all")  # or the sum after it hides its tensor
    assert AWKWARD_NAME in command("compare", "tapped", "--dump", "every").stdout
    assert not list(Path().glob("*.npy")) and any("c3" in path.name for path in Path("every").iterdir())
    command("compare", "tapped", "--layer", AWKWARD_NAME, "--plot", "odd.svg")
    assert AWKWARD_NAME in "".join(ElementTree.parse("odd.svg").getroot().itertext())


@pytest.mark.parametrize(("factor", "flag"), [(0.1, "--deny"), (100, "--widen")])
def test_a_planted_bad_range_is_ranked_first_and_the_printed_flag_mends_it(factor, flag):
    calibration = json.loads(Path("out/tempDir/calibration.json").read_text())
    calibration["ranges"]["r2"]["high"] *= factor
    Path("bad.json").write_text(json.dumps(calibration))
    compiled = command("compile", "net.onnx", "-o", "bad", *FLAGS, "--saved-calibration", "bad.json")
    found = figures("compare", "bad", "my images")
    layers = {layer["tensor"]: layer for layer in found["layers"]}
    assert found["culprits"][0] == "conv2"
    assert (layers["r2"]["saturation"] > 0.05) == (factor < 1)
    assert layers["s"]["inherited_db"] + 10 < layers["s"]["added_db"]  # it suffers, and is not blamed
    assert ("far from the source model" in compiled.stdout) == (layers["scores"]["sqnr_db"] < 15)
    words = next(shlex.split(line[line.index(flag) :]) for line in found["advice"] if flag in line)
    assert words == [flag, "conv2"]
    command("compile", "net.onnx", "-o", "bad", *FLAGS, *words)
    assert figures("eval", "bad", "my images")["outputs"][0]["sqnr_db"] > layers["scores"]["sqnr_db"] + 6


def test_two_dumps_differ_first_where_one_was_changed():
    for name in ("host", "device"):
        command("run", "out", "my images/00.png", "--dump", name)
    assert "identical" in command("compare", "host", "device").stdout
    (place,) = [layer["place"] for layer in figures("compare", "out")["layers"] if layer["tensor"] == "r2"]
    path = f"device/{place.replace(':', '.')}.0.npy"
    np.save(path, np.load(path) ^ 1)
    assert figures("compare", "host", "device")["culprits"] == ["conv2"]


def test_compare_refuses_a_source_model_that_has_changed():
    original = Path("net.onnx").rename("moved.onnx")
    try:
        save_classifier("net.onnx", seed=1)
        assert "has changed since" in command("compare", "out", status=1).stderr
        assert figures("compare", "out", "--model", original)["layers"][-1]["sqnr_db"] > 25
    finally:
        original.replace("net.onnx")


def test_a_built_model_is_compared_without_any_file_of_its_own():
    builder = offramp.Builder()
    (scores,) = builder.call("net.onnx", {"image": builder.parameter("x", INPUTS[0].shape) * 0.5})
    offramp.compile(builder.build({"best": builder.softmax(scores)}), "built", calibration=INPUTS, policy="coverage")
    layers = {layer["tensor"]: layer for layer in figures("compare", "built")["layers"]}
    assert 25 < layers["r2"]["added_db"] < 60
    assert figures("eval", "built", "built/tempDir/sample.npz")["outputs"][0]["sqnr_db"] > 25


def script(name, *words):
    done = subprocess.run([sys.executable, SCRIPTS / name, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_vendors_comparison_script():
    assert "conv1" in script(
        "compare_tensors.py", "out", "0", str(figures("compare", "out", "--layer", "conv1")["layers"][0]["place"][7:])
    )
    assert list(Path("out/tempDir").glob("tidl_0_*.svg"))


def test_the_benchmark_times_us_beside_a_peer():
    (row,) = json.loads(script("benchmark.py", "net.onnx", "--rounds", "1", "--peers", "onnxruntime", "--json"))["rows"]
    ours, *peers = row["ms"].values()
    assert list(row["ms"]) == ["offramp", "onnxruntime", "onnxruntime-int8", "onnxruntime-dynamic"]
    assert row["speedup"] == pytest.approx(min(peers) / ours)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("compile", "labels.txt", "-o", "out"), "labels.txt is neither an ONNX nor a TFLite model"),
        (("compile", "gone.onnx", "-o", "out"), "gone.onnx"),
        (("compile", "net.onnx", "-o", "out", "--no-offload", "--labels", "gone.txt"), "gone.txt"),
        (("run", "nowhere", "my images"), "nowhere does not exist"),
        (("run", "out", "net.onnx"), "net.onnx is not a text file"),
        (("run", "out", "my images", "-o", "no/such/folder.npz"), "no/such/folder.npz: No such file"),
        (("compare", "out", "--layer", "conv22"), "'conv2'"),
    ],
)
def test_a_mistake_is_one_line_on_standard_error(words, message):
    (line,) = command(*words, status=1).stderr.splitlines()
    assert line.startswith("offramp: error: ") and message in line


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (KeyboardInterrupt(), 130, "interrupted"),
        (MemoryError(), 1, "out of memory"),
        (KeyError(1), 70, "internal error"),
    ],
)
def test_a_traceback_is_shown_only_on_request(monkeypatch, error, status, message):
    def fail(_):
        raise error

    monkeypatch.setattr("offramp.cli.inspect.read_bundle", fail)
    said = command("inspect", "out", status=status).stderr
    assert message in said and "Traceback" not in said
    assert "Traceback" in command("--traceback", "inspect", "out", status=status).stderr


def test_help_lists_every_command():
    shown = subprocess.run(
        [sys.executable, "-m", "offramp", "--help"], capture_output=True, text=True, check=True
    ).stdout
    assert re.findall(r"^  ([a-z]+) ", shown, re.M) == list(COMMANDS)
