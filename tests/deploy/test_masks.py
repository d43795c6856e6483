"""The C API maps masks to a frame as the Python results do."""

import ctypes
import json

import numpy as np
import onnx
import onnx.parser
import pytest
from click.testing import CliRunner

import offramp
from offramp.cli.run import command
from offramp.deploy.vision.view import View, photo_classes, photo_mask
from offramp.deploy.writer import write_bundle
from offramp.ir.graph import ValidLength
from support.programs import Assembler

PICTURE, CANVAS = (96, 40), (32, 32)
RANDOM = np.random.default_rng(0)
SHAPES = {}  # kept alive for C
RESULTS = {
    "boxes": np.float32([[10, 5, 70, 33], [0, 0, 96, 40], [0, 0, 0, 0]]),
    "scores": np.float32([0.9, 0.8, 0]),
    "classes": np.int32([0, 1, 0]),
    "masks": RANDOM.integers(0, 256, (3, 8, 16), np.uint8),
    "keypoints": RANDOM.normal(size=(3, 5, 3)).astype("f4"),
    "count": np.int32([2]),
}


class Tensor(ctypes.Structure):
    _fields_ = (("described", ctypes.c_int64 * 6), ("data", ctypes.c_void_p))


def open_in_c(folder, arrays, own_shapes=False):
    """The library, a model, and outputs that hold `arrays`."""
    c = ctypes.CDLL(str(folder / "deploy_lib.so"))
    c.offramp_open.restype, c.offramp_output.restype = ctypes.c_void_p, ctypes.POINTER(Tensor)
    c.offramp_detection_data.restype = ctypes.POINTER(ctypes.c_float)
    model = ctypes.c_void_p(c.offramp_open(bytes(folder), 1))
    filled = [Tensor(c.offramp_output(model, at)[0].described, array.ctypes.data) for at, array in enumerate(arrays)]
    for tensor, array in zip(filled, arrays if own_shapes else (), strict=False):
        tensor.described[2] = ctypes.addressof(SHAPES.setdefault(array.shape, array.ctypes.shape_as(ctypes.c_int64)))
    return c, model, (Tensor * len(filled))(*filled)


def test_masks_and_key_points(tmp_path):
    assembler = Assembler()
    inputs = {name: assembler.input(f"{name}_in", array.shape, array.dtype.name) for name, array in RESULTS.items()}
    outputs = dict(zip(inputs, map(assembler.copy, inputs.values()), strict=True))
    task = {"size": PICTURE, "outputs": {name: name for name in RESULTS}}
    write_bundle(assembler.program(outputs, lengths={"boxes": ValidLength(0, "count")}), tmp_path, {"task": task})
    (c, model, results), mask = open_in_c(tmp_path, RESULTS.values()), np.ones(PICTURE[::-1], np.uint8)
    for at in (0, 1):
        assert c.offramp_mask(model, results, at, mask.ctypes, *PICTURE) == 0
        wanted = photo_mask(RESULTS["masks"][at], RESULTS["boxes"][at], View.of({}, PICTURE, PICTURE))
        assert wanted.any() and (mask != 255 * wanted).sum() <= 2  # ties may round either way
    assert c.offramp_detection_data(model, results, b"keypoints", 1)[:15] == RESULTS["keypoints"][1].ravel().tolist()
    assert c.offramp_mask(model, results, 2, mask.ctypes, *PICTURE) == -1
    assert not c.offramp_detection_data(model, results, b"corners", 0)
    c.offramp_close(model)


@pytest.mark.parametrize("fit", [{"fit": "letterbox-centred"}, {"resize": 32}], ids=["padded", "cropped"])
def test_a_class_map_of_any_region_of_a_turned_frame(fit, tmp_path):
    g, frame = offramp.Builder(), offramp.Frame("rgb", *PICTURE[::-1], rotation=90)
    network = g.build(-g.parameter("image", (1, 3, *CANVAS), "float32"))
    pixels = offramp.Preprocess(std=255, **fit)
    offramp.compile(network, tmp_path, offload=False, task="segment", frame=frame, preprocess=pixels)
    loaded, feed = offramp.load(tmp_path), {"image": RANDOM.integers(0, 256, frame.shape, np.uint8)}
    for region, size in (
        ([48, 20, 96, 40, 0], PICTURE),
        ([40, 25, 50, 20, 0.6], PICTURE),
        ([9, 9, 30, 44, 4], (48, 20)),
    ):
        outputs = loaded.run(feed | {"frame_region": np.float32(region)})
        (c, model, results), classes = open_in_c(tmp_path, outputs), np.ones(size[::-1], np.int32)
        assert c.offramp_class_map(model, results, classes.ctypes, *size) == 0
        view = View.of(loaded.metadata["preprocess"], PICTURE, CANVAS, PICTURE, region)
        wanted = photo_classes(outputs[1], view, size)
        assert len(np.unique(wanted)) >= 3 and (classes != wanted).mean() < 0.03  # a pixel may lie on a cell's edge
        sides = np.zeros(2, np.int32)
        assert c.offramp_picture_size(model, sides.ctypes, sides[1:].ctypes) == 0 and tuple(sides) == PICTURE
        c.offramp_close(model)


def save_segmenter(path):
    """A YOLO cut before its decoding, of any size, with three classes and two prototypes."""
    lines, weights, parts = [], [], [(f"level{stride}", 64 + 3 + 2, stride) for stride in (8, 16, 32)]
    for name, count, stride in (*parts, ("prototypes", 2, 4)):
        values = np.random.default_rng(stride).normal(0, 1 / stride, (count, 3, stride, stride))
        weights.append(onnx.numpy_helper.from_array(np.float32(values), f"w_{name}"))
        lines.append(f"{name} = Conv<strides = [{stride}, {stride}]>(image, w_{name})")
    outputs = ", ".join(f"float[1, ?, ?, ?] {line.split()[0]}" for line in lines)
    text = f"g (float[1, 3, h, w] image) => ({outputs}) {{ {' '.join(lines)} }}"
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 18]>' + text)
    model.graph.initializer.extend(weights)
    onnx.save(model, path)


@pytest.mark.filterwarnings("ignore::offramp.deploy.loader.bundle.BoundReached")
def test_each_of_several_shapes_is_decoded_as_a_bundle_of_its_own_is(tmp_path):
    save_segmenter(tmp_path / "m.onnx")
    shapes, seen = [{"image": (1, 3, 64, 96)}, {"image": (1, 3, 160, 64)}], []
    np.save(tmp_path / "x.npy", image := RANDOM.normal(size=shapes[1]["image"]).astype("f4"))
    for name, chosen in (("both", shapes), ("alone", shapes[1])):
        keywords = {"task": "segment", "labels": list("abc"), "max_length": 5, "input_shapes": chosen}
        offramp.compile(tmp_path / "m.onnx", tmp_path / name, offload=False, **keywords)
        done = CliRunner().invoke(command, [str(tmp_path / name), str(tmp_path / "x.npy"), "--json"])
        outputs = [*offramp.load(tmp_path / name).run({"image": image}), np.int32([5]), np.int32([1])]
        (c, model, results), mask = open_in_c(tmp_path / name, outputs, own_shapes=True), np.zeros((160, 64), np.uint8)
        assert c.offramp_mask(model, results, 3, mask.ctypes, 64, 160) == 0 and mask.any()
        seen.append((json.loads(done.stdout), mask.tolist()))
        c.offramp_close(model)
    assert seen[0] == seen[1] and len(seen[0][0][0]["detections"]) == 5
