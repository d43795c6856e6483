"""ONNX Runtime runs what the exporter writes to the evaluator's results."""

import numpy as np
import onnx
import onnxruntime
import pytest

from offramp import ir
from offramp.errors import UnsupportedError
from offramp.exporters.onnx.model import to_onnx
from offramp.exporters.onnx.operators import RULES
from offramp.ir import Quant, TensorType, Window, control
from offramp.ir import builder as b
from offramp.ir.activation import FORMULAS
from offramp.ir.compose.indexing import top_k
from offramp.ir.compose.resample import source_coordinates
from offramp.ir.ops import OPS

rng = np.random.default_rng(0)
PADDED = Window((3, 2), (2, 1), pads=((1, 1), (0, 1)))


def weights(*shape):
    return ir.constant(rng.normal(size=shape), "float32")


def module_of(x, results, state=()):
    names = tuple(f"y{slot}" for slot in range(len(results) - len(state)))
    return ir.Module(ir.Function("main", x, results), ("x",), names, state)


def run(model, feed):
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


def check(build, codes=0):
    """`build` gets a channels-last view of a channels-first input, so every rule meets a foreign order of axes."""
    x = ir.parameter(TensorType((2, 3, 5, 6)))
    module = module_of([x], build(b.transpose(x, (0, 2, 3, 1))))
    feed, model = {"x": rng.uniform(-2, 2, x.shape).astype(np.float32)}, to_onnx(module).model
    for expected, actual in zip(ir.evaluate_module(module, feed), run(model, feed), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=1e-4, atol=codes or 1e-4)
    return model


def test_elementwise_operators():
    def build(x):
        small, whole, row = x * 0.4, b.cast(x * 9, "int32"), b.reduce("max", x, (0, 1))
        unary = "neg abs sign floor ceil round exp expm1 log1p erf sin cos tan asin acos atan sinh cosh asinh atanh"
        return [
            *(b.elementwise(op, small) for op in unary.split()),
            *(b.elementwise(op, x + 3.5) for op in ("sqrt", "log", "acosh")),
            *(b.elementwise(op, x, row) for op in ("add", "sub", "mul", "div", "minimum", "maximum", "mod", "fmod")),
            *(b.elementwise(op, whole, 3) for op in ("div", "mod", "and", "or", "xor", "equal", "less", "less_equal")),
            *(b.elementwise(op, x > 0, row > 1.9) for op in ("and", "xor", "minimum", "maximum")),
            *(b.activate(x, kind, 0.25, 0.5) for kind in FORMULAS),
            b.activate(x, ir.RELU),
            b.elementwise("prelu", x, weights(3)),
            b.elementwise("prelu", weights(3), x),
            b.where(~(x > 0), x**2, weights(6, 1)),
        ]

    check(build)


def test_movement_and_reductions():
    def build(x):
        rows = b.cast(b.arg_reduce("min", b.reshape(x, (2, -1)), 0), "int32")
        return [
            b.strided_slice(x, [slice(None), slice(None, None, -2), slice(1, 5, 3)]),
            b.concat([x, weights(2, 5, 6, 1), x], 3),
            b.pad(x, [(0, 1), (2, 0), (0, 0), (1, 1)], 0.5),
            b.broadcast(x, (2, *x.shape)),
            b.broadcast(b.slice_axis(x, 1, 0, 1), x.shape),
            b.gather(x, rows, 2),
            b.scatter(x, [1, 1], x * 2, "add"),
            b.scatter(x, [1, 0], x),
            b.reshape(b.reduce("mean", x, (1, 2), keepdims=True), (6,)),
            *(b.reduce(kind, x, (0, 3)) for kind in ("sum", "prod", "min")),
            b.reduce("max", x > 1.5, 1),
            b.arg_reduce("max", x, 3),
            b.cumulate("sum", x, 1),
            b.argsort(b.elementwise("round", x), 2, descending=True),
            b.softmax(x, 3),
            *(b.normalize(x, axes, 1e-3) for axes in (3, (1, 2), (1, 2, 3))),
        ]

    check(build)


