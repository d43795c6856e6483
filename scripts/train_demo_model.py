#!/usr/bin/env python3
"""Trains the classifier behind `offramp demo` with NumPy, on images that the package draws, and saves it as ONNX.

python scripts/train_demo_model.py driver/demo/shapes.onnx
"""

import argparse
import functools
import itertools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from offramp.demo.drawing import CLASSES, SIZE, labelled_images
from offramp.ir import Array

SEED = 0  # the demo draws its calibration and validation images from other seeds
BATCH = 28
PEAK_RATE = 0.01
EPSILON = 1e-5
THRESHOLD = 0.05  # small enough that a network trained with a Relu in its place stays as accurate

Loss = Callable[[Array], tuple[Array, float]]  # from outputs to their gradient, and the share of classes that are right


class Layer:
    """Works on channels-last maps. `backward` follows `forward`, and leaves one gradient per parameter."""

    op_type: str
    attributes: dict[str, object]
    parameters: list[Array]
    gradients: list[Array]

    def __init__(self, op_type: str, *parameters: Array, **attributes: object) -> None:
        self.op_type, self.attributes = op_type, attributes
        self.parameters, self.gradients = [parameter.astype(np.float32) for parameter in parameters], []

    def forward(self, x: Array) -> Array:
        raise NotImplementedError

    def backward(self, gradient: Array) -> Array:
        raise NotImplementedError

    def initializers(self) -> list[Array]:
        return self.parameters


def patches(x: Array, stride: int = 1) -> Array:
    """Each padded 3x3 window as a row: [N, H, W, 9 * C]."""
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), (3, 3), (1, 2))
    rows = windows[:, ::stride, ::stride].transpose(0, 1, 2, 4, 5, 3)
    return rows.reshape(*rows.shape[:3], -1)


class Conv(Layer):
    """Only the first layer may have a stride: nothing needs the gradient of its input."""

    def __init__(self, rng: np.random.Generator, channels: int, filters: int, stride: int = 1) -> None:
        weights = rng.normal(0, (2 / (9 * channels)) ** 0.5, (3, 3, channels, filters))
        super().__init__("Conv", weights, kernel_shape=[3, 3], pads=[1] * 4, strides=[stride] * 2)
        self.stride = stride

    def forward(self, x: Array) -> Array:
        self.rows = patches(x, self.stride)
        return np.tensordot(self.rows, self.parameters[0].reshape(self.rows.shape[3], -1), 1)

    def backward(self, gradient: Array) -> Array:
        (weights,) = self.parameters
        rows = self.rows.reshape(-1, self.rows.shape[3])
        self.gradients = [(rows.T @ gradient.reshape(len(rows), -1)).reshape(weights.shape)]
        if self.stride > 1:
            return gradient
        return np.tensordot(patches(gradient), weights[::-1, ::-1].swapaxes(2, 3).reshape(-1, weights.shape[2]), 1)

    def initializers(self) -> list[Array]:
        return [self.parameters[0].transpose(3, 2, 0, 1)]


def channel_means(x: Array) -> Array:
    rows = x.reshape(-1, x.shape[3])
    return np.full(len(rows), 1 / len(rows), np.float32) @ rows


class BatchNorm(Layer):
    def __init__(self, channels: int) -> None:
        super().__init__("BatchNormalization", np.ones(channels), np.zeros(channels), epsilon=EPSILON)
        self.moments = np.zeros((2, channels), np.float32)

    def forward(self, x: Array) -> Array:
        mean = channel_means(x)
        centred = x - mean
        variance = channel_means(centred * centred)
        self.moments += 0.05 * (np.stack([mean, variance]) - self.moments)
        self.deviation = np.sqrt(variance + EPSILON)
        self.normal = centred / self.deviation
        return self.normal * self.parameters[0] + self.parameters[1]

    def backward(self, gradient: Array) -> Array:
        along, mean = channel_means(gradient * self.normal), channel_means(gradient)
        count = gradient.size // len(mean)
        self.gradients = [along * count, mean * count]
        return (gradient - mean - self.normal * along) * (self.parameters[0] / self.deviation)

    def initializers(self) -> list[Array]:
        return [*self.parameters, *self.moments]


class Rectifier(Layer):
    """Relu, Abs, or ThresholdedRelu, which is the one that TI's accelerator does not have."""

    def forward(self, x: Array) -> Array:
        self.slope = np.sign(x) if self.op_type == "Abs" else x > self.attributes.get("alpha", 0)
        return x * self.slope

    def backward(self, gradient: Array) -> Array:
        return gradient * self.slope


