"""Layers in compiled models: against ONNX Runtime's own codes, across instruction sets, and on long sums."""

import platform

import numpy as np
import pytest

import offramp
from offramp import ir
from offramp.deploy.emulation import emulator_command, load_anywhere
from offramp.deploy.loader.bundle import read_bundle
from offramp.frontends import import_model
from offramp.frontends.tflite import import_tflite
from offramp.ir import builder as b
from offramp.ir.passes import simplify
from offramp.targets.layers.lowering import simulate
from support.native import compile_all, trace
from support.onnx_models import Net, run_onnxruntime, sqnr_db
from support.tflite_models import SAME, Graph, Spec, litert, options
from support.tools import require


def quantization(rng, scale=0.04):
    return np.float32(scale * rng.uniform(0.5, 1.5)), np.uint8(rng.integers(90, 160))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="ONNX Runtime's Arm kernels round in another order")
def test_adds_products_and_means_give_the_codes_of_onnx_runtime(tmp_path):
    net, rng, outputs = Net(), np.random.default_rng(0), []
    x, y = (net.input(name, (1, 256, 256), "uint8") for name in "xy")
    image = net.input("image", (1, 4096, 2, 3), "uint8")
    for _ in range(12):
        first, second = quantization(rng), quantization(rng)
        outputs += [
            net.QLinearAdd(x, *first, y, *second, *quantization(rng), domain="com.microsoft"),
            net.QLinearMul(x, *first, y, *second, *quantization(rng, 0.15), domain="com.microsoft"),
            net.QLinearGlobalAveragePool(image, *first, *first, domain="com.microsoft"),
        ]
    path = net.save(tmp_path / "model.onnx", *outputs)
    feed = net.feed() | dict(zip("xy", np.mgrid[:256, :256].astype(np.uint8)[:, None], strict=True))
    found = simulate(simplify(import_model(path)).main, list(feed.values()))
    assert [int((a != b).sum()) for a, b in zip(found, run_onnxruntime(path, feed), strict=True)] == [0] * len(outputs)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="XNNPACK's Arm kernels round in another order")
def test_adds_products_and_means_give_the_codes_of_litert():
    graph, rng, outputs = Graph(), np.random.default_rng(0), []

    def spec(scale=0.04):
        scale, zero_point = quantization(rng, scale)
        return Spec("int8", float(scale), int(zero_point) - 128)

    window = options("Pool2D", padding=SAME, stride_h=2, stride_w=2, filter_height=4, filter_width=3)
    for _ in range(12):
        pair = [graph.input(codes, spec()) for codes in np.mgrid[-128:128, -128:128].astype(np.int8)]
        image = graph.input(rng.integers(-128, 128, (1, 6, 4, 512)).astype(np.int8), spec())
        outputs += [
            graph.op("ADD", pair, options("Add"), spec()),
            graph.op("SUB", pair, options("Sub"), spec()),
            graph.op("MUL", pair, options("Mul"), spec(0.15)),
            graph.op("MEAN", [image, [1, 2]], options("Reducer")),
            graph.op("AVERAGE_POOL_2D", [image], window),
        ]
    data = graph.finish(*outputs)
    found = simulate(simplify(import_tflite(data)).main, list(graph.feed.values()))
    wrong = [int((a != b).sum()) for a, b in zip(found, litert(data, [graph.feed], "AUTO")[0], strict=True)]
    sums, others = wrong[0::5] + wrong[1::5], wrong[2::5] + wrong[3::5] + wrong[4::5]
    assert not any(others)
    assert sum(sums) <= 4  # of 1.6 million; rounding as ONNX Runtime does gets about 20 wrong


