"""Quantized, half-precision and sparse tensors."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from offramp import ir
from offramp.frontends.tflite import import_tflite
from support.tflite_models import RELU6, SAME, Graph, Spec, options
from support.tflite_oracle import assert_matches_litert

FORMS = {
    "int8": (Spec("int8", 0.02, -128), Spec("int8", 0.05, 9)),
    "uint8": (Spec("uint8", 0.02, 3), Spec("uint8", 0.05, 120)),
    "int16": (Spec("int16", 1e-4), Spec("int16", 4e-4)),
}
each_form = pytest.mark.parametrize("form", FORMS)
UNIT_STEPS = {"stride_h": 1, "stride_w": 1}


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def random_codes(rng, dtype, *shape):
    return rng.integers(np.iinfo(dtype).min + 1, np.iinfo(dtype).max, shape, dtype)


def filters(graph, rng, form, shape, axis):
    """Weights and a bias as each generation of converter writes them."""
    per_channel = Spec("int8", rng.uniform(0.001, 0.004, shape[axis]), 0, axis)
    spec = Spec("uint8", 0.003, 131) if form == "uint8" else per_channel
    bias = Spec("int64" if form == "int16" else "int32", FORMS[form][0].scale * np.float32(spec.scale))
    codes = (rng.uniform(-1, 1, shape[axis]) / bias.scale).astype(bias.dtype)
    return [graph.constant(random_codes(rng, spec.dtype, *shape), spec), graph.constant(codes, bias)]


@each_form
def test_layers_keep_the_models_own_scales(rng, form):
    graph, (source, result) = Graph(), FORMS[form]
    x = graph.input(random_codes(rng, form, 1, 6, 5, 3), source)
    conv = options("Conv2D", padding=SAME, fused_activation_function=RELU6, **UNIT_STEPS)
    depthwise = options("DepthwiseConv2D", padding=SAME, depth_multiplier=2, **UNIT_STEPS)
    spread = options("TransposeConv", padding=SAME, stride_h=2, stride_w=2)
    weights, bias = filters(graph, rng, form, (2, 3, 3, 3), 0)
    outputs = [
        graph.op("CONV_2D", [x, *filters(graph, rng, form, (4, 3, 3, 3), 0)], conv, result),
        graph.op("DEPTHWISE_CONV_2D", [x, *filters(graph, rng, form, (1, 3, 3, 6), 3)], depthwise, result),
        graph.op("FULLY_CONNECTED", [x, *filters(graph, rng, form, (4, 15), 0)], options("FullyConnected"), result),
        graph.op("TRANSPOSE_CONV", [[1, 12, 10, 2], weights, x, bias], spread, result, version=3),
    ]
    module = assert_matches_litert(graph.finish(*outputs), [graph.feed], codes=1)
    layers = [node for node in module.main.nodes if node.op in ("conv2d", "dense", "conv2d_transpose")]
    assert [(node.inputs[0].quant.dtype, node.inputs[1].quant.bits) for node in layers] == [(form, 8)] * 4


@each_form
def test_operators_without_weights(rng, form):
    graph, (source, result) = Graph(), FORMS[form]
    x, y = (graph.input(random_codes(rng, form, 1, 5, 4, 3), spec) for spec in (source, result))
    pool = options("Pool2D", padding=SAME, filter_height=3, filter_width=3, **UNIT_STEPS)
    probabilities = {"int8": Spec("int8", 2**-8, -128), "uint8": Spec("uint8", 2**-8), "int16": Spec("int16", 2**-15)}
    outputs = [
        graph.op("ADD", [x, y], options("Add", pot_scale_int16=False), result),
        graph.op("MUL", [x, y], options("Mul"), result),
        graph.op("MEAN", [x, [1, 2]], options("Reducer"), result),
        graph.op("AVERAGE_POOL_2D", [x], pool),
        graph.op("MAX_POOL_2D", [x], pool),
        graph.op("PAD", [x, [[0, 0], [1, 2], [1, 0], [0, 0]]]),
        graph.op("RELU", [y], out=source),
        graph.op("QUANTIZE", [x], out=result),
        graph.op("DEQUANTIZE", [y], out="float32"),
        graph.op("CAST", [y], out="float32"),
        graph.op("RESHAPE", [x, [-1]], out=result),  # copies codes, although the scales differ
    ]
    if form != "int16":  # whose kernels interpolate a coarse table
        outputs.append(graph.op("SOFTMAX", [x], options("Softmax", beta=2.0), probabilities[form]))
        outputs.append(graph.op("LOGISTIC", [y], out=probabilities[form]))
    if form == "uint8":
        outputs.append(graph.op("CONCATENATION", [x, y], options("Concatenation", axis=3), result))
    assert_matches_litert(graph.finish(*outputs), [graph.feed], codes=1)


def test_a_16x8_sum_and_bias_may_pass_32_bits():
    graph = Graph()
    x = graph.input(np.full((1, 2048), 30000, np.int16), Spec("int16", 1e-4))
    weights = graph.constant(np.full((2, 2048), 120, np.int8), Spec("int8", 1e-3))
    bias = graph.constant(np.array([-(2**33), 5]), Spec("int64", 1e-7))
    y = graph.op("FULLY_CONNECTED", [x, weights, bias], options("FullyConnected"), Spec("int16", 0.05))
    assert_matches_litert(graph.finish(y), [graph.feed], codes=1)


def test_a_pruned_channel_may_have_no_scale(rng):
    graph = Graph()
    x = graph.input(random_codes(rng, "int8", 1, 2, 2, 3), FORMS["int8"][0])
    weights = graph.constant(random_codes(rng, "int8", 2, 1, 1, 3), Spec("int8", [0.0, 0.01]))
    bias = graph.constant([700, 700], Spec("int32", [0.0, 0.0002]))
    y = graph.op("CONV_2D", [x, weights, bias], options("Conv2D", **UNIT_STEPS), FORMS["int8"][1])
    assert_matches_litert(graph.finish(y), [graph.feed], codes=1)


def test_float16_weights_become_constants_even_without_names(rng):
    graph = Graph()
    x = graph.input(rng.normal(size=(1, 4, 4, 3)).astype(np.float32))
    halves = [graph.constant(rng.normal(size=shape).astype(np.float16), name="") for shape in ((2, 3, 3, 3), (2,))]
    operands = [graph.op("DEQUANTIZE", [half], out=graph.tensor("float32", name=""), version=3) for half in halves]
    y = graph.op("CONV_2D", [x, *operands], options("Conv2D", **UNIT_STEPS))
    assert [node.op for node in assert_matches_litert(graph.finish(y), [graph.feed]).main.nodes] == ["conv2d"]


@pytest.mark.parametrize("declared", ["int8", "uint8"])
def test_dynamic_range_weights_run_in_float(rng, declared):
    graph = Graph()
    x = graph.input(rng.uniform(-1, 1, (2, 32)).astype(np.float32))
    weights = graph.constant(random_codes(rng, "int8", 6, 32), Spec(declared, 0.002))
    dense = graph.op("FULLY_CONNECTED", [x, weights, None], options("FullyConnected", asymmetric_quantize_inputs=True))
    rows = graph.op("EMBEDDING_LOOKUP", [graph.input([5, 0]), weights], out="float32")
    recurrent = graph.constant(random_codes(rng, "int8", 6, 6), Spec(declared, 0.002))
    state = graph.op("RNN", [x, weights, recurrent, [0.5] * 6, graph.variable((2, 6))], options("RNN"))
    assert_matches_litert(graph.finish(dense, rows, state), [graph.feed], tolerance=0.01)


def test_int4_weights_are_unpacked(rng):
    graph = Graph()
    x = graph.input(random_codes(rng, "int8", 1, 6), FORMS["int8"][0])
    weights = graph.constant(random_codes(rng, "uint8", 9), Spec("int4", 0.05), (3, 6))
    y = graph.op("FULLY_CONNECTED", [x, weights, None], options("FullyConnected"), FORMS["int8"][1])
    assert_matches_litert(graph.finish(y), [graph.feed], codes=1)


def test_bfloat16_constants_are_widened():
    graph = Graph()
    y = graph.op("CAST", [graph.constant(np.array([0x3FC0, 0xC120], np.uint16), "bfloat16")], out="float32")
    assert ir.evaluate_module(import_tflite(graph.finish(y)), {})[0].tolist() == [1.5, -10.0]


@pytest.mark.parametrize("block", [(1, 1), (1, 4), (2, 2)])
def test_sparse_weights_are_made_dense(rng, block):
    def level(extent=0, **vectors):
        table = schema.DimensionMetadataT()
        table.denseSize, table.format = extent, int(bool(vectors))
        for name, values in vectors.items():
            vector = schema.Int32VectorT()
            vector.values = values.tolist()
            setattr(table, name, vector)
            setattr(table, name + "Type", schema.SparseIndexVector.Int32Vector)
        return table

    stored = rng.random((6 // block[0], 8 // block[1])) < 0.5
    sparsity, blocked = schema.SparsityParametersT(), [axis for axis in (0, 1) if block[axis] > 1]
    sparsity.traversalOrder, sparsity.blockMap = list(range(2 + len(blocked))), blocked
    rows = level(arraySegments=np.cumsum([0, *stored.sum(1)]), arrayIndices=stored.nonzero()[1])
    sparsity.dimMetadata = [level(len(stored)), rows, *(level(block[axis]) for axis in blocked)]
    graph = Graph()
    sparse = graph.constant(rng.normal(size=(stored.sum(), *block)).astype(np.float32), shape=(6, 8), sparsity=sparsity)
    y = graph.op("ADD", [graph.input(1.0), graph.op("DENSIFY", [sparse])])
    assert_matches_litert(graph.finish(y), [graph.feed])
