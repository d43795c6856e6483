"""Camera frames, against OpenCV and against the NumPy definition of the operator."""

import platform
import shutil

import cv2
import numpy as np
import pytest
from PIL import Image

from offramp import OfframpError, ir
from offramp.deploy.emulation import load_anywhere
from offramp.deploy.loader.frames import FORMATS, Frame, as_frame, decode_frame, encode_frame, read_frames
from offramp.deploy.vision import image
from offramp.deploy.writer import write_bundle
from offramp.targets.cpu.codegen import generate
from offramp.targets.cpu.headers import INCLUDE_FOLDERS
from offramp.targets.cpu.target import find_target
from offramp.targets.toolchain import build_library, write_sources
from offramp.tasks.camera import with_frame
from support.native import compile_all
from support.tools import require

TO_RGB = {
    **{name: getattr(cv2, f"COLOR_{name.upper()}2RGB") for name in ("bgr", "rgba", "bgra")},
    **{name: getattr(cv2, f"COLOR_YUV2RGB_{name.upper()}") for name in ("nv12", "nv21", "i420", "yuyv", "uyvy")},
    "grey": cv2.COLOR_GRAY2RGB,
}
IMAGENET = {"mean": [123.7, 116.3, 103.5], "std": [58.4, 57.1, 57.4]}


def framed(frame, recipe, shape, dtype="float32", quant=None):
    """A model that returns its input."""
    x = ir.parameter(ir.TensorType(shape, dtype, quant), "x")
    return with_frame(ir.Module(ir.Function("main", [x], [x]), ("x",), ("y",)), as_frame(frame), recipe)


def optional(module):
    return [np.asarray(module.defaults[name]) for name in module.input_names[1:]]


def noisy_frame(frame, seed=0, low=70, high=180):
    """Every pixel differs from its neighbours. By default no colour is so strong that RGB could not hold it."""
    frame = as_frame(frame)
    return encode_frame(np.random.default_rng(seed).integers(low, high, (*frame.size[::-1], 3), "u1"), frame)


def opencv_rgb(array, frame):
    frame = as_frame(frame)
    rows = array.reshape(-1, frame.stride)[:, : frame.row_bytes]
    pixels = np.ascontiguousarray(rows if len(frame.planes) > 1 else rows.reshape(frame.height, frame.width, -1))
    rgb = cv2.cvtColor(pixels, TO_RGB[frame.format]) if frame.format in TO_RGB else pixels
    turns = {90: cv2.ROTATE_90_CLOCKWISE, 180: cv2.ROTATE_180, 270: cv2.ROTATE_90_COUNTERCLOCKWISE}
    return cv2.rotate(rgb, turns[frame.rotation]) if frame.rotation else rgb


def letterboxed(size, top, bottom, left, right):
    return lambda rgb: cv2.copyMakeBorder(
        cv2.resize(rgb, size), top, bottom, left, right, cv2.BORDER_CONSTANT, value=(114,) * 3
    )


# The frame, the recipe, the input's height and width, and what OpenCV does to the frame in RGB.
CASES = [
    ("nv12:1920x1080", {"fit": "letterbox-centred"}, (416, 416), letterboxed((416, 234), 91, 91, 0, 0)),
    ("nv12:70x46,stride=96", {}, (67, 101), lambda rgb: cv2.resize(rgb, (101, 67))),
    ("yuyv:48x160,stride=100", {"fit": "letterbox-centred"}, (40, 37), letterboxed((12, 40), 0, 0, 12, 13)),
    ("yuyv:64x36", {"fit": "letterbox"}, (80, 80), letterboxed((80, 45), 0, 35, 0, 0)),
    ("rgb:121x60", {"resize": 30}, (24, 24), lambda rgb: cv2.resize(rgb, (60, 30))[3:27, 18:42]),
    ("bgr:33x21,stride=128", {"channels": "BGR"}, (21, 33), lambda rgb: rgb[..., ::-1]),
    *((f"{name}:38x22", {}, (17, 50), lambda rgb: cv2.resize(rgb, (50, 17))) for name in ("i420", "uyvy", "grey")),
    ("nv21:40x20,rotation=90", {"fit": "letterbox"}, (30, 30), letterboxed((15, 30), 0, 0, 0, 15)),
    ("rgba:9x5,rotation=180", {}, (5, 9), lambda rgb: rgb),
    ("bgra:9x5,rotation=270", {}, (9, 5), lambda rgb: rgb),
    ("nv12:4x2", {"channels": "L"}, (5, 9), lambda rgb: cv2.resize(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), (9, 5))),
]


