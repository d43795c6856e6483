"""A bundle inside stock ONNX Runtime and LiteRT. Bundles at 8 bits show whose answer a host gave."""

import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import offramp
from offramp.deploy.emulation import emulator_command
from offramp.deploy.kit.build import build_adapter
from offramp.deploy.loader.bundle import read_bundle
from offramp.deploy.runtime import runtime_source
from offramp.deploy.writer import write_bundle
from offramp.targets.cpu.target import find_target
from offramp.targets.toolchain import build_executable
from support.onnx_models import Net, run_onnxruntime
from support.programs import assert_same, split_program
from support.tflite_models import Graph, options
from support.tools import require

ort = pytest.importorskip("onnxruntime")
litert = pytest.importorskip("ai_edge_litert.interpreter")

PROVIDER = "OfframpExecutionProvider"
RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.normal(size=(4, 1, 16, 48, 48)).astype("f4")
FILTERS = RANDOM.normal(0, 0.1, (16, 16, 3, 3)).astype("f4")
ROUNDED = {"soc": "cpu", "effort": "minmax", "policy": "coverage"}


@pytest.fixture(scope="session")
def adapters(bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    for host in ("onnxruntime", "litert"):
        build_adapter(host, read_bundle(bundle), folder / f"{host}.so")
    ort.register_execution_provider_library(PROVIDER, str(folder / "onnxruntime.so"))
    return folder


def session(model, bundle, threads=1):
    settings = ort.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 4
    devices = [device for device in ort.get_ep_devices() if device.ep_name == PROVIDER]
    settings.add_provider_for_devices(devices, {"bundle": str(bundle)} if bundle else {})
    return ort.InferenceSession(model, settings)


def save_convolution(path, filters=FILTERS):
    """Its filters are external data, which a run may replace."""
    net = Net()
    weights = net.constant(filters, name=net.input("w", filters.shape))
    model = net.model(net.Relu(net.Conv(net.input("x", ("n", *IMAGES.shape[2:])), weights, pads=[1] * 4)))
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path, save_as_external_data=True, location="filters.bin")
    return path


@pytest.fixture(scope="module")
def convolution(adapters, tmp_path_factory):
    folder = tmp_path_factory.mktemp("convolution")
    path = save_convolution(folder / "model.onnx")
    offramp.compile(
        path,
        folder / "out",
        calibration=IMAGES,
        input_shapes=[{"x": (n, *IMAGES.shape[2:])} for n in (1, 3)],
        **ROUNDED,
    )
    return path, folder / "out"


@pytest.mark.parametrize("threads", [1, 3])
def test_the_provider_gives_the_bundles_outputs(convolution, threads):
    hosted, own = session(*convolution, threads), offramp.load(convolution[1])
    misaligned = np.frombuffer(b"." + IMAGES[0].tobytes(), "f4", offset=1).reshape(IMAGES[0].shape)
    for x in [*IMAGES, IMAGES[:3, 0], misaligned] * 4:
        assert_same(hosted.run(None, {"x": x}), own.run({"x": x}))
    assert not np.array_equal(own.run({"x": x})[0], run_onnxruntime(convolution[0], {"x": x})[0])


def test_the_provider_refuses_a_run_that_the_bundle_cannot_do(convolution):
    hosted = session(*convolution)
    for feed, cause in (
        ({"x": IMAGES[:2, 0]}, r"\(2, 16, 48, 48\), and the bundle was compiled for .*\(1, .*\(3, "),
        ({"x": IMAGES[0] * np.nan}, "holds NaN"),
        ({"x": IMAGES[0], "w": -FILTERS}, "replaces one of the model's initializers"),
    ):
        with pytest.raises(Exception, match=f"bundle {convolution[1]}: .*{cause}"):
            hosted.run(None, feed)