def small_transformer(net):
    """A stem, an attention block and a head, so that each kind of kernel has a part in the result."""
    x = net.Conv(net.input("x", (1, 3, 20, 20)), net.weights(32, 3, 3, 3), pads=[1] * 4, strides=[2, 2])
    x = net.Mul(x, net.Sigmoid(x))
    x = net.Add(x, net.Relu(net.Conv(x, net.weights(32, 1, 3, 3), pads=[1] * 4, group=32)))
    tokens = net.Transpose(
        net.Reshape(net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]), [1, 32, 25]), perm=[0, 2, 1]
    )
    normed = net.LayerNormalization(tokens, np.ones(32, np.float32))
    q, k, v = (
        net.Transpose(net.Reshape(net.MatMul(normed, net.weights(32, 32)), [1, 25, 2, 16]), perm=order)
        for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    )
    blended = net.MatMul(net.Softmax(net.Mul(net.MatMul(q, k), 0.25), axis=-1), v)
    tokens = net.Add(tokens, net.Reshape(net.Transpose(blended, perm=[0, 2, 1, 3]), [1, 25, 32]))
    return net.Tanh(net.MatMul(tokens, net.weights(32, 10))), net.GlobalAveragePool(x)


@pytest.mark.parametrize(("soc", "target"), [("cpu", "aarch64-dotprod"), ("tda4vm", "aarch64")])
def test_a_model_gives_equal_integers_on_the_host_and_on_another_machine(tmp_path, soc, target):
    net = Net()
    path, feed = net.save(tmp_path / "model.onnx", *small_transformer(net)), net.feed()
    common = {"soc": soc, "policy": "coverage"}
    report = offramp.compile(
        path, tmp_path / "host", calibration=[net.feed() for _ in range(8)], effort="minmax", **common
    )
    assert not report.fallbacks
    saved, target = (
        tmp_path / "host/tempDir/calibration.json",
        target if platform.machine() == "x86_64" else "x86-64-avx2",
    )
    offramp.compile(path, tmp_path / "other", saved_calibration=saved, target=target, **common)
    try:
        emulator_command(read_bundle(tmp_path / "other").metadata["target"])
    except offramp.OfframpError:
        require(False, "qemu-user with a C library for the target")
    with offramp.load(tmp_path / "host") as host, load_anywhere(tmp_path / "other") as other:
        here, there = host.run(feed), other.run(feed)
    assert [x.tobytes() for x in here] == [x.tobytes() for x in there]
    assert sqnr_db(run_onnxruntime(path, feed), here) > 10


def test_a_gelu_in_a_float_layers_store_is_accurate():
    x = np.concatenate([np.linspace(-9, 9, 20001), [-1e30, 1e30, 1e-20, np.nan]]).astype(np.float32)[:, None]
    function = trace(lambda x: b.activate(b.dense(x, ir.constant(np.ones((1, 1), np.float32))), "gelu"), x)
    (native,) = compile_all([function])
    assert len(native.routines) == 1
    np.testing.assert_allclose(native(x)[0], ir.Activation("gelu")(x.astype(float)), rtol=1.2e-7, atol=3e-7)


def test_long_float_sums_do_not_drift():
    rng = np.random.default_rng(0)
    image = rng.normal(200, 3, (1, 1080, 1920, 2)).round().astype(np.float32)
    row, ones = image[0, ..., 0].reshape(1, -1), np.ones((1080 * 1920, 1), np.float32)
    cases = [
        (lambda x: b.avg_pool2d(x, ir.Window((1080, 1920))), [image], image.mean((1, 2), "float64")),
        (lambda x: b.avg_pool2d(x, ir.Window((1, row.size))), [row[None, ..., None]], row.mean(dtype="float64")),
        (lambda x: b.reduce("mean", x, (1, 2)), [image], image.mean((1, 2), "float64")),
        (b.matmul, [row, ones], row.sum(dtype="float64")),
    ]
    functions = [trace(build, *arrays) for build, arrays, _ in cases]
    for native, (_, arrays, exact) in zip(compile_all(functions), cases, strict=True):
        np.testing.assert_allclose(native(*arrays)[0].ravel(), np.ravel(exact), rtol=1e-5)
    for function, (_, arrays, exact) in list(zip(functions, cases, strict=True))[:3]:
        np.testing.assert_allclose(ir.evaluate(function, arrays)[0].ravel(), np.ravel(exact), rtol=1e-5)
