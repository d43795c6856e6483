import operator

import numpy as np
import onnx.parser
import pytest

import offramp
from offramp import ir, te
from offramp.ir import builder as b
from offramp.ir.text import format_module, parse_module
from support.graphs import module_of, tensor

RNG = np.random.default_rng(0)
UNARY = ("exp", "log", "sqrt", "sin", "cos", "tanh", "floor", "ceil", "round", "abs", "sign")
X, Y = RNG.uniform(0.5, 2, (2, 3, 4)).astype(np.float32)


@pytest.fixture
def g():
    return offramp.Builder()


def run(module, **feed):
    return ir.evaluate_module(module, feed)


def assert_equal(found, wanted, atol=1e-6):
    assert (found.shape, found.dtype) == (np.shape(wanted), np.asarray(wanted).dtype)
    np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=atol)


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lt", "le", "gt", "ge", "eq", "ne"]
)
def test_operators_take_tensors_arrays_and_numbers_on_either_side(g, name):
    op, x = getattr(operator, name), g.parameter("x", X.shape)
    found = run(g.build([op(x, x[0]), op(Y, x), op(x, 1), op(1.5, x)]), x=X)
    for got, wanted in zip(found, [op(X, X[0]), op(Y, X), op(X, 1), op(1.5, X)], strict=True):
        assert_equal(got, wanted)


@pytest.mark.parametrize(
    "formula",
    [
        *(operator.methodcaller(name, X) for name in UNARY),
        *(operator.methodcaller(name, X, Y) for name in ("minimum", "maximum", "atan2")),
        *(operator.methodcaller(name, X, axis=1) for name in ("sum", "prod", "mean", "min", "max", "argmin", "argmax")),
        lambda m: m.sum(X, keepdims=True),
        lambda m: m.all(X > 0.7, axis=0),
        lambda m: m.sum(X > 1),
        lambda m: m.sum(np.uint8([200, 200])),
        lambda m: m.argmax(X),
        lambda m: m.argmin(X, keepdims=True),
        lambda m: m.take(X, [7]),
        lambda m: m.any(X > 1.9),
        lambda m: m.clip(X, 1, Y + 1),
        lambda m: m.where(X > Y, 0, X),
        lambda m: m.reshape(X, (2, -1)),
        lambda m: m.transpose(X),
        lambda m: m.broadcast_to(X, (2, 3, 4)),
        lambda m: m.concatenate([X, Y], 1),
        lambda m: m.stack([X, Y], -1),
        lambda m: m.pad(X, [(1, 0), (0, 2)]),
        lambda m: m.take(X, [[3, -1]], 1),
        lambda m: m.dot(X, Y.T),
        lambda m: m.dot(X[0], Y[0]),
    ],
)
def test_eager_operations_are_numpys(g, formula):
    assert_equal(formula(g).numpy(), formula(np))


@pytest.mark.parametrize("index", [1, -1, np.s_[1:, ::-2], np.s_[..., 2], np.s_[None, 0, ..., None], np.s_[:0]])
def test_indexing(g, index):
    assert_equal(g.constant(X)[index].numpy(), X[index])


def test_logic_and_computed_positions(g):
    x = g.parameter("x", X.shape)
    _, best = g.top_k(x[0], 2)
    flags, column = run(g.build((~(x < 1) & (x < 1.5) | ((x > 1.9) ^ False), x[:, best[1]])), x=X)
    assert_equal(flags, (X >= 1) & (X < 1.5) | (X > 1.9))
    assert_equal(column, X[:, np.argsort(X[0])[-2]])


