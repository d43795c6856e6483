"""Which layers are offloaded, in which subgraphs, and the reasons for the others."""

import numpy as np
import pytest

from offramp import ir
from offramp.errors import OfframpError
from offramp.ir import builder as b
from offramp.ir import control
from offramp.ir.attention import mask_nodes
from offramp.ir.compose.indexing import top_k
from offramp.ir.cost import macs
from offramp.ir.passes import simplify
from offramp.partitioner import partition
from offramp.partitioner.allowlist import CONSTRAINTS, describe, violation
from offramp.targets.mma import timing
from offramp.targets.soc import load_soc
from offramp.targets.soc.numerics import layer_kind
from support.graphs import assert_same_meaning, channels_first, conv, module_of, numbers, ops, tensor
from support.partitions import AM68A, named, partitioned, rules, soc_with, subgraph_count
from support.random_graphs import random_feed, random_module

CODES = ir.Quant.of("int8", 0.1)


def erf(x):
    return b.elementwise("erf", x)


def quantized_conv(x, output=CODES, weights=CODES):
    filters = b.convert(numbers(4, 3, 3, x.shape[3]), weights)
    return ir.apply_all("conv2d", [x, filters, numbers(4)], {"window": ir.Window((3, 3)), "groups": 1}, output)[0]


