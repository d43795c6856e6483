"""Control flow, variables and recurrent layers, over several runs."""

import numpy as np
import pytest

import offramp
from offramp.errors import UnsupportedError
from offramp.frontends.tflite import import_tflite
from support.tflite_models import RELU, TANH, Graph, Spec, litert, options
from support.tflite_oracle import assert_matches_litert

BATCH, STEPS, FEATURES, UNITS = 2, 4, 3, 5


@pytest.fixture
def normal():
    rng = np.random.default_rng(2)
    return lambda *shape: rng.normal(0, 0.7, shape).astype(np.float32)


def fresh_feeds(graph, normal):
    return [{name: normal(*array.shape) for name, array in graph.feed.items()} for _ in range(3)]


def lstm_weights(normal, coupled=False, peephole=False, width=UNITS, features=FEATURES):
    def gates(*shape, count=4):
        return [None if coupled and not gate else normal(*shape) for gate in range(count)]

    peepholes = gates(UNITS, count=3) if peephole else [None] * 3
    projection = [normal(width, UNITS), normal(width)] if width != UNITS else [None] * 2
    return [*gates(UNITS, features), *gates(UNITS, width), *peepholes, *gates(UNITS), *projection]


def sequence(graph, normal, time_major):
    return graph.input(normal(STEPS, BATCH, FEATURES) if time_major else normal(BATCH, STEPS, FEATURES))


@pytest.mark.parametrize("time_major", [False, True, None], ids=["batch-major", "time-major", "one-step"])
@pytest.mark.parametrize("variant", [{}, {"coupled": True}, {"peephole": True}, {"width": 2}, {"norm": True}], ids=str)
def test_lstm(normal, time_major, variant):
    graph, variant = Graph(), dict(variant)
    norms = [normal(UNITS) for _ in range(4)] if variant.pop("norm", False) else [None] * 4
    state = [graph.variable((BATCH, variant.get("width", UNITS))), graph.variable((BATCH, UNITS))]
    rest = [*lstm_weights(normal, **variant), *state, *norms]
    settings = {"fused_activation_function": TANH, "cell_clip": 0.6, "proj_clip": 0.7}
    if time_major is None:
        y = graph.op("LSTM", [graph.input(normal(BATCH, FEATURES)), *rest], options("LSTM", **settings))
    else:
        table = options("UnidirectionalSequenceLSTM", time_major=time_major, **settings)
        y = graph.op("UNIDIRECTIONAL_SEQUENCE_LSTM", [sequence(graph, normal, time_major), *rest], table)
    assert len(assert_matches_litert(graph.finish(y), fresh_feeds(graph, normal)).state) == 2


