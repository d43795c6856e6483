"""Small weights from a model's file to its bundle. `test_kernels.py` holds their kernels to the definition."""

import platform

import numpy as np
import onnx
import pytest

import offramp
from offramp import OfframpError, ir
from offramp.frontends import ImportOptions
from offramp.frontends.onnx import import_onnx
from offramp.ir.passes.small_weights import shrink_tables
from offramp.ir.text import format_module, parse_module
from support.onnx_models import Net, run_onnxruntime

MICROSOFT = {"domain": "com.microsoft"}


def decibels(wanted, got):
    return 10 * np.log10(np.square(wanted).sum() / max(np.square(wanted - got).sum(), 1e-30))


def build(folder, net, *outputs, **keywords):
    """The report, the bundle, and the bytes of its weights."""
    report = offramp.compile(net.save(folder / "m.onnx", *outputs), folder / "bundle", **keywords)
    return report, offramp.load(folder / "bundle"), report.files["deploy_param.params"]


@pytest.mark.parametrize(("accuracy_level", "least_db"), [(0, 100), (4, 60)])
def test_a_tied_four_bit_table_is_stored_once_and_computes_as_onnx_runtime(tmp_path, accuracy_level, least_db):
    net, rows, width = Net(21), 1000, 96
    packed, scales = net.rng.integers(0, 256, (rows, 3, 16), "uint8"), net.rng.normal(0, 0.1, (rows, 3)).astype("f")
    tokens, blocks = net.input("tokens", (1, 5), "int64"), {"block_size": 32, **MICROSOFT}
    x = net.GatherBlockQuantized(packed.reshape(rows, -1), tokens, scales, **blocks)
    x = net.Mul(x, net.rng.uniform(0.5, 2, width).astype("f"))  # as after a norm; folding it would decode the weights
    y = net.MatMulNBits(x, packed, scales, K=width, N=rows, accuracy_level=accuracy_level, **blocks)
    _, model, size = build(tmp_path, net, y, soc="cpu")
    feed = {"tokens": np.array([[0, 999, -1, 17, 512]])}
    assert decibels(run_onnxruntime(net.model(y), feed)[0], model.run(feed)[0]) > least_db
    assert size < 1.15 * (packed.nbytes + scales.nbytes)
    with pytest.raises(OfframpError, match="out of range"):
        model.run({"tokens": np.array([[0, 1, 2, 3, rows]])})


@pytest.mark.parametrize(("dtype", "axes"), [("int4", (0, 1)), ("uint4", (1, 0)), ("uint8", (0, 1))])
def test_blocks_along_any_axis_are_gathered_as_onnx_runtime_does(tmp_path, dtype, axes):
    net, stored = Net(21), onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, dtype.upper()))
    low, grid = -8 * (dtype == "int4"), (48, 2) if axes[1] else (3, 32)
    codes, zeros = (net.rng.integers(low, low + 16, shape).astype(stored) for shape in ((48, 32), grid))
    attributes = {"gather_axis": axes[0], "quantize_axis": axes[1], "block_size": 16, **MICROSOFT}
    attributes |= {"bits": 8} if dtype == "uint8" else {}
    operands = codes, net.input("at", (7,), "int32"), net.rng.normal(size=grid).astype("f")
    outputs = [net.GatherBlockQuantized(*operands, *rest, **attributes) for rest in ([], [zeros])]
    feed, model = net.feed(), build(tmp_path, net, *outputs, offload=False)[1]
    for got, wanted in zip(model.run(feed), run_onnxruntime(net.model(*outputs), feed), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-6)


def test_blocks_survive_a_transposition_and_the_text_form():
    net = Net(21)
    codes, scales = net.rng.integers(-8, 8, (40, 6), "int8"), net.rng.normal(size=(3, 6)).astype("f")
    y = net.MatMul(net.input("x", (2, 40)), net.DequantizeLinear(codes, scales, axis=0, block_size=16))
    module, feed = parse_module(format_module(import_onnx(net.model(y), ImportOptions()))), net.feed()
    (dense,) = module.main.nodes
    assert (dense.inputs[1].quant.axis, dense.inputs[1].quant.block) == (1, 16)
    assert decibels(run_onnxruntime(net.model(y), feed)[0], ir.evaluate_module(module, feed)[0]) > 100