def filtered(x, kernel, strides=(1, 1), groups=1, filters=4, layer=b.conv2d):
    return layer(x, numbers(filters, *kernel, 4 // groups), None, ir.Window(kernel, strides), groups)


# A layer on a map [1, 40, 40, 4] that breaks each constraint, and the offending value that the reason must name.
BREAKS = {
    "operator": (erf, "erf"),
    "data-type": (lambda x: b.cast(x, "float16") * 2, "float16"),
    "finite-constants": (lambda x: b.maximum(x, -np.inf), "-inf"),
    "activation": (lambda x: b.activate(x, "mish"), "mish"),
    "clip-range": (lambda x: b.activate(x, "clip", 0.5, 2), "0.5 .. 2"),
    "elu-alpha": (lambda x: b.activate(x, "elu", 0.5), "0.5"),
    "moved-indices": (lambda x: b.arg_reduce("max", x, 3), "int64"),
    "only-8-bit": (lambda x: b.matmul(x, b.transpose(x, (0, 1, 3, 2))), "16-bit matmul"),
    "constant-weights": (lambda x: b.dense(x, b.reshape(x, (-1, 4))), "1600x4"),
    "scalar-exponent": (lambda x: x ** numbers(4), "4 exponents"),
    "adjacent-axes": (lambda x: b.reduce("sum", x, (1, 3), keepdims=True), "1, 3"),
    "constant-table": (lambda x: b.gather(numbers(5, 3), b.cast(x, "int64")), "5x3"),
    "gather-rows": (lambda x: b.gather(x, [3, 1, 1], 2), "axis 2"),
    "plain-scatter": (lambda x: b.scatter(x, [0], x, "add"), "add"),
    "weight-scales": (
        lambda x: quantized_conv(b.convert(x, CODES), weights=ir.Quant.of("int8", [1, 2, 3], 0, 1)),
        "axis 1",
    ),
    "equal-strides": (lambda x: filtered(x, (3, 3), (2, 1)), "2x1"),
    "strided-kernel": (lambda x: filtered(x, (9, 9), (2, 2)), "9x9"),
    "refused-kernel": (lambda x: filtered(x, (3, 3), (3, 3)), "3x3 window at stride 3"),
    "wide-padding": (lambda x: b.conv2d(x, numbers(4, 3, 3, 4), None, ir.Window((3, 3), pads=((41, 41),) * 2)), "41"),
    "long-stride": (lambda x: filtered(x, (3, 3), (2, 2), groups=4), "2x2"),
    "depthwise": (lambda x: filtered(x, (1, 3), (2, 2), groups=4), "1x3 at stride 2"),
    "transposed-kernel": (lambda x: filtered(x, (5, 5), (2, 2), layer=b.conv2d_transpose), "5x5"),
    "no-dilation": (lambda x: b.max_pool2d(x, ir.Window((3, 3), dilations=(2, 2))), "2x2"),
    "pool-window": (lambda x: b.max_pool2d(x, ir.Window((4, 4))), "4x4"),
    "pool-stride": (lambda x: b.max_pool2d(x, ir.Window((3, 3), (3, 3))), "3x3"),
    "refused-pool": (lambda x: b.max_pool2d(x, ir.Window((2, 2))), "2x2 window at stride 1"),
    "padded-average": (lambda x: b.avg_pool2d(x, ir.Window((3, 3), pads=((1, 1), (1, 1)))), "3x3"),
    "pool-padding": (lambda x: b.max_pool2d(x, ir.Window((2, 1), pads=((2, 0), (0, 0)))), "(2, 0)"),
    "global-pool-size": (lambda x: b.avg_pool2d(x, ir.Window((40, 40))), "1600"),
    "matmul-rank": (lambda x: b.dense(b.expand_dims(x, 0), numbers(2, 4)), "5 axes"),
    "rank": (lambda x: b.reshape(x, (1, 2, 2, 2, 2, 2, -1)), "7 axes"),
    "innermost-axis": (lambda x: b.softmax(x, 2), "axis 2"),
    "last-axis": (lambda x: b.arg_reduce("min", x, 1, keepdims=True), "axis 1"),
    "axis": (lambda x: b.arg_reduce("max", conv(x), 2, keepdims=True), "along W"),
    "axis-length": (lambda x: b.arg_reduce("max", x, 1, keepdims=True), "40 elements"),
    "batch-axis": (lambda x: b.concat([x, x], 0), "1 to 2"),
    "slice-step": (lambda x: b.slice_axis(x, 1, None, None, -1), "-1"),
    "slice-rank": (lambda x: b.slice_axis(b.reshape(x, (1, -1, 4)), 1, 0, 9), "3 axes"),
    "concat-axis": (lambda x: b.concat([b.expand_dims(x, 0)] * 2, 1), "axis 1 of 5"),
    "transpose-order": (lambda x: b.transpose(b.reshape(x, (2, 20, 2, 20, 4)), (0, 4, 2, 1, 3)), "0, 4, 2"),
    "zero-padding": (lambda x: b.pad(x, [(0, 0), (1, 1), (0, 0), (0, 0)], 2.5), "2.5"),
    "resize-scale": (lambda x: b.resize2d(x, np.arange(120) // 3, np.arange(120) // 3), "120x120"),
    "resize-coordinates": (lambda x: b.resize2d(x, *[np.linspace(0, 39, 80)] * 2), "0.494"),
    "resize-factor": (lambda x: b.resize2d(x, *[np.arange(160) // 4] * 2), "by 4"),
    "tflite-kernel": (lambda x: quantized_conv(b.convert(x, CODES), weights=ir.Quant.of("int16", 0.1)), "16 bits"),
    "product-depth": (lambda x: b.dense(b.reshape(x, (1, -1)), numbers(1, 6400)), "6400 channels"),
    "weight-sum": (lambda x: b.dense(b.reshape(x, (-1, 800)), ir.constant(np.ones((1, 800), "f"))), "101600"),
    "softmax-rows": (b.softmax, "1600 rows"),
    "transpose-size": (lambda x: b.transpose(b.reshape(x, (-1, 4)), (1, 0)), "spans 1600"),
}
STRICT = soc_with(
    operators=(*AM68A.limits.operators, "scatter"),
    activations=("clip", "elu"),
    unit_elu=True,
    final_indices=True,
    only_8_bit=("matmul",),
    refused_conv_kernels={3: ((3, 3),)},
    pads_within_map=True,
    conv_stride=1,
    padded_average_kernel=2,
    innermost_axis=("argmin",),
    axis_length={"argmax": 39},
    resize_factors={"nearest": 2},
    codes_only=True,
    product_depth=1000,
    weight_sum=100000,
    softmax_rows=1000,
    transpose_extent=1000,
)


@pytest.mark.parametrize("rule", [constraint.name for constraint in CONSTRAINTS])
def test_each_constraint_names_the_offending_value(rule):
    layer, value = BREAKS[rule]
    why = violation(layer(tensor(1, 40, 40, 4)).node, STRICT, bits=16)
    assert why.rule == rule
    assert value in why.reason
    assert why.remedy


def test_the_layers_at_the_limits_need_no_rewrite():
    x, small = tensor(1, 40, 40, 4), tensor(1, 32, 32, 4)
    half_pixel = np.clip((np.arange(160) + 0.5) / 4 - 0.5, 0, 39)
    layers = [
        *(filtered(x, (kernel, kernel), (stride, stride)) for kernel, stride in ((7, 2), (11, 4), (13, 1), (16, 16))),
        *(
            filtered(x, kernel, (stride, stride), groups=4)
            for kernel, stride in (((1, 3), 1), ((7, 7), 2), ((1, 1), 1))
        ),
        filtered(x, (4, 4), (2, 2), layer=b.conv2d_transpose),
        b.avg_pool2d(small, ir.Window((32, 32))),
        b.resize2d(x, half_pixel, half_pixel),
        b.normalize(x, (1, 2), 1e-5),
        b.arg_reduce("max", conv(x), 3, keepdims=True),
    ]
    assert [violation(layer.node, AM68A) for layer in layers] == [None] * len(layers)


def test_the_limits_are_stated_with_the_description_s_figures():
    assert any("at most 77 cells" in limit for limit in describe(soc_with(global_pool_cells=77))["avg_pool2d"])
    assert all("{" not in constraint.statement(AM68A.limits) for constraint in CONSTRAINTS)


@pytest.mark.parametrize("seed", range(60))
def test_random_models_keep_their_meaning(seed):
    rng = np.random.default_rng(seed)
    module = simplify(random_module(seed, steps=25, quantized=seed % 3 == 0))
    options = {"deny": [f"n{index}" for index in rng.integers(0, 25, 4)], "max_subgraphs": int(rng.integers(0, 5))}
    soc = soc_with(subgraph_ports=int(rng.choice([3, 32])))
    parts = partitioned(module, soc, calibrated=seed % 6 != 0, **options)
    assert_same_meaning(module, parts.module, random_feed(module, seed))
    assert not {origin.name for node in parts.subgraph_of for origin in node.origins} & set(options["deny"])


def test_branches_that_cross_through_the_cpu_do_not_cycle():
    x = tensor(1, 8, 8, 4)
    left, right = conv(x, pad=1), conv(x * 2, pad=1)
    module = module_of(x, conv(left + erf(right)), conv(right + erf(left)), left)
    parts = partitioned(module)
    assert ops(parts.module.main) == "call erf erf call"
    assert_same_meaning(module, parts.module)


def test_layout_changes_join_the_subgraph_beside_them_and_make_none_alone():
    x, late = tensor(1, 4, 8, 8), tensor(1, 4, 6, 6)
    first = erf(conv(b.transpose(x, (0, 2, 3, 1))))
    y = b.reshape(b.transpose(conv(first + b.transpose(late, (0, 2, 3, 1))), (0, 3, 1, 2)), (1, -1))
    parts = partitioned(module_of([x, late], y, erf(b.transpose(erf(x), (0, 1, 3, 2)))))
    functions = [call.attrs["function"] for call in timing.subgraph_calls(parts.module)]
    assert list(map(ops, functions)) == ["transpose conv2d", "transpose add conv2d transpose reshape"]
    assert rules(parts) == {"erf": "operator", "transpose": "no-compute"}
    assert subgraph_count(partitioned(module_of(x, channels_first(erf, x)))) == 0


def test_max_subgraphs_keeps_the_most_macs():
    x = y = tensor(1, 16, 16, 4)
    for index, kernel in enumerate((3, 1, 7, 5)):
        with named(f"conv{index}"):
            y = conv(y, 4, kernel, kernel // 2)
        y = erf(y)
    parts = partitioned(module_of(x, y), max_subgraphs=2)
    assert rules(parts) == {"conv0": "max-subgraphs", "conv1": "max-subgraphs", "erf": "operator"}
    assert any("at most 16" in notice for notice in partition(module_of(x, y), AM68A, max_subgraphs=17).notices)


def test_wide_subgraphs_are_split_to_fit_their_ports():
    inputs = [tensor(1, 4, 4, 4) for _ in range(40)]
    parts = partitioned(module_of(inputs, *map(conv, inputs)))
    assert (subgraph_count(parts), rules(parts)) == (2, {})
    assert subgraph_count(partitioned(module_of(inputs[:32], *map(conv, inputs[:32])))) == 1
    assert rules(partitioned(module_of(inputs, conv(b.concat(inputs, 3))))) == {"concat": "ports"}
    branches = [conv(inputs[0] * float(index + 2)) for index in range(40)]
    assert subgraph_count(partitioned(module_of(inputs[0], b.concat(branches, 3)))) == 1


def test_latency_demotes_what_loses_and_keeps_what_pays():
    x = tensor(1, 56, 56, 64)
    with named("heavy"):
        y = b.avg_pool2d(conv(x, 64), ir.Window((54, 54)))
    with named("light"):
        y = conv(erf(y), 8, 1)
    module = module_of(x, y)
    choices = [partitioned(module, policy="latency"), partitioned(module), partitioned(module, offload=False)]
    fastest, *others = (timing.estimate(parts.module, AM68A).total_ms for parts in choices)
    assert fastest < min(others)
    assert list(map(subgraph_count, choices)) == [1, 2, 0]
    assert "would lose an estimated 0.5" in choices[0].fallbacks[y.node].reason
    with pytest.raises(OfframpError, match="latency or coverage"):
        partition(module, AM68A, policy="fast")


@pytest.mark.parametrize(
    ("entry", "denied"),
    [
        *((entry, {"stem"}) for entry in ("Conv", "CONV", "conv2d", "nn.conv2d", "stem", "act", "Relu", "nn.relu")),
        *((entry, {"pool"}) for entry in ("MaxPool", "MAX_POOL_2D", "nn.max_pool2d", "pooled")),
        *((entry, {"mean"}) for entry in ("nn.global_avg_pool2d", "avg_pool2d", "ReduceMean", "mean")),
        *((entry, set()) for entry in ("Softmax", "STEM", "nn.dense", "")),
    ],
)
def test_deny_takes_any_spelling(entry, denied):
    x = tensor(1, 8, 8, 4)
    with named("stem", "Conv"):
        y = conv(x)
    with named("act", "Relu"):
        y = b.activate(y, ir.RELU)
    with named("pool", "MaxPool"):
        y = ir.set_label(b.max_pool2d(y, ir.Window((2, 2))), "pooled")
    with named("mean", "ReduceMean"):
        y = b.avg_pool2d(y, ir.Window((5, 5)))
    parts = partitioned(simplify(module_of(x, y)), deny=[entry])
    assert rules(parts) == dict.fromkeys(denied, "deny")
    assert [repr(entry) in notice for notice in parts.notices] == [True] * (not denied)


def attention(mask_of, x):
    scores = b.matmul(x, b.transpose(x, (0, 2, 1))) * 0.25
    with named("masking"):
        scores = mask_of(scores)
    with named("softmax"):
        weights = b.softmax(scores)
    return b.matmul(weights, x)


@pytest.mark.parametrize("huge", [-3.4e38, -np.inf, -1e9, -1e4, -100])
def test_masks_and_their_softmax_stay_on_the_cpu(huge):
    x, keep, added = tensor(1, 6, 8), tensor(1, 1, 6), tensor(1, 6)
    causal = np.triu(np.full((6, 6), huge, np.float32), 1)
    spellings = [
        lambda scores: scores + (1 - keep) * huge,
        lambda scores: scores + causal,
        lambda scores: b.where(keep > 0, scores, huge),
        lambda scores: scores + b.expand_dims(added, 1),
    ]
    for mask_of in spellings:
        parts = partitioned(simplify(module_of([x, keep, added], attention(mask_of, x))))
        assert {why.rule for node, why in parts.fallbacks.items() if node.op == "masked_softmax"} == {"mask"}
        assert [node.op for node in parts.subgraph_of if macs(node)] == ["matmul", "matmul"]
        assert not set(parts.subgraph_of) & mask_nodes(parts.source.main)


def test_a_huge_constant_keeps_what_it_reaches_in_float():
    x, keep = tensor(1, 8, 8, 4), tensor(1, 8, 8, 1)
    y = conv(b.max_pool2d(conv(x, pad=1) + (1 - keep) * -1e9, ir.Window((3, 3))))
    parts = partitioned(module_of([x, keep], y))
    assert rules(parts) == dict.fromkeys(("sub", "mul", "add", "max_pool2d"), "mask")


def test_large_constants_that_are_no_mask_are_offloaded():
    x = tensor(1, 8, 8, 4)
    assert not rules(partitioned(module_of(x, b.softmax(conv(x * 32768 + -127.5)))))


def test_counts_and_the_steps_of_one_source_operator_are_not_rounded():
    x, count = tensor(1, 8, 8, 4), tensor(1, dtype="int64")
    with named("half", "Mul"):
        half = b.cast(count, "float32") * 0.5
    with named("rms", "RMSNormalization"):
        y = conv(x)
        y = y / b.elementwise("sqrt", y * y + 1e-5)
    with named("gate", "Gate"):
        z = x * erf(x * 2)
    parts = partitioned(module_of([x, count], y, z, half))
    assert [node.op for node in parts.subgraph_of] == ["conv2d"]
    assert parts.fallbacks[half.node].rule == "exact-values"
    assert "sqrt" in parts.fallbacks[y.node].reason
    assert "computed with 'erf'" in parts.fallbacks[z.node].reason


def test_a_top_k_joins_a_subgraph_but_makes_none():
    x = tensor(1, 8, 8, 4)
    assert ops(partitioned(module_of(x, *top_k(conv(x), 3, 2))).module.main) == "call"
    assert subgraph_count(partitioned(module_of(x, *top_k(erf(conv(x)), 3, 2)))) == 1


def test_an_operator_that_the_vendor_does_not_import_is_marked_as_rewritten():
    x = tensor(1, 8, 8, 4)
    with named("stem", "Conv"):
        y = conv(x)
    with named("inverse", "Reciprocal"):
        y = 1 / y
    assert [node.name for node in partitioned(module_of(x, y)).rewritten] == ["inverse"]
    assert not partitioned(module_of(x, y), load_soc("cpu")).rewritten


def test_control_flow_and_its_bodies_stay_on_the_cpu():
    x, flag = tensor(1, 8, 8, 4), tensor(dtype="bool")
    y = conv(x) + -3e38
    picked = control.cond(flag, lambda: [conv(y), y], lambda: [conv(y * 2), y])
    parts = partitioned(module_of([x, flag], *picked))
    assert ops(parts.module.main) == "call add if"


def test_without_data_only_pre_quantized_layers_are_offloaded():
    x = tensor(1, 4, 12, 12)
    with named("quantized"):
        y = quantized_conv(b.convert(b.transpose(x, (0, 2, 3, 1)), CODES), output=None)
    with named("float"):
        y = conv(y)
    module = module_of(x, y)
    parts = partitioned(module, calibrated=False)
    assert rules(parts) == {"float": "calibration"}
    assert parts.notices == (
        "1 float layer stays on the CPU because no calibration data was given (the first is float)",
    )
    assert not rules(partitioned(module, calibrated=False, bits=32))
    j7 = load_soc("tda4vm")
    assert partitioned(module, j7, calibrated=False).fallbacks[y.node.inputs[0].node].rule == "pre-quantized"
    assert not rules(partitioned(module, j7))


def test_integers_become_codes_outside_the_subgraph_and_raw_sums_stay_there():
    x = tensor(1, 12, 12, 4, dtype="int8")
    y = quantized_conv(b.bitcast(x, CODES))
    sums = quantized_conv(y, output=ir.Quant.of("int32", 1))
    parts = partitioned(module_of(x, b.bitcast(sums, "int32")), calibrated=False)
    assert ops(parts.module.main) == "bitcast call conv2d bitcast"
    assert "32-bit codes" in parts.fallbacks[sums.node].reason


def test_a_rewritten_transposed_convolution_is_an_ordinary_one_to_the_chip():
    x = tensor(1, 6, 6, 4)
    parts = partitioned(module_of(x, filtered(x, (5, 5), (2, 2), layer=b.conv2d_transpose)))
    assert [layer_kind(node) for node in parts.module.main.walk() if node.op == "conv2d"] == ["conv2d"]
