"""Images as people have them, and their way into a model's input."""

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps
from pycocotools import mask

from offramp import OfframpError, Preprocess
from offramp.deploy.vision.image import read_image
from offramp.deploy.vision.view import run_lengths
from offramp.tasks.data.ports import Port
from offramp.tasks.data.preprocess import recipe_for
from offramp.tasks.data.samples import open_samples

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)
GREY = PIXELS[..., 0]


def port(shape=(1, 6, 8, 3), dtype="float32", scale=None, zero_point=None):
    return Port("x", shape, np.dtype(dtype), scale, zero_point)


def prepared(source, to=None, notices=None, **preprocess):
    notify = ([] if notices is None else notices).append
    (feed,) = open_samples(source, [to or port()], Preprocess(**{"std": 1} | preprocess), notify)
    return feed["x"]


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6  # "turn a quarter clockwise to view"
    return Image.fromarray(np.rot90(PIXELS)), {"exif": exif}


def palette():
    image = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(6, 8))
    image.putpalette(PIXELS.tobytes())
    return image, {"transparency": bytes(range(48))}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "made", "wanted"),
    [
        ("UPPER.PNG", (Image.fromarray(PIXELS), {}), PIXELS),
        ("café au lait.bmp", (Image.fromarray(PIXELS), {}), PIXELS),
        ("alpha.png", (Image.fromarray(np.dstack([PIXELS, GREY])), {}), PIXELS),
        ("grey.png", (Image.fromarray(GREY), {}), np.dstack([GREY] * 3)),
        ("deep.png", (Image.fromarray(GREY.astype(np.uint16) * 257), {}), np.dstack([GREY] * 3)),
        ("palette.png", palette(), PIXELS),
        ("rotated.png", rotated(), PIXELS),
    ],
)
def test_every_kind_of_image_gives_the_pixels_that_a_viewer_shows(tmp_path, name, made, wanted):
    made[0].save(tmp_path / name, **made[1])
    np.testing.assert_array_equal(prepared(tmp_path)[0], wanted)


