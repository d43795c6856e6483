"""The layers against the IR evaluator. Kernels are planned from the same lowering, so only this shows its mistakes."""

import numpy as np
import pytest

from offramp import ir
from offramp.ir import Quant
from offramp.ir import builder as b
from offramp.ir.traits import WEIGHTED
from offramp.targets.layers.arithmetic import COARSE_SILU_ERROR, all_codes
from offramp.targets.layers.lowering import layer_operands, lower, simulate
from offramp.targets.layers.tables import find_table
from support.graphs import tensor
from support.random_layers import KINDS, random_layer


def assert_agrees(node, found, wanted, name):
    # A bias is a whole number of the sum's units, and an activation's slope can add half as much again.
    x, weights = node.inputs[:2] if node.op in WEIGHTED else (None, None)
    slack, quant = x.quant.scale * max(weights.quant.scales) if x and x.quant else 0, node.output.quant
    slack += COARSE_SILU_ERROR * (x is not None and lower(node).output.has_coarse_silu)
    if not quant:
        return np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4 + slack, err_msg=name)
    errors = found.astype(float) - wanted
    assert np.abs(errors).max() <= 1 + slack / quant.scale, name
    if errors.size > 500 and quant.bits == 8:  # a wrong rounding or zero point is within one code, but biased
        assert abs(errors.mean()) < 0.05 + slack / quant.scale, name


@pytest.mark.parametrize("kind", sorted(set(KINDS)))
def test_layers_compute_what_their_nodes_mean(kind):
    for draw in range(12):
        function, arguments = random_layer(draw * len(KINDS) + KINDS.index(kind))
        known = dict(zip(function.params, arguments, strict=True))
        ir.evaluate(function, arguments, known.__setitem__)
        lowered = {node: layer for node in function.nodes if (layer := lower(node))}
        assert lowered, function.name
        for node, layer in lowered.items():
            found = layer.run(*(known.get(value, value.data) for value in layer_operands(node)))
            assert_agrees(node, found, known[node.output], function.name)


@pytest.mark.parametrize("count", [3, 70_000, 1 << 20])
def test_a_softmax_of_codes_keeps_a_long_faint_tail(count):
    x = tensor(1, count, quant=Quant.of("uint8", 0.05))
    codes = np.random.default_rng(0).integers(0, 30, x.shape).astype(np.uint8)
    codes[0, 1] = 255
    function = ir.Function("main", [x], [b.softmax(x)])
    np.testing.assert_allclose(simulate(function, [codes])[0], ir.evaluate(function, [codes])[0], rtol=2e-3)


def rounded(op, *operands, scale, **attrs):
    return ir.apply_all(op, operands, attrs, Quant.of("int8", scale, -100))[0]


def test_a_sigmoid_and_its_product_are_one_table_of_the_same_codes():
    x = tensor(256, quant=Quant.of("int8", 0.07, 5))
    gate = rounded("activation", x, scale=1 / 256, activation=ir.Activation("sigmoid"))
    y = rounded("mul", x, gate, scale=0.04)
    function = ir.Function("main", [x], [y])
    chain = find_table(function, y.node)
    assert (chain.source, chain.nodes, chain.private) == (x, function.nodes, True)
    assert np.array_equal(chain.layer.entries, simulate(function, [all_codes(x.quant)])[0])
    assert chain.layer.by_byte[255] == chain.layer.run(np.int8([-1]))[0]
    assert find_table(ir.Function("main", [x], [y, gate]), y.node) is None


def test_a_table_reads_one_tensor_only():
    x, other = (tensor(4, quant=Quant.of("int8", 0.07, 5)) for _ in range(2))
    for operand in (other, ir.constant([1.0, 2, 3, 4])):
        total = rounded("add", x, operand, scale=0.1)
        y = rounded("exp", total, scale=0.1)
        assert find_table(ir.Function("main", [x, other], [y]), y.node).source is total