@pytest.mark.parametrize("target", ["host", "portable"])
def test_the_pixels_are_opencvs(target):
    modules = [framed(frame, recipe, (1, *size, 3), "uint8") for frame, recipe, size, _ in CASES]
    for (frame, _, _, by_opencv), module, native in zip(CASES, modules, compile_all(modules, target), strict=True):
        array = noisy_frame(frame)
        (found,) = native(array, *optional(module), threads=3)
        errors = found[0].astype(int) - np.atleast_3d(by_opencv(opencv_rgb(array, frame)))
        assert np.abs(errors).max() <= 1 and abs(errors.mean()) < 0.2, frame
        any_bytes = np.random.default_rng(1).integers(0, 256, array.shape, np.uint8)
        np.testing.assert_array_equal(
            native(any_bytes, *optional(module))[0], ir.evaluate_module(module, {"x": any_bytes})[0], frame
        )


def test_every_kind_of_input_gets_what_a_photo_would_give_it():
    inputs = [
        (IMAGENET, (1, 3, 10, 18), "float32", None),
        (IMAGENET | {"channels": "BGR"}, (1, 10, 18, 3), "float32", None),
        (IMAGENET, (3, 10, 18), "float16", None),
        ({}, (1, 3, 10, 18), "int32", None),
        ({}, (1, 10, 18, 3), "float32", ir.Quant.of("int8", 1 / 255, -128)),
        ({"mean": [127.5], "std": [127.5]}, (1, 10, 18, 3), "float32", ir.Quant.of("uint8", 1 / 127.5, 127)),
        ({"std": [255]}, (10, 18), "float32", None),
    ]
    rgb = np.random.default_rng(0).integers(0, 256, (10, 18, 3), np.uint8)
    modules = [framed("rgb:18x10", *entry) for entry in inputs]
    for (recipe, shape, dtype, quant), native in zip(inputs, compile_all(modules), strict=True):
        stored = (quant.dtype, quant.scale, quant.zero_point) if quant else (dtype,)
        expected = image.prepare(Image.fromarray(rgb), recipe, shape, *stored)
        np.testing.assert_allclose(native(rgb, *optional(modules[0]))[0], expected, atol=1e-6, strict=True)


@pytest.mark.parametrize("target, qemu", [("aarch64", "aarch64"), ("armv7", "arm"), ("riscv64", "riscv64")])
def test_a_board_gives_the_same_values(target, qemu, tmp_path):
    require(platform.machine() == qemu or shutil.which(f"qemu-{qemu}"), "qemu-user")
    module = framed("nv12:70x46,stride=80,colorspace=bt709", IMAGENET | {"fit": "letterbox-centred"}, (1, 3, 37, 37))
    feed = {"x": np.random.default_rng(0).integers(0, 256, (69, 80), np.uint8)}
    turned = feed | {"frame_region": np.float32([50, 10, 41, 30, 0.7])}
    write_bundle(generate(module, find_target(target)), tmp_path)
    with load_anywhere(tmp_path, threads=2) as model:
        np.testing.assert_array_equal(model.run(feed)[0], ir.evaluate_module(module, feed)[0])
        assert np.abs(model.run(turned)[0] - ir.evaluate_module(module, turned)[0]).max() < 1.01 / 57


