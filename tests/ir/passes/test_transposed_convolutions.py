import numpy as np
import pytest

from offramp import ir
from offramp.ir import builder as b
from offramp.ir import control
from offramp.ir.passes import expand_transposed_convolutions
from support.graphs import assert_same_meaning, module_of, numbers, ops, tensor


@pytest.mark.parametrize("seed", range(120))
def test_any_window_and_any_weights(seed):
    rng = np.random.default_rng(seed)
    kernel, strides, dilations = rng.integers(1, [[5], [4], [4]], (3, 2))
    window = ir.Window(kernel, strides, dilations, rng.integers(-2, 3, (2, 2)))
    groups, depth, members = rng.integers(1, 4, 3)
    x, shape = tensor(2, 5, 6, groups * depth), (groups * members, *kernel, depth)
    quants = [
        ir.Quant.of("uint8", 0.01, 40),
        ir.Quant.of("int8", rng.uniform(0.01, 0.02, shape[0]), rng.integers(-9, 9, shape[0]), axis=0),
        ir.Quant.of("int8", rng.uniform(0.01, 0.02, depth), axis=3),
    ]
    weights = [tensor(*shape), numbers(*shape), *(ir.constant(rng.integers(0, 99, shape), quant=q) for q in quants)]
    y = b.conv2d_transpose(x, weights[seed % 5], numbers(shape[0]), window, groups)
    module = module_of([x, weights[0]], y)
    expanded = expand_transposed_convolutions(module)
    assert_same_meaning(module, expanded)
    (layer,) = (node for node in expanded.main.nodes if node.op.startswith("conv2d"))
    assert (layer.op, layer.attrs["groups"]) == ("conv2d", groups)
    assert layer.inputs[1].quant or seed % 5 not in (2, 3)


def test_the_activation_and_the_storage_are_kept_inside_a_subgraph():
    quant, inner = ir.Quant.of("uint8", 0.05), tensor(1, 3, 3, 2)
    attrs = {"window": ir.Window((2, 2), (2, 2)), "groups": 1, "activation": ir.RELU6}
    results = ir.apply_all("conv2d_transpose", [inner, numbers(3, 2, 2, 2), numbers(3)], attrs, quant)
    x = tensor(1, 3, 3, 2)
    module = module_of(x, *control.call(ir.Function("tidl_0", [inner], results), [x], "accelerator"))
    expanded = expand_transposed_convolutions(module)
    assert_same_meaning(module, expanded)
    (body,) = expanded.main.nodes[0].bodies
    assert ops(body) == "conv2d:clip reshape transpose reshape"
    assert all(node.output.quant == quant for node in body.nodes)
