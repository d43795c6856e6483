"""Each rewrite gives legal layers that compute what the original did, in float and pre-quantized alike."""

from pathlib import Path

import numpy as np
import pytest

from offramp import ir
from offramp.analysis.report import build_report
from offramp.frontends import import_model
from offramp.ir import builder as b
from offramp.ir.compose.indexing import top_k
from offramp.ir.cost import macs
from offramp.ir.passes import simplify
from offramp.ir.rewrite import clone
from offramp.targets.soc import load_soc
from support.graphs import assert_same_meaning, module_of, ops, tensor
from support.onnx_models import Net, run_onnxruntime, sqnr_db
from support.partitions import AM68A, partitioned, rules, soc_with

IN, OUT = ir.Quant.of("uint8", 0.05, 131), ir.Quant.of("int8", 0.04, -7)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def random_window(rng, x, largest, dilation=1):
    kernel = [int(rng.integers(1, min(largest, (extent - 1) // dilation + 1) + 1)) for extent in x.shape[1:3]]
    kernel = pick(rng, kernel, [min(kernel)] * 2)
    strides = pick(rng, [pick(rng, 1, 2, 3, 4)] * 2, rng.integers(1, 7, 2), kernel)
    pads = pick(rng, [(0, 0)] * 2, [rng.integers(0, extent, 2) for extent in kernel])
    return ir.Window(kernel, strides, (dilation,) * 2, pads)


def filters(rng, x, window):
    groups = pick(rng, 1, x.shape[3], x.shape[3], 2 - x.shape[3] % 2)
    count = groups * pick(rng, 1, 1, 3)
    shape = (count, *window.kernel, x.shape[3] // groups)
    scales = rng.uniform(0.5, 1, count) / 100 / np.sqrt(np.prod(shape[1:]))
    weights = ir.constant(
        rng.integers(0, 256, shape), quant=ir.Quant.of("uint8", scales, rng.integers(100, 150, count), 0)
    )
    bias = ir.constant(rng.standard_normal(count), "float32")
    return weights if x.quant else b.convert(weights, None), bias, window, groups


def convolution(rng, x):
    y = b.conv2d(x, *filters(rng, x, random_window(rng, x, 12, pick(rng, 1, 1, 2))))
    return clone(y.node, y.node.inputs, activation=pick(rng, None, ir.RELU))[0]


def transposed(rng, x):
    window = ir.Window(rng.integers(1, 6, 2), rng.integers(1, 4, 2), (pick(rng, 1, 2),) * 2)
    return b.conv2d_transpose(x, *filters(rng, x, window))


def max_pool(rng, x):
    return b.max_pool2d(x, pick(rng, *[random_window(rng, x, 13)] * 4, ir.Window(x.shape[1:3])))


def average_pool(rng, x):
    window = random_window(rng, x, 9)
    return b.avg_pool2d(x, window, pick(rng, window.pads, ((0, 0), (0, 0))))


def padding(rng, x):
    return b.pad(x, [(0, 0), *rng.integers(0, 3, (2, 2)), (rng.integers(2), 1)], pick(rng, 0, 0, 1.5))


def strided_slice(rng, x):
    x = pick(rng, x, b.reshape(x, (-1, x.shape[3])))
    kept = [slice(None)] * (x.rank == 4)
    parts = [slice(rng.integers(min(extent, 2)), None, rng.integers(2, 4)) for extent in x.shape[len(kept) :]]
    return b.strided_slice(x, kept + parts)


def other_ranks(rng, x):
    x = b.reshape(x, pick(rng, (-1,), (x.shape[0], -1), (-1, *x.shape[2:]), (1, *x.shape), (1, 1, *x.shape)))
    cut = b.strided_slice(x, [slice(int(extent > 2), None) for extent in x.shape])
    turned = b.transpose(x, np.roll(range(x.rank), pick(rng, 1, 2))) if x.rank > 2 else cut
    return pick(rng, cut, b.concat([x, x], min(x.rank - 1, 1)), turned)


def along_other_axes(rng, x):
    return pick(rng, b.softmax(x, 1), b.softmax(x, 2), b.normalize(x, (1, 3), 0.1), b.normalize(x, 2, 0.1))


def reduction(rng, x):
    return b.reduce(pick(rng, "mean", "max", "min"), x, pick(rng, 1, 2, 3, (1, 2), (1, 3)), keepdims=True)


def clip(rng, x):
    bounds = ir.Activation("clip", *pick(rng, (0.2, 1.2), (-1.6, -0.4), (0.4, np.inf), (-np.inf, 0)))
    return pick(rng, b.activate(x, bounds), ir.apply_all("add", [x, x], {"activation": bounds})[0])


def nearest_resize(rng, x):
    axes = [pick(rng, np.arange(n).repeat(3), np.arange(n).repeat(2), np.arange(0, n, 2)) for n in x.shape[1:3]]
    return b.resize2d(x, *axes)


def many_axes(rng, x):
    x = b.reshape(x, (x.shape[0], 1, *x.shape[1:]))
    weights = ir.constant(rng.integers(-100, 100, (3, x.shape[-1])), quant=ir.Quant.of("int8", 0.004))
    return pick(rng, b.dense(x, weights), b.matmul(x, b.transpose(x, (1, 0, 2, 4, 3))))


def stored(y, quantized):
    """The last node, writing codes itself."""
    return ir.apply_all(y.node.op, y.node.inputs, y.node.attrs, y.quant or OUT)[0] if quantized else y


def assert_offloaded_exactly(x, y, soc=AM68A):
    """Returns whether anything was rewritten."""
    anchor = b.activate(x, "tanh")  # so that there is a subgraph even if `y` only moves data
    module = module_of(x, y, anchor + b.reshape(b.slice_axis(b.reshape(y, (1, -1)), 1, 0, 1), ()))
    module = module if x.quant is None else module_of(x, y, b.activate(y, "tanh"))
    parts = partitioned(module, soc, calibrated=not x.quant)
    assert not rules(parts)
    if not x.quant:
        assert_same_meaning(module, parts.module)
    else:
        feed = {"x0": np.random.default_rng(0).integers(0, 256, x.shape).astype(np.uint8)}
        wanted, found = (ir.evaluate_module(one, feed)[0].astype(int) for one in (module, parts.module))
        assert np.abs(wanted - found).max() <= 1
        assert (wanted != found).sum() <= 1 + 0.1 * wanted.size  # only near a tie
        assert all(node.output.quant for node in parts.module.main.nodes[0].attrs["function"].nodes[:-1])
    return bool(parts.rewritten)


LAYERS = [
    convolution,
    transposed,
    max_pool,
    average_pool,
    padding,
    strided_slice,
    other_ranks,
    along_other_axes,
    reduction,
    clip,
    nearest_resize,
    many_axes,
]


@pytest.mark.parametrize("quantized", [False, True], ids=["float", "pre-quantized"])
@pytest.mark.parametrize("layer", LAYERS)
def test_random_layers_are_offloaded_exactly(layer, quantized):
    rewritten, cases = 0, 150 if layer in (convolution, max_pool, average_pool) else 20
    for seed in range(cases):
        rng = np.random.default_rng(seed)
        shape = (pick(rng, 1, 2), pick(rng, 1, 9, 12, 17), pick(rng, 8, 13, 16), pick(rng, 1, 4, 6, 19))
        x = tensor(*shape, quant=IN if quantized else None)
        rewritten += assert_offloaded_exactly(x, stored(layer(rng, x), quantized))
    assert rewritten > cases / 3


@pytest.mark.parametrize("quantized", [False, True], ids=["float", "pre-quantized"])
@pytest.mark.parametrize("size", [(33, 33), (56, 56), (37, 41), (1, 1031), (1031, 2), (1, 16000), (1031, 1033)])
def test_a_global_average_of_any_size_is_offloaded(size, quantized):
    x = tensor(2, *size, 1 if size[0] > 1000 else 3, quant=IN if quantized else None)
    assert assert_offloaded_exactly(x, stored(b.avg_pool2d(x, ir.Window(size)), quantized))


@pytest.mark.parametrize(
    "limits",
    [
        {"pool_kernel": 2},
        {"pool_kernel": 5, "pool_stride": 1},
        {"pool_stride": 3},
        {"global_pool_cells": 7},
        {"depthwise_kernels": {}},
        {"refused_conv_kernels": dict.fromkeys((2, 3), ((1, 1), (2, 2), (3, 3))), "pads_within_map": True},
        {"depthwise_kernels": None, "conv_stride": 2, "pool_kernel": None, "padded_average_kernel": 3},
    ],
)
def test_rewrites_follow_the_description(limits):
    for seed in range(30):
        rng, x = np.random.default_rng(seed), tensor(1, 14, 11, 4)
        assert_offloaded_exactly(x, pick(rng, max_pool, average_pool, convolution)(rng, x), soc_with(**limits))


@pytest.mark.parametrize("axis", range(4))
def test_indices_along_any_axis_are_offloaded(axis):
    x = tensor(2, 5, 6, 7)
    y = b.max_pool2d(x, ir.Window((1, 1)))
    module = module_of(x, b.arg_reduce("min", y, axis), *top_k(y, 2, axis or 1))
    parts = partitioned(module)
    assert not rules(parts)
    assert_same_meaning(module, parts.module)


def test_a_version_1_description_has_no_reductions_and_pools_instead():
    x = tensor(1, 6, 7, 4)
    soc = load_soc(Path(__file__).parents[1] / "targets" / "am68a_version_1.toml")
    assert assert_offloaded_exactly(x, b.reduce("max", x, 2, True), soc)


def test_a_large_max_pool_becomes_a_chain_only_where_it_is_offloaded():
    x = tensor(1, 20, 20, 8)
    module = module_of(x, b.max_pool2d(x, ir.Window((9, 9), pads=((4, 4), (4, 4)))))
    chain = partitioned(module).module.main.nodes[0].attrs["function"].nodes
    assert [node.attrs["window"].kernel for node in chain] == [(3, 3)] * 4
    assert ops(partitioned(module, policy="latency").module.main) == "max_pool2d"


def test_a_rewrite_that_needs_a_missing_operator_keeps_the_first_reason():
    x = tensor(1, 8, 8, 4)
    soc = soc_with(operators=tuple(op for op in AM68A.limits.operators if op != "transpose"))
    assert rules(partitioned(module_of(x, b.softmax(x, 1)), soc)) == {"softmax": "innermost-axis"}


def test_awkward_onnx_layers_match_onnx_runtime_and_keep_their_macs(tmp_path):
    net = Net()
    x = net.Conv(net.input("x", (1, 3, 150, 140)), net.weights(8, 3, 4, 4), strides=[4, 4])
    x = net.Mul(x, net.Sigmoid(net.GlobalAveragePool(x)))
    x = net.Conv(x, net.weights(16, 1, 2, 5), group=8, strides=[2, 1], pads=[0, 2, 1, 2])
    x = net.Add(
        net.MaxPool(x, kernel_shape=[5, 5], pads=[2] * 4), net.AveragePool(x, kernel_shape=[5, 5], pads=[2] * 4)
    )
    x = net.Conv(net.Pad(x, [0, 0, 0, 0, 0, 4, 0, 0]), net.weights(4, 20, 9, 9), strides=[2, 2], pads=[4] * 4)
    path = net.save(tmp_path / "model.onnx", net.ConvTranspose(x, net.weights(4, 2, 5, 5), strides=[3, 3]))
    module, feed = simplify(import_model(path)), net.feed()
    parts = partitioned(module)
    assert ops(parts.module.main) == "call"
    assert sqnr_db(run_onnxruntime(path, feed), ir.evaluate_module(parts.module, feed)) > 100
    report = build_report(parts, model="model.onnx")
    assert report.offloaded_macs == report.total_macs == sum(map(macs, module.main.nodes))
    assert report.total_macs < macs(parts.module.main.nodes[0])