@pytest.mark.parametrize(
    "frame", ["rgb:7x3", "bgr:7x3,stride=32", "nv12:8x6,stride=9", "yuyv:8x3", "i420:8x132", "uyvy:8x3,rotation=90"]
)
def test_decoding_is_opencvs_and_encoding_undoes_it(frame):
    array = noisy_frame(frame)
    decoded = decode_frame(array, as_frame(frame))
    assert np.abs(decoded.astype(int) - opencv_rgb(array, frame)).max() <= 1
    assert np.abs(encode_frame(decoded, as_frame(frame)).astype(int) - array).max() <= 1
    assert str(as_frame(frame)) == frame


@pytest.mark.parametrize(
    "colorspace, codes", [("bt601", [81, 90]), ("bt709", [63, 102]), ("jpeg", [76, 85]), ("bt709-full", [54, 99])]
)
def test_red_has_the_standards_luma_and_blue_difference(colorspace, codes):
    red = np.broadcast_to(np.uint8([255, 0, 0]), (2, 4, 3))
    assert encode_frame(red, Frame("yuyv", 4, 2, colorspace=colorspace))[0, 0].tolist() == codes


@pytest.mark.parametrize(
    "given, message",
    [
        ("nv12", "FORMAT:WIDTHxHEIGHT"),
        ("p010:64x48", "format must be one of rgb, bgr, rgba"),
        ("nv12:64x48,rotation=45", "rotation must be 0, 90"),
        ("nv12:64x48,rows=50,rows=52", "once each"),
        ("nv12:64x47", "must have an even size"),
        ("yuyv:64x48,stride=64", "stride must be a whole number from 128"),
        ("rgb:99999x48", "width must be a whole number from 4 to 16384"),
        ("nv12:64x48,colorspace=hdr", "colorspace must be one of"),
    ],
)
def test_a_frame_that_cannot_be_is_refused(given, message):
    with pytest.raises(OfframpError, match=message):
        as_frame(given)


def test_a_file_holds_whole_frames(tmp_path):
    frame = Frame("NV12", 8, 4)
    (tmp_path / "two.nv12").write_bytes(bytes(range(96)))
    assert [array[0, 0] for array in read_frames(tmp_path / "two.nv12", frame)] == [0, 48]
    with pytest.raises(OfframpError, match="has 96 bytes, and a frame of nv12:10x4 has 60"):
        read_frames(tmp_path / "two.nv12", Frame("nv12", 10, 4))
    with pytest.raises(OfframpError, match="is named as nv12, and the bundle takes frames of nv21"):
        read_frames(tmp_path / "two.nv12", Frame("nv21", 8, 4))


def test_a_frame_is_not_copied_into_a_batch():
    with pytest.raises(OfframpError, match="takes a batch of 4"):
        framed("rgb:8x8", {}, (4, 3, 8, 8))


@pytest.mark.parametrize(("target", "lacks"), [("x86-64-amx", ()), ("aarch64", ("matrix_conv.h",))])
def test_the_kernels_share_no_name(tmp_path, target, lacks):
    """Any that a target has may meet in one translation unit."""
    headers = sorted(path.name for path in INCLUDE_FOLDERS[0].glob("*.h") if path.name not in lacks)
    sources = write_sources({"all.c": "".join(f'#include "{name}"\n' for name in headers)}, tmp_path)
    build_library(sources, find_target(target), tmp_path / "all.so")
    assert "resample_frame.h" in headers


@pytest.mark.parametrize("name", FORMATS)
def test_a_picture_in_a_corner_is_encoded_as_one_that_was_padded(name):
    random = np.random.default_rng(0)
    for rotation in (0, 90, 180, 270):
        frame = Frame(name, 400, 300, rotation=rotation)
        for width, height in ((7, 5), (299, 300), frame.size):
            rgb = random.integers(0, 256, (height, width, 3), np.uint8)
            padded = np.pad(rgb, [(0, frame.size[1] - height), (0, frame.size[0] - width), (0, 0)], constant_values=114)
            np.testing.assert_array_equal(encode_frame(rgb, frame, 114), encode_frame(padded, frame))
