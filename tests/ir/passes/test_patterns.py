import math

import pytest

from offramp import ir
from offramp.ir import builder as b
from offramp.ir.compose.arithmetic import softplus
from support.graphs import conv, numbers, ops, simplified, tensor


def relu6(x):
    return b.activate(x, ir.RELU6)


def tanh(x):
    return b.activate(x, "tanh")


def apply(op):
    return lambda x: b.elementwise(op, x)


erf, exp, log, sqrt = map(apply, ("erf", "exp", "log", "sqrt"))


@pytest.mark.parametrize(
    ("kind", "spelling"),
    [
        ("silu", lambda x: b.activate(x, "sigmoid") * x),
        ("hard_swish", lambda x: x * relu6(x + 3) / 6),
        ("hard_swish", lambda x: x * (relu6(3 + x) * 0.16666667)),
        ("hard_swish", lambda x: x / 6 * b.minimum(b.maximum(x + 3, 0), 6)),
        ("hard_swish", lambda x: x * b.activate(x, "hard_sigmoid", 1 / 6, 0.5)),
        ("hard_swish", lambda x: x * b.activate(x / 6 + 0.5, "clip", 0, 1)),
        ("hard_sigmoid", lambda x: relu6(x + 3) / 6),
        ("hard_sigmoid", lambda x: b.maximum(b.minimum(x * 0.2 + 0.5, 1), 0)),
        ("gelu", lambda x: x * (erf(x / 1.4142135) + 1) * 0.5),
        ("gelu", lambda x: 0.5 * x * (1 + erf(x * 0.70710678))),
        ("gelu", lambda x: x * (0.5 + 0.5 * erf(x / math.sqrt(2)))),
        ("gelu_tanh", lambda x: 0.5 * x * (1 + tanh(0.7978845608 * (x + 0.044715 * x**3)))),
        ("gelu_tanh", lambda x: 0.5 * x * (1 + tanh(x * 0.7978845608 * (1 + 0.044715 * x * x)))),
        ("mish", lambda x: x * tanh(softplus(x))),
        ("mish", lambda x: tanh(log(1 + exp(x))) * x),
        ("clip", lambda x: b.minimum(b.maximum(-1, x), 2)),
        ("clip", lambda x: b.minimum(b.maximum(x, 2), 1)),
        ("leaky_relu", lambda x: b.elementwise("prelu", x, [0.1] * 50)),
        ("leaky_relu", lambda x: b.maximum(0.2 * x, x)),
    ],
)
def test_spellings_become_one_activation(kind, spelling):
    x = tensor(4, 50)
    assert ops(simplified(x, spelling(x))) == f"activation:{kind}"


@pytest.mark.parametrize("hard_swish", [lambda y: y * relu6(y + 3) / 6, lambda y: y * (relu6(y + 3) / 6)])
def test_a_pattern_is_found_on_top_of_other_arithmetic(hard_swish):
    x = tensor(1, 5, 5, 3)
    y = conv(x) * 1.5 + 0.25
    assert ops(simplified(x, conv(hard_swish(y) * 0.5, kernel=1))) == "conv2d:hard_swish conv2d"


@pytest.mark.parametrize(
    "spelling",
    [
        lambda x: x * relu6(x + 3) / 6.01,
        lambda x: x * relu6(x + 2.99) / 6,
        lambda x: x * b.activate(x, "hard_sigmoid", 0.2, 0.5),
        lambda x: x * b.activate(1.702 * x, "sigmoid"),
        lambda x: x * b.convert(b.activate(x, "sigmoid"), ir.Quant.of("uint8", 1 / 256)),
        lambda x: x * (erf(x) + 1) * 0.5,
        lambda x: x * tanh(log(2 + exp(x))),
        lambda x: b.maximum(x, 2 * x),
        lambda x: b.elementwise("prelu", x, numbers(50)),
    ],
)
def test_near_misses_are_left_alone(spelling):
    x = tensor(4, 50)
    assert not any(kind in ops(simplified(x, spelling(x))) for kind in ("swish", "silu", "gelu", "mish", "leaky"))


def test_a_step_that_is_a_result_is_kept():
    x = tensor(4, 50)
    gate = b.activate(x, "sigmoid")
    assert ops(simplified(x, x * gate, gate)) == "activation:sigmoid activation:silu"


def mean(x, axis=-1):
    return b.reduce("mean", x, axis, keepdims=True)


@pytest.mark.parametrize(
    ("found", "spelling"),
    [
        (True, lambda x: (x - mean(x)) / sqrt(mean((x - mean(x)) ** 2) + 1e-5)),
        (True, lambda x: 1 / sqrt(1e-5 + mean((x - mean(x)) * (x - mean(x)))) * (x - mean(x))),
        (False, lambda x: (x - mean(x)) / sqrt(mean((x - mean(x)) ** 2, 0) + 1e-5)),
        (False, lambda x: (x - mean(x)) / sqrt(mean(x**2) + 1e-5)),
    ],
)
def test_layer_norm(found, spelling):
    x = tensor(3, 4, 5)
    assert (ops(simplified(x, spelling(x))) == "normalize") == found


@pytest.mark.parametrize("scaled", [False, True])
def test_layer_norm_as_keras_writes_it(scaled):
    x = tensor(3, 4, 5)
    gain = 1 / sqrt(mean((x - mean(x)) ** 2) + 1e-3) * (numbers(5) if scaled else 1)
    y = x * gain + (numbers(1, 5) - mean(x) * gain)
    assert ops(simplified(x, y)) == ("normalize mul add" if scaled else "normalize add")


def test_a_mean_over_a_flattened_map_is_a_pool():
    x = tensor(2, 4, 5, 3)
    flat = b.reshape(b.transpose(conv(x), (0, 3, 1, 2)), (2, 4, -1))
    assert ops(simplified(x, b.reduce("mean", flat, 2))) == "conv2d avg_pool2d reshape"


@pytest.mark.parametrize("shifted", [False, True])
def test_softmax(shifted):
    x = tensor(3, 4, 5)
    powers = exp(x - b.reduce("max", x, 1, keepdims=True) if shifted else x)
    assert ops(simplified(x, powers / b.reduce("sum", powers, 1, keepdims=True))) == "softmax"


@pytest.mark.parametrize(
    ("kind", "axes", "op"),
    [("mean", (1, 2), "avg_pool2d"), ("max", (1, 2), "max_pool2d"), ("sum", (1, 2), "reduce"), ("mean", 1, "reduce")],
)
def test_global_pools(kind, axes, op):
    x = tensor(2, 4, 5, 3)
    assert ops(simplified(x, b.reduce(kind, x, axes, keepdims=True))) == op
