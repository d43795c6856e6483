"""Files as they arrive: damaged, mislabelled, out of order, or with their weights elsewhere."""

import contextlib

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from offramp import ir
from offramp.errors import OfframpError
from offramp.frontends import ImportOptions, import_model
from support.onnx_models import Net, run_onnxruntime, sqnr_db


def classifier():
    net = Net(18)
    y = net.Conv(net.input("x", (1, 2, 6, 6)), net.weights(2, 2, 3, 3), net.weights(2), pads=[1, 1, 1, 1], name="conv")
    y = net.MaxPool(net.Relu(y), kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1)
    y = net.Resize(net.Pad(y, [0, 0, 1, 0, 0, 0, 0, 1], mode="reflect"), None, [1.0, 1.0, 0.5, 0.5], mode="linear")
    y = net.DequantizeLinear(net.QuantizeLinear(y, 0.1, np.int8(1)), 0.1, np.int8(1))
    return net, net.model(net.Softmax(net.Gemm(net.Reshape(y, [0, -1]), net.weights(3, 8), transB=1)))


def sequence_model():
    body = Net()
    going, carried = (body.input("i", (), "int64"), body.input("go", (), "bool"), body.input("v", (1, 1, 2)))[1:]
    net = Net(23)
    _, last = net.GRU(net.input("x", (3, 1, 2)), net.weights(1, 6, 2), net.weights(1, 6, 2), hidden_size=2, outputs=2)
    y = net.Loop(2, True, last, body=body.graph(body.Identity(going), body.Add(carried, last)))
    y = net.Attention(y, y, net.RMSNormalization(y, net.weights(2)), q_num_heads=1, kv_num_heads=1, is_causal=1)
    return net, net.model(*net.TopK(net.Einsum(y, y, equation="abc,abd->cd"), [1], outputs=2))


def written(tmp_path, content, name="model.onnx"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.SerializeToString())
    return tmp_path / name


def error_of(path):
    with pytest.raises(OfframpError) as caught:
        import_model(path)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def assert_imports_as(path, net, model):
    feed = net.feed()
    assert sqnr_db(run_onnxruntime(model, feed), ir.evaluate_module(import_model(path), feed)) > 90


@pytest.mark.parametrize(
    "content, message",
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"PK\x03\x04....", "zip archive"),
        (b"labels\ncat\ndog\n", "neither an ONNX nor a TFLite"),
    ],
)
def test_files_that_are_not_models(tmp_path, content, message):
    assert message in error_of(written(tmp_path, content))


def test_a_missing_file_and_a_folder(tmp_path):
    assert "No such file" in error_of(tmp_path / "absent.onnx")
    assert "is not a file" in error_of(tmp_path)


def test_every_truncation_is_named(tmp_path):
    data = classifier()[1].SerializeToString()
    assert all("truncated" in error_of(written(tmp_path, data[:size])) for size in range(1, len(data)))


def test_content_decides_the_format_and_nodes_are_put_in_order(tmp_path):
    net, model = classifier()
    net.nodes.reverse()
    assert_imports_as(written(tmp_path, net.model(model.graph.output[0].name), "model.tflite"), net, model)


def test_a_long_chain_in_reverse_order_does_not_recurse(tmp_path):
    net = Net()
    y = net.input("x", (1,))
    for _ in range(5000):
        y = net.Neg(y)
    net.nodes.reverse()
    assert len(import_model(net.save(tmp_path / "model.onnx", y)).main.nodes) == 5000


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda n: n.Neg(n.Add("x", "y", name="sum"), outputs=["y"]), "cycle through the node 'sum'"),
        (lambda n: n.Neg("ghost"), "nothing produces the tensor 'ghost'"),
        (lambda n: [n.Neg("x", outputs=["y"]), n.Abs("x", outputs=["y"])][0], "two nodes produce the tensor 'y'"),
        (lambda n: n.Add("x", [1.0, 2.0, 3.0], name="sum"), "'sum' (Add) is not valid"),
        (lambda n: n.Conv("x", name="conv"), "'conv' (Conv) is not valid: it lacks the input W"),
        (lambda n: n.Expand("x", [2**20, 2**20, 2]), "limit is 2 GiB"),
        (lambda n: n.Range(0, 2**40, 1), "limit of 2 GiB"),
        (lambda n: n.Resize("x", None, [1e12]), "limit of 2 GiB"),
    ],
)
def test_invalid_graphs(tmp_path, build, message):
    net = Net()
    net.input("x", (2,))
    assert message in error_of(net.save(tmp_path / "model.onnx", build(net)))