def test_the_provider_refuses_another_model_or_a_bad_bundle(convolution, bundle, tmp_path):
    (path, own), damaged = convolution, shutil.copytree(convolution[1], tmp_path / "damaged")
    (damaged / "deploy_lib.so").write_bytes((own / "deploy_lib.so").read_bytes()[:5000])
    write_bundle(split_program(target="aarch64" if platform.machine() == "x86_64" else "x86-64-avx2"), tmp_path / "far")
    for model, folder, cause in (
        (save_convolution(tmp_path / "retrained" / "model.onnx", -FILTERS), own, "not compiled from this model"),
        (onnx.load(path).SerializeToString(), own, "give the model's path"),
        (path, damaged, "is truncated"),
        (path, tmp_path / "far", "another architecture"),
        (path, bundle, "not compiled from a whole ONNX file"),
        (path, "", "the option `bundle`"),
    ):
        with pytest.raises(Exception, match=f"bundle {folder}: .*{cause}"):
            session(model, folder)


def test_the_provider_with_a_branch_an_unused_input_and_an_output_of_any_length(adapters, tmp_path):
    net, then, otherwise = Net(), Net(), Net()
    x, _ = net.input("x", (2, 3)), net.input("unused", (2,))
    branches = {"then_branch": then.graph(then.Neg(x)), "else_branch": otherwise.graph(otherwise.Abs(x))}
    chosen = net.If(net.Greater(net.ReduceSum(x, keepdims=0), 0.0), **branches)
    path = net.save(tmp_path / "model.onnx", net.NonZero(net.Relu(chosen)), x, chosen)
    offramp.compile(path, tmp_path / "out", offload=False)
    hosted = session(path, tmp_path / "out")
    for feed in [net.feed() for _ in range(6)] + [{"x": np.ones((2, 3), "f4"), "unused": np.ones(2, "f4")}]:
        assert_same(hosted.run(None, feed), run_onnxruntime(path, feed))


def save_dense(path, sign=1, activation=1):
    graph = Graph()
    x = graph.parameter("float32", (1, 144), "x", shapeSignature=[-1, 144])
    table = options("FullyConnected", fused_activation_function=activation)
    y = graph.op("FULLY_CONNECTED", [x, sign * FILTERS.reshape(16, -1), np.zeros(16, "f4")], table)
    other = graph.subgraph()
    other.returns(other.op("ABS", [other.parameter("float32", (2,))]))
    path.write_bytes(graph.finish(y))
    return path


ROWS = RANDOM.normal(size=(4, 1, 144)).astype("f4")


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    offramp.compile(
        save_dense(folder / "model.tflite"),
        folder / "out",
        calibration=ROWS,
        input_shapes=[{"x": (1, 144)}, {"x": (3, 144)}],
        **ROUNDED,
    )
    return folder / "model.tflite", folder / "out"


def invoke(interpreter, x):
    (port,) = interpreter.get_input_details()
    interpreter.resize_tensor_input(port["index"], x.shape)
    interpreter.allocate_tensors()
    interpreter.set_tensor(port["index"], x)
    interpreter.invoke()
    return [interpreter.get_tensor(output["index"]) for output in interpreter.get_output_details()]


def delegate(adapters, bundle):
    return [litert.load_delegate(str(adapters / "litert.so"), {"bundle": str(bundle)})]


def test_the_delegate_gives_the_bundles_outputs(adapters, dense):
    (path, bundle), delegates = dense, delegate(adapters, dense[1])
    for model in ({"model_path": str(path)}, {"model_content": path.read_bytes(), "num_threads": 2}):
        hosted = litert.Interpreter(**model, experimental_delegates=delegates)
        for x in (ROWS[0], ROWS[1:, 0], ROWS[2]):
            assert_same(invoke(hosted, x), offramp.load(bundle).run({"x": x}))
    assert not np.array_equal(invoke(hosted, x), invoke(litert.Interpreter(str(path)), x))
    with pytest.raises(
        RuntimeError, match=rf"bundle {bundle}: .*\(4, 144\), and the bundle was compiled for .*\(3, 144\)"
    ):
        invoke(hosted, ROWS[:, 0])


def test_the_delegate_refuses_another_model_or_a_bad_bundle(adapters, dense, bundle, tmp_path):
    for change in ({"sign": -1}, {"activation": 0}):
        other = save_dense(tmp_path / "other.tflite", **change)
        with pytest.raises(RuntimeError, match=f"bundle {dense[1]}: it was not compiled from this model"):
            litert.Interpreter(str(other), experimental_delegates=delegate(adapters, dense[1]))
    damaged = shutil.copytree(dense[1], tmp_path / "damaged")
    (damaged / "deploy_param.params").write_bytes(b"")
    for folder, cause in ((damaged, "is truncated"), (bundle, "whole TFLite file"), (tmp_path / "absent", "No such")):
        with pytest.raises(ValueError, match=f"bundle {folder}: .*{cause}"):
            delegate(adapters, folder)


