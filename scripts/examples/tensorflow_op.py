"""Runs an exported function and a whole bundle as TensorFlow operators: eagerly, in a graph, and from a SavedModel."""

import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

import offramp
from offramp import te
from offramp.tensorflow import OpModule

n = te.size("n")
a = te.placeholder(n, name="a")
b = te.placeholder(n, name="b")
function = te.build([a, b, te.compute(n, lambda i: a[i] + b[i], name="c")], name="vector_add")

rng = np.random.default_rng(0)
weights = rng.standard_normal((4, 3), np.float32)
builder = offramp.Builder()
model = builder.build(builder.dot(builder.parameter("x", (1, 4)), weights))

with tempfile.TemporaryDirectory() as folder:
    function.export_library(Path(folder, "vector_add.so"))
    offramp.compile(model, Path(folder, "bundle"), offload=False)
    add = OpModule(Path(folder, "vector_add.so")).func("vector_add", output_dtype="float32")
    project = OpModule(Path(folder, "bundle")).func()


def add_and_project(x, y):
    return project(add(x, y)[None, :4])


module = tf.Module()
module.traced = tf.function(add_and_project, input_signature=[tf.TensorSpec([None])] * 2)
with tempfile.TemporaryDirectory() as folder:
    tf.saved_model.save(module, folder)
    restored = tf.saved_model.load(folder)

for length in (4, 1000):
    x, y = rng.standard_normal((2, length), np.float32)
    np.testing.assert_array_equal(add(x, y), x + y)
    for call in (add_and_project, module.traced, restored.traced):
        np.testing.assert_allclose(call(x, y), (x + y)[None, :4] @ weights, rtol=1e-5, atol=1e-6)
print("The operators equal NumPy: eagerly, in tf.function and from a SavedModel")
