"""Valid models that cannot be compiled, and the options that get round them."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from offramp import ir
from offramp.errors import OfframpError, UnsupportedError
from offramp.frontends import ImportOptions, custom
from offramp.frontends.onnx import import_onnx
from support.onnx_models import Net


def refusals(model, **options):
    with pytest.raises(UnsupportedError) as caught:
        import_onnx(model, ImportOptions(**options))
    return {refusal.name: refusal.reason for refusal in caught.value.refusals}


def detector():
    net = Net()
    scores = net.Sigmoid(net.input("x", (1, 1, 4)), outputs=["scores"])
    kept = net.Unique(net.NonMaxSuppression(net.input("boxes", (1, 4, 4)), scores, [2]), name="distinct")
    swirled = net.Swirl(net.Relu(net.Cast(kept, to=1)), domain="com.example", name="swirl")
    return net.model(net.Unique(swirled, name="", outputs=["found"]))


def test_every_offending_node_is_listed_at_once_with_its_remedy():
    found = refusals(detector())
    assert list(found) == ["distinct", "swirl", "found"]
    assert "--outputs" in found["distinct"] and "--outputs" in found["found"]
    assert "--plugin" in found["swirl"] and "com.example" in found["swirl"]


def test_outputs_cuts_the_graph_before_them():
    module = import_onnx(detector(), ImportOptions(outputs=["scores"]))
    assert (module.input_names, module.output_names) == (("x", "boxes"), ("scores",))
    assert [node.op for node in module.main.nodes] == ["activation"]


def test_a_misspelt_output_lists_the_tensors():
    with pytest.raises(OfframpError, match=r"'score'.*'scores'"):
        import_onnx(detector(), ImportOptions(outputs=["score"]))


def test_both_branches_and_functions_behind_a_refusal_are_searched():
    def branch(name):
        inner = Net()
        return inner.graph(inner.Unheard("x", name=name))

    body = [helper.make_node("RandomNormalLike", ["a"], ["b"], "noise")]
    function = helper.make_function("local", "Block", ["a"], ["b"], body, [helper.make_opsetid("", 17)])
    net = Net()
    net.input("x", (2,))
    y = net.If(net.input("flag", (), "bool"), then_branch=branch("left"), else_branch=branch("right"))
    model = net.model(net.Block(y, domain="local", name="block"), functions=[function])
    assert set(refusals(model)) == {"left", "right", "block/noise"}


@pytest.mark.parametrize(
    "opset, build, reason",
    [
        (17, lambda n, x: n.Relu(x, alpha=0.1), "attribute 'alpha'"),
        (17, lambda n, x: n.Conv(x, n.weights(1, 1, 1), padding_mode="reflect"), "attribute 'padding_mode'"),
        (17, lambda n, x: n.Gelu(x, exact=0, domain="com.microsoft"), "attribute 'exact'"),
        (17, lambda n, x: n.Reshape(x, n.input("shape", (2,), "int64")), "shape must be known at compile time"),
        (17, lambda n, x: n.Dropout(x, 0.5, True), "evaluation mode"),
        (17, lambda n, x: n.Cast(x, to=TensorProto.STRING), "string"),
        (17, lambda n, x: n.SequenceConstruct(x), "only tensors can be outputs"),
        (
            19,
            lambda n, x: n.AveragePool(
                x, kernel_shape=[2], strides=[2], dilations=[2], ceil_mode=1, count_include_pad=1
            ),
            "disagree",
        ),
        (6, lambda n, x: n.Add(x, x), "opset 6"),
        (999, lambda n, x: n.Relu(x), "opset 999"),
    ],
)
def test_reasons(opset, build, reason):
    net = Net(opset)
    (found,) = refusals(net.model(build(net, net.input("x", (1, 1, 6))))).values()
    assert reason in found


def test_an_input_that_is_not_numbers_is_refused_by_name():
    net = Net()
    net.inputs.append(helper.make_tensor_value_info("words", TensorProto.STRING, ["n", "m"]))
    assert list(refusals(net.model(net.Identity("words")))) == ["words"]


def test_a_registered_operator_gets_operands_and_attributes(monkeypatch):
    monkeypatch.setattr(custom, "_converters", {})
    custom.register("com.example", "Affine", lambda x, absent, *, gain, how: x * gain if how == "mul" else x)
    net = Net()
    model = net.model(net.Affine(net.input("x", (2,)), None, gain=3.0, how="mul", domain="com.example", name="mine"))
    (y,) = ir.evaluate_module(import_onnx(model, ImportOptions()), {"x": np.float32([1, 2])})
    assert y.tolist() == [3, 6]
    custom.register("com.example", "Affine", lambda x, absent, *, gain: x)
    assert "'how'" in refusals(model)["mine"]


def symbolic():
    net = Net()
    return net.model(net.Add(net.input("x", ("batch", "width")), net.input("y", ("batch", "width"))))


def test_a_symbol_bound_on_one_input_holds_for_the_others():
    module = import_onnx(symbolic(), ImportOptions({"x": (3, 5)}))
    assert module.inputs["y"].shape == (3, 5)


@pytest.mark.parametrize("batch", ["N", None, -1, "?"])
def test_an_open_batch_becomes_one_with_a_notice(batch):
    net, notices = Net(), []
    module = import_onnx(net.model(net.Relu(net.input("x", (batch, 4)))), ImportOptions(notify=notices.append))
    assert module.inputs["x"].shape == (1, 4)
    assert len(notices) == 1 and "'x'" in notices[0]


@pytest.mark.parametrize(
    "shapes, message",
    [
        (None, r"'x' \[batch, width\] and 'y' \[batch, width\] open.*input_shapes"),
        ({"z": (1, 2)}, "'z', which is not an input.*'x', 'y'"),
        ({"x": (1, 2, 3)}, "fixes it as"),
        ({"x": (1, -1)}, "whole numbers"),
        ({"x": 4}, "whole numbers"),
        ({"x": (10**6, 10**6)}, "limit is 2 GiB"),
    ],
)
def test_bad_input_shapes(shapes, message):
    with pytest.raises(OfframpError, match=message):
        import_onnx(symbolic(), ImportOptions(shapes))
