"""Seeded random graphs over selections, against ONNX Runtime: padding must never reach a result."""

import os

import numpy as np
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

import offramp
from offramp.frontends import ImportOptions
from offramp.frontends.onnx import import_onnx
from offramp.ir.passes import simplify
from offramp.tasks.scoring import module_runner
from support.onnx_models import Net, onnxruntime_session

ROUNDS = int(os.environ.get("OFFRAMP_BOUNDED_ROUNDS", "1"))
ROWS, END = 5, 2**63 - 1
SOURCE_FAILS = (ort_errors.Fail, ort_errors.InvalidArgument, ort_errors.RuntimeException)


def count(n, x):
    return n.Slice(n.Shape(x), [0], [1])


def column(n, x):
    return n.Gather(x, 0, axis=1)


def places(n, x):
    """A row number for each row of `x`, from either end."""
    return n.Where(n.Greater(column(n, x), 0.0), 0, -1)


def as_rows(n, numbers):
    return n.Expand(n.Unsqueeze(n.Cast(numbers, to=1), [1]), [1, 2])


def select(n, x, y):
    return n.Compress(x, n.Greater(column(n, y), float(n.rng.uniform(-1, 1))), axis=0)


# Each takes two tensors [rows, 2] and gives another.
STEPS = [
    select,
    lambda n, x, y: select(n, x, x),
    lambda n, x, y: n.Compress(x, [True, False, True], axis=0),
    lambda n, x, y: n.Compress(x, n.Equal(column(n, x), n.ReduceMax(column(n, x))), axis=0),
    lambda n, x, y: n.Gather(x, n.Squeeze(n.NonZero(n.Less(column(n, y), 0.5)), [0])),
    lambda n, x, y: n.Cast(n.Transpose(n.NonZero(n.Greater(x, 0.0))), to=1),
    lambda n, x, y: n.Sub(x, y),
    lambda n, x, y: n.Max(x, y, n.Neg(x)),
    lambda n, x, y: n.Mean(x, y),
    lambda n, x, y: n.Where(n.Greater(x, 0.0), y, x),
    lambda n, x, y: n.PRelu(x, y),
    lambda n, x, y: n.Div(1.0, n.Add(n.Abs(x), 0.5)),
    lambda n, x, y: n.Expand(x, n.Shape(y)),
    lambda n, x, y: n.Concat(x, y, axis=0),
    lambda n, x, y: n.Slice(n.Concat(x, n.Neg(x), axis=1), [1], [3], [1]),
    lambda n, x, y: n.Slice(x, [int(n.rng.integers(-3, 3))], [n.rng.choice([-1, 1, 2, 4, END])]),
    lambda n, x, y: n.Slice(x, [int(n.rng.integers(-3, 3))], [END], [0], [2]),
    lambda n, x, y: n.Slice(x, [0], count(n, y)),
    lambda n, x, y: n.Slice(x, n.Sub(count(n, y), [2]), [END]),
    lambda n, x, y: n.Slice(x, n.Neg(count(n, y)), [END]),
    lambda n, x, y: n.Pad(x, [int(n.rng.integers(-1, 2)), 0, int(n.rng.integers(-1, 3)), 0], 3.0),
    lambda n, x, y: n.Tile(n.ReduceSum(x, [0]), n.Concat(count(n, y), [1], axis=0)),
    lambda n, x, y: n.node(n.rng.choice(["ReduceSum", "ReduceProd", "ReduceL2", "ReduceSumSquare"]), x, [0]),
    lambda n, x, y: n.node(n.rng.choice(["ReduceMean", "ReduceMin", "ReduceLogSumExp"]), x, [0]),
    lambda n, x, y: n.Cast(n.ArgMax(x, axis=0), to=1),
    lambda n, x, y: n.node(n.rng.choice(["Softmax", "LogSoftmax", "Hardmax"]), x, axis=int(n.rng.integers(2))),
    lambda n, x, y: n.LpNormalization(x, axis=0),
    lambda n, x, y: n.CumSum(x, 0, exclusive=int(n.rng.integers(2))),
    lambda n, x, y: n.TopK(x, n.Min(count(n, x), count(n, y)), axis=0, outputs=2, largest=int(n.rng.integers(2)))[0],
    lambda n, x, y: n.TopK(x, [1], axis=0, outputs=2)[0],
    lambda n, x, y: n.MatMul(n.Transpose(x), y),
    lambda n, x, y: n.Gemm(x, n.weights(2, 2), y),
    lambda n, x, y: n.Einsum(x, y, equation="ij,ij->ij"),
    lambda n, x, y: n.Squeeze(n.MatMul(n.Unsqueeze(x, [1]), n.Tile(n.Unsqueeze(y, [2]), [1, 1, 2])), [1]),
    lambda n, x, y: n.Gather(x, places(n, y)),
    lambda n, x, y: n.Gather(x, [-1, 0]),
    lambda n, x, y: n.GatherND(x, n.Unsqueeze(places(n, y), [1])),
    lambda n, x, y: as_rows(n, n.GatherND(x, n.Cast(as_rows(n, places(n, y)), to=7))),
    lambda n, x, y: n.GatherElements(x, n.Cast(as_rows(n, places(n, y)), to=7), axis=0),
    lambda n, x, y: n.ScatterND(x, n.Unsqueeze(places(n, y), [1]), y, reduction="add"),
    lambda n, x, y: n.ScatterND(x, [[-1]], [[7.0, 8.0]]),
    lambda n, x, y: n.ScatterElements(x, n.Cast(as_rows(n, places(n, y)), to=7), y, reduction="add"),
    lambda n, x, y: n.Reshape(n.Reshape(x, [-1]), [-1, 2]),
    lambda n, x, y: n.Reshape(x, n.Shape(y)),
    lambda n, x, y: n.Transpose(n.Add(n.Transpose(x), column(n, y))),
    lambda n, x, y: n.Resize(x, None, [2.0, 1.0]),
    lambda n, x, y: n.Squeeze(n.Slice(n.DFT(n.Unsqueeze(x, [0])), [0], [2], [2]), [0]),
    lambda n, x, y: n.ReverseSequence(x, [1, 1]),
    lambda n, x, y: n.Trilu(x, upper=0),
    lambda n, x, y: as_rows(n, n.Range(0, n.Squeeze(count(n, x)), 2)),
    lambda n, x, y: n.Mul(x, n.Cast(n.Size(y), to=1)),
    lambda n, x, y: n.ConstantOfShape(n.Shape(x)),
    lambda n, x, y: n.OneHot(places(n, x), 2, [0.0, 1.0]),
    lambda n, x, y: n.LayerNormalization(x, [1.0, 2.0], epsilon=0.1),
]


