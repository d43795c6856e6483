"""Properties of the passes on seeded random graphs."""

from dataclasses import replace

import numpy as np
import pytest

from offramp import ir
from offramp.ir import builder as b
from offramp.ir.passes import expand_transposed_convolutions, patterns, pipeline, simplify
from support.graphs import assert_same_meaning, conv, module_of, ops, tensor
from support.random_graphs import CONTROL, STEPS, random_feed, random_module

CONVOLUTIONAL = ("conv", "pool", "batch_norm", "activation", "spelled_activation", "join", "concat", "slice", "pad")


@pytest.mark.parametrize("seed", range(60))
def test_each_pass_keeps_the_meaning_and_passes_the_verifier(seed):
    module = random_module(seed)
    for transform in (*pipeline.CANONICALIZE, *pipeline.CANONICALIZE, *pipeline.FINISH):
        after = replace(module, main=transform(module.main))
        if after.main is not module.main:
            assert_same_meaning(module, after)
        module = after
    assert_same_meaning(module, expand_transposed_convolutions(module))


@pytest.mark.parametrize("seed", range(100, 160))
def test_rounded_graphs_keep_their_codes(seed):
    # No folding of constants here, so that no sum changes in its last bit and tips a rounding.
    kinds = ("conv", "pool", "activation", "join", "concat", "slice", "pad", "shuffle", "rearrangement", "resize")
    module = random_module(seed, kinds=kinds, quantized=True)
    once = simplify(module)
    assert_same_meaning(module, once)
    assert_same_meaning(module, simplify(once))


@pytest.mark.parametrize("seed", range(160, 200))
def test_graphs_with_control_flow(seed):
    module = random_module(seed, kinds=(*STEPS, *CONTROL * 3, *["arithmetic", "batch_norm"] * 3))
    assert_same_meaning(module, simplify(module))


@pytest.mark.parametrize("seed", range(200, 240))
def test_the_passes_settle(seed):
    function = random_module(seed, quantized=seed % 2).main
    for _ in range(pipeline.MAX_ROUNDS - 2):
        for transform in pipeline.CANONICALIZE:
            function = transform(function)
    assert [step.__name__ for step in pipeline.CANONICALIZE if step(function) is not function] == []


@pytest.mark.parametrize("seed", range(300, 340))
def test_labels_still_name_the_source_tensors(seed):
    def labelled(module):
        seen = []
        ir.evaluate_module(module, random_feed(module), lambda v, a: v.label and seen.append((v.label, a)))
        return [(label.name, label.restore(array)) for label, array in seen]

    module = random_module(seed)
    wanted = dict(labelled(module))
    found = [(name, array) for name, array in labelled(simplify(module)) if name != "x"]
    assert found
    for name, array in found:
        np.testing.assert_allclose(array, wanted[name], atol=1e-3 * (1 + np.abs(wanted[name]).max()))


@pytest.mark.parametrize("seed", range(400, 440))
def test_no_transpose_is_left_between_layers(seed):
    function = simplify(random_module(seed, kinds=CONVOLUTIONAL)).main
    after_layer, between = set(), set()
    for node in function.nodes:
        producers = {value.node for value in node.inputs}
        is_layer = node.op in ("conv2d", "max_pool2d", "avg_pool2d")
        assert not (is_layer and producers & between)
        if is_layer or producers & after_layer:
            after_layer.add(node)
        if producers & between or (node.op == "transpose" and producers & after_layer):
            between.add(node)


def test_a_merged_node_is_named_after_its_layer_and_labelled_after_its_last_step():
    x = tensor(1, 5, 5, 3)
    steps = {"scale": lambda y: y * 2, "conv": conv, "bn": lambda y: y + 1, "relu": lambda y: b.activate(y, ir.RELU)}
    y = x
    for name, step in steps.items():
        with ir.originating_from(ir.Origin(name, name.title())):
            y = ir.set_label(step(y), f"{name}_out")
    (node,) = simplify(module_of(x, y)).main.nodes
    assert (node.name, node.output.label.name) == ("conv", "relu_out")
    assert {origin.name for origin in node.origins} == set(steps)


def test_a_very_deep_graph_needs_no_recursion_and_no_unbounded_origins():
    x = y = tensor(1, 2, 3, 4)
    for index in range(1500):
        with ir.originating_from(ir.Origin(f"n{index}", "Relu")):
            y = b.activate(b.transpose(y, (0, 2, 3, 1)), ir.RELU)
    function = simplify(module_of(x, y)).main
    assert ops(function) == "activation:clip"
    assert len(function.nodes[0].origins) == patterns.MAX_ORIGINS
