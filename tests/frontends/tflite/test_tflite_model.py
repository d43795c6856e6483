"""Inputs, outputs, refusals, custom operators and damaged files."""

import numpy as np
import pytest

from offramp import ir
from offramp.errors import OfframpError, UnsupportedError
from offramp.frontends import ImportOptions, custom
from offramp.frontends.tflite import import_tflite
from support.tflite_models import RELU, SAME, Graph, Spec, options
from support.tflite_oracle import assert_matches_litert

ROW = np.array([[1.0, -2.0, 3.0]], np.float32)


def named(graph, name, shape=(1, 3), dtype="float32"):
    return graph.tensor(dtype, shape, name)


def open_model(signature):
    graph = Graph()
    x = graph.parameter("float32", (1, 1, 3), "x", shapeSignature=signature)
    return graph.finish(
        graph.op("RESHAPE", [graph.op("EXP", [x]), graph.op("SHAPE", [x], options("Shape", out_type=2), "int32")])
    )


def test_input_shapes_bind_open_extents():
    feed, given = {"x": np.ones((2, 5, 3), np.float32)}, ImportOptions(input_shapes={"x": (2, 5, 3)})
    assert_matches_litert(open_model([-1, -1, 3]), [feed], options=given)
    with pytest.raises(OfframpError, match=r"'x' \[\?, \?, 3\] open"):
        import_tflite(open_model([-1, -1, 3]))


def test_an_open_batch_becomes_one_with_a_notice():
    notices = []
    assert import_tflite(open_model([-1, 1, 3]), ImportOptions(notify=notices.append)).outputs[0].shape == (1, 1, 3)
    assert ["batch" in notice for notice in notices] == [True]


def test_names_come_from_tensors_and_never_repeat():
    graph = Graph()
    x, y = (graph.parameter("float32", (1, 3), "x") for _ in range(2))
    difference = graph.op("SUB", [x, y], out=named(graph, "gap"))
    module = import_tflite(graph.finish(difference, difference, x))
    assert (module.input_names, module.output_names) == (("x", "x_1"), ("gap", "gap_1", "x"))
    assert module.main.nodes[0].origins == (ir.Origin("gap", "SUB"),)
    assert module.outputs[0].label.name == "gap"


def refused_model():
    graph = Graph()
    x = graph.op("ABS", [graph.input(ROW)], out=named(graph, "fine"))
    x = graph.op("Mystery", [x], out=named(graph, "mystery"))
    shuffled = options("FullyConnected", weights_format=1)
    x = graph.op("FULLY_CONNECTED", [x, np.eye(3, dtype=np.float32), None], shuffled, named(graph, "shuffled"))
    x = graph.op("ADD", [x, x], options("Add", fused_activation_function=5), named(graph, "sign_bit"))
    x = graph.op("RESHAPE", [x, graph.input([3, 1])], out=named(graph, "live_shape"))
    x = graph.op("UNIQUE", [x], out=named(graph, "unique", (1, 2)))
    x = graph.op("FlexAsString", [x], out=named(graph, "text", (1, 2), "string"))
    return graph.finish(graph.op("RESHAPE", [x, [2]]))


def test_every_unsupported_node_is_named_at_once():
    with pytest.raises(UnsupportedError) as caught:
        import_tflite(refused_model())
    hints = {"mystery": "--plugin", "shuffled": "weights_format", "sign_bit": "activation"}
    hints |= {"live_shape": "compile time", "unique": "--outputs", "text": "SELECT_TF_OPS"}
    assert [refusal.name for refusal in caught.value.refusals] == list(hints)
    assert all(hints[refusal.name] in refusal.reason for refusal in caught.value.refusals)


def test_refusals_inside_both_branches_are_named():
    graph = Graph()
    indices = []
    for name in ("left", "right"):
        branch = graph.subgraph()
        indices.append(branch.returns(branch.op("Mystery", [branch.parameter("float32")], out=named(branch, name))))
    table = options("If", then_subgraph_index=indices[0], else_subgraph_index=indices[1])
    with pytest.raises(UnsupportedError) as caught:
        import_tflite(graph.finish(graph.op("IF", [graph.input(True), graph.input(ROW)], table, "float32")))
    assert [refusal.name for refusal in caught.value.refusals] == ["left", "right"]


def test_an_option_from_a_newer_schema_is_not_ignored():
    graph = Graph()
    table = options("FullyConnected", quant_spec=[1, 2])
    y = graph.op("FULLY_CONNECTED", [graph.input(ROW), np.eye(3, dtype=np.float32), None], table)
    with pytest.raises(UnsupportedError, match="newer schema"):
        import_tflite(graph.finish(y))


