"""The C API maps masks to a frame as the Python results do."""

import ctypes

import numpy as np
import pytest

from offramp.deploy.vision.view import View, photo_classes, photo_mask
from offramp.deploy.writer import write_bundle
from offramp.ir.graph import ValidLength
from support.programs import Assembler

PICTURE, CANVAS = (96, 40), (32, 32)
RANDOM = np.random.default_rng(0)
RESULTS = {
    "boxes": np.float32([[10, 5, 70, 33], [0, 0, 96, 40], [0, 0, 0, 0]]),
    "scores": np.float32([0.9, 0.8, 0]),
    "classes": np.int32([0, 1, 0]),
    "masks": RANDOM.integers(0, 256, (3, 8, 16), np.uint8),
    "class_map": RANDOM.integers(0, 9, (8, 16), np.int32),
    "keypoints": RANDOM.normal(size=(3, 5, 3)).astype("f4"),
    "count": np.int32([2]),
}


class Tensor(ctypes.Structure):
    _fields_ = (("described", ctypes.c_int64 * 6), ("data", ctypes.c_void_p))


@pytest.mark.parametrize("recipe", [{"fit": "letterbox-centred"}, {"resize": 32}], ids=["padded", "cropped"])
def test_masks_class_maps_and_key_points(recipe, tmp_path):
    assembler = Assembler()
    outputs = {
        name: assembler.copy(assembler.input(f"{name}_in", a.shape, a.dtype.name)) for name, a in RESULTS.items()
    }
    task = {"size": CANVAS, "outputs": {name: name for name in RESULTS}}
    frame = {"format": "rgb", "width": PICTURE[0], "height": PICTURE[1], "stride": 3 * PICTURE[0]}
    program = assembler.program(outputs, lengths={"boxes": ValidLength(0, "count")})
    write_bundle(program, tmp_path, {"task": task, "frame": frame, "preprocess": recipe})

    c = ctypes.CDLL(str(tmp_path / "deploy_lib.so"))
    c.offramp_open.restype, c.offramp_output.restype = ctypes.c_void_p, ctypes.POINTER(Tensor)
    c.offramp_detection_data.restype = ctypes.POINTER(ctypes.c_float)
    model = ctypes.c_void_p(c.offramp_open(bytes(tmp_path), 1))
    filled = [Tensor(c.offramp_output(model, at)[0].described, a.ctypes.data) for at, a in enumerate(RESULTS.values())]
    results, view = (Tensor * len(filled))(*filled), View.of(recipe, PICTURE, CANVAS, PICTURE)

    mask = np.ones(PICTURE[::-1], np.uint8)
    for at in (0, 1):
        assert c.offramp_mask(model, results, at, mask.ctypes, *PICTURE) == 0
        wanted = photo_mask(RESULTS["masks"][at], RESULTS["boxes"][at], view)
        assert wanted.any() and (mask != 255 * wanted).sum() <= 2  # ties may round either way
    for size in (PICTURE, (48, 20)):
        classes = np.ones(size[::-1], np.int32)
        assert c.offramp_class_map(model, results, classes.ctypes, *size) == 0
        np.testing.assert_array_equal(classes, photo_classes(RESULTS["class_map"], view, size))
    assert c.offramp_detection_data(model, results, b"keypoints", 1)[:15] == RESULTS["keypoints"][1].ravel().tolist()
    assert c.offramp_mask(model, results, 2, mask.ctypes, *PICTURE) == -1
    assert not c.offramp_detection_data(model, results, b"corners", 0)
    c.offramp_close(model)