def random_model(seed):
    net = Net(opset=18, seed=seed)
    x, y = net.input("x", (ROWS, 2)), net.input("y", (ROWS, 2))
    tensors = [x, select(net, y, y), select(net, x, x)]
    for step in [*net.rng.choice(STEPS, net.rng.integers(3)), STEPS[seed % len(STEPS)]]:
        tensors.append(step(net, *net.rng.permutation([tensors[-1], net.rng.choice(tensors)]).tolist()))
    return net, net.model(tensors[-1])


@pytest.mark.parametrize("first", range(0, 3 * len(STEPS) * ROUNDS, len(STEPS)))
def test_results_equal_onnx_runtimes_or_the_model_is_refused(first):
    compared, wrong = 0, []
    for seed in range(first, first + len(STEPS)):
        net, model = random_model(seed)
        try:
            session = onnxruntime_session(model)
            run = module_runner(simplify(import_onnx(model, ImportOptions())))
        except (offramp.OfframpError, *SOURCE_FAILS):
            continue
        for shift in np.linspace(-1.2, 1.2, 12):
            feed = {name: array + np.float32(shift * net.rng.choice([1, 1, -1])) for name, array in net.feed().items()}
            try:
                (wanted,) = session.run(None, feed)
            except SOURCE_FAILS:
                continue
            if np.isfinite(wanted).all():
                compared += 1
                try:
                    (got,) = run(feed).values()
                    np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4, strict=True)
                except (offramp.OfframpError, AssertionError) as error:
                    wrong.append((seed, [node.op_type for node in model.graph.node[6:]], " ".join(str(error).split())))
                    break
    assert not wrong
    assert compared > 3 * len(STEPS)