def test_outputs_cut_the_graph_before_what_is_unsupported():
    module = import_tflite(refused_model(), ImportOptions(outputs=["fine"]))
    assert (module.input_names, module.output_names) == (("x0",), ("fine",))
    np.testing.assert_array_equal(ir.evaluate_module(module, {"x0": ROW})[0], np.abs(ROW))


@pytest.mark.parametrize(
    ("given", "received"),
    [({"gain": 2.5, "axes": [1, 2]},) * 2, (b"\x01\x02\x03", {"custom_options": b"\x01\x02\x03"}), (None, {})],
)
def test_a_custom_operator_gets_its_options(monkeypatch, given, received):
    monkeypatch.setattr(custom, "_converters", {})
    seen = []
    custom.register("tflite", "Double", lambda x, **attributes: seen.append(attributes) or x * 2)
    graph = Graph()
    x = graph.input(np.array([3, -4], np.int8), Spec("int8", 0.5))
    module = import_tflite(graph.finish(graph.op("Double", [x], given, Spec("int8", 0.25, 1))))
    assert ir.evaluate_module(module, graph.feed)[0].tolist() == [13, -15]
    assert seen == [received]


def test_a_cyclic_graph_is_an_error():
    graph = Graph()
    later = named(graph, "later")
    graph.op("NEG", [graph.op("ADD", [graph.input(ROW), later])], out=later)
    with pytest.raises(OfframpError, match="'later' is read before anything writes it"):
        import_tflite(graph.finish(later))


def test_a_subgraph_that_calls_itself_is_an_error():
    graph = Graph()
    branch, table = graph.subgraph(), options("If", then_subgraph_index=1, else_subgraph_index=1)
    flag = branch.parameter("bool")
    branch.returns(branch.op("IF", [flag, flag], table))
    with pytest.raises(OfframpError, match="deep"):
        import_tflite(graph.finish(graph.op("IF", [graph.input(True)] * 2, table)))


def test_a_huge_tensor_is_refused_before_it_is_allocated():
    graph = Graph()
    with pytest.raises(OfframpError, match="GiB"):
        import_tflite(graph.finish(graph.op("NEG", [graph.constant(ROW, shape=(2**20, 2**20))])))


def test_a_long_chain_does_not_recurse():
    graph = Graph()
    x = graph.input(ROW)
    for _ in range(2000):
        x = graph.op("NEG", [x])
    assert len(import_tflite(graph.finish(x)).main.nodes) == 2000


def varied_model():
    graph, codes = Graph(), Spec("int8", 0.1, -3)
    x = graph.op("QUANTIZE", [graph.input(np.ones((1, 4, 4, 2), np.float32))], out=codes)
    weights = graph.constant(np.ones((2, 3, 3, 2), np.int8), Spec("int8", [0.1, 0.2]))
    conv = options("Conv2D", padding=SAME, stride_h=1, stride_w=2, fused_activation_function=RELU)
    x = graph.op("CONV_2D", [x, weights, graph.constant([1, 2], Spec("int32", [0.01, 0.02]))], conv)
    x = graph.op("RESIZE_BILINEAR", [x, [4, 4]], options("ResizeBilinear", align_corners=True))
    x = graph.op("STRIDED_SLICE", [x, [0, 1], [1, 3], [1, 1]], options("StridedSlice", shrink_axis_mask=1))
    x = graph.op("DEQUANTIZE", [graph.op("PAD", [x, [[0, 1], [0, 0], [1, 0]]])], out="float32")
    branch = graph.subgraph()
    index = branch.returns(branch.op("MEAN", [branch.parameter("float32"), [1]], options("Reducer")))
    table = options("If", then_subgraph_index=index, else_subgraph_index=index)
    x = graph.op("IF", [graph.input(True), x], table, "float32")
    weights = [np.ones(shape, np.float32) for shape in ((2, 3), (2, 2), (2,))]
    return graph.finish(graph.op("RNN", [x, *weights, graph.variable((3, 2))], options("RNN")))


def test_a_damaged_file_gives_a_sound_module_or_an_offramp_error():
    data, rng = varied_model(), np.random.default_rng(4)
    ir.verify(import_tflite(data))
    outcomes = set()
    for trial in range(600):
        damaged = bytearray(data[: rng.integers(8, len(data))] if trial % 10 == 0 else data)
        for at in rng.integers(0, len(damaged), rng.integers(1, 4)):
            damaged[at] = rng.choice([0, 1, 2, 255, rng.integers(256)])
        try:
            module = import_tflite(bytes(damaged))
        except OfframpError as error:
            outcomes.add(type(error))
        else:
            ir.verify(module)
            outcomes.add(ir.Module)
    assert outcomes >= {OfframpError, UnsupportedError, ir.Module}
