"""Results whose length depends on the data, and what exporters put after them, against ONNX Runtime and LiteRT."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import offramp
from offramp import ir
from offramp.deploy.loader.bundle import BoundReached
from offramp.frontends import ImportOptions
from offramp.frontends.onnx import import_onnx
from offramp.frontends.tflite import import_tflite
from offramp.ir.passes import simplify
from offramp.ir.text import format_module, parse_module
from offramp.tasks.scoring import module_runner
from support.onnx_models import Net, run_onnxruntime
from support.tflite_models import Graph, litert, options

END = 2**63 - 1
ROWS = 12
THRESHOLDS = (-9, -0.5, 0.4, 1.1, 9)  # from every row to none


def assert_same(got, wanted):
    assert [(x.shape, x.dtype) for x in got] == [(x.shape, x.dtype) for x in wanted]
    for actual, expected in zip(got, wanted, strict=True):
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=1e-5, atol=1e-5)


def assert_matches(module, feeds, oracle):
    ir.verify(module)
    runners = [module_runner(form) for form in (module, parse_module(format_module(simplify(module))))]
    for feed in feeds:
        for runner in runners:
            assert_same(list(runner(feed).values()), oracle(feed))


def selected(thresholds=THRESHOLDS):
    """A net, the rows of x [12, 3] whose first column is over a live threshold, their indices, and feeds."""
    net = Net(opset=18)
    x, threshold = net.input("x", (ROWS, 3)), net.input("threshold", ())
    indices = net.Squeeze(net.NonZero(net.Greater(net.Gather(x, 0, axis=1), threshold)), [0])
    feed = net.feed()
    return net, net.Gather(x, indices), indices, [feed | {"threshold": np.array(t, "float32")} for t in thresholds]


def count(net, rows):
    return net.Slice(net.Shape(rows), [0], [1])


def empty_or(net, rows, indices):
    """torchvision's guard around its suppression."""

    def body(node):
        return helper.make_graph([node], "body", [], [helper.make_empty_tensor_value_info(node.output[0])])

    nothing = helper.make_node("Constant", [], ["nothing"], value=helper.make_tensor("", TensorProto.INT64, [0], []))
    flag = net.Equal(net.ReduceProd(net.Shape(rows), keepdims=0), 0)
    return net.If(flag, then_branch=body(nothing), else_branch=body(helper.make_node("Neg", [indices], ["some"])))


TAILS = {
    "arithmetic": lambda n, r, i: n.Div(n.Sigmoid(r), n.Unsqueeze(n.Cast(n.Add(i, 1), to=1), [1])),
    "transposed": lambda n, r, i: n.Unsqueeze(n.Transpose(r), [0]),
    "flattened": lambda n, r, i: n.Reshape(r, [-1]),
    "regrouped": lambda n, r, i: n.Reshape(n.Reshape(r, [-1]), [1, -1, 3]),
    "shape": lambda n, r, i: n.Shape(r),
    "size": lambda n, r, i: n.Size(r),
    "first": lambda n, r, i: n.Slice(r, [0], [5]),
    "one": lambda n, r, i: n.Slice(r, [0], [1]),
    "last": lambda n, r, i: n.Slice(r, [-2], [END]),
    "inner": lambda n, r, i: n.Slice(r, [1, 1], [-1, 3], [0, 1], [2, 1]),
    "columns reversed": lambda n, r, i: n.Slice(r, [-1], [-END], [1], [-1]),
    "prefix of another": lambda n, r, i: n.Slice("x", [0], count(n, r)),
    "rest of another": lambda n, r, i: n.Slice("x", count(n, r), [END]),
    "side by side": lambda n, r, i: n.Concat(r, n.Neg(r), axis=1),
    "end to end": lambda n, r, i: n.Concat(r, "x", n.Slice(r, [0], [2]), r, axis=0),
    "padded and cut": lambda n, r, i: n.Slice(n.Pad(r, [1, 1, 4, 0], 7.0), [0], [4]),
    "padded to a size": lambda n, r, i: n.Pad(r, n.Concat([0, 0], n.Sub([20], count(n, r)), [0], axis=0)),
    "numbered": lambda n, r, i: n.Add(n.Range(0, n.Squeeze(count(n, r)), 1), i),
    "filled": lambda n, r, i: n.Concat(n.ConstantOfShape(n.Concat(count(n, r), [2], axis=0)), r, axis=1),
    "expanded": lambda n, r, i: n.Expand([[1.0, 2.0]], n.Concat(count(n, r), [1], axis=0)),
    "tiled": lambda n, r, i: n.Tile([[1.0, 2.0]], n.Concat(count(n, r), [2], axis=0)),
    "summed": lambda n, r, i: n.ReduceSum(r, [0]),
    "running sum": lambda n, r, i: n.CumSum(r, 0),
    "best": lambda n, r, i: n.TopK(r, n.Min(count(n, r), [4]), axis=0, outputs=2)[1],
    "dense": lambda n, r, i: n.MatMul(r, n.weights(3, 5)),
    "selected again": lambda n, r, i: n.Compress(r, n.Less(n.Gather(r, 1, axis=1), 0.3), axis=0),
    "coordinates": lambda n, r, i: n.GatherND(r, n.Transpose(n.NonZero(n.Greater(r, 0.0)))),
    "scattered": lambda n, r, i: n.ScatterND("x", n.Unsqueeze(i, [1]), n.Neg(r)),
    "guarded": empty_or,
}
NEED_A_ROW = {
    "final row": lambda n, r, i: n.Gather(r, -1),
    "maximum": lambda n, r, i: n.ReduceMax(n.Sub(r, 9.0), [0]),
    "mean": lambda n, r, i: n.ReduceMean(r, [0]),
    "argmin": lambda n, r, i: n.ArgMin(r),
    "softmax": lambda n, r, i: n.Softmax(r, axis=0),
    "gram": lambda n, r, i: n.MatMul(n.Transpose(r), r),
    "by shape": lambda n, r, i: n.Reshape(r, n.Concat(count(n, r), [-1, 1], axis=0)),
    "by element": lambda n, r, i: n.GatherElements(r, n.ArgMax(r, axis=1), axis=1),
}