@pytest.mark.parametrize(
    "dims, message", [([2**20, 2**20], "limit is 2 GiB"), ([2**28], "damaged"), ([-1], "negative")]
)
def test_absurd_weights_are_refused_before_they_are_allocated(tmp_path, dims, message):
    net = Net()
    net.initializers.append(TensorProto(name="w", data_type=TensorProto.FLOAT, dims=dims, raw_data=bytes(4)))
    assert message in error_of(net.save(tmp_path / "model.onnx", net.Neg("w")))


def test_a_function_that_calls_itself(tmp_path):
    body = [helper.make_node("Again", ["a"], ["b"], domain="local")]
    net = Net()
    y = net.Again(net.input("x", (2,)), domain="local")
    model = net.model(y, functions=[helper.make_function("local", "Again", ["a"], ["b"], body, [])])
    assert "nests" in error_of(written(tmp_path, model))


def test_a_sparse_constant(check):
    net = Net()
    values, at = helper.make_tensor("w", TensorProto.FLOAT, [2], [5, 7]), helper.make_tensor("", 7, [2], [1, 5])
    check(
        net, net.Add(net.input("x", (2, 3)), net.Constant(sparse_value=helper.make_sparse_tensor(values, at, [2, 3])))
    )


@pytest.fixture
def external(tmp_path):
    """A model in its own folder, with its larger weights in weights.bin."""
    (tmp_path / "folder").mkdir()
    path = tmp_path / "folder" / "model.onnx"
    onnx.save(classifier()[1], path, save_as_external_data=True, location="weights.bin", size_threshold=100)
    return path


def test_external_data_is_found_beside_the_model(external):
    assert_imports_as(external, *classifier())


def test_external_data_in_a_cache_of_links(external, tmp_path):
    for name in ("model.onnx", "weights.bin"):
        (tmp_path / name).symlink_to(external.with_name(name))
    assert_imports_as(tmp_path / "model.onnx", *classifier())


def test_external_data_that_is_short_or_missing(external):
    external.with_name("weights.bin").write_bytes(b"short")
    assert "'weights.bin', which is too short" in error_of(external)
    external.with_name("weights.bin").unlink()
    assert "'weights.bin', which is missing" in error_of(external)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(external, tmp_path, way):
    outside = external.with_name("weights.bin").rename(tmp_path / "weights.bin")
    external.with_name("link.bin").symlink_to(outside)
    model = onnx.load(external, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = {"relative": "../weights.bin", "absolute": str(outside), "link": "link.bin"}[way]
    assert "outside the model's folder" in error_of(written(external.parent, model))


@pytest.mark.parametrize("make", [classifier, sequence_model])
def test_a_mutated_model_imports_or_raises_our_error(tmp_path, make):
    net, model = make()
    assert_imports_as(written(tmp_path, model), net, model)
    data, rng, imported = np.frombuffer(model.SerializeToString(), np.uint8), np.random.default_rng(0), 0
    for _ in range(600):
        mutated = data.copy()
        mutated[rng.integers(len(data))] = rng.choice([0, 1, 2, 3, 127, 255, rng.integers(256)])
        with contextlib.suppress(OfframpError):
            ir.verify(import_model(written(tmp_path, mutated.tobytes())))
            imported += 1
    assert 0 < imported < 600


def test_weights_over_the_limit_are_refused_before_any_is_read(tmp_path):
    net = Net()
    names = [f"w{index}" for index in range(36)]
    for name in names:
        net.initializers.append(onnx.TensorProto(name=name, data_type=1, dims=[2**26], data_location=1))
        net.initializers[-1].external_data.add(key="location", value="absent.bin")
    small = net.Relu(net.input("x", (1,)))
    path = net.save(tmp_path / "m.onnx", net.Sum(small, *names))
    with pytest.raises(OfframpError, match="over 8 GiB"):
        import_model(path)
    assert import_model(path, ImportOptions(outputs=[small])).output_names == (small,)