@pytest.mark.parametrize("suffix", ["jpg", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_turned_as_pillow_turns_it(tmp_path, suffix, orientation):
    path, exif = tmp_path / f"photo.{suffix}", Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(PIXELS).save(path, exif=exif)
    with Image.open(path) as stored:
        np.testing.assert_array_equal(read_image(path), ImageOps.exif_transpose(stored))


def test_layout_channels_mean_and_std():
    got = prepared(Image.fromarray(PIXELS), port((1, 3, 6, 8)), mean=(1, 2, 3), std=(2, 4, 8), channels="BGR")
    wanted = (PIXELS[..., ::-1].astype(np.float32) - [1, 2, 3]) / [2, 4, 8]
    np.testing.assert_array_equal(got, wanted.transpose(2, 0, 1)[None])
    assert got.dtype == np.float32 and got.flags.c_contiguous


@pytest.mark.parametrize("shape", [(1, 1, 6, 8), (1, 6, 8, 1), (1, 6, 8), (6, 8), (2, 1, 6, 8)])
def test_grey_inputs_of_any_rank(shape):
    got = prepared(Image.fromarray(GREY), port(shape))
    assert got.shape == shape
    assert all(np.array_equal(plane, GREY) for plane in got.reshape(-1, 6, 8))


def test_resize_scales_the_shorter_side_and_crop_keeps_the_centre():
    picture = Image.fromarray(PIXELS)
    wanted = np.asarray(picture.resize((16, 12), Image.Resampling.BILINEAR))[1:11, 3:13]
    np.testing.assert_array_equal(prepared(picture, port((1, 10, 10, 3)), resize=12, crop=10)[0], wanted)
    np.testing.assert_array_equal(prepared(picture, port((1, 4, 4, 3)), crop=4)[0], PIXELS[1:5, 2:6])


def test_a_letterbox_keeps_the_aspect_and_pads_with_grey():
    (got,) = prepared(Image.fromarray(PIXELS), port((1, 8, 8, 3)), fit="letterbox")
    np.testing.assert_array_equal(got[:6], PIXELS)
    assert (got[6:] == 114).all()


@pytest.mark.parametrize(("width", "left"), [(7, 0), (8, 1), (9, 2), (11, 2), (13, 4)])
def test_an_odd_margin_of_a_crop_is_rounded_to_even_as_torchvision_does(width, left):
    columns = np.broadcast_to(np.arange(width, dtype=np.uint8), (6, width))
    assert prepared(Image.fromarray(columns), port((6, 6)), crop=6)[0].tolist() == list(range(left, left + 6))


def test_a_centred_letterbox_puts_the_odd_row_below():
    (got,) = prepared(Image.fromarray(PIXELS), port((1, 9, 8, 3)), fit="letterbox-centred")
    np.testing.assert_array_equal(got[1:7], PIXELS)
    assert (got[[0, 7, 8]] == 114).all()


def test_quantized_inputs_take_normalised_values_or_else_plain_pixels():
    picture, signed = Image.fromarray(PIXELS), port(dtype="int8", scale=1 / 64, zero_point=3)
    wanted = np.rint((PIXELS - 128.0) / 100 * 64 + 3)
    np.testing.assert_array_equal(prepared(picture, signed, mean=128, std=100)[0], wanted)
    np.testing.assert_array_equal(prepared(picture, signed)[0], PIXELS - 128.0)
    np.testing.assert_array_equal(prepared(picture, port(dtype="uint8", scale=1 / 128, zero_point=128))[0], PIXELS)


def test_torchvision_constants_are_understood_with_a_notice():
    notices = []
    got = prepared(Image.fromarray(PIXELS), notices=notices, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
    np.testing.assert_allclose(got[0], (PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225], atol=1e-5)
    assert "fractions of 255" in notices[0]


@pytest.mark.parametrize(
    ("to", "preprocess", "message"),
    [
        (port(), {"std": 0}, "std must be positive"),
        (port(), {"mean": (1, 2)}, "one finite number or three"),
        (port(), {"channels": "GBR"}, "one of RGB, BGR, L"),
        (port(), {"resize": 2.5}, "number of pixels"),
        (port(), {"crop": 5}, "takes 6 x 8 images"),
        (port(), {"resize": 5}, "takes 6 x 8 images"),
        (port((1, 1, 6, 8)), {"mean": (1, 2, 3)}, "one channel"),
        (port(), {"std": None, "fit": "letterbox"}, "nothing says how pixels are normalised.*--std 255 for"),
        (port(dtype="int16", scale=0.01, zero_point=0), {"std": None}, "nothing says how"),
        (port((1, 784)), {}, "cannot take images"),
    ],
)
def test_preprocessing_that_cannot_fit_is_refused(to, preprocess, message):
    with pytest.raises(OfframpError, match=message):
        prepared(Image.fromarray(PIXELS), to, **preprocess)


@pytest.mark.parametrize("keep", [0, 10, 80])
def test_a_damaged_image_is_named(tmp_path, keep):
    path = tmp_path / "cut.png"
    Image.fromarray(PIXELS).save(path)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(OfframpError, match=r"cut\.png cannot be read"):
        prepared(tmp_path)


@pytest.mark.parametrize("share", [0, 0.002, 0.5, 0.998, 1])
def test_masks_are_encoded_as_pycocotools_encodes_them(share):
    pixels = np.random.default_rng(0).random((90, 70)) < share
    wanted = mask.encode(np.asfortranarray(pixels, np.uint8))
    assert run_lengths(pixels) == {"size": wanted["size"], "counts": wanted["counts"].decode()}


@pytest.mark.parametrize("pixels", [GREY, PIXELS])
def test_twelve_bits_in_a_16_bit_file_are_refused(tmp_path, pixels):
    cv2.imwrite(tmp_path / "deep.png", pixels.astype(np.uint16) * 257)
    assert prepared(tmp_path).max() == pixels.max()
    cv2.imwrite(tmp_path / "deep.png", pixels.astype(np.uint16) * 16)
    with pytest.raises(OfframpError, match="uses at most 14"):
        prepared(tmp_path)


def test_an_opened_image_is_turned_as_its_file_is(tmp_path):
    image, keywords = rotated()
    image.save(tmp_path / "a.png", **keywords)
    for given in (Image.open(tmp_path / "a.png"), read_image(tmp_path / "a.png")):
        np.testing.assert_array_equal(prepared(given)[0], PIXELS)


@pytest.mark.parametrize(
    ("flags", "changed"),
    [
        ({"std": 3}, {"std": [3]}),
        ({"mean": 0.5}, {"mean": [127.5]}),
        ({"channels": "RGB"}, {"channels": "RGB"}),
        ({"resize": 8}, {"resize": 8, "fit": "stretch"}),
    ],
)
def test_a_flag_changes_only_what_it_names(flags, changed):
    stored = recipe_for(Preprocess(mean=5, std=2, channels="BGR", fit="letterbox"), [port()], print)
    assert recipe_for(Preprocess(**flags), [port()], print, stored) == stored | changed
