"""Run by test_tensorflow.py in a process of its own: TensorFlow's threads and libraries would outstay a test."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from offramp import OfframpError, te
from offramp.deploy.writer import write_bundle
from offramp.tensorflow import OpModule
from support.programs import FACTORS, SIZE, assert_same, split_feed, split_program, split_result, summing_program


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    folder = tmp_path_factory.mktemp("split")
    write_bundle(split_program(), folder)
    return OpModule(folder, threads=2).func()


@pytest.fixture(scope="module")
def differences(tmp_path_factory):
    """Its output comes first among the arguments, and is one shorter than its input."""
    n, path = te.size("n"), tmp_path_factory.mktemp("te") / "differences.so"
    x = te.placeholder(n + 1, "int32", name="x")
    te.build([te.compute(n, lambda i: x[i + 1] - x[i], name="y"), x], name="differences").export_library(path)
    return OpModule(path)


def arrays(tensors):
    return [tensor.numpy() for tensor in tensors]


def test_a_bundle_runs_eagerly_from_many_threads(split):
    def check(seed):
        feed = split_feed(seed)
        assert_same(arrays(split(feed["x"], y=feed["y"])), split_result(feed))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(40)))


def test_two_bundles_of_one_shape_stay_apart(split, tmp_path):
    write_bundle(split_program(FACTORS + 1), tmp_path)
    feed = split_feed()
    assert_same(arrays(OpModule(tmp_path, threads=2).func()(**feed)), split_result(feed, FACTORS + 1))
    assert_same(arrays(split(**feed)), split_result(feed))


def test_it_is_a_real_operator_with_static_shapes_and_can_be_saved(split):
    module = tf.Module()
    module.call = tf.function(lambda x, y: split(x, y), input_signature=[tf.TensorSpec([None])] * 2)
    graph = module.call.get_concrete_function().graph
    types = {operation.type for operation in graph.get_operations()}
    assert "OfframpCall" in types and not any("PyFunc" in name for name in types)
    assert [output.shape for output in graph.outputs] == [(SIZE,)] * 2
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"'y' has shape \(3,\), and the model needs \(1001,\)"):
        module.call(FACTORS, FACTORS[:3])
    with pytest.raises(tf.errors.InvalidArgumentError, match="the sum is not a number"):
        module.call(FACTORS * np.nan, FACTORS)
    tf.saved_model.save(module, Path(os.environ["SAVED_MODEL"]))


def test_output_shapes_may_be_lists_or_tensors_and_are_checked(differences):
    squares = tf.constant([0, 1, 4, 9])
    assert differences.func("differences", [3], tf.int32)(squares).numpy().tolist() == [1, 3, 5]
    traced = tf.function(lambda x: differences.func(output_shape=tf.shape(x) - 1)(x), [tf.TensorSpec([None], tf.int32)])
    assert traced(squares).numpy().tolist() == [1, 3, 5]
    for shape in ([400], [-1], [2**62], [3, 1]):
        with pytest.raises(tf.errors.InvalidArgumentError):
            differences.func(output_shape=shape)(squares)


@pytest.mark.parametrize(
    ("attribute", "change", "message"),
    [
        ("features", {"s": b"future_isa"}, "this CPU lacks future_isa"),
        ("checksum", {"i": 1}, "was altered"),
        ("version", {"i": 2}, "newer Offramp"),
    ],
)
def test_a_saved_graph_that_cannot_run_here_is_refused(differences, attribute, change, message):
    traced = tf.function(lambda x: differences.func(output_shape=[1])(x)).get_concrete_function(tf.constant([1, 2]))
    (operation,) = [op for op in traced.graph.get_operations() if op.type == "OfframpCall"]
    node = operation.node_def
    node.attr[attribute].CopyFrom(tf.compat.v1.AttrValue(**change))
    with tf.Graph().as_default() as graph:
        inputs = [tf.constant(value) for value in (*arrays(traced.captured_inputs), np.int64([1]), [1, 2])]
        altered = graph.create_op(node.op, inputs, [tf.int32], attrs=dict(node.attr))
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        tf.compat.v1.Session(graph=graph).run(altered.outputs)


def test_mistakes_are_named(split, differences, tmp_path):
    write_bundle(summing_program(), tmp_path)
    mistakes = {
        "no function 'sums'; it holds 'differences'": lambda: differences.func("sums"),
        "'y' has dtype int32, not float32": lambda: differences.func(output_dtype="float32"),
        "give output_shape": lambda: differences.func()([1, 2]),
        "takes the inputs": lambda: split(FACTORS),
        "'x' has dtype float64": lambda: split(FACTORS.astype(float), FACTORS),
        "'y' has shape": lambda: split(FACTORS, FACTORS[1:]),
        "keeps state": lambda: OpModule(tmp_path),
        "not written by export_library": lambda: OpModule(tmp_path / "deploy_lib.so"),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(OfframpError, match=message):
            mistake()