@pytest.mark.parametrize("name", [*TAILS, *NEED_A_ROW])
def test_what_follows_a_selection(name):
    net, rows, indices, feeds = selected(THRESHOLDS if name in TAILS else THRESHOLDS[:3])
    model = net.model((TAILS | NEED_A_ROW)[name](net, rows, indices))
    module = import_onnx(model, ImportOptions())
    assert_matches(module, feeds, lambda feed: run_onnxruntime(model, feed))
    if name.startswith("padded"):
        assert not module.lengths


@pytest.mark.parametrize(
    "tail",
    [
        lambda n, r: n.Slice(r, [-1], [-END], [0], [-1]),
        lambda n, r: n.MatMul(r, n.Transpose(r)),
        lambda n, r: n.Reshape(n.Transpose(r), [-1]),
        lambda n, r: n.Tile(r, [2, 1]),
        lambda n, r: n.EyeLike(r),
        lambda n, r: n.Pad(r, [0, 0, 1, 0], mode="edge"),
        lambda n, r: n.Split(r, num_outputs=2, outputs=2)[0],
        lambda n, r: n.ReduceMean(n.Cast(r, to=7), [0]),
        lambda n, r: n.Add(r, np.ones((5, 3), "float32")),
    ],
)
def test_what_would_take_padding_for_data_is_refused(tail):
    net, rows, _, _ = selected()
    with pytest.raises(offramp.UnsupportedError, match="length depends on the data"):
        import_onnx(net.model(tail(net, rows)), ImportOptions())


def test_a_window_of_known_size_at_a_live_offset_has_a_fixed_shape():
    net = Net()
    start = net.input("start", (1,), "int64")
    model = net.model(net.Slice(net.input("x", (2, 9)), start, net.Add(start, [4]), [1], [2]))
    module, x = import_onnx(model, ImportOptions()), net.feed()["x"]
    assert not module.lengths
    feeds = [{"x": x, "start": np.array([at])} for at in (0, 5, -7)]
    assert_matches(module, feeds, lambda feed: run_onnxruntime(model, feed))
    for outside in (8, -2, -12):  # the source would give fewer columns
        with pytest.raises(offramp.OfframpError, match="out of range"):
            module_runner(module)({"x": x, "start": np.array([outside])})


def random_boxes(rng, *shape):
    """Crowded, and given by either diagonal."""
    corner = rng.uniform(0, 1, (*shape, 2))
    return np.concatenate([corner, corner + rng.uniform(-0.8, 0.8, (*shape, 2))], -1).astype("float32")


@pytest.mark.parametrize("seed", range(8))
def test_onnx_suppression(seed):
    net, (images, classes) = Net(seed=seed), [(1, 1), (2, 3)][seed % 2]
    per_class = [[2], [END], net.input("most", (1,), "int64") if seed % 4 == 2 else None, [0]][seed % 4]
    operands = net.input("boxes", (images, 20, 4)), net.input("scores", (images, classes, 20)), per_class
    thresholds = net.input("overlap", (1,)), net.input("floor", (1,)) if seed < 6 else None
    model = net.model(net.NonMaxSuppression(*operands, *thresholds, center_point_box=int(seed in (4, 5))))
    boxes = random_boxes(net.rng, images, 20)
    feeds = [net.feed() | {"boxes": boxes, "overlap": np.float32([overlap])} for overlap in (0, 0.1, 0.5, 1)]
    assert_matches(import_onnx(model, ImportOptions()), feeds, lambda feed: run_onnxruntime(model, feed))


