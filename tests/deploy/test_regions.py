"""Regions and planes that a run chooses, against OpenCV and against whole frames."""

from importlib.resources import files

import cv2
import numpy as np
import pytest
from PIL import Image

import offramp
from offramp import ir, loading
from offramp.demo.drawing import draw_scene
from offramp.deploy.loader.frames import FORMATS, Frame, decode_frame, encode_frame
from offramp.messages import silent
from offramp.options import CompileOptions
from offramp.tasks.camera import with_frame
from support.native import compile_all

RGB = cv2.resize(np.random.default_rng(0).integers(60, 200, (12, 16, 3), np.uint8), (160, 120))


def identity(shape=(1, 24, 40, 3)):
    x = ir.parameter(ir.TensorType(shape, "uint8"), "x")
    return ir.Module(ir.Function("main", [x], [x]), ("x",), ("y",))


def seen(frame, recipe, pixels, **inputs):
    return ir.evaluate_module(with_frame(identity(), frame, recipe), {"x": pixels, **inputs})[0][0].astype(int)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("regions")
    offramp.compile(identity(), folder, offload=False, frame="nv12:160x120,stride=192,rows=128")
    return offramp.load(folder)


@pytest.mark.parametrize("seed", range(8))
def test_a_region_is_opencvs_warp_and_is_padded(seed):
    x, y, width, height, angle = region = np.float32(
        np.random.default_rng(seed).uniform(0, 1, 5) * [160, 120, 90, 90, 7]
    )
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * [width / 40, height / 24]
    matrix = np.column_stack([turn, [x - 0.5, y - 0.5] - turn @ [19.5, 11.5]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    expected = cv2.warpAffine(RGB, matrix, (40, 24), flags=flags, borderMode=cv2.BORDER_REPLICATE)
    inside = cv2.warpAffine(np.full((120, 160), 255, "u1"), matrix, (40, 24), flags=flags)
    found = seen(Frame("rgb", 160, 120), {}, RGB, frame_region=region)
    assert np.abs(found - expected)[inside > 140].max(initial=0) <= 1 and (found[inside < 40] == 114).all()


@pytest.mark.parametrize("recipe", [{"fit": "letterbox"}, {"fit": "letterbox-centred"}, {"resize": 40}])
def test_a_region_is_fitted_as_a_frame_of_its_size_is(recipe):
    whole = seen(Frame("rgb", 70, 100), recipe, RGB[10:110, 30:100])
    region = seen(Frame("rgb", 160, 120), recipe, RGB, frame_region=np.float32([65, 60, 70, 100, 0]))
    assert np.abs(whole - region).max() <= 1


def test_the_kernel_is_its_definition_for_any_region():
    frames, random = (
        [Frame(name, 38, 22, rotation=90 * (at % 4)) for at, name in enumerate(FORMATS)][1:],
        np.random.default_rng(1),
    )
    modules = [with_frame(identity(), frame, {"fit": "letterbox-centred"}) for frame in frames]
    for frame, module, native in zip(frames, modules, compile_all(modules), strict=True):
        pixels = random.integers(0, 256, frame.shape, np.uint8)
        for region in np.float32([*random.uniform(0.01, 50, (6, 5)) * [1, 1, 1, 1, 0], [9e5, 0, 9e5, 1e-30, 0]]):
            expected = ir.evaluate_module(module, {"x": pixels, "frame_region": region})[0]
            np.testing.assert_array_equal(native(pixels, region, np.int32(frame.planes), threads=2)[0], expected)
        region = np.float32([11, 11, 50, 40, 2])  # libraries may differ in the last bit of a sine
        expected = ir.evaluate_module(module, {"x": pixels, "frame_region": region})[0]
        assert np.abs(native(pixels, region, np.int32(frame.planes))[0].astype(int) - expected).max() <= 2


def test_a_turned_picture_of_several_strips_is_its_definition():
    """A quarter turn has no sine to round. The first region lies well inside the frame."""
    frame, random = Frame("nv12", 200, 320, rotation=90), np.random.default_rng(2)
    module = with_frame(identity((1, 30, 300, 3)), frame, {"fit": "letterbox-centred"})
    (native,), pixels = compile_all([module]), random.integers(0, 256, frame.shape, np.uint8)
    for region in np.float32([[160, 100, 280, 25, 0], [200, 10, 400, 45, 0], [160, 100, 90, 200, 0]]):
        expected = ir.evaluate_module(module, {"x": pixels, "frame_region": region})[0]
        np.testing.assert_array_equal(native(pixels, region, np.int32(frame.planes), threads=2)[0], expected)


@pytest.mark.parametrize("region", [[8, 8, 0, 4, 0], [8, 8, 4, -4, 0], [np.nan, 8, 4, 4, 0], [8, 8, 4, 4, np.inf]])
def test_an_empty_or_endless_region_is_an_error(bundle, region):
    with pytest.raises(offramp.OfframpError, match="frame_region needs five finite numbers"):
        bundle.run({"x": np.zeros((192, 192), np.uint8), "frame_region": np.float32(region)})


def test_a_run_may_say_where_its_planes_are(bundle):
    tight = encode_frame(RGB, Frame("nv12", 160, 120))
    padded = np.zeros((192, 192), np.uint8)
    padded[:120, :160], padded[128:188, :160] = tight[:120], tight[120:]
    expected = seen(Frame("nv12", 160, 120), {}, tight)
    np.testing.assert_array_equal(bundle.run({"x": padded})[0][0], expected)
    np.testing.assert_array_equal(
        decode_frame(padded, bundle.metadata["frame"]), decode_frame(tight, Frame("nv12", 160, 120))
    )
    moved = np.resize(np.append(np.zeros(7, np.uint8), tight), padded.shape)
    planes = np.int32([[7, 160], [7 + 160 * 120, 160]])
    np.testing.assert_array_equal(bundle.run({"x": moved, "frame_planes": planes})[0][0], expected)
    for wrong in ([[0, 159], [0, 160]], [[-1, 160], [0, 160]], [[0, 160], [30000, 160]], [[0, 2**31 - 1], [0, 160]]):
        with pytest.raises(offramp.OfframpError, match="frame_planes must keep each plane inside"):
            bundle.run({"x": moved, "frame_planes": np.int32(wrong)})


def test_boxes_found_in_a_region_are_in_the_frames_pixels(tmp_path):
    scene = draw_scene(320, 240, (24, 40), 8, np.random.default_rng(2))[0]
    options = {"task": "detect", "preprocess": offramp.Preprocess(std=255, fit="letterbox"), "frame": "rgb:640x480"}
    offramp.compile(files("offramp.demo") / "detector.onnx", tmp_path, offload=False, **options)
    model, frame = offramp.load(tmp_path), np.zeros((480, 640, 3), np.uint8)
    boxes = [port.name for port in model.outputs].index("task_boxes")
    frame[:240, :320], frame[100:420, 380:620] = scene, np.rot90(scene, -1)
    upright, turned = (
        model.run({"image": frame, "frame_region": np.float32(region)})[boxes]
        for region in ([160, 120, 320, 240, 0], [500, 260, 320, 240, np.pi / 2])
    )
    x0, y0, x1, y1 = upright.clip(0, None).T
    inside = (upright > 1).all(axis=1)
    assert inside.sum() >= 2
    np.testing.assert_allclose(turned[inside], np.stack([620 - y1, 100 + x0, 620 - y0, 100 + x1], 1)[inside], atol=0.5)


def test_calibration_sees_photos_as_the_board_will(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (240, 400, 3), np.uint8)
    options = CompileOptions(calibration=[Image.fromarray(noise)], frame="rgb:400x240", offload=False)
    (sample,) = loading.prepare(identity(), options, silent).samples
    assert np.abs(sample["x"][0].astype(int) - cv2.resize(noise, (40, 24))).max() <= 1