class MaxPool(Layer):
    def __init__(self) -> None:
        super().__init__("MaxPool", kernel_shape=[2, 2], strides=[2, 2])

    def forward(self, x: Array) -> Array:
        self.shape = batch, height, width, channels = x.shape
        blocks = x.reshape(batch, height // 2, 2, width // 2, 2, channels)
        largest = blocks.max((2, 4), keepdims=True)
        self.winners = blocks == largest
        return largest[:, :, 0, :, 0]

    def backward(self, gradient: Array) -> Array:
        return (gradient[:, :, None, :, None] * self.winners).reshape(self.shape)


class SpatialMean(Layer):
    def __init__(self) -> None:
        super().__init__("ReduceMean", axes=[2, 3], keepdims=0)

    def forward(self, x: Array) -> Array:
        self.shape = x.shape
        return x.mean((1, 2))

    def backward(self, gradient: Array) -> Array:
        return np.broadcast_to(gradient[:, None, None] / (self.shape[1] * self.shape[2]), self.shape)


class Dense(Layer):
    def __init__(self, rng: np.random.Generator, features: int, classes: int) -> None:
        super().__init__("Gemm", rng.normal(0, features**-0.5, (features, classes)), np.zeros(classes))

    def forward(self, x: Array) -> Array:
        self.x = x
        return x @ self.parameters[0] + self.parameters[1]

    def backward(self, gradient: Array) -> Array:
        self.gradients = [self.x.T @ gradient, gradient.sum(0)]
        return gradient @ self.parameters[0].T


def network(rng: np.random.Generator) -> dict[str, Layer]:
    layers: dict[str, Layer] = {}
    widths = (3, 16, 32, 48, 48, 64)
    for block, (channels, filters) in enumerate(itertools.pairwise(widths), 1):
        rectifier = "Abs" if block == 3 else "Relu"
        layers[f"conv{block}"] = Conv(rng, channels, filters, stride=2 if block == 1 else 1)
        layers[f"norm{block}"] = BatchNorm(filters)
        layers[f"{rectifier.lower()}{block}"] = Rectifier(rectifier)
        if block in (2, 4):
            layers[f"pool{block}"] = MaxPool()
    return layers | {"mean": SpatialMean(), "classifier": Dense(rng, widths[-1], len(CLASSES))}


def with_a_fallback(layers: dict[str, Layer]) -> dict[str, Layer]:
    """The trained network with one Relu thresholded, so that the demo has a layer that stays on the CPU."""
    thresholded = ("threshold2", Rectifier("ThresholdedRelu", alpha=THRESHOLD))
    return dict(thresholded if name == "relu2" else (name, layer) for name, layer in layers.items())


def optimize(layers: list[Layer], steps: int, batch: Callable[[], tuple[Array, Loss]]) -> None:
    """Adam, with a rate that warms up and then falls to zero. `batch` gives images, and the loss of their outputs."""
    parameters = [parameter for layer in layers for parameter in layer.parameters]
    moments = [np.zeros((2, *parameter.shape), np.float32) for parameter in parameters]
    correct = []
    for step in range(1, steps + 1):
        images, loss = batch()
        x = images / np.float32(255)
        for layer in layers:
            x = layer.forward(x)
        gradient, share = loss(x)
        correct.append(share)
        for layer in reversed(layers):
            gradient = layer.backward(gradient)
        rate = PEAK_RATE * min(step / 30, 1) * (1 - step / steps)
        gradients = [gradient for layer in layers for gradient in layer.gradients]
        for parameter, gradient, (mean, square) in zip(parameters, gradients, moments, strict=True):
            mean += 0.1 * (gradient - mean)
            square += 0.01 * (gradient**2 - square)
            parameter -= rate * mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.99**step)) + 1e-8)
        if step % 50 == 0:
            print(f"step {step}: {np.mean(correct[-50:]):.1%} of the classes right in the last 50 steps", flush=True)


def cross_entropy(labels: Array, logits: Array) -> tuple[Array, float]:
    powers = np.exp(logits - logits.max(1, keepdims=True))
    gradient = (powers / powers.sum(1, keepdims=True) - np.eye(len(CLASSES), dtype=np.float32)[labels]) / BATCH
    return gradient, float(np.mean(logits.argmax(1) == labels))


def train(layers: list[Layer], steps: int) -> None:
    """No image is seen twice."""
    stream = labelled_images(steps * BATCH, SEED)

    def batch() -> tuple[Array, Loss]:
        images, labels = map(np.array, zip(*itertools.islice(stream, BATCH), strict=True))
        return images, functools.partial(cross_entropy, labels)

    optimize(layers, steps, batch)


def onnx_nodes(layers: dict[str, Layer], output: str) -> tuple[list[onnx.NodeProto], list[TensorProto]]:
    """From the tensor "image" to `output`, with the initializers."""
    nodes, initializers, previous = [], [], "image"
    for name, layer in layers.items():
        arrays = [numpy_helper.from_array(array, f"{name}.{slot}") for slot, array in enumerate(layer.initializers())]
        inputs = [previous, *(array.name for array in arrays)]
        previous = output if len(nodes) == len(layers) - 1 else name
        nodes.append(helper.make_node(layer.op_type, inputs, [previous], name, **layer.attributes))
        initializers += arrays
    return nodes, initializers


def to_onnx(layers: dict[str, Layer]) -> onnx.ModelProto:
    nodes, initializers = onnx_nodes(layers, "logits")
    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, SIZE, SIZE])
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, [1, len(CLASSES)])
    graph = helper.make_graph(nodes, "shapes", [image], [logits], initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path, help="the .onnx file to write")
    parser.add_argument("--steps", type=int, default=600)
    arguments = parser.parse_args()
    layers = network(np.random.default_rng(SEED))
    train(list(layers.values()), arguments.steps)
    model = to_onnx(with_a_fallback(layers))
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, arguments.output)


if __name__ == "__main__":
    main()
