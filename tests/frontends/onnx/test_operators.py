"""Operators and opset differences that ONNX's own tests leave out, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from offramp import ir
from offramp.errors import GraphError
from support.onnx_models import Net

BIG = 2**63 - 1


def norm_parameters(net, *shape):
    return [*(net.weights(*shape) for _ in range(3)), net.constant(net.rng.random(shape) + 0.1, "float32")]


# Each takes a net and its input [2, 4, 3, 6].
FORMS = {
    7: [
        lambda n, x: n.Slice(x, starts=[1, -4], ends=[BIG, -1], axes=[1, 3]),
        lambda n, x: n.Pad(x, pads=[0, 0, 1, 2, 0, 0, 0, -1], value=1.5),
        lambda n, x: n.Pad(x, pads=[0, 0, 1, 2, 0, 0, 2, 1], mode="reflect"),
        lambda n, x: n.Clip(x, min=-0.5),
        lambda n, x: n.Split(x, axis=3, split=[1, 5], outputs=2),
        lambda n, x: n.Squeeze(n.Unsqueeze(x, axes=[5, 0]), axes=[0]),
        lambda n, x: n.TopK(x, k=2, axis=1, outputs=2),
        lambda n, x: n.Dropout(x, ratio=0.3),
        lambda n, x: n.BatchNormalization(x, *norm_parameters(n, 4, 3, 6), spatial=0),
        lambda n, x: n.PRelu(x, n.weights(4, 1, 1)),
        lambda n, x: n.PRelu(x, [0.2]),
        lambda n, x: n.LRN(x, size=3, alpha=0.5),
        lambda n, x: [n.Selu(x), n.Softsign(x), n.Softplus(n.Mul(x, 100.0))],
        lambda n, x: [n.ReduceL2(x, axes=[1, -1]), n.ReduceLogSumExp(n.Mul(x, 100.0), axes=[2], keepdims=0)],
    ],
    11: [
        *(
            lambda n, x, op=op, axis=axis: n.node(op, x, **axis)
            for op in ("Softmax", "LogSoftmax", "Hardmax")
            for axis in ({}, {"axis": 0}, {"axis": 2}, {"axis": -1})
        ),
        lambda n, x: [n.Shrink(x, bias=0.1), n.ThresholdedRelu(x, alpha=0.3), n.MeanVarianceNormalization(x)],
        lambda n, x: n.Slice(x, [-1, -100], [-BIG, -BIG], [3, 1], [-2, -1]),
        lambda n, x: n.Concat(x, n.Slice(x, [3], [3], [1]), axis=1),
        lambda n, x: n.Clip(x, 1.0, -1.0),
        lambda n, x: n.Clip(x, None, n.ReduceMean(x, keepdims=0)),
        lambda n, x: n.Pad(x, [0, 1, 0, 0, 0, 0, 0, 2], n.ReduceMean(x, keepdims=0)),
        lambda n, x: n.Add(x, n.Range(0.5, 3.3, 0.5)),
        lambda n, x: n.Gather(x, n.Range(5, -1, -2), axis=3),
        lambda n, x: n.Gather(x, n.NonZero(n.ConstantOfShape([3], value=helper.make_tensor("", 1, [1], [1]))), axis=1),
        lambda n, x: n.Compress(x, [True, False, True], axis=2),
        lambda n, x: n.ReverseSequence(x, [2, 1, 1, 2]),
        lambda n, x: n.Det(n.Reshape(x, [4, 6, 6])),
        lambda n, x: n.ConcatFromSequence(n.SequenceErase(n.SplitToSequence(x, 4, axis=3), 0), axis=0, new_axis=1),
        lambda n, x: n.SequenceAt(n.SequenceInsert(n.SequenceConstruct(x, x), n.Neg(x), 1), -2),
        lambda n, x: n.LayerNormalization(x, n.weights(6), n.weights(6)),
    ],
    18: [
        lambda n, x: n.Softmax(x, axis=1),
        lambda n, x: n.Celu(x, alpha=2.0),
        lambda n, x: n.Split(x, axis=2, num_outputs=2, outputs=2),
        lambda n, x: n.GroupNormalization(x, n.weights(2), n.weights(2), num_groups=2),
        lambda n, x: [n.ReduceSum(n.Slice(x, [0], [0], [1]), [1]), n.ReduceMax(n.Slice(x, [0], [0], [1]), [1])],
        lambda n, x: n.ReduceMean(n.Cast(n.Mul(x, 50.0), to=TensorProto.INT32), [1]),
        lambda n, x: [n.Cast(n.Cast(x, to=to), to=1) for to in (TensorProto.BFLOAT16, TensorProto.BOOL, 7, 11)],
        lambda n, x: n.Pad(x, [-1, 2, 3, -2], None, [1, -1], mode="edge"),
        lambda n, x: n.Tile(x, [2, 1, 3, 1]),
        lambda n, x: n.STFT(n.Reshape(x, [2, 72, 1]), 5, n.HannWindow(16)),
        lambda n, x: n.DFT(n.Reshape(x, [8, 9, 2]), 12, inverse=1),
        lambda n, x: n.DFT(n.Reshape(x, [8, 18, 1]), 11, onesided=1),
        lambda n, x: n.MelWeightMatrix(20, 256, 16000, 60.0, 7600.0),
        lambda n, x: [n.HammingWindow(9, periodic=0), n.BlackmanWindow(8)],
        lambda n, x: n.SimplifiedLayerNormalization(x, n.weights(6), axis=-1, epsilon=1e-5, stash_type=1),
    ],
}


@pytest.mark.parametrize(
    "opset, form",
    [pytest.param(opset, form, id=f"{opset}-{i}") for opset, forms in FORMS.items() for i, form in enumerate(forms)],
)
def test_form(check, opset, form):
    net = Net(opset)
    outputs = form(net, net.input("x", (2, 4, 3, 6)))
    check(net, *([outputs] if isinstance(outputs, str) else outputs), atol=1e-4)


@pytest.mark.parametrize(
    "equation, shapes",
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("ij,jk,kl", [(2, 3), (3, 4), (4, 5)]),
        ("...ii->...i", [(2, 4, 4)]),
        ("ii", [(4, 4)]),
        ("i,j", [(3,), (4,)]),
        ("...ij, ...jk -> ...ki", [(2, 1, 3, 4), (1, 5, 4, 2)]),
        ("abc,cd->b", [(2, 3, 4), (4, 5)]),
        ("ba", [(2, 3)]),
        ("ij,ij->ij", [(2, 3), (1, 3)]),
        (",i->i", [(), (3,)]),
    ],
)
def test_einsum(check, equation, shapes):
    net = Net()
    check(net, net.Einsum(*(net.input(f"x{i}", shape) for i, shape in enumerate(shapes)), equation=equation))


def test_live_negative_indices_count_from_the_end_of_their_own_axis(check):
    net = Net(18)
    x, at, updates = net.input("x", (3, 4)), net.input("at", (2, 2), "int64"), net.input("updates", (2, 2))
    outputs = [
        net.GatherElements(x, at, axis=1),
        net.GatherND(x, at),
        net.ScatterElements(x, at, updates, axis=1, reduction="add"),
        net.ScatterND(x, at, net.Gather(updates, 0), reduction="max"),
        net.OneHot(at, 4, [-1.0, 2.0], axis=1),
    ]
    check(net, *outputs, feed={"at": np.array([[1, -1], [-3, -2]])})


def test_an_index_past_its_axis_fails_instead_of_reading_the_next_row(check):
    net = Net()
    y = net.GatherElements(net.input("x", (3, 4)), net.input("at", (1, 1), "int64"), axis=1)
    module = check(net, y, feed={"at": np.array([[3]])})
    with pytest.raises(GraphError, match="index 4 is out of range"):
        ir.evaluate_module(module, net.feed() | {"at": np.array([[4]])})


def test_float16_is_computed_as_float32_and_kept_at_the_boundary(check):
    net = Net()
    weights = net.rng.normal(size=(4, 3, 3, 3)).astype(np.float16)
    module = check(net, net.Relu(net.Conv(net.input("x", (1, 3, 6, 6), "float16"), weights)), atol=1e-2)
    assert [node.output.dtype for node in module.main.nodes if node.op == "conv2d"] == ["float32"]


def test_a_local_function_takes_attributes_from_its_caller_or_its_defaults(check):
    leaky = helper.make_node("LeakyRelu", ["a"], ["b"], "leaky")
    leaky.attribute.append(helper.make_attribute_ref("alpha", helper.AttributeProto.FLOAT, ref_attr_name="slope"))
    opsets, defaults = [helper.make_opsetid("", 17)], [helper.make_attribute("slope", 0.25)]
    function = helper.make_function("local", "Block", ["a"], ["b"], [leaky], opsets, attribute_protos=defaults)
    net = Net()
    y = net.Block(net.input("x", (3, 4)), domain="local", name="first", slope=0.5)
    module = check(net, net.Block(y, domain="local", name="second"), functions=[function])
    assert [[origin.name for origin in node.origins] for node in module.main.nodes] == [
        ["first/leaky", "first"],
        ["second/leaky", "second"],
    ]


def test_the_nodes_of_a_standard_function_body_carry_the_name_of_the_source_node(check):
    net = Net(23)
    module = check(net, net.RMSNormalization(net.input("x", (2, 8)), net.weights(8), name="norm", outputs=["y"]))
    assert {node.origins for node in module.main.nodes} == {(ir.Origin("norm", "RMSNormalization"),)}
    assert {node.output.label.name for node in module.main.nodes if node.output.label} == {"y"}


def test_onnx_runtimes_fused_operators(check):
    net = Net()
    x, contrib = net.input("x", (2, 3, 8)), {"domain": "com.microsoft"}
    outputs = [
        net.Gelu(x, **contrib),
        net.BiasGelu(x, net.weights(8), **contrib),
        net.FastGelu(x, net.weights(8), **contrib),
        net.QuickGelu(x, **contrib),
        net.FusedMatMul(x, x, alpha=0.3, transB=1, **contrib),
        net.FusedGemm(net.Flatten(x), net.weights(24, 4), activation="LeakyRelu", activation_alpha=0.2, **contrib),
        net.FusedConv(x, net.weights(4, 3, 2), activation="Clip", activation_params=[-0.2, 0.5], **contrib),
        net.SkipLayerNormalization(
            x, net.Neg(net.Abs(x)), *(net.weights(8) for _ in range(3)), epsilon=1e-5, **contrib
        ),
    ]
    check(net, *outputs)