def network():
    net = Net()
    x = net.Relu(net.Conv(net.input("x", (1, 3, 9, 9)), net.weights(48, 3, 3, 3)))
    x = net.Add(x, net.Conv(x, net.weights(48, 48, 3, 3), pads=[1] * 4))
    return net, net.Gemm(net.Flatten(x), net.weights(32, 48 * 49), transB=1)


@pytest.mark.parametrize(("bits", "least_db", "bytes_per_weight"), [(8, 35, 1.15), (4, 17, 0.65)])
def test_weight_bits_needs_no_calibration(tmp_path, bits, least_db, bytes_per_weight):
    net, y = network()
    (report, model, size), feed = build(tmp_path, net, y, weight_bits=bits), net.feed()
    measured = decibels(run_onnxruntime(net.model(y), feed)[0], model.run(feed)[0])
    assert measured > least_db and size < bytes_per_weight * 96_000
    assert f"96 k of {bits} bits" in str(report) and abs(report.fidelity.outputs[0].sqnr_db - measured) < 6
    feed["x"][0, 0, 4, 4] = np.nan
    assert np.isnan(model.run(feed)[0]).all()


@pytest.mark.parametrize(("channels", "is_exact"), [(24, True), (32, False)])
def test_a_layer_with_short_sums_stays_in_float(tmp_path, channels, is_exact):
    net = Net()
    y = net.Conv(net.input("x", (1, channels, 8, 8)), net.weights(64, channels, 1, 1))
    (_, model, _), feed = build(tmp_path, net, y, weight_bits=8), net.feed()
    assert (decibels(run_onnxruntime(net.model(y), feed)[0], model.run(feed)[0]) > 100) == is_exact


def test_a_bundle_for_another_cpu_is_judged_with_its_inputs_rounded(tmp_path):
    foreign = "aarch64" if platform.machine() == "x86_64" else "x86-64-avx2"
    path = (net := Net()).save(tmp_path / "m.onnx", net.MatMul(net.input("x", (4, 64)), net.weights(64, 64)))
    reports = [offramp.compile(path, tmp_path / "b", weight_bits=8, target=target) for target in ("host", foreign)]
    here, there = (report.fidelity.outputs[0].sqnr_db for report in reports)
    assert there == pytest.approx(here, abs=0.1)


def test_weight_bits_does_not_go_with_what_calibration_decides(tmp_path):
    with pytest.raises(OfframpError, match="does not go with latency_budget"):
        build(tmp_path, *network(), weight_bits=8, latency_budget=1.3)


def language_model():
    net = Net()
    table = net.rng.normal(size=(2048, 64)).astype("f")
    x = net.MatMul(net.Gather(table, net.input("tokens", (4,), "int64")), net.weights(64, 64))
    return net, x, table


def test_weight_bits_stores_a_tied_table_once(tmp_path):
    net, x, table = language_model()
    y = net.MatMul(x, table.T.copy())
    (_, model, size), feed = build(tmp_path, net, y, weight_bits=8), net.feed()
    assert decibels(run_onnxruntime(net.model(y), feed)[0], model.run(feed)[0]) > 33 and size < 1.2 * table.size


def test_a_calibrated_build_shrinks_its_embedding_table(tmp_path):
    net, x, table = language_model()
    samples = [net.feed() for _ in range(8)]
    _, model, size = build(tmp_path, net, x, soc="cpu", calibration=samples, effort="minmax")
    assert decibels(run_onnxruntime(net.model(x), samples[0])[0], model.run(samples[0])[0]) > 30
    assert size < 1.2 * table.size


def test_a_table_of_coefficients_stays_as_it_is():
    net = Net()
    cosines = net.Gather(np.cos(np.arange(1 << 17, dtype="f")).reshape(-1, 64), net.input("at", (4,), "int64"))
    y = net.Mul(net.input("x", (2, 4, 64)), net.Unsqueeze(cosines, [0]))
    assert not shrink_tables(import_onnx(net.model(y), ImportOptions())).is_quantized


@pytest.mark.parametrize("change", [lambda table: np.rint(1000 * table), lambda table: table * np.logspace(0, 5, 64)])
def test_a_table_of_names_or_of_unlike_columns_stays_as_it_is(change):
    net = Net()
    y = net.Gather(change(net.rng.normal(size=(2048, 64))).astype("f"), net.input("at", (4,), "int64"))
    assert not shrink_tables(import_onnx(net.model(y), ImportOptions())).is_quantized