def test_the_delegate_gives_an_output_its_length(adapters, tmp_path):
    graph = Graph()
    x = graph.parameter("bool", (2, 3), "x")
    (tmp_path / "model.tflite").write_bytes(graph.finish(graph.op("WHERE", [x], out="int64")))
    offramp.compile(tmp_path / "model.tflite", tmp_path / "out", offload=False)
    hosted = litert.Interpreter(
        str(tmp_path / "model.tflite"), experimental_delegates=delegate(adapters, tmp_path / "out")
    )
    for mask in np.arange(6).reshape(2, 3) % np.array([2, 6, 1, 3])[:, None, None] == 0:
        assert_same(invoke(hosted, mask), [np.argwhere(mask)])


OLD_RUNTIME = """
import sys
sys.path.insert(0, sys.argv[1])
import numpy as np, tflite_runtime.interpreter as lite
delegate = lite.load_delegate(sys.argv[3], {"bundle": sys.argv[4]})
hosted = lite.Interpreter(sys.argv[2], experimental_delegates=[delegate])
hosted.allocate_tensors()
hosted.set_tensor(0, np.frombuffer(sys.stdin.buffer.read(), "f4")[None])
hosted.invoke()
sys.stdout.buffer.write(hosted.get_tensor(hosted.get_output_details()[0]["index"]).tobytes())
"""


def old_tflite_runtime():
    """It needs NumPy 1, so the two are installed in a folder of their own, which is kept."""
    kept = Path(tempfile.gettempdir(), f"offramp-tests-tflite-runtime-2.14-{sys.implementation.cache_tag}")
    if sys.version_info >= (3, 12):
        pytest.skip("tflite-runtime 2.14 has no wheel for this Python")
    if not kept.exists():
        new = tempfile.mkdtemp()
        wanted = ["--only-binary=:all:", "--retries=0", "--no-compile", "tflite-runtime==2.14.0", "numpy<2"]
        require(not subprocess.call([sys.executable, "-m", "pip", "install", "-qt", new, *wanted]), "tflite-runtime")
        Path(new).rename(kept)
    return kept


def test_the_delegate_in_tflite_runtime_2_14(adapters, dense):
    arguments = [old_tflite_runtime(), dense[0], adapters / "litert.so", dense[1]]
    found = subprocess.check_output([sys.executable, "-c", OLD_RUNTIME, *arguments], input=ROWS[0].tobytes())
    assert found == offramp.load(dense[1]).run({"x": ROWS[0]})[0].tobytes()


LOADER = """
#include <dlfcn.h>
#include <stdio.h>

static void report(const char *message) { puts(message); }

int main(int argc, char **argv) {
    void *(*create)(char **, char **, size_t, void (*)(const char *)) =
        dlsym(dlopen("./litert.so", RTLD_NOW), "tflite_plugin_create_delegate");
    return !dlsym(dlopen("./onnxruntime.so", RTLD_NOW), "CreateEpFactories") ||
           !create((char *[]){"bundle"}, argv + 1, 1, report);
}
"""


def test_the_aarch64_adapters_load(dense, tmp_path):
    require(shutil.which("qemu-aarch64"), "qemu-user")
    source = {"source": read_bundle(dense[1]).metadata["source"]}
    write_bundle(split_program(target="aarch64"), tmp_path / "out", source)
    bundle = read_bundle(tmp_path / "out")
    for host in ("onnxruntime", "litert"):
        build_adapter(host, bundle, tmp_path / f"{host}.so")
    (tmp_path / "main.c").write_text(LOADER)
    build_executable([runtime_source(tmp_path / "main.c")], find_target("aarch64"), tmp_path / "main")
    subprocess.run([*emulator_command(bundle.metadata["target"]), "./main", "out"], cwd=tmp_path, check=True)
