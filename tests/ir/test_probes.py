import numpy as np

from offramp import ir
from offramp.ir import builder as b
from offramp.ir.probes import find_probes, output_parts, reordered, selections


def detector():
    x = ir.parameter(ir.TensorType((6, 4)))
    return x, x * 640, b.activate(b.slice_axis(x, 1, 0, 2), "sigmoid")


def test_boxes_and_scores_are_judged_apart():
    x, boxes, scores = detector()
    function = ir.Function("main", [x], [b.transpose(b.concat([boxes, scores], 1), (1, 0))])
    assert find_probes(function) == [boxes, scores]
    np.testing.assert_array_equal(output_parts(function, 0), np.repeat([[0]] * 4 + [[1]] * 2, 6, 1))


def test_a_sorted_output_is_judged_by_what_enters_the_sort():
    x, boxes, scores = detector()
    best = b.reduce("max", scores, 1, keepdims=True)
    order = ir.apply("argsort", b.reshape(best, (6,)), axis=0, descending=True)
    rows = b.gather(b.concat([boxes, scores], 1), order)
    function = ir.Function("main", [x], [rows])
    assert selections(function) == {order}
    assert reordered(function) == {order, rows}
    assert find_probes(function) == [boxes, scores, best]


def test_indices_that_come_from_integers_reorder_nothing():
    tokens, table = ir.parameter(ir.TensorType((5,), "int64")), ir.parameter(ir.TensorType((9, 3)))
    rows = b.gather(table, ir.apply("cumulate", tokens, kind="sum", axis=0))
    function = ir.Function("main", [tokens, table], [rows])
    assert not reordered(function)
    assert find_probes(function) == [rows]
    assert not output_parts(function, 0).any()


def test_probabilities_are_judged_by_their_logits():
    x, logits, _ = detector()
    assert find_probes(ir.Function("main", [x], [b.softmax(logits)])) == [logits]