def test_integers_divide_toward_minus_infinity(g):
    above, below = np.int8([[-128], [-7], [0], [6], [127]]), np.int8([-3, 2, 3])
    assert_equal((g.constant(above) // below).numpy(), above // below)


def test_a_constant_is_a_copy(g):
    array = np.ones(2, np.float32)
    constant = g.constant(array)
    array[:] = 7
    assert constant.numpy().tolist() == [1, 1]


@pytest.mark.parametrize(
    ("keywords", "wanted"),
    [
        ({}, [[45, 54]]),
        ({"padding": "same", "strides": 2}, [[18, 18], [42, 34]]),
        ({"padding": ((0, 0), (1, 0)), "strides": (1, 2)}, [[27, 54]]),
    ],
)
def test_conv(g, keywords, wanted):
    image = np.arange(12, dtype=np.float32).reshape(1, 3, 4, 1)
    found = g.conv(image, np.ones((1, 3, 3, 1), np.float32), [0.5], **keywords).numpy()
    assert (found[0, ..., 0] - 0.5).tolist() == wanted


@pytest.mark.parametrize(
    "matrix",
    [
        *(RNG.standard_normal(shape) for shape in [(1, 1), (5, 5), (6, 3), (3, 6), (2, 3, 4, 4)]),
        1e30 * RNG.standard_normal((3, 3)),
        np.zeros((3, 3)),
        np.triu(RNG.standard_normal((4, 4))),
    ],
)
def test_qr(g, matrix):
    matrix = matrix.astype(np.float32)
    for found, wanted in zip(g.qr(matrix), np.linalg.qr(matrix), strict=True):
        assert_equal(found.numpy(), wanted, atol=1e-5 * np.abs(wanted).max())


def test_nested_control_flow_over_nested_tuples(g):
    def step(state):
        n, (steps, peak) = state
        n = g.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1)
        return n, (steps + 1, g.maximum(peak, n))

    _, record = g.while_loop(lambda state: state[0] != 1, step, (g.parameter("n", (), int), (0, 0)))
    assert run(g.build(record), n=np.int64(27)) == [111, 9232]


def test_a_tensor_expression_survives_the_text_form(g):
    flipped = g.compute(lambda x: te.compute((4, 3), lambda i, j: x[j, i] * 2), g.parameter("x", X.shape))
    assert_equal(run(parse_module(format_module(g.build(flipped))), x=X)[0], 2 * X.T)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda g, x: x + np.ones(3), r"\(3, 4\) and \(3,\) do not broadcast"),
        (lambda g, x: x + g.cast(x, "int32"), "one dtype"),
        (lambda g, x: g.cast(x, "uint8") + 300, "not a value of uint8"),
        (lambda g, x: x + "one", "neither a tensor nor an array"),
        (lambda g, x: g.sqrt([x, x]), "neither a tensor nor an array"),
        (lambda g, x: g.cast(x, "uint8") / 255, "cast first, or use //"),
        (lambda g, x: g.take(x, [4], 1), "out of range"),
        (lambda g, x: g.softmax(x, 0.5), "whole number"),
        (lambda g, x: x @ x, "cannot multiply"),
        (lambda g, x: x[3], "out of range"),
        (lambda g, x: x[0, 0, 0], "does not index"),
        (lambda g, x: x[x > 0], "cannot index"),
        (lambda g, x: 1 if x[0, 0] > 0 else 2, "no truth value"),
        (lambda g, x: x.numpy(), "depends on 'x'"),
        (lambda g, x: g.parameter("x", ()), "a name of its own"),
        (lambda g, x: g.parameter("y", (None, 3)), "shapes are static"),
        (lambda g, x: g.parameter("y", (), "text"), "not a supported dtype"),
        (lambda g, x: g.conv(x, x), r"maps \[N, H, W, C\]"),
        (lambda g, x: g.conv(x[None, None], x[None, None], padding="full"), "padding must be"),
        (lambda g, x: g.qr(x[0]), "matrices of floats"),
        (lambda g, x: g.cond(x > 0, lambda: x, lambda: x), "one bool"),
        (lambda g, x: g.cond(x[0, 0] > 0, lambda: x, lambda: (x, x)), r"returns \(tensor, tensor\)"),
        (lambda g, x: g.while_loop(lambda y: g.any(y > 0), lambda y: y[0], x), r"returns \(float32\[4\]\)"),
        (lambda g, x: offramp.Builder().build(x), "another builder"),
        (lambda g, x: g.build([]), "at least one output"),
    ],
)
def test_mistakes_are_raised_by_the_line_that_makes_them(g, mistake, message):
    with pytest.raises(offramp.OfframpError, match=message):
        mistake(g, g.parameter("x", X.shape))


def test_nodes_are_named_after_their_line(g):
    def line(x):
        return g.relu(x)

    (node,) = g.build(line(g.parameter("x", ()))).main.nodes
    assert node.origins == (ir.Origin(f"test_builder.py:{line.__code__.co_firstlineno + 1}", "relu"),)


def test_an_imported_model_compiles_into_one_bundle_with_the_steps_around_it(g, tmp_path):
    text = '<ir_version: 10, opset_import: ["": 17]> m (float[N, 4] x) => (float[N, 4] y) { y = Softmax(x) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    scaled = g.cast(g.parameter("pixels", (3, 4), "uint8"), "float32") / 255
    (scores,) = g.call(tmp_path / "model.onnx", {"x": scaled})
    offramp.compile(g.build({"scores": scores, "best": g.argmax(scores, axis=1)}), tmp_path / "out", offload=False)
    pixels = RNG.permutation(200)[:12].astype(np.uint8).reshape(3, 4)
    found, best = offramp.load(tmp_path / "out").run({"pixels": pixels})
    powers = np.exp(pixels / np.float32(255))
    assert_equal(found, powers / powers.sum(1, keepdims=True))
    assert_equal(best, pixels.argmax(1))


def test_a_quantized_model_takes_codes_or_floats_and_returns_floats(g):
    quant = ir.Quant.of("uint8", 0.5, 10)
    x = tensor(2, quant=quant)
    model = module_of(x, b.convert(-x, quant))
    for given in (np.uint8([12, 4]), [1.1, -3.0]):
        assert g.call(model, {"x0": given})[0].numpy().tolist() == [-1, 3]
    for inputs, message in [({}, "also needs 'x0'"), ({"x0": [1, 2]}, "not int64"), ({"y": X}, "not an input")]:
        with pytest.raises(offramp.OfframpError, match=message):
            g.call(model, inputs)
