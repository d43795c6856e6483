"""Models with several entry points, and models whose weights are in another file."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

import offramp
from offramp import ir
from offramp.analysis.compare.provenance import find_source
from offramp.deploy.loader.bundle import read_bundle
from offramp.errors import OfframpError
from offramp.frontends import ImportOptions, import_model
from support.tflite_models import Graph

X = np.float32([[1, -2, 3]])


def save_with_signatures(path, *keys):
    """Signature n multiplies by n + 2."""
    first, results = Graph(), []
    first.model.signatureDefs = []
    for number, key in enumerate(keys):
        graph = first.subgraph() if number else first
        x = graph.parameter("float32", X.shape, f"{key}_x:0")
        y = graph.op("MUL", [x, [number + 2.0]], out=graph.tensor("float32", X.shape, f"{key}_call:0"))
        ports = [schema.TensorMapT("x", x.index)], [schema.TensorMapT("product", y.index)]
        first.model.signatureDefs.append(schema.SignatureDefT(*ports, key, graph.returns(y)))
        results.append(y)
    path.write_bytes(first.finish(results[0]))
    return path


@pytest.mark.parametrize(
    ("keys", "asked", "used"),
    [(("a", "b"), None, "a"), (("a", "b"), "b", "b"), (("a", "serving_default"), None, "serving_default")],
)
def test_the_chosen_signature_computes_what_litert_does(tmp_path, keys, asked, used):
    path, notices = save_with_signatures(tmp_path / "m.tflite", *keys), []
    module = import_model(path, ImportOptions({"x": X.shape}, ["product"], notices.append, signature=asked))
    wanted = Interpreter(str(path)).get_signature_runner(used)(x=X)["product"]
    np.testing.assert_array_equal(ir.evaluate_module(module, {f"{used}_x:0": X})[0], wanted)
    (other,) = set(keys) - {used}
    assert [f"also has {other!r}" in notice for notice in notices] == ([] if asked else [True])


def test_a_bundle_answers_to_both_names_and_remembers_its_signature(tmp_path):
    path = save_with_signatures(tmp_path / "m.tflite", "a", "b")
    offramp.compile(path, tmp_path / "out", signature="b", calibration=[{"x": X}], offload=False)
    model = offramp.load(tmp_path / "out")
    for name in ("x", "b_x:0"):
        np.testing.assert_array_equal(model.run({name: X})[0], 3 * X)
    assert find_source(read_bundle(tmp_path / "out")).input_names == ("b_x:0",)
    with pytest.raises(OfframpError, match="not a signature of the model; it has 'a', 'b'"):
        offramp.check(path, signature="c")


def test_weights_in_another_file(tmp_path):
    def save(packing):
        graph = Graph()
        graph.model.externalBufferGroups = [schema.ExternalBufferGroupT("weights.bin")]
        graph.model.externalBuffers = [schema.ExternalBufferT(7, 0, 16, X.nbytes, packing)]
        weights = graph.tensor("float32", X.shape, "weights", externalBuffer=7)
        (tmp_path / "m.tflite").write_bytes(graph.finish(graph.op("MUL", [graph.input(X, name="x"), weights])))
        return tmp_path / "m.tflite"

    with pytest.raises(OfframpError, match=r"'weights\.bin', which is missing"):
        import_model(save(""))
    (tmp_path / "weights.bin").write_bytes(bytes(16) + X.tobytes())
    np.testing.assert_array_equal(ir.evaluate_module(import_model(save("")), {"x": X})[0], X * X)
    with pytest.raises(OfframpError, match="packing 'tiled'"):
        import_model(save("tiled"))
