import json

import numpy as np
import pytest

from offramp import ir, te
from offramp.errors import GraphError
from offramp.ir import builder as b
from offramp.ir.te.operator import apply_expression
from offramp.ir.text import format_module, parse_module
from support.native import compile_all, trace

X = np.random.default_rng(0).standard_normal((5, 7), np.float32)
ROWS = np.array([4, 0, 9, 2])


def definition(x, rows):
    k = te.reduce_axis(7)
    norms = te.compute(5, lambda i: te.sqrt(te.sum(x[i, k] ** 2, k)))
    unit = te.compute((7, 5), lambda j, i: x[i, 6 - j] / norms[i])
    picked = te.compute(4, lambda i: te.where(rows[i] < 5, te.tanh(x[rows[i], i * 3 // 2]), -np.inf))
    return unit, picked, te.compute((), lambda: te.max((x[0, k] > 0).astype("int32"), k))


EXPECTED = (
    (X / np.linalg.norm(X, axis=1, keepdims=True))[:, ::-1].T,
    np.float32([np.tanh(X[4, 0]), np.tanh(X[0, 1]), -np.inf, np.tanh(X[2, 4])]),
    np.array(X[0].max() > 0, np.int32),
)


def test_numpy_native_code_folding_and_the_text_form_agree():
    function = trace(lambda x, rows: apply_expression(definition, x, rows), X, ROWS)
    parsed = parse_module(format_module(ir.Module(function, ("x", "rows"), ("a", "b", "c")), constants=True))
    folded = [value.array for value in apply_expression(definition, ir.constant(X), ir.constant(ROWS))]
    for results in (ir.evaluate(function, [X, ROWS]), compile_all([parsed])[0](X, ROWS), folded):
        for got, wanted in zip(results, EXPECTED, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-5, strict=True)


def test_it_reads_quantized_operands_as_reals_and_takes_an_epilogue():
    quant, codes = ir.Quant.of("uint8", 0.5, 10), np.uint8([0, 10, 255])
    doubled = lambda x: te.compute(x.shape, lambda i: x[2 - i] * 2)  # noqa: E731
    function = trace(lambda x: b.activate(*apply_expression(doubled, x), ir.RELU), (codes, quant))
    assert compile_all([function])[0](codes)[0].tolist() == [245, 0, 0]


def test_the_evaluator_refuses_an_index_out_of_range():
    with pytest.raises(GraphError, match="out of range"):
        apply_expression(lambda x: te.compute(5, lambda i: x[i, i + 3]), ir.constant(X))


@pytest.mark.parametrize(
    ("define", "said"),
    [
        (lambda x: x[0, 0], "must return what te.compute makes"),
        (lambda x: te.compute(3, lambda i: te.placeholder(3)[i]), "none of its operands"),
        (lambda x: te.compute(te.size(), lambda i: x[0, 0]), "static"),
    ],
)
def test_what_cannot_be_an_operator(define, said):
    with pytest.raises(GraphError, match=said):
        apply_expression(define, ir.parameter(ir.TensorType(X.shape)))


def test_a_damaged_definition_is_refused_or_still_means_something():
    params = [ir.parameter(ir.TensorType(x.shape, x.dtype.name)) for x in (X, ROWS)]
    text, refused = apply_expression(definition, *params)[1].node.attrs["definition"], 0
    for step in range(len(json.loads(text)["steps"])):
        for field in range(4):
            for rubbish in (None, "system", "load", 99, -1, [0], 1.5):
                damaged = json.loads(text)
                damaged["steps"][step][field] = rubbish
                try:
                    ir.apply("compute", ir.constant(X), ir.constant(ROWS), definition=json.dumps(damaged))
                except GraphError:
                    refused += 1
    assert refused > 100
    with pytest.raises(GraphError, match="upgrade"):
        ir.apply("compute", *params, definition=text.replace('"version":1', '"version":2'))


def test_a_clamped_float_is_cast_as_any_other():
    x = ir.parameter(ir.TensorType((8,)))
    clamped = b.minimum(b.maximum(x, -300), 300)
    function = ir.Function("main", [x], [b.cast(clamped, "uint8")])
    values = np.float32([np.nan, np.inf, -np.inf, 1e30, -2.7, 2.7, 255.9, 256])
    assert (
        compile_all([function])[0](values)[0].tolist()
        == ir.evaluate(function, [values])[0].tolist()
        == [0, 44, 212, 44, 254, 2, 255, 0]
    )
