#!/usr/bin/env python3
"""Trains the demo's detector with NumPy, on scenes that the package draws, and saves it with YOLOv8's outputs.

python scripts/train_demo_detector.py driver/demo/detector.onnx
"""

import argparse
import functools
import itertools
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from train_demo_model import SEED, BatchNorm, Conv, Layer, Loss, MaxPool, Rectifier, onnx_nodes, optimize

from offramp.demo.drawing import CLASSES, draw_scene
from offramp.deploy.vision.image import LETTERBOX_GREY
from offramp.ir import Array

SIZE, TRAINING_SIZE = 160, 64  # it has only convolutions, so it can learn on small scenes
STRIDE = 8
RADII = (11, 21)
UNIT = 16  # pixels, of the four numbers that make a box
BATCH = 16
BOX_WEIGHT = 1.5


class Bias(Layer):
    def __init__(self, initial: Array) -> None:
        super().__init__("Add", initial)

    def forward(self, x: Array) -> Array:
        return x + self.parameters[0]

    def backward(self, gradient: Array) -> Array:
        self.gradients = [gradient.sum((0, 1, 2))]
        return gradient


def network(rng: np.random.Generator) -> dict[str, Layer]:
    """Each cell gives the offset of a box's centre from its own, the box's size, and a logit for each class."""
    layers: dict[str, Layer] = {}
    widths = (3, 16, 24, 32, 48, 48, 48)
    for block, (channels, filters) in enumerate(itertools.pairwise(widths), 1):
        layers[f"conv{block}"] = Conv(rng, channels, filters, stride=2 if block == 1 else 1)
        layers[f"norm{block}"] = BatchNorm(filters)
        layers[f"relu{block}"] = Rectifier("Relu")
        if block in (2, 4):
            layers[f"pool{block}"] = MaxPool()
    layers["head"] = Conv(rng, widths[-1], 4 + len(CLASSES))
    layers["head"].parameters[0] *= 0.1
    return layers | {"bias": Bias(np.array([0, 0, 2, 2] + [-4] * len(CLASSES)))}


def cell_centres(size: int) -> Array:
    """[rows, columns, 2], each as x and y."""
    return (np.indices((size // STRIDE,) * 2)[::-1].transpose(1, 2, 0) + 0.5) * STRIDE


def example(rng: np.random.Generator) -> tuple[Array, Array]:
    """A scene, and what each cell should give. A last channel marks the cells whose boxes count."""
    height = TRAINING_SIZE - int(rng.integers(16)) * (rng.random() < 0.25)
    pixels, labels, boxes = draw_scene(TRAINING_SIZE, height, RADII, 4, rng)
    top = (TRAINING_SIZE - height) * int(rng.integers(2))  # some get a letterbox's edge
    pixels = np.pad(pixels, [(top, TRAINING_SIZE - height - top), (0, 0), (0, 0)], constant_values=LETTERBOX_GREY)
    centres = cell_centres(TRAINING_SIZE)
    target = np.zeros((*centres.shape[:2], 5 + len(CLASSES)), np.float32)
    for label, (low, high) in zip(labels, boxes.reshape(-1, 2, 2) + (0, top), strict=True):
        offsets = (low + high) / 2 - centres
        distances = np.linalg.norm(offsets, axis=2) / STRIDE
        near = distances < 1.5
        target[near, :2], target[near, 2:4], target[near, -1] = offsets[near] / UNIT, (high - low) / UNIT, 1
        target[near, 4 + label] = np.clip(2.8 - 2 * distances[near], 0, 1)
    return pixels, target


def detection_loss(targets: Array, outputs: Array) -> tuple[Array, float]:
    """Binary cross-entropy on the classes, and Huber's loss on the boxes."""
    boxed, wanted = targets[..., -1:], targets[..., 4:-1]
    boxes = BOX_WEIGHT * boxed * np.clip((outputs[..., :4] - targets[..., :4]) * 10, -1, 1)
    classes = 0.5 + 0.5 * np.tanh(outputs[..., 4:] / 2) - wanted
    right = (outputs[..., 4:].argmax(3) == wanted.argmax(3))[wanted.max(3) == 1]
    return np.concatenate([boxes / 4, classes], 3) / boxed.sum(), float(right.mean())


def train(layers: list[Layer], steps: int) -> None:
    rng = np.random.default_rng(SEED)

    def batch() -> tuple[Array, Loss]:
        images, targets = map(np.array, zip(*(example(rng) for _ in range(BATCH)), strict=True))
        return images, functools.partial(detection_loss, targets)

    optimize(layers, steps, batch)


def to_onnx(layers: dict[str, Layer]) -> onnx.ModelProto:
    """The output has a column for each cell: its box's centre and size in pixels, then its scores.

    As in YOLOv8, boxes and logits come from separate convolutions, so that each gets a scale of its own.
    """
    *body, (_, head), (_, bias) = layers.items()
    nodes, initializers = onnx_nodes(dict(body), "features")
    centres = cell_centres(SIZE).reshape(-1, 2).T
    constants = {"shape": np.array([0, 0, -1]), "anchors": np.vstack([centres, 0 * centres]).astype(np.float32)}
    for name, rows, unit in (("box", slice(4), UNIT), ("class", slice(4, None), 1)):
        weights, offsets = f"{name}.weights", f"{name}.bias"
        constants |= {weights: head.initializers()[0][rows] * unit, offsets: bias.parameters[0][rows] * unit}
        nodes += [
            helper.make_node("Conv", ["features", weights, offsets], [f"{name}.map"], name, **head.attributes),
            helper.make_node("Reshape", [f"{name}.map", "shape"], [f"{name}.cells"], f"{name}.cells"),
        ]
    nodes += [
        helper.make_node("Add", ["box.cells", "anchors"], ["boxes"], "boxes"),
        helper.make_node("Sigmoid", ["class.cells"], ["scores"], "scores"),
        helper.make_node("Concat", ["boxes", "scores"], ["output"], "output", axis=1),
    ]
    initializers += [numpy_helper.from_array(array, name) for name, array in constants.items()]
    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, SIZE, SIZE])
    output = helper.make_tensor_value_info("output", TensorProto.FLOAT, [1, 4 + len(CLASSES), centres.shape[1]])
    graph = helper.make_graph(nodes, "detector", [image], [output], initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, {"names": repr(dict(enumerate(CLASSES)))})  # as Ultralytics stores them
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path, help="the .onnx file to write")
    parser.add_argument("--steps", type=int, default=1000)
    arguments = parser.parse_args()
    layers = network(np.random.default_rng(SEED))
    train(list(layers.values()), arguments.steps)
    model = to_onnx(layers)
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, arguments.output)


if __name__ == "__main__":
    main()