def test_integer_lstm(normal):
    graph, source, hidden = Graph(), Spec("int8", 0.02, 3), Spec("int8", 2**-7, -1)

    def codes(*shape):
        return (normal(*shape) * 50).clip(-127, 127).astype(np.int8)

    x = graph.input(codes(1, STEPS, FEATURES), source)
    weights = [graph.constant(codes(UNITS, width), Spec("int8", 0.01)) for width in [FEATURES] * 4 + [UNITS] * 4]
    biases = [graph.constant(codes(UNITS).astype(np.int32) * 40, Spec("int32", 0.0002)) for _ in range(4)]
    state = [graph.variable((1, UNITS), hidden), graph.variable((1, UNITS), Spec("int16", 2**-12))]
    operands = [x, *weights, None, None, None, *biases, None, None, *state, None, None, None, None]
    scratch = [graph.tensor(spec, (0,)) for spec in [*["float32"] * 4, hidden]]
    table = options("UnidirectionalSequenceLSTM", fused_activation_function=TANH)
    y = graph.op("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, table, hidden, intermediates=scratch)
    assert_matches_litert(graph.finish(y), [graph.feed] * 2, codes=2)


# LiteRT's batch-major LSTM gives garbage for merged outputs past the first batch item, so it is no oracle for those.
@pytest.mark.parametrize(
    ("time_major", "merge", "auxiliary"),
    [(False, False, "none"), (False, False, "stacked"), (True, True, "stacked"), (True, False, "parallel")],
)
@pytest.mark.parametrize("kind", ["LSTM", "RNN"])
def test_bidirectional(normal, kind, time_major, merge, auxiliary):
    graph = Graph()
    x = sequence(graph, normal, time_major)
    other = None if auxiliary == "none" else sequence(graph, normal, time_major)
    extra = [normal(UNITS, FEATURES) if auxiliary == "stacked" else None for _ in range(8 if kind == "LSTM" else 2)]
    if kind == "LSTM":
        cells = [*lstm_weights(normal), *lstm_weights(normal), *(graph.variable((BATCH, UNITS)) for _ in range(4))]
    else:
        cells = [
            operand
            for _ in range(2)
            for operand in (
                normal(UNITS, FEATURES),
                normal(UNITS, UNITS),
                normal(UNITS),
                graph.variable((BATCH, UNITS)),
            )
        ]
    settings = {"fused_activation_function": TANH, "time_major": time_major, "merge_outputs": merge}
    table = options(f"BidirectionalSequence{kind}", **settings)
    outputs = graph.op(f"BIDIRECTIONAL_SEQUENCE_{kind}", [x, *cells, other, *extra], table, ["float32"] * (2 - merge))
    assert_matches_litert(graph.finish(*outputs), fresh_feeds(graph, normal))


def test_rnn_and_svdf(normal):
    graph, activation = Graph(), {"fused_activation_function": RELU}
    step, steps = graph.input(normal(BATCH, FEATURES)), sequence(graph, normal, False)
    weights = [normal(UNITS, FEATURES), normal(UNITS, UNITS), normal(UNITS)]
    first, second, history = graph.variable((BATCH, UNITS)), graph.variable((BATCH, UNITS)), graph.variable((BATCH, 18))
    outputs = [
        graph.op("RNN", [step, *weights, first], options("RNN", **activation)),
        graph.op("UNIDIRECTIONAL_SEQUENCE_RNN", [steps, *weights, second], options("SequenceRNN", **activation)),
        graph.op(
            "SVDF", [step, normal(6, FEATURES), normal(6, 3), normal(3), history], options("SVDF", rank=2, **activation)
        ),
    ]
    assert_matches_litert(graph.finish(*outputs), fresh_feeds(graph, normal))


def counted_loop(graph, limit, carried, shapes, step):
    """`step(body, counter, next counter, *carried)` gives the new carried tensors."""
    condition, body = graph.subgraph(), graph.subgraph()
    (seen, *_), (counter, *params) = (
        [part.parameter("int32"), *(part.parameter(x.spec, shape) for x, shape in zip(carried, shapes, strict=True))]
        for part in (condition, body)
    )
    following = body.op("ADD", [counter, 1])
    table = options(
        "While",
        cond_subgraph_index=condition.returns(condition.op("LESS", [seen, limit], out="bool")),
        body_subgraph_index=body.returns(following, *step(body, counter, following, *params)),
    )
    return graph.op("WHILE", [0, *carried], table, ["int32", *(x.spec for x in carried)])[1:]


def list_writing_loop(normal, skip=0):
    """Keras's recurrent layers convert to this: each step is spliced between two slices of a list."""

    def step(body, counter, following, items, source, weights):
        def vector(first, rest):
            return body.op("CONCATENATION", [body.op("RESHAPE", [first, [1]]), [rest]], options("Concatenation"))

        row = body.op(
            "STRIDED_SLICE", [source, vector(counter, 0), vector(following, 3), [1, 1]], options("StridedSlice")
        )
        item = body.op("FULLY_CONNECTED", [row, weights, None], options("FullyConnected"))
        head = body.op("SLICE", [items, [0, 0], vector(counter, -1)])
        tail = body.op("SLICE", [items, vector(body.op("ADD", [following, skip]), 0), [-1, -1]])
        return body.op("CONCATENATION", [head, item, tail], options("Concatenation")), source, weights

    graph = Graph()
    carried = [graph.constant(normal(5, 2)), graph.input(normal(5, 3)), graph.constant(normal(2, 3))]
    return graph, graph.finish(counted_loop(graph, 4, carried, [(5, 2), (5, 3), (2, 3)], step)[0])


def test_a_loop_writes_a_list_and_keeps_its_weights_constant(normal):
    graph, data = list_writing_loop(normal)
    module = assert_matches_litert(data, [graph.feed])
    assert [node.inputs[1].is_constant for node in module.main.walk() if node.op == "dense"] == [True]


def test_a_splice_that_changes_the_length_is_refused(normal):
    with pytest.raises(UnsupportedError, match=r"CONCATENATION.*depends on the data"):
        import_tflite(list_writing_loop(normal, skip=1)[1])


def test_a_growing_tensor_is_refused(normal):
    graph = Graph()

    def step(body, _, __, x):
        return [body.op("CONCATENATION", [x, x], options("Concatenation"))]

    with pytest.raises(UnsupportedError, match=r"WHILE.*\[2\] and \[4\]"):
        import_tflite(graph.finish(*counted_loop(graph, 3, [graph.input(normal(2))], [(2,)], step)))


def handle(graph, name):
    return graph.op("VAR_HANDLE", [], options("VarHandle", container="", shared_name=name), "resource")


def read(graph, name):
    return graph.op("READ_VARIABLE", [handle(graph, name)], out=graph.tensor("float32", (3,)))


def assign(graph, name, value):
    graph.op("ASSIGN_VARIABLE", [handle(graph, name), value], out=[])


def accumulator(normal):
    """Adds the input to a variable in one branch and in a loop, and scales it by a variable that never changes."""
    graph = Graph()
    start, then, otherwise = (graph.subgraph() for _ in range(3))
    assign(start, "total", normal(3))
    assign(start, "gain", normal(3))
    graph.op("CALL_ONCE", [], options("CallOnce", init_subgraph_index=start.returns()), [])
    x, flag = graph.input(normal(3)), graph.input([True])

    def add(part, amount):
        assign(part, "total", part.op("ADD", [read(part, "total"), amount]))
        return amount

    branches = options(
        "If",
        then_subgraph_index=then.returns(then.op("ABS", [add(then, then.parameter("float32", (3,)))])),
        else_subgraph_index=otherwise.returns(otherwise.op("NEG", [otherwise.parameter("float32", (3,))])),
    )
    chosen = graph.op("IF", [flag, x], branches, "float32")
    counted_loop(graph, 2, [chosen], [(3,)], lambda body, _, __, amount: [body.op("TANH", [add(body, amount)])])
    data = graph.finish(graph.op("MUL", [read(graph, "total"), read(graph, "gain")]))
    return data, [{"x0": normal(3), "x1": np.array([flag])} for flag in (True, False, True)]


def test_variables_last_between_runs_and_pass_through_control_flow(normal):
    assert len(assert_matches_litert(*accumulator(normal)).state) == 1


def test_a_bundle_keeps_its_variables_until_it_is_reset(normal, tmp_path):
    data, feeds = accumulator(normal)
    (tmp_path / "model.tflite").write_bytes(data)
    offramp.compile(tmp_path / "model.tflite", tmp_path / "bundle", offload=False)
    model = offramp.load(tmp_path / "bundle")
    for _ in range(2):
        np.testing.assert_allclose([model.run(feed) for feed in feeds], litert(data, feeds), atol=1e-5)
        model.reset()


def test_a_variable_without_a_value_is_refused():
    graph = Graph()
    with pytest.raises(UnsupportedError, match="'total' is read before it is given a value"):
        import_tflite(graph.finish(read(graph, "total")))


def test_a_composite_is_its_decomposition(normal):
    graph = Graph()
    inner = graph.subgraph()
    index = inner.returns(inner.op("TANH", [inner.parameter("float32", (3,))]))
    table = options(
        "StableHLOComposite", name="odml.example", decomposition_subgraph_index=index, composite_attributes=[]
    )
    y = graph.op("STABLEHLO_COMPOSITE", [graph.input(normal(3))], table)
    assert_matches_litert(graph.finish(y), [graph.feed])