def test_a_bundle_trims_its_outputs_and_fails_where_a_step_passes_its_bound(tmp_path):
    """As Ultralytics exports it: a threshold, suppression among what is left, and the first few of that."""
    net = Net()
    boxes, scores = net.input("boxes", (40, 4)), net.input("scores", (40,))
    passed = net.Transpose(net.NonZero(net.Greater(scores, 0.0)))
    boxes, scores = net.GatherND(boxes, passed), net.GatherND(scores, passed)
    picks = net.NonMaxSuppression(net.Unsqueeze(boxes, [0]), net.Unsqueeze(scores, [0, 1]), [END], [0.2])
    picks = net.Slice(net.Squeeze(net.Gather(picks, [2], axis=1), [1]), [0], [9])
    rows = net.Concat(net.Gather(boxes, picks), net.Unsqueeze(net.Gather(scores, picks), [1]), axis=1)
    path = net.save(tmp_path / "model.onnx", rows, picks)
    offramp.compile(path, tmp_path / "out", offload=False, max_length=25)
    with offramp.load(tmp_path / "out") as model:
        assert [port.shape for port in model.outputs] == [(9, 5), (9,)]
        feed = net.feed() | {"boxes": random_boxes(net.rng, 40)}
        for shift in (-9, -1, -0.2):
            shifted = feed | {"scores": feed["scores"] + np.float32(shift)}
            assert_same(model.run(shifted), run_onnxruntime(path, shifted))
        with pytest.raises(offramp.OfframpError, match="more than --max-length"):
            model.run(feed | {"scores": feed["scores"] + 9})


def test_nothing_is_cut_unless_asked_and_then_only_an_output_is():
    net = Net(opset=18)
    places, full = net.NonZero(net.input("x", (120, 120))), {"x": np.ones((120, 120), "float32")}
    centre = net.model(net.ReduceMean(net.Cast(places, to=1), [1], keepdims=0))
    assert_same(list(module_runner(import_onnx(centre, ImportOptions()))(full).values()), [np.float32([59.5, 59.5])])
    with pytest.raises(offramp.OfframpError, match="more than --max-length"):
        module_runner(import_onnx(centre, ImportOptions(max_length=7)))(full)
    with pytest.warns(BoundReached):
        (first,) = module_runner(import_onnx(net.model(places), ImportOptions(max_length=7)))(full).values()
    assert first.tolist() == [[0] * 7, list(range(7))]


@pytest.mark.parametrize("join", [lambda n, a, b: n.Sub(a, b), lambda n, a, b: n.Concat(a, b, axis=1)])
def test_lengths_that_the_source_could_not_pair_fail_the_run(join):
    net = Net()
    x = net.input("x", (6, 1))
    parts = [net.Compress(x, net.Squeeze(test(x, 2.5), [1]), axis=0) for test in (net.Less, net.Greater)]
    run = module_runner(import_onnx(net.model(join(net, *parts)), ImportOptions()))
    with pytest.raises(offramp.OfframpError, match="two lengths"):
        run({"x": np.arange(1, 7, dtype="float32")[:, None]})


@pytest.mark.parametrize("sigma", [None, 0.0, 0.3])
@pytest.mark.parametrize("live_size", [False, True])
def test_tflite_suppression_and_the_slice_by_its_count(sigma, live_size):
    graph, rng = Graph(), np.random.default_rng(0)
    boxes, scores = graph.input(random_boxes(rng, 20)), graph.input(rng.random(20, "float32"))
    size = graph.input(7, name="size") if live_size else 7
    operands = [boxes, scores, size, 0.3, graph.input(0.0, name="floor"), *([] if sigma is None else [sigma])]
    kind, results = ("V4", ["int32"] * 2) if sigma is None else ("V5", ["int32", "float32", "int32"])
    picks, *_, found = outputs = graph.op(f"NON_MAX_SUPPRESSION_{kind}", operands, out=results)
    valid = graph.op("SLICE", [picks, [0], graph.op("RESHAPE", [found, [1]])])
    data = graph.finish(*outputs, graph.op("GATHER", [boxes, valid], options("Gather")))
    feeds = [graph.feed | {"floor": np.array(floor, "float32")} for floor in (0, 0.7, 2)]
    assert_matches(import_tflite(data, ImportOptions(max_length=50)), feeds, lambda feed: litert(data, [feed])[0])


def test_tflite_where_and_what_follows_it():
    graph = Graph()
    x = graph.input(np.random.default_rng(0).normal(size=(4, 5)).astype("float32"))
    places = graph.op("WHERE", [graph.op("GREATER", [x, graph.input(0.0, name="floor")], out="bool")], out="int64")
    values = graph.op("GATHER_ND", [x, places])
    shape = graph.op("SHAPE", [values], options("Shape", out_type=2), out="int32")
    columns = options("StridedSlice", begin_mask=1, shrink_axis_mask=2)
    missing = graph.op("SUB", [graph.constant([20]), shape], options("Sub"))
    pads = graph.op("PACK", [graph.constant([0]), missing], options("Pack", values_count=2, axis=1))
    outputs = [
        places,
        graph.op("STRIDED_SLICE", [places, [0, -1], [3, 0], [1, 1]], columns),
        graph.op("CONCATENATION", [values, graph.op("FILL", [shape, 2.0], out="float32")], options("Concatenation")),
        graph.op("PAD", [values, pads]),
    ]
    data = graph.finish(*outputs)
    feeds = [graph.feed | {"floor": np.array(floor, "float32")} for floor in (-9, 0.5, 1)]
    module = import_tflite(data)
    assert_matches(module, feeds, lambda feed: litert(data, [feed])[0])
    assert len(module.lengths) == 3
