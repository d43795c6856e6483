"""Arrays, folders and iterators as sources of samples."""

import tracemalloc

import numpy as np
import pytest
from PIL import Image

from offramp import OfframpError, Preprocess
from offramp.tasks.data.ports import Port
from offramp.tasks.data.samples import for_calibration, open_samples, spread_indices

FLOAT = np.dtype("float32")
X = Port("x", (1, 3, 4, 5), FLOAT, None, None)
RATE = Port("rate", (), np.dtype("int64"), None, None)
HALVED = Preprocess(std=2)
STACK = np.random.default_rng(0).normal(size=(6, 1, 3, 4, 5)).astype(np.float32)


def stacked(source, ports=(X,), name="x", **keywords):
    samples = open_samples(source, ports, **keywords)
    first, second = (np.stack([feed[name] for feed in samples]) for _ in range(2))
    np.testing.assert_array_equal(first, second)
    return first


@pytest.mark.parametrize(
    "array", [STACK, STACK[:, 0], STACK.astype(np.float64), np.asfortranarray(STACK.astype(">f4"))]
)
def test_stacks_in_any_container(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    np.savez(tmp_path / "named.npz", x=array, labels=np.arange(6))
    np.savez_compressed(tmp_path / "anonymous.npz", array)
    (tmp_path / "each").mkdir()
    for index, sample in enumerate(array):
        np.save(tmp_path / "each" / f"{index}.npy", sample)
    files = [tmp_path / name for name in ("a.npy", "named.npz", "anonymous.npz", "each")]
    for source in [*files, array, {"x": array}, list(array), [{"x": a} for a in array], ([a] for a in array)]:
        np.testing.assert_array_equal(stacked(source), STACK, strict=True)


def test_a_generator_that_reuses_its_buffer_can_be_read_twice():
    def frames():
        buffer = np.empty_like(STACK[0])
        for sample in STACK:
            buffer[...] = sample
            yield {"x": buffer}

    np.testing.assert_array_equal(stacked(frames()), STACK)


def test_a_scalar_input_is_stacked_or_shared():
    assert stacked({"x": STACK, "rate": np.arange(6)}, (X, RATE), "rate").tolist() == list(range(6))
    assert stacked({"x": STACK, "rate": 8000}, (X, RATE), "rate").tolist() == [8000] * 6


def test_rows_are_grouped_into_the_models_batch():
    np.testing.assert_array_equal(
        stacked(STACK[:, 0], [Port("x", (2, 3, 4, 5), FLOAT, None, None)]), STACK.reshape(3, 2, 3, 4, 5)
    )


def test_floats_for_a_quantized_input_are_reals_and_integers_are_codes():
    ports = [Port("x", (3,), np.dtype("int8"), 0.5, 10)]
    assert stacked(np.array([-1.0, 0, 2]), ports).tolist() == [[8, 10, 14]]
    assert stacked(np.array([-1, 0, 2]), ports).tolist() == [[-1, 0, 2]]
    with pytest.raises(OfframpError, match="cannot hold 300"):
        stacked(np.array([0, 1, 300]), ports)
    with pytest.raises(OfframpError, match="if they are codes already"):
        stacked(np.array([100.0, 120, 0]), ports)


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_bytes_are_pictures_in_either_layout(axes):
    pictures = np.random.default_rng(1).integers(0, 256, (2, 4, 5, 3), dtype=np.uint8)
    given = pictures.transpose(axes)
    for source in ({"images": given}, given[:, None], list(given)):
        np.testing.assert_array_equal(stacked(source, preprocess=HALVED)[:, 0], pictures.transpose(0, 3, 1, 2) / 2)
    with pytest.raises(OfframpError, match="nothing says how pixels are normalised"):
        stacked(given)


def test_photos_that_span_few_levels_are_refused_and_arrays_are_not():
    dim = np.random.default_rng(0).integers(0, 50, (4, 40, 50, 3), np.uint8)
    dim[0, 0, 0] = 255
    with pytest.raises(OfframpError, match="span only the levels 0 to 49"):
        for_calibration(samples := open_samples(dim, [X], HALVED), [X], "the data")
    assert [(end.min(), end.max()) for end in samples[1:].bounds["x"]] == [(0, 0), (127.5, 127.5)]
    assert not for_calibration(open_samples(list(samples), [X], HALVED), [X], "the data").bounds
    assert len(for_calibration(open_samples([dim, dim + 150], [X], HALVED), [X], "the data")) == 8


def test_stray_files_are_skipped_and_named(tmp_path):
    Image.new("RGB", (9, 9), (1, 2, 3)).save(tmp_path / "a.JPG")
    for stray in (".DS_Store", "._a.JPG", "labels.txt"):
        (tmp_path / stray).write_text("x")
    (tmp_path / "again").symlink_to(tmp_path)
    notices = []
    assert len(stacked(tmp_path, preprocess=HALVED, notify=notices.append)) == 1
    assert notices[0].endswith("array: labels.txt")


def test_a_subset_meets_every_class_whether_the_data_is_sorted_or_cycles():
    chosen = np.array(spread_indices(2000, 200))
    assert set(chosen % 10) == set(range(10)) and np.bincount(chosen // 200).tolist() == [20] * 10
    assert spread_indices(3, 8) == [0, 1, 2]


def test_memory_does_not_grow_with_the_data(tmp_path, monkeypatch):
    monkeypatch.setattr("offramp.tasks.data.samples._CACHE_BYTES", 0)
    np.savez_compressed(tmp_path / "big.npz", x=np.ones((200, 25_000), np.float32))
    tracemalloc.start()
    total = sum(
        feed["x"].sum() for feed in open_samples(tmp_path / "big.npz", [Port("x", (25_000,), FLOAT, None, None)])
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == 200 * 25_000 and peak < 2e6


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "is empty"),
        (STACK[:0], "is empty"),
        (np.zeros_like(STACK), r"constant \(every sample is filled with 0\)"),
        (np.where(np.arange(6).reshape(-1, 1, 1, 1, 1) == 4, np.nan, STACK), r"\[4\]: the input 'x' holds non-finite"),
        (STACK.astype(np.float64) * 1e300, "non-finite"),
        (STACK[:, 0].transpose(0, 2, 3, 1), "transpose it"),
        ({"image": STACK}, "no array for the input 'x'; it holds 'image'"),
        ([{"x": "cat.jpg"}], "takes the shape"),
        ([3], "sample 0 must be a feed"),
        (3, "must be a path"),
        ("missing folder", "missing folder does not exist"),
    ],
)
def test_useless_calibration_data_is_named_as_such(source, message):
    with pytest.raises(OfframpError, match=message):
        list(for_calibration(open_samples(source, [X]), [X], "the data"))


