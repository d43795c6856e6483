"""LiteRT runs what the exporter writes to the evaluator's results, operator by operator."""

import math

import numpy as np
import pytest
import tflite
from ai_edge_litert.interpreter import Interpreter

from offramp import ir
from offramp.errors import UnsupportedError
from offramp.exporters.tflite.codes import stored_as
from offramp.exporters.tflite.micro import micro_lacks
from offramp.exporters.tflite.model import to_tflite
from offramp.exporters.tflite.rules import LITERT
from offramp.ir import Activation, Quant, TensorType, Window, control
from offramp.ir import builder as b
from offramp.ir.activation import FORMULAS
from offramp.ir.compose.resample import source_coordinates
from offramp.targets.soc import load_soc
from support.board_runtimes import RUNTIMES, Refused
from support.tflite_exports import RESOLVERS, format_of, left_on_the_cpu, operator_names, run_in_reals

rng = np.random.default_rng(0)
SHAPE = (1, 6, 8, 4)
NO_PADS = ((0, 0), (0, 0))
SAME = Window((3, 3), pads=((1, 1), (1, 1)))
SHIFTED = Window((3, 3), (2, 2), pads=((1, 1), (1, 1)))  # TFLite would put all of an even map's padding at the end
DILATED = Window((2, 2), dilations=(2, 1), pads=((1, 0), (0, 0)))
TWICE = [np.arange(2 * n) // 2 for n in SHAPE[1:3]]
HALVES = [source_coordinates("half_pixel", n, 2 * n, 2).clip(0, n - 1) for n in SHAPE[1:3]]
CLIPS = [Activation("clip", *bounds) for bounds in ((0, 6), (0, 0.8), (-1, 0.5), (0.3, math.inf), (-math.inf, 0))]


@pytest.fixture(autouse=True)
def reseed():
    rng.bit_generator.state = np.random.default_rng(0).bit_generator.state


def floats(*shape):
    return ir.constant(rng.normal(size=shape), "float32")


def module_of(params, results, state=()):
    names = tuple(f"y{slot}" for slot in range(len(results) - len(state)))
    return ir.Module(ir.Function("main", params, results), ("x",), names, state)


def check_floats(build, folder):
    """Vela leaves floats alone, but must accept the file. It fails on an output of booleans, whatever makes it."""
    x = ir.parameter(TensorType(SHAPE))
    results = [b.cast(value, "int32") if value.dtype == "bool" else value for value in build(x)]
    module, feed = module_of([x], results), {"x": rng.uniform(-2, 2, SHAPE).astype(np.float32)}
    content = to_tflite(module).content
    for resolver in RESOLVERS:
        pairs = zip(ir.evaluate_module(module, feed), run_in_reals(content, feed, resolver), strict=True)
        for slot, (expected, actual) in enumerate(pairs):
            assert actual.shape == expected.shape
            assert actual.dtype == expected.dtype or (actual.dtype, expected.dtype) == (np.int32, np.int64)
            np.testing.assert_allclose(actual, expected, 1e-4, 1e-4, err_msg=f"{resolver} {slot}")
    assert left_on_the_cpu(content, folder)
    return operator_names(content)


def test_float_elementwise_operators(tmp_path):
    def build(x):
        whole, row = b.cast(x * 9, "int32"), b.reduce("max", x, (0, 1))
        unary = "neg abs sign floor ceil round exp expm1 log1p erf sin cos tan asin acos atan sinh cosh asinh atanh"
        binary = "add sub mul div minimum maximum mod fmod atan2 prelu"
        return [
            *(b.elementwise(op, x * 0.4) for op in unary.split()),
            *(b.elementwise(op, x + 3.5) for op in ("sqrt", "log", "acosh")),
            *(b.elementwise(op, *operands) for op in binary.split() for operands in ((x, row), (row, x))),
            *(b.elementwise(op, whole, 3) for op in ("add", "div", "mod", "fmod", "equal", "less", "less_equal")),
            *(b.elementwise(op, x > 0, row > 1.7) for op in ("and", "or", "xor", "minimum", "maximum")),
            *(b.activate(x * 4, kind, 0.25, 0.5) for kind in FORMULAS),
            *(b.activate(x * 4, clip) for clip in CLIPS),
            *(
                ir.apply(op, x, row, activation=one)
                for op in ("add", "maximum")
                for one in (*CLIPS, Activation("silu"))
            ),
            b.where(~(x > 0), x**2, floats(8, 1)),
        ]

    check_floats(build, tmp_path)


def test_float_movement_and_reductions(tmp_path):
    def build(x):
        rows = b.arg_reduce("min", b.reshape(x, (6, -1)), 0) - 3
        mask = ir.constant(np.float32([0, -np.inf, 0, 0, -np.inf, 0]).reshape(6, 1, 1) + np.float32([0, 0, -np.inf, 1]))
        return [
            b.strided_slice(x, [slice(None), slice(None, None, -1), slice(1, 8, 3), slice(3, 0, -2)]),
            b.slice_axis(x, 2, 1, 5),
            b.transpose(b.reshape(x, (3, 2, 2, 2, 2, 2, 2)), range(6, -1, -1)),
            b.concat([x, floats(1, 6, 8, 1), x], 3),
            *(b.pad(x, [(0, 1), (2, 0), (0, 0), (1, 1)], value) for value in (0, 0.5)),
            b.broadcast(b.slice_axis(x, 1, 0, 1), (2, *x.shape)),
            *(b.gather(x, indices, 2) for indices in (rows, [[-1, 2], [0, 0]])),
            *(b.reduce(kind, x, (0, 3)) for kind in ("sum", "prod", "min", "max", "mean")),
            *(b.reduce(kind, x > -1, 1) for kind in ("min", "max")),
            b.arg_reduce("max", x, 3),
            b.arg_reduce("max", b.reshape(x, (-1,)), 0),
            b.reduce("sum", x),
            b.scatter(b.reshape(x, (6, -1)), rows, b.broadcast(b.reshape(b.slice_axis(x, 1, 0, 1), (32, 1)), (32, 32))),
            *(b.elementwise(op, b.argsort(x, 2), 3) for op in ("div", "fmod")),
            b.gather_elements(x, b.argsort(x, 2), 2),
            b.scatter(b.reshape(x, (6, -1)), [4, -1, 4], floats(3, 32)),
            ir.apply("grid_sample", x, b.slice_axis(x, 3, 0, 2) * 0.6, align_corners=False),
            b.cumulate("sum", x, 1),
            *(b.argsort(b.elementwise("round", x), 2, descending) for descending in (False, True)),
            *(b.softmax(x, axis) for axis in (1, 3)),
            ir.apply("masked_softmax", x, mask, axis=3, zeroes_empty_rows=True),
            *(b.normalize(x, axes, 1e-3) for axes in (3, (1, 2))),
        ]

    check_floats(build, tmp_path)


def test_float_layers(tmp_path):
    def build(x):
        corners = [source_coordinates("align_corners", n, 9, 9 / n) for n in SHAPE[1:3]]
        return [
            *(b.conv2d(x, floats(8, 3, 3, 4 // n), floats(8), one, n) for n in (1, 2, 4) for one in (SAME, SHIFTED)),
            b.conv2d(x, floats(4, 2, 2, 1), floats(4), DILATED, 4),
            b.conv2d(x, b.reshape(b.slice_axis(x, 1, 0, 1), (8, 2, 2, 1)), None, Window((2, 2)), 4),
            b.dense(x, floats(3, 4), floats(3)),
            b.dense(b.reshape(x, (-1,)), floats(4, 192), floats(4)),
            b.matmul(x, b.transpose(x, (0, 1, 3, 2))),
            *(b.max_pool2d(x, window) for window in (SAME, SHIFTED, DILATED)),
            *(b.avg_pool2d(x, one, pads) for one in (SAME, SHIFTED, DILATED) for pads in (NO_PADS, one.pads)),
            *(b.resize2d(x, *at) for at in (TWICE, HALVES, corners, ([3.25, 0, 1.5], [5, 2]), ([5, 1], [0, 0, 7]))),
        ]

    names = check_floats(build, tmp_path)
    assert (names.count("RESIZE_BILINEAR"), names.count("RESIZE_NEAREST_NEIGHBOR")) == (2, 1)


def test_branches_and_loops(tmp_path):
    def build(x):
        def body(count, y):
            return [count + 1, *control.cond(count < 2, lambda: [y + x], lambda: [b.softmax(y, 1) * floats(4)])]

        return [*control.while_loop(lambda count, _: count < 3, body, [ir.constant(0), x]), x]

    assert "WHILE" in check_floats(build, tmp_path)


class Codes:
    """Builds quantized layers, each with a result format of its own."""

    def __init__(self, bits, weight_zero_point=None):
        self.bits, self.weight_zero_point = bits, weight_zero_point
        self.x = ir.parameter(TensorType(SHAPE, quant=self.format(-2, 3)))
        self.feed = {"x": self.x.quant.encode(rng.uniform(-2, 3, SHAPE))}

    def format(self, low, high):
        if self.bits == 16:
            return Quant.of("int16", max(-low, high) / 32767)
        return Quant.of("uint8", (high - low) / 255, round(-low / (high - low) * 255))

    def filters(self, *shape):
        codes = rng.integers(-100, 100, shape)
        if self.weight_zero_point:
            return ir.constant(codes + self.weight_zero_point, quant=Quant.of("uint8", 0.003, self.weight_zero_point))
        return ir.constant(codes, quant=Quant.of("int8", rng.uniform(0.001, 0.004, shape[0]), 0, 0))

    def constant(self, *shape):
        return b.convert(floats(*shape), self.format(-3, 2))

    def layer(self, op, *inputs, **attrs):
        """The result's format covers what the feed gives, with some room."""
        exact = ir.evaluate_module(module_of([self.x], ir.apply_all(op, inputs, attrs)), self.feed)[0]
        quant = self.format(min(exact.min(), 0) * 1.1, max(exact.max(), 0.01) * 1.2)
        return ir.apply_all(op, inputs, attrs, quant)[0]

    def layers(self):
        x, layer = self.x, self.layer
        other = b.convert(
            b.strided_slice(b.transpose(x, (0, 2, 1, 3)), [slice(1), slice(6), slice(1)]), self.format(-4, 4)
        )
        convolutions = [(1, SAME), (1, SHIFTED), (1, DILATED), (2, SAME), (4, SHIFTED)]
        kinds = ("leaky_relu", "hard_sigmoid", "hard_swish", "sigmoid", "silu", "tanh")
        pools = [(SAME, NO_PADS), (SAME, SAME.pads), (SHIFTED, NO_PADS), (SHIFTED, ((1, 0), (0, 0)))]
        return [
            *(
                layer("conv2d", x, self.filters(8, *window.kernel, 4 // n), floats(8), window=window, groups=n)
                for n, window in convolutions
            ),
            *(layer("dense", x, self.filters(5, 4), floats(5), activation=clip) for clip in (None, *CLIPS)),
            *(layer(op, x, one) for op in ("add", "sub", "mul", "minimum") for one in (other, self.constant(4))),
            layer("prelu", x, self.constant(4)),
            *(layer("activation", x, activation=Activation(kind, 0.2, 0.5)) for kind in kinds),
            *(layer("activation", x, activation=clip) for clip in CLIPS),
            *(layer(op, x) for op in ("neg", "abs", "exp")),
            *(layer("max_pool2d", x, window=window) for window in (SAME, SHIFTED, DILATED)),
            *(stored_as(x.quant, "avg_pool2d", x, window=window, counted_pads=pads) for window, pads in pools),
            layer("avg_pool2d", x, window=Window(SHAPE[1:3]), counted_pads=NO_PADS),
            *(layer("resize2d", x, rows=tuple(1.0 * at[0]), columns=tuple(1.0 * at[1])) for at in (TWICE, HALVES)),
            *(layer("reduce", x, kind=kind, axes=(1,)) for kind in ("sum", "mean", "max")),
            *(layer("softmax", x, axis=axis) for axis in (2, 3)),
            layer("concat", x, other, axis=2),
            layer("pad", x, pads=((0, 0), (1, 0), (0, 2), (0, 0)), value=3.5),
            layer("broadcast", other, shape=SHAPE),
        ]

    def only_8_bit_layers(self):
        x = self.x
        return [
            self.layer("matmul", x, b.transpose(x, (0, 1, 3, 2))),
            *(self.layer("activation", x, activation=Activation(kind, 1)) for kind in ("elu", "gelu", "gelu_tanh")),
        ]

    def check(self, results, codes, soc=LITERT, runtimes=RESOLVERS):
        """Gives the file. No result is further than `codes` from the evaluator's."""
        module = module_of([self.x], results)
        content = to_tflite(module, soc).content
        for resolver in runtimes:
            outputs = zip(
                results, ir.evaluate_module(module, self.feed), run_in_reals(content, self.feed, resolver), strict=True
            )
            for slot, (value, expected, actual) in enumerate(outputs):
                error = np.abs(actual - value.quant.decode(expected)).max() / value.quant.scale
                assert actual.shape == expected.shape and round(error) <= codes, (resolver, slot, value.node, error)
        return content


# LiteRT's 16-bit sigmoid, softmax and exponential interpolate in tables of a few hundred entries.
@pytest.mark.parametrize(("bits", "weight_zero_point", "codes"), [(8, None, 2), (8, 140, 2), (16, None, 4)])
def test_integer_layers_stay_integers_and_reach_the_npu(bits, weight_zero_point, codes, tmp_path):
    built = Codes(bits, weight_zero_point)
    content = built.check([*built.layers(), *(built.only_8_bit_layers() if bits == 8 else ())], codes, U65)
    assert "DEQUANTIZE" not in operator_names(content)
    assert left_on_the_cpu(content, tmp_path) == []


def test_what_has_no_integer_kernel_runs_in_floats_between_the_same_codes():
    built = Codes(8)
    x, wide = built.x, ir.constant(rng.integers(-2000, 2000, (3, 4)), quant=Quant.of("int16", 1e-4))
    results = [
        built.layer("normalize", x, axes=(3,), epsilon=1e-3),
        built.layer("activation", x, activation=Activation("mish")),
        built.layer("dense", x, wide, floats(3)),
        built.layer("dense", x, built.filters(3, 4), floats(3), activation=Activation("silu")),
        built.layer("div", x, built.layer("exp", x)),
    ]
    assert operator_names(built.check(results, 1)).count("DEQUANTIZE") == 3


def ports_of(content):
    interpreter = Interpreter(model_content=content)
    ports = (*interpreter.get_input_details(), *interpreter.get_output_details())
    return [(port["name"], tuple(port["shape"]), format_of(port) or np.dtype(port["dtype"]).name) for port in ports]


@pytest.mark.parametrize("channels", [1, 3])
def test_the_ports_are_integers_with_the_sources_names_and_the_input_is_channels_last(channels):
    x, quant = ir.parameter(TensorType((1, channels, 6, 8))), Quant.of("uint8", 0.1, 100)
    pooled = b.max_pool2d(b.convert(b.transpose(x, (0, 2, 3, 1)), quant), SAME)
    written = to_tflite(module_of([x], [b.convert(b.reshape(pooled, (1, -1)), None)]))
    signed = Quant.of("int8", 0.1, -28)
    assert ports_of(written.content) == [("x", (1, 6, 8, channels), signed), ("y0", (1, 48 * channels), signed)]
    assert (written.channels_last, operator_names(written.content)) == (["x"], ["MAX_POOL_2D", "RESHAPE"])
    signatures = Interpreter(model_content=written.content).get_signature_list()
    assert signatures == {"serving_default": {"inputs": ["x"], "outputs": ["y0"]}}


def test_an_input_of_pixels_keeps_its_type_and_needs_no_cast():
    x = ir.parameter(TensorType((1, 6, 8, 3), "uint8"))
    y = b.convert(b.max_pool2d(b.convert(b.cast(x, "float32"), Quant.of("uint8", 1.5)), SAME), None)
    content, feed = to_tflite(module_of([x], [y])).content, {"x": rng.integers(0, 256, x.shape, np.uint8)}
    assert ports_of(content)[0] == ("x", x.shape, Quant.of("uint8", 1))
    assert not {"CAST", "DEQUANTIZE"} & set(operator_names(content))
    np.testing.assert_allclose(run_in_reals(content, feed), ir.evaluate_module(module_of([x], [y]), feed), atol=1.5)


@pytest.mark.parametrize("dtype", ["float16", "float64", "int16", "uint16", "uint32"])
def test_ports_of_other_types_are_cast(dtype):
    x = ir.parameter(TensorType((2,), dtype))
    content = to_tflite(module_of([x], [b.cast(b.cast(x, "float32") * 2, dtype)])).content
    np.testing.assert_array_equal(run_in_reals(content, {"x": np.array([1, 7], dtype)})[0], [2, 14])


def test_codes_can_be_read_as_numbers():
    x = ir.parameter(TensorType((4,)))
    codes = b.bitcast(b.convert(x, Quant.of("uint8", 0.5, 10)), "uint8")
    content = to_tflite(module_of([x], [b.cast(codes, "int32") + 1])).content
    assert run_in_reals(content, {"x": np.float32([-5, 0, 1, 100])})[0].tolist() == [1, 11, 13, 211]


def test_outputs_may_repeat_or_be_inputs_or_constants():
    x = ir.parameter(TensorType((2,)))
    y = -x
    content = to_tflite(module_of([x], [y, y, x, ir.constant([7.0])])).content
    assert [name for name, *_ in ports_of(content)] == ["x", "y0", "y1", "y2", "y3"]
    assert [one.tolist() for one in run_in_reals(content, {"x": np.float32([1, 2])})] == [
        [-1, -2],
        [-1, -2],
        [1, 2],
        [7],
    ]


def test_state_becomes_inputs_and_outputs():
    x, total = ir.parameter(TensorType((1,))), ir.parameter(TensorType((1,)))
    content = to_tflite(module_of([x, total], [x * total, x + total], (np.float32([5]),))).content
    assert [name for name, *_ in ports_of(content)] == ["x", "state_0", "y0", "next_state_0"]
    assert np.ravel(run_in_reals(content, {"x": np.float32([2]), "state_0": np.float32([7])})).tolist() == [14, 9]


def test_weights_are_aligned_for_kernels_that_read_them_in_place():
    x = ir.parameter(TensorType((1, 3)))
    content = to_tflite(module_of([x], [b.dense(b.dense(x, floats(5, 3)), floats(7, 5))])).content
    model, start = tflite.Model.GetRootAsModel(content), np.frombuffer(content, np.uint8).ctypes.data
    buffers = [model.Buffers(at).DataAsNumpy() for at in range(1, model.BuffersLength())]
    assert [(buffer.ctypes.data - start) % 16 for buffer in buffers] == [0] * 4


def test_what_tflite_lacks_is_refused_by_name():
    x = ir.parameter(TensorType((2,)))
    steps = {
        "running product": lambda: b.cumulate("prod", x, 0),
        "long division": lambda: b.cast(x, "int64") / 3,
        "many axes": lambda: x * floats(*(2,) * 7),
        "unsigned": lambda: b.convert(x, Quant.of("uint16", 0.1)),
    }
    results = []
    for name, step in steps.items():
        with ir.originating_from(ir.Origin(name, "Op")):
            results.append(step())
    with pytest.raises(UnsupportedError, match="DIV does not take int64") as caught:
        to_tflite(module_of([x], results))
    assert {refusal.name for refusal in caught.value.refusals} == set(steps)
    codes = ir.parameter(TensorType((2,), quant=Quant.of("int16", 0.1, 5)))
    with pytest.raises(UnsupportedError, match=r"x \(input\): TFLite has no int16 codes with a zero point of 5"):
        to_tflite(module_of([codes], [b.reshape(codes, (1, 2))]))


U65 = load_soc("ethos-u65")


def test_float_constants_and_mixed_widths_stay_on_the_npu(tmp_path):
    built = Codes(8)
    x, wide = built.x, b.convert(built.x, Quant.of("int16", 0.001))
    results = [
        *(built.layer(op, x, floats(4)) for op in ("add", "mul", "minimum", "prelu")),
        built.layer("sub", floats(8, 4), x),
        built.layer("div", x, ir.constant([0.1, 2, -7, 30])),
        built.layer("add", x, ir.constant([-90.0, 0.3, 0, 80]), activation=ir.RELU6),
        built.layer("mul", x, wide),
        built.layer("dense", wide, built.filters(3, 4), floats(3)),
    ]
    assert left_on_the_cpu(built.check(results, 1, U65), tmp_path) == []
    assert "DIV" not in operator_names(built.check(results, 1, runtimes=RUNTIMES))


@pytest.mark.parametrize("bits", [8, 16])
def test_dead_filters_keep_their_bias_and_their_place_on_the_npu(bits, tmp_path):
    built = Codes(bits)
    weights = ir.constant(rng.integers(-127, 128, (4, 4)), quant=Quant.of("int8", [0.002, 1e-9, 1e-14, 1e-30], 0, 0))
    result = built.layer("dense", built.x, weights, ir.constant([0.1, -0.5, 0.7, 0.3]))
    assert left_on_the_cpu(built.check([result], 1, U65, (*RESOLVERS, *RUNTIMES)), tmp_path) == []


def test_a_layer_whose_every_step_saturates_stays_in_codes():
    built = Codes(8)
    result = stored_as(Quant.of("int8", 1e-9), "dense", built.x, built.filters(3, 4), ir.constant(np.zeros(3, "f")))
    assert "DEQUANTIZE" not in operator_names(built.check([result], 0))


@pytest.mark.parametrize("seed", range(8))
def test_an_average_pool_with_any_padding_is_rounded_once(seed, tmp_path):
    built, random = Codes(8), np.random.default_rng(seed)
    kernel = random.integers(2, 6, 2)
    window = Window(kernel, random.integers(1, 4, 2), pads=random.integers(0, kernel + 1, (2, 2)).T)
    counted = tuple(map(tuple, np.minimum(window.pads, seed % 2).tolist()))
    result = stored_as(built.x.quant, "avg_pool2d", built.x, window=window, counted_pads=counted)
    content = built.check([result], 1, U65)
    assert "MUL" not in operator_names(content) and left_on_the_cpu(content, tmp_path) == []


@pytest.mark.parametrize("bits", [8, 16])
def test_the_boards_runtimes_compute_what_litert_does(bits):
    """TFLite Micro refuses exactly the files that the export says it has no kernel for."""
    built, known = Codes(bits), []
    for result in [*built.layers(), *built.only_8_bit_layers(), built.layer("log", built.layer("exp", built.x))]:
        module = module_of([built.x], [result])
        written = to_tflite(module)
        if any(map(micro_lacks, written.subgraphs[0].operators)):
            with pytest.raises(Refused):
                run_in_reals(written.content, built.feed, "tflite-micro")
            built.check([result], 4, runtimes=RUNTIMES[:1])
        else:
            known.append(result)
    built.check(known, 2 if bits == 8 else 4, runtimes=RUNTIMES)


def test_flags_are_bytes_for_vela_which_fails_on_booleans(tmp_path):
    x = ir.parameter(TensorType((4,), "bool"))
    content = to_tflite(module_of([x], [~x]), U65).content
    assert left_on_the_cpu(content, tmp_path)
    assert run_in_reals(content, {"x": np.int8([0, 1, 1, 0])}, "tflite-micro")[0].tolist() == [1, 0, 0, 1]


@pytest.mark.parametrize("classes", [20, 150])
def test_an_argmax_is_one_operator_with_32_bit_indices(classes, tmp_path):
    x = ir.parameter(TensorType((1, 3, 5, classes), quant=Quant.of("int8", 0.1)))
    module = module_of([x], [b.reshape(b.arg_reduce("max", x, 3, keepdims=True), (1, 1, 3, 5))])
    content, feed = to_tflite(module, U65).content, {"x": rng.integers(-128, 128, x.shape, np.int8)}
    assert ("ARG_MAX" in (left := left_on_the_cpu(content, tmp_path))) == bool(left) == (classes > 127)
    for runtime in ("BUILTIN", *RUNTIMES):
        np.testing.assert_array_equal(run_in_reals(content, feed, runtime), ir.evaluate_module(module, feed))


def test_state_leaves_in_the_layout_and_the_format_in_which_it_enters():
    x, cache = (ir.parameter(TensorType((1, 4, rows, 3))) for rows in (1, 2))
    parts = [b.convert(b.transpose(one, (0, 2, 3, 1)), Quant.of("int8", 0.1)) for one in (cache, x)]
    kept = b.convert(b.slice_axis(b.concat(parts, 1), 1, 1, 3), Quant.of("int8", 0.2, 5))
    results = [b.convert(parts[1], None), b.transpose(b.convert(kept, None), (0, 3, 1, 2))]
    content = to_tflite(module_of([x, cache], results, (np.zeros(cache.shape, "f"),)), U65).content
    _, entering, _, leaving = ports_of(content)
    assert entering[1:] == leaving[1:] == ((1, 2, 3, 4), Quant.of("int8", 0.1))
    assert not {"TRANSPOSE", "DEQUANTIZE"} & set(operator_names(content))
