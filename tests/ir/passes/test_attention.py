"""Attention as exporters spell it, and what TFLite converters unroll."""

import numpy as np
import pytest

from offramp import ir
from offramp.ir import builder as b
from offramp.ir.attention import find_attention, mask_nodes
from offramp.ir.compose.arithmetic import is_nan
from offramp.ir.passes import simplify
from support.graphs import assert_same_meaning, feed_for, module_of, numbers, ops, simplified, tensor

LOWEST = float(np.finfo(np.float32).min)


def scores_of(x):
    return b.matmul(x, b.transpose(x, (0, 2, 1)))


def nan_guard(scores):
    weights = b.softmax(scores)
    return b.where(is_nan(weights), 0.0, weights)


def empty_row_guard(scores):
    any_open = b.reduce("max", ~b.equal(scores, -np.inf), -1, keepdims=True)
    return b.where(~any_open, 0.0, b.softmax(scores))


def causal(huge):
    return np.triu(np.full((6, 6), huge, np.float32), 1)


MASKS = {
    "padding": lambda scores, keep, huge: scores + (1 - keep) * max(huge, LOWEST),
    "subtracted": lambda scores, keep, huge: scores - (1 - keep) * -max(huge, LOWEST),
    "causal": lambda scores, keep, huge: causal(huge) + scores,
    "filled": lambda scores, keep, huge: b.where(keep > 0, scores, huge),
    "filled where blocked": lambda scores, keep, huge: b.where(keep < 1, huge, scores),
    "filled, then scaled": lambda scores, keep, huge: b.where(keep > 0, scores + causal(huge), huge) / 1000,
    "both": lambda scores, keep, huge: scores + causal(huge) + b.where(keep > 0, 0.0, huge),
    "before a bias": lambda scores, keep, huge: scores + b.where(keep > 0, 0.0, huge) + numbers(6, 6),
    "before the scale": lambda scores, keep, huge: (scores + b.where(keep > 0, 0.0, huge)) / 4,
    "in windows": lambda scores, keep, huge: b.reshape(b.reshape(scores, (2, 1, 6, 6)) + causal(huge), (2, 6, 6)),
}


@pytest.mark.parametrize("huge", [-100.0, -1e4, LOWEST, -np.inf])
@pytest.mark.parametrize("spelling", MASKS)
def test_a_mask_is_kept_apart_from_the_scores(spelling, huge):
    x, keep = tensor(2, 6, 8), tensor(2, 1, 6)
    before = module_of([x, keep], b.matmul(nan_guard(MASKS[spelling](scores_of(x) * 0.05, keep, huge)), x))
    after = simplify(before)
    flags = np.float32([[[1, 1, 0, 1, 0, 0]], [[0] * 6]])  # every row of the second item is masked as a whole
    feed = feed_for(before) | {"x1": flags}
    assert_same_meaning(before, after, feed, tolerance=2e-3)

    builders, largest = mask_nodes(after.main), []
    ir.evaluate_module(after, feed, lambda v, a: v.node in builders or largest.append(np.abs(a.astype(float)).max()))
    assert max(largest) < 90
    assert "masked_softmax matmul" in ops(after.main)


@pytest.mark.parametrize("guard", [nan_guard, empty_row_guard])
def test_a_mask_that_is_fed_in_may_empty_a_row(guard):
    x, mask = tensor(1, 6, 8), tensor(1, 6, 6)
    before = module_of([x, mask], b.matmul(guard(scores_of(x) + mask), x))
    after = simplify(before)
    assert_same_meaning(before, after, feed_for(before) | {"x1": causal(-np.inf).T[None, ::-1] + causal(-np.inf)})
    assert_same_meaning(before, after, feed_for(before) | {"x1": np.full((1, 6, 6), -np.inf, np.float32)})
    assert find_attention(after.main, after.main.nodes[-1]).mask is mask


@pytest.mark.parametrize("guard", [nan_guard, empty_row_guard])
def test_unmasked_attention_is_three_nodes(guard):
    x = tensor(1, 6, 8)
    function = simplified(x, b.matmul(guard(scores_of(x) / 4), x))
    assert ops(function) == "transpose div matmul softmax matmul"
    assert find_attention(function, function.nodes[-1]).value is x


def test_a_guard_on_scores_of_unknown_origin_stays():
    x = tensor(2, 6)
    assert "where" in ops(simplified(x, nan_guard(x)))


def test_a_position_bias_and_a_second_branch_are_no_masks():
    x = tensor(1, 6, 8)
    for addend in (numbers(6, 6), b.dense(x * 1000, numbers(6, 8) / 1000)):
        assert "masked" not in ops(simplified(x, b.softmax(scores_of(x) + addend)))


def test_probabilities_are_not_transposed():
    x, values = tensor(1, 6, 8), tensor(1, 4, 6)
    function = simplified([x, values], b.matmul(values, b.transpose(b.softmax(scores_of(x)), (0, 2, 1))))
    assert find_attention(function, function.nodes[-2])


def quant(scale, zero_point=0):
    return ir.Quant.of("int8", scale, zero_point)


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)])
def test_heads_that_are_dense_layers_become_one_matmul_only_in_their_own_order(order):
    q, k = tensor(5, 3, 4, quant=quant(0.1, 3)), tensor(3, 4, 7, quant=quant(0.05, -2))

    def head(index):
        rows = b.reshape(b.slice_axis(q, 1, index, index + 1), (5, 4))
        weights = b.transpose(b.reshape(b.slice_axis(k, 0, index, index + 1), (4, 7)), (1, 0))
        return b.reshape(b.convert(b.dense(rows, weights), quant(0.9, -100)), (1, 5, 7))

    spelling = ops(simplified([q, k], b.concat([head(index) for index in order], 0)))
    assert (spelling.count("matmul"), spelling.count("dense")) == (1 if order == (0, 1, 2) else 3, 0)


@pytest.mark.parametrize(("scales", "convolutions"), [((0.4, 0.4, 0.4), 1), ((0.4, 0.4, 0.3), 3)])
def test_groups_that_round_alike_become_one_convolution(scales, convolutions):
    x, rng = tensor(1, 5, 5, 6, quant=quant(0.1, 3)), np.random.default_rng(0)

    def group(index, scale):
        weights = ir.constant(rng.integers(-127, 128, (2, 3, 3, 2)), quant=quant(0.001 * (index + 1)))
        part = b.slice_axis(x, 3, 2 * index, 2 * index + 2)
        return b.convert(b.conv2d(part, weights, numbers(2) * index, ir.Window((3, 3))), quant(scale))

    function = simplified(x, b.concat([group(*item) for item in enumerate(scales)], 3))
    assert ops(function).count("conv2d") == convolutions