def test_layers():
    def build(x):
        halves = [source_coordinates("half_pixel", n, 2 * n, 2).clip(0, n - 1) for n in (5, 6)]
        return [
            b.conv2d(x, weights(6, 3, 2, 1), weights(6), PADDED, groups=3),
            b.dense(x, weights(4, 3), weights(4)),
            b.dense(b.reshape(x, (2, 90)), weights(4, 90), weights(4)),
            b.matmul(x, b.transpose(x, (0, 1, 3, 2))),
            b.max_pool2d(x, PADDED),
            *(b.avg_pool2d(x, PADDED, counted) for counted in (((0, 0), (0, 0)), ((1, 0), (0, 0)), PADDED.pads)),
            b.avg_pool2d(x, Window((2, 2), dilations=(2, 1))),
            b.avg_pool2d(x, Window((5, 6))),
            b.resize2d(x, *halves),
            b.resize2d(x, np.arange(10) // 2, np.arange(12) // 2),
            b.resize2d(x, [3.25, 0, 1.5], [5, 2]),
        ]

    assert [node.op_type for node in check(build).graph.node].count("Resize") == 2


@pytest.mark.parametrize(("dtype", "scale", "opset"), [("uint8", 0.05, 18), ("int16", 0.001, 21)])
def test_a_quantized_network_has_its_pairs_and_no_transposes(dtype, scale, opset):
    quant = Quant.of(dtype, scale, 100)
    filters = ir.constant(
        rng.integers(-127, 127, (4, 3, 2, 3)), quant=Quant.of("int8", [0.001, 0.002, 0.003, 0.004], 0, 0)
    )

    def build(x):
        y = b.convert(b.activate(b.conv2d(b.convert(x, quant), filters, weights(4), PADDED), ir.RELU), quant)
        y = b.transpose(b.max_pool2d(y, PADDED), (0, 3, 1, 2))
        return [y, b.bitcast(y, dtype), b.convert(y, None)]

    model = check(build, codes=1)
    assert "Transpose" not in [node.op_type for node in model.graph.node]
    assert model.opset_import[0].version == opset


@pytest.mark.parametrize("quant", [None, Quant.of("int8", 0.02)])
def test_top_k_is_one_node(quant):
    def build(x):
        values, indices = top_k(b.convert(x, quant), 2, axis=2)
        return [b.convert(values, None), indices]

    kinds = [node.op_type for node in check(build).graph.node]
    assert kinds.count("TopK") == 1 and not {"Slice", "GatherElements"} & set(kinds)


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_a_dead_filter_keeps_its_bias(dtype):
    quant = Quant.of(dtype, 4 / np.iinfo(dtype).max)
    filters = ir.constant(np.ones((2, 1, 1, 3)), quant=Quant.of("int8", [1e-15, 0.1], 0, 0))

    def build(x):
        y = b.conv2d(b.convert(x, quant), filters, ir.constant([1.5, 0.0]), Window((1, 1)))
        return [b.convert(b.convert(y, quant), None)]

    check(build, codes=1.01 * quant.scale)


def test_int8_codes_may_be_moved_as_floats_beside_16_bit_ones():
    def build(x):
        narrow, wide = (b.convert(b.convert(x, Quant.of(dtype, 0.02)), None) for dtype in ("int8", "int16"))
        codes = b.convert(x, Quant.of("int8", 0.03, 5))
        return [b.slice_axis(narrow, 1, 4, 0, -2), wide, codes]

    check(build)


def test_two_roundings_in_a_row_both_happen():
    check(lambda x: [b.convert(b.convert(b.convert(x, Quant.of("uint8", 0.5, 9)), Quant.of("uint8", 0.01, 3)), None)])


def test_a_loop_may_read_a_transposed_view_of_codes():
    def build(x):
        seen = b.convert(b.convert(x, Quant.of("uint8", 0.02, 128)), None)
        start = [ir.constant(0), ir.constant(np.zeros(x.shape), "float32")]
        return control.while_loop(lambda count, _: count < 2, lambda count, y: [count + 1, y + seen], start)

    check(build)


def test_branches_and_loops():
    def build(x):
        def body(count, y):
            return [count + 1, *control.cond(count < 2, lambda: [y + x], lambda: [b.softmax(y, 1) * weights(3)])]

        return [*control.while_loop(lambda count, _: count < 3, body, [ir.constant(0), x]), x]

    check(build)


def test_outputs_may_repeat_or_be_inputs_or_constants():
    x = ir.parameter(TensorType((2,)))
    y = -x
    outputs = run(to_onnx(module_of([x], [y, y, x, ir.constant([7.0])])).model, {"x": np.float32([1, 2])})
    assert [output.tolist() for output in outputs] == [[-1, -2], [-1, -2], [1, 2], [7]]


def test_state_becomes_inputs_with_defaults():
    x, total = ir.parameter(TensorType((1,))), ir.parameter(TensorType((1,)))
    model = to_onnx(module_of([x, total], [x * total, x + total], (np.float32([5]),))).model
    assert np.ravel(run(model, {"x": np.float32([2])})).tolist() == [10, 7]
    assert np.ravel(run(model, {"x": np.float32([2]), "state_0": np.float32([7])})).tolist() == [14, 9]


def test_what_onnx_lacks_is_refused_by_name():
    x = ir.parameter(TensorType((2,)))
    with ir.originating_from(ir.Origin("angle", "ATAN2")):
        angle = b.elementwise("atan2", x, x)
    with pytest.raises(UnsupportedError) as caught:
        to_onnx(module_of([x], [b.cumulate("prod", angle, 0)]))
    assert [refusal.name for refusal in caught.value.refusals] == ["angle", "cumulate"]


def test_every_primitive_is_written_or_known_not_to_be():
    elsewhere = {"call", "if", "while", "bitcast", "conv2d_transpose"}  # the last is expanded before calibration
    elsewhere |= {"resample_frame"}  # it is put before a model only when that is compiled
    refused = {"atan2", "cached_attention", "compute", "shift_left", "shift_right"}
    assert set(OPS) - elsewhere - refused == set(RULES)