@pytest.mark.parametrize("suffix", [".npy", ".npz"])
@pytest.mark.parametrize("keep", [0, 5, 60, 300])
def test_a_truncated_array_is_named(tmp_path, suffix, keep):
    path = tmp_path / f"cut{suffix}"
    (np.save if suffix == ".npy" else np.savez)(path, STACK)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(OfframpError, match=f"cut{suffix}"):
        stacked(path)


@pytest.mark.parametrize("shape", [(1, 3, 4, 5), (1, 4, 5, 3), (1, 4, 5)])
def test_a_blank_image_is_constant_and_a_two_tone_one_is_not(shape):
    ports, blank = [Port("x", shape, FLOAT)], Image.new("RGB", (5, 4), (10, 20, 30))
    with pytest.raises(OfframpError, match="is constant"):
        for_calibration(open_samples([blank, blank], ports, HALVED), ports, "the data")
    blank.putpixel((2, 2), (30, 10, 200))
    assert len(for_calibration(open_samples(blank, ports, HALVED), ports, "the data")) == 1


def test_pickles_are_never_loaded(tmp_path):
    np.save(tmp_path / "objects.npy", STACK.astype(object))
    with pytest.raises(OfframpError, match=r"objects\.npy cannot be read"):
        stacked(tmp_path / "objects.npy")
