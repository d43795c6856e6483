"""If, Loop, Scan and the recurrent layers, against ONNX Runtime."""

import numpy as np
import pytest

from offramp.errors import UnsupportedError
from offramp.frontends import ImportOptions
from offramp.frontends.onnx import import_onnx
from support.onnx_models import Net


def ops_of(module):
    return [node.op for node in module.main.nodes]


def branch(build):
    net = Net()
    return net.graph(build(net))


def loop_body(build, shape=(3,)):
    """`build(net, step, going, carried)` returns the body's outputs."""
    net = Net()
    return net.graph(*build(net, net.input("i", (), "int64"), net.input("go", (), "bool"), net.input("v", shape)))


@pytest.mark.parametrize("flag", [True, False])
def test_a_live_if_reads_the_graph_around_it(check, flag):
    net = Net()
    x, weights = net.input("x", (2, 3)), net.weights(3)
    y = net.Neg(x)
    branches = {"then_branch": branch(lambda n: n.Mul(y, weights)), "else_branch": branch(lambda n: n.Identity(x))}
    module = check(net, net.If(net.input("flag", (), "bool"), **branches), feed={"flag": np.array(flag)})
    assert "if" in ops_of(module)


def test_a_constant_if_never_looks_at_its_other_branch(check):
    net = Net()
    x = net.input("x", ("batch", 3))
    flag = net.Equal(net.Gather(net.Shape(x), 0), 1)
    y = net.If(flag, then_branch=branch(lambda n: n.Squeeze(x, [0])), else_branch=branch(lambda n: n.Relu(x)))
    assert ops_of(check(net, y, feed=net.feed(x=(2, 3)))) == ["activation"]


def test_branches_of_different_shapes_are_refused():
    net = Net()
    x = net.input("x", (1, 3))
    branches = {"then_branch": branch(lambda n: n.Squeeze(x, [0])), "else_branch": branch(lambda n: n.Relu(x))}
    y = net.If(net.input("flag", (), "bool"), name="choose", **branches)
    with pytest.raises(UnsupportedError, match=r"choose \(If\).*\[3\] and \[1, 3\]"):
        import_onnx(net.model(y), ImportOptions())


@pytest.mark.parametrize("trips, going", [(0, True), (2, True), (50, True), (5, False)])
def test_a_loop_stops_at_its_trip_count_or_condition(check, trips, going):
    def doubling(n, i, go, v):
        doubled = n.Add(n.Abs(v), n.Abs(v))
        return n.Less(n.ReduceMax(doubled, keepdims=0), 100.0), doubled

    net = Net()
    y = net.Loop(
        net.input("n", (), "int64"), net.input("c", (), "bool"), net.input("x", (3,)), body=loop_body(doubling)
    )
    assert "while" in ops_of(check(net, y, feed={"n": np.array(trips), "c": np.array(going)}))


def stacking(n, i, go, v):
    total = n.Add(v, n.Cast(i, to=1))
    return n.Identity(go), total, n.Mul(total, total)


@pytest.mark.parametrize("trips", [1, 4])
def test_a_counted_loop_stacks_its_outputs(check, trips):
    net = Net()
    module = check(net, *net.Loop(trips, True, net.input("x", (3,)), body=loop_body(stacking), outputs=2))
    assert ("while" in ops_of(module)) == (trips > 1)


def test_stacked_outputs_of_a_live_trip_count_are_refused_with_the_hint():
    net = Net()
    outputs = net.Loop(net.input("n", (), "int64"), True, net.input("x", (3,)), body=loop_body(stacking), outputs=2)
    with pytest.raises(UnsupportedError, match="--outputs"):
        import_onnx(net.model(*outputs), ImportOptions())


def test_a_loop_whose_shapes_change_is_unrolled(check):
    def growing(n, i, go, v):
        at = n.Unsqueeze(i, [0])
        return n.Identity(go), n.Concat(v, n.Neg(n.Slice(v, at, n.Add(at, 2))), axis=0)

    net = Net()
    assert "while" not in ops_of(check(net, net.Loop(3, True, net.input("x", (3,)), body=loop_body(growing, None))))


def test_a_dequantized_value_leaves_its_range_inside_a_loop(check):
    net = Net()
    x = net.DequantizeLinear(net.input("x", (3,), "uint8"), 0.01, np.uint8(3))
    check(net, net.Loop(3, True, x, body=loop_body(lambda n, i, go, v: (n.Identity(go), n.Mul(v, 7.3)))))


def test_scan_with_axes_and_directions(check):
    body = Net()
    total = body.Add(body.input("s", (2,)), body.Mul(body.input("p", (2,)), body.input("q", (2,))))
    net = Net()
    operands = net.input("x", (2,)), net.input("y", (5, 2)), net.input("z", (2, 5))
    inputs = {"num_scan_inputs": 2, "scan_input_axes": [0, -1], "scan_input_directions": [1, 0]}
    stacks = {"scan_output_axes": [1, 0], "scan_output_directions": [0, 1]}
    check(
        net,
        *net.Scan(*operands, body=body.graph(total, body.Neg(total), body.Abs(total)), outputs=3, **inputs, **stacks),
    )


CELLS = [
    ("RNN", 1, {}),
    ("RNN", 1, {"clip": 0.4}),
    ("GRU", 3, {}),
    ("GRU", 3, {"linear_before_reset": 1, "clip": 0.7}),
    ("LSTM", 4, {}),
    ("LSTM", 4, {"input_forget": 1}),
    ("LSTM", 4, {"clip": 0.6}),
    ("LSTM", 4, {"activations": ["HardSigmoid", "Softsign", "LeakyRelu"]}),
]


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("op, gates, attributes", CELLS, ids=str)
def test_recurrent_layers_with_every_input(check, op, gates, attributes, direction):
    net, count = Net(14), 1 + (direction == "bidirectional")
    if "activations" in attributes:
        parameters = {"activation_alpha": [0.3, 0.1] * count, "activation_beta": [0.4] * count}
        attributes = parameters | {"activations": attributes["activations"] * count}
    weights = [net.weights(count, gates * 5, 4), net.weights(count, gates * 5, 5), net.weights(count, gates * 10)]
    operands = [net.input("x", (6, 3, 4)), *weights, net.input("lengths", (3,), "int32"), net.input("h", (count, 3, 5))]
    if op == "LSTM":
        operands += [net.input("c", (count, 3, 5)), net.weights(count, 15)]
    outputs = net.node(op, *operands, hidden_size=5, direction=direction, outputs=2 + (op == "LSTM"), **attributes)
    module = check(net, *outputs, feed={"lengths": np.int32([6, 2, 0])})
    assert ops_of(module).count("while") == ops_of(module).count("dense") == count
