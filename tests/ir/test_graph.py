"""Making, labelling, verifying and running graphs."""

import numpy as np
import pytest

from offramp import ir
from offramp.errors import GraphError
from offramp.ir import builder as b
from offramp.ir import control
from offramp.ir.cost import macs
from offramp.ir.rewrite import rewrite
from support.graphs import conv, module_of, numbers, ops, tensor

UINT8 = ir.Quant.of("uint8", 0.5, 3)


def run(module, *arrays):
    return [y.tolist() for y in ir.evaluate_module(module, dict(zip(module.input_names, arrays, strict=True)))]


def test_constants_fold_and_cannot_be_changed():
    folded = b.reduce("sum", ir.constant([1.0, 2.0]) * 2)
    assert (folded.array.item(), folded.dtype, folded.data.flags.writeable) == (6, "float32", False)


def test_weights_stay_quantized_while_their_scales_follow_one_axis():
    weights = ir.constant(np.arange(6).reshape(2, 3), quant=ir.Quant.of("int8", [1, 2], axis=0))
    assert b.transpose(weights, (1, 0)).quant.axis == 1
    assert b.slice_axis(weights, 0, 1, 2).quant.scales == (2,)
    assert b.reshape(weights, (3, 2)).array.tolist() == [[0, 1], [2, 6], [8, 10]]


def test_only_operators_that_pick_elements_keep_the_storage():
    x = tensor(1, 2, 2, 1, quant=UINT8)
    kept = [b.reshape(x, (4,)), b.concat([x, x], 0), b.pad(x, [(1, 1)] * 4), b.resize2d(x, [0, 0], [1])]
    floats = [x + x, b.pad(x, [(1, 1)] * 4, 0.1), b.resize2d(x, [0.5], [1]), b.concat([x, -x], 0)]
    assert [value.quant for value in kept + floats] == [UINT8] * 4 + [None] * 4


def test_a_result_counts_as_a_use():
    x = tensor(2)
    y = -x
    z = y * y
    assert ir.Function("f", [x], [z]).sole_user(y) is z.node
    assert ir.Function("f", [x], [z, y]).sole_user(y) is None


def test_a_label_reaches_back_through_rearrangements():
    inner = -tensor(2, 3, 4)
    ir.set_label(b.reshape(b.transpose(inner, (2, 0, 1)), (4, 6)), "y")
    array = np.arange(24).reshape(2, 3, 4)
    assert np.array_equal(inner.label.restore(array), array.transpose(2, 0, 1).reshape(4, 6))


def test_a_rewrite_keeps_origins_and_labels():
    x = tensor(2)
    with ir.originating_from(ir.Origin("flip", "Neg")):
        y = ir.set_label(-x, "y")
    function = rewrite(ir.Function("f", [x], [y]), lambda node, inputs: 0 - inputs[0])
    assert (ops(function), function.nodes[0].name, function.results[0].label.name) == ("sub", "flip", "y")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: x + tensor(4), "do not broadcast"),
        (lambda x: x + tensor(3, dtype="int32"), "one dtype"),
        (lambda x: b.cast(x, "int32") + 0.5, "not a value of int32"),
        (lambda x: b.reshape(x, (4, -1)), "reshape"),
        (lambda x: b.transpose(x, (0, 0)), "not a permutation"),
        (lambda x: b.reduce("sum", x, 2), "axis 2"),
        (lambda x: b.concat([x, tensor(2, 4)], 0), "differ outside axis 0"),
        (lambda x: b.dense(x, numbers(3, 2)), "do not fit"),
        (lambda x: conv(tensor(1, 2, 2, 3)), "does not fit"),
        (lambda x: b.bitcast(x, "int8"), "differ in width"),
        (lambda x: b.gather(numbers(3), [3]), "out of range"),
        (lambda x: control.while_loop(lambda y: y, lambda y: [y], [tensor()]), "condition"),
        (lambda x: control.cond(tensor(dtype="bool"), lambda: [x], lambda: [b.reshape(x, (6,))]), "second branch"),
    ],
)
def test_mistakes_are_raised_as_the_node_is_made(make, message):
    with pytest.raises(GraphError, match=message):
        make(tensor(2, 3))


def test_the_verifier_finds_what_only_a_whole_graph_shows():
    x = tensor(2)
    mistyped = ir.Node("neg", [x], {}, [ir.TensorType((3,))]).output
    growing = ir.Module(ir.Function("main", [x], [b.concat([x, x], 0)]), (), (), (np.zeros(2, np.float32),))
    for module, message in [
        (module_of(x, x + tensor(2)), "another function"),
        (module_of(x, mistyped), "result types"),
        (module_of([x, x], x), "twice"),
        (growing, "changes type"),
    ]:
        with pytest.raises(GraphError, match=message):
            ir.verify(module)


def test_nested_bodies_capture_what_they_read():
    start, factor = tensor(dtype="int64"), tensor(dtype="int64")

    def collatz(n, steps):
        return [*control.cond(b.equal(n % 2, 0), lambda: [n / 2], lambda: [n * factor + 1]), steps + 1]

    module = module_of([start, factor], *control.while_loop(lambda n, _: n > 1, collatz, [start, ir.constant(0)]))
    ir.verify(module)
    assert run(module, np.int64(27), np.int64(3)) == [1, 111]


def test_integer_corner_cases():
    x, y = tensor(4, dtype="int32"), tensor(4, dtype="int32")
    module = module_of([x, y], x / y, x % y, b.elementwise("fmod", x, y), x**y)
    found = run(module, np.int32([-7, 7, 7, -1]), np.int32([2, -2, 0, -3]))
    assert found == [[-3, -3, 0, 0], [1, -1, 0, -1], [-1, 1, 0, -1], [49, 0, 1, -1]]


def test_sums_that_are_stored_in_32_bits_are_exact():
    x = tensor(3001, quant=ir.Quant.of("uint8", 1))
    sums = b.dense(x, ir.constant(np.full((1, 3001), 127), quant=ir.Quant.of("int8", 1)))
    (exact,) = ir.apply_all("dense", sums.node.inputs, {}, ir.Quant.of("int32", 1))
    assert run(module_of(x, exact), np.full(3001, 255, np.uint8)) == [[3001 * 255 * 127]]


def test_macs():
    x = tensor(1, 5, 5, 4)
    spread = b.conv2d_transpose(x, numbers(6, 2, 2, 2), None, ir.Window((2, 2), (2, 2)), 2)
    layers = [conv(x, 6, groups=2), spread, b.dense(x, numbers(7, 4)), b.matmul(x, tensor(4, 2)), -x]
    assert [macs(y.node) for y in layers] == [9 * 6 * 18, 100 * 6 * 2, 25 * 28, 25 * 8, 0]
