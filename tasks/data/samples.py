"""Every source of samples becomes one thing: a sequence of feeds that are read when they are asked for."""

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from offramp.deploy.loader.bundle import Bundle
from offramp.deploy.loader.frames import RAW_SUFFIXES, decode_frame, read_frames
from offramp.deploy.vision import image
from offramp.deploy.vision.predictor import REGION, frame_size, needs_normalisation, picture_feed, prepared_for
from offramp.errors import OfframpError
from offramp.ir import Array
from offramp.messages import Notify, silent
from offramp.tasks.data.arrays import Spool, StoredArray, open_arrays
from offramp.tasks.data.data_yaml import is_yaml, read_data_yaml
from offramp.tasks.data.listing import ARRAY_SUFFIXES, IMAGE_SUFFIXES, Entry, list_folder, read_list
from offramp.tasks.data.ports import Port, conform, real_values, rows_per_sample
from offramp.tasks.data.preprocess import Preprocess, Recipe, recipe_for

Feed = dict[str, Array]
SampleSource = str | os.PathLike[str] | Image.Image | Mapping[str, Any] | Iterable[Any]
KEPT_SAMPLE = "tempDir/sample.npz"  # in a bundle: its first calibration sample
MAX_STREAMED = 10_000  # ends an endless iterator
_CACHE_BYTES = 48 << 20
_LEAST_CONTRAST, _STRAY_PIXELS = 128, 0.001
_LABEL_KEYS = ("labels", "label", "targets", "y")


class Photo:
    """The picture behind a sample. `frame` is the size of the camera frame that it is put in, if any."""

    def __init__(
        self, name: str, read: Callable[[], Image.Image], path: Path | None, frame: tuple[int, int] | None
    ) -> None:
        self.path, self.frame, self._name, self._read = path, frame, name, read
        self.region: Callable[[], Sequence[float] | None] = lambda: None  # where the data gives one with a frame
        self._size: tuple[int, int] | None = None

    def open(self) -> Image.Image:
        try:
            picture = self._read()
        except (OSError, ValueError) as error:
            raise OfframpError(f"{self._name} cannot be read: {getattr(error, 'strerror', None) or error}") from None
        self._size = picture.size
        return picture

    @property
    def size(self) -> tuple[int, int]:
        return self._size or self.open().size


@dataclass(frozen=True)
class Sample:
    name: str  # what a message calls it
    load: Callable[[], Feed]
    label: str | None = None
    in_subfolder: bool = False  # the label is only a folder's name
    photo: Photo | None = None
    opens: bool = False  # it is the first of a stack, or of a list within the list
    stream: int | None = None  # which one it is a frame of, if the model's state carries over


@dataclass(eq=False)
class Samples(Sequence[Feed]):
    items: Sequence[Sample]
    recipe: Recipe | None  # how images are prepared, if there are any
    screen: Callable[[str, Feed], None] | None = None  # sees each feed as it is loaded
    photo_port: Port | None = None  # the input that the recipe makes from photos, if every sample is one
    _kept: dict[int, Feed] = field(default_factory=dict, init=False)  # calibration makes several passes over photos

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return replace(self, items=self.items[index])
        item, feed = self.items[index], self._kept.get(index)
        if feed is None:
            feed = item.load()
            if self.screen:
                self.screen(item.name, feed)
            if (len(self._kept) + 1) * sum(array.nbytes for array in feed.values()) <= _CACHE_BYTES:
                self._kept[index] = feed
        return {name: array.copy() for name, array in feed.items()}

    def __iter__(self) -> Iterator[Feed]:
        return (self[index] for index in range(len(self)))

    @property
    def bounds(self) -> dict[str, tuple[Array, Array]]:
        """What an input of photos holds for a black picture, and for a white one."""
        if not (port := self.photo_port):
            return {}
        stretched = {**(self.recipe or {}), "fit": "stretch", "resize": None, "crop": None}
        black, white = (prepared_for(port, Image.new("RGB", (1, 1), name), stretched) for name in ("black", "white"))
        return {port.name: (black, white)}

    @property
    def starts(self) -> frozenset[int]:
        """Where each stream begins. Empty for samples that are independent."""
        streams = [None, *(item.stream for item in self.items)]
        return frozenset(at for at, (before, now) in enumerate(itertools.pairwise(streams)) if now != before)

    def spread(self, count: int) -> "Samples":
        return self.pick(spread_indices(len(self), count))

    def pick(self, indices: Iterable[int]) -> "Samples":
        return replace(self, items=[self.items[at] for at in indices])


def spread_indices(total: int, count: int) -> list[int]:
    """One seeded pick from each of `count` equal parts: data sets come sorted by class, or cycle through them."""
    count = min(count, total)
    edges = np.arange(count + 1) * total // count
    return [int(at) for at in np.random.default_rng(0).integers(edges[:-1], edges[1:])]


def open_samples(
    source: SampleSource,
    ports: Sequence[Port],
    preprocess: Preprocess | Recipe | None = None,
    notify: Notify = silent,
    frame: Mapping[str, Any] | None = None,
) -> Samples:
    """`source` is a folder, a list file, an image, an .npy or .npz, a feed, an array, or an iterable of these.

    Optional inputs get their defaults where the data leaves them out. `frame` is the camera frame that the first
    input takes, if it takes one.
    """
    recipe = recipe_for(preprocess, ports, notify) if isinstance(preprocess, Preprocess) else preprocess
    reader = _Reader(ports, recipe, notify, frame)
    where = str(source) if isinstance(source, str | os.PathLike) else "the data"
    items = reader.read(source, where)
    if not items:
        raise OfframpError(f"{where} is empty: it holds no samples")
    are_photos = frame is None and all(item.photo for item in items)
    return Samples(items, reader.recipe, photo_port=reader.ports[0] if are_photos else None)


def bundle_recipe(bundle: Bundle, preprocess: Preprocess | None, notify: Notify) -> Recipe | None:
    """The stored recipe, with what `preprocess` names changed."""
    if preprocess and "frame" in bundle.metadata:
        raise OfframpError(f"{bundle.folder} prepares camera frames itself; to change how, compile it again")
    stored = bundle.metadata.get("preprocess")
    return recipe_for(preprocess, bundle.inputs, notify, stored) if preprocess else stored


def bundle_samples(bundle: Bundle, source: SampleSource, preprocess: Preprocess | None, notify: Notify) -> Samples:
    recipe = bundle_recipe(bundle, preprocess, notify)
    return open_samples(source, bundle.inputs, recipe, notify, bundle.metadata.get("frame"))


def _defaults(ports: Sequence[Port]) -> Feed:
    return {p.name: np.array(p.default, p.dtype).reshape(p.shape) for p in ports if p.default is not None}


def made_up_feed(ports: Sequence[Port]) -> Feed:
    """Seeded noise: reals in (0, 1), any code of a quantized input or of bytes, and small positive integers."""
    random = np.random.default_rng(0)

    def noise(port: Port) -> Array:
        if port.dtype.kind == "f":
            return np.asarray(random.uniform(0.05, 0.95, port.shape))
        if port.scale is not None or port.dtype == np.uint8:
            return np.asarray(random.integers(np.iinfo(port.dtype).min, np.iinfo(port.dtype).max, port.shape))
        return np.asarray(random.integers(port.dtype.kind != "b", 2 if port.dtype.kind == "b" else 3, port.shape))

    return {port.name: noise(port).astype(port.dtype) for port in ports} | _defaults(ports)


def for_calibration(samples: Samples, ports: Sequence[Port], where: str) -> Samples:
    """Refuses data from which no range can be learned."""

    def require_finite(name: str, feed: Feed) -> None:
        for port, array in feed.items():
            # One input among several may be an attention mask, which is made of zeros and minus infinity.
            usable = array < math.inf if len(feed) > 1 and array.dtype.kind == "f" else np.isfinite(array)
            if not usable.all():
                raise OfframpError(
                    f"{name}: the input {port!r} holds non-finite values ({array[~usable][0]}); "
                    "remove or repair this calibration sample"
                )

    screened = replace(samples, screen=require_finite)
    first = screened[0]
    if len(screened) * max((array.size for array in first.values()), default=0) > 1 and not any(
        _varies(feed[port.name], first[port.name], samples.recipe)
        for feed in screened
        for port in ports
        if port.default is None
    ):
        value = real_values(first[ports[0].name], ports[0]).flat[0]
        raise OfframpError(
            f"{where} is constant (every sample is filled with {value:.6g}), so it says nothing of the model's ranges; "
            "calibrate on inputs like those that the model will see"
        )
    if samples.photo_port:
        _require_contrast(samples, where)
    return screened


def _require_contrast(samples: Samples, where: str) -> None:
    """Ranges that are learned on dim or flat photos would clip ordinary ones. Stray pixels do not count."""
    low, high = 255, 0
    for photo in (item.photo for item in samples.items if item.photo):
        shares = np.cumsum(np.reshape(photo.open().histogram(), (3, 256)).sum(0)) / (3 * math.prod(photo.size))
        darkest, brightest = np.searchsorted(shares, (_STRAY_PIXELS, 1 - _STRAY_PIXELS))
        low, high = min(low, darkest), max(high, brightest)
        if high - low >= _LEAST_CONTRAST:
            return
    raise OfframpError(
        f"the photos of {where} span only the levels {low} to {high} of 0 to 255, so ordinary ones would be clipped; "
        "add brighter and darker photos, or, if the camera really sees no more, calibrate on prepared float arrays"
    )


def _varies(array: Array, first: Array, recipe: Recipe | None) -> bool:
    """A blank image is constant too, though each of its channels has a value of its own."""
    planes = np.moveaxis(array, -1, 0) if recipe and recipe["layout"] == "NHWC" else array
    corner = planes[..., :1, :1] if recipe else array.ravel()[:1]
    return not np.array_equal(array, first) or bool(array.size and (planes != corner).any())


class _Reader:
    def __init__(
        self, ports: Sequence[Port], recipe: Recipe | None, notify: Notify, frame: Mapping[str, Any] | None
    ) -> None:
        self.all_ports, self.recipe, self.notify, self.frame = ports, recipe, notify, frame
        self.ports, self.defaults = [port for port in ports if port.default is None], _defaults(ports)

    def read(self, source: Any, where: str) -> list[Sample]:
        if isinstance(source, str | os.PathLike):
            return self._path(Path(source))
        if isinstance(source, Image.Image):
            return [self._picture(where, lambda: image.to_rgb(source))]
        if isinstance(source, Mapping):
            return self._arrays({name: _as_array(value, where) for name, value in source.items()}, where)
        if hasattr(source, "__array__"):
            return self._arrays(_as_array(source, where), where)
        if isinstance(source, list | tuple):
            return [sample for at, item in enumerate(source) for sample in self._item(item, f"sample {at}")]
        if isinstance(source, Iterable) and not isinstance(source, bytes):
            return self._stream(iter(source))
        raise OfframpError(f"{where} must be a path, or {{input name: array}} feeds, not {type(source).__name__}")

    def _item(self, item: Any, where: str) -> list[Sample]:
        if isinstance(item, list | tuple) and item and all(isinstance(frame, Mapping) for frame in item):
            return [replace(sample, opens=not at) for at, sample in enumerate(self.read(item, where))]
        if isinstance(item, list | tuple) and len(item) == len(self.ports):  # as TFLite's representative data sets
            item = {port.name: value for port, value in zip(self.ports, item, strict=True)}
        if not (isinstance(item, str | os.PathLike | Image.Image | Mapping) or hasattr(item, "__array__")):
            raise OfframpError(f"{where} must be a feed, {{input name: array}}, not {type(item).__name__}")
        return self.read(item, where)

    def _stream(self, items: Iterator[Any]) -> list[Sample]:
        """What can be read only once is kept on disk."""
        spool = Spool()
        kept: list[Sample] = []
        for at, item in enumerate(itertools.islice(items, MAX_STREAMED)):
            for sample in self._item(item, f"sample {at}"):
                if not isinstance(item, str | os.PathLike):
                    np.savez(spool.path / f"{len(kept)}.npz", *map(sample.load().__getitem__, self._names))
                    sample = replace(sample, load=functools.partial(self._unspool, spool, len(kept)))
                kept.append(sample)
        if next(items, None) is not None:
            self.notify(f"only the first {MAX_STREAMED} items of the iterator are used")
        return kept

    def _unspool(self, spool: Spool, index: int) -> Feed:
        with np.load(spool.path / f"{index}.npz") as stored:
            return {name: stored[f"arr_{slot}"] for slot, name in enumerate(self._names)}

    @property
    def _names(self) -> list[str]:
        return [port.name for port in self.all_ports]

    def _path(self, path: Path) -> list[Sample]:
        if not path.exists():
            raise OfframpError(f"{path} does not exist")
        if path.suffix.lower() in RAW_SUFFIXES and path.is_file():
            return self._raw_frames(path)
        if is_yaml(path):
            return [sample for part in read_data_yaml(path).photos("train", "val") for sample in self._path(part)]
        if path.is_dir():
            entries = list_folder(path, self.notify)
        elif path.suffix.lower() in IMAGE_SUFFIXES + ARRAY_SUFFIXES or _starts_like_an_image(path):
            entries = [Entry(path)]
        else:
            entries = read_list(path)
        return [
            replace(sample, label=sample.label or entry.label, in_subfolder=entry.in_subfolder and not sample.label)
            for entry in entries
            for sample in self._file(entry.path)
        ]

    def _file(self, path: Path) -> list[Sample]:
        if path.suffix.lower() in ARRAY_SUFFIXES:
            return self._arrays(open_arrays(path), str(path))
        return [self._picture(str(path), lambda: image.read_image(path), path)]

    def _raw_frames(self, path: Path) -> list[Sample]:
        if self.frame is None:
            raise OfframpError(f"{path} holds raw camera frames, which only a bundle compiled with --frame can take")
        frames, port = read_frames(path, self.frame), self.ports[0]
        names = [str(path)] if len(frames) == 1 else [f"{path}[{at}]" for at in range(len(frames))]
        return [self._tensors({port: array}, name)[0] for name, array in zip(names, frames, strict=True)]

    def _picture(self, name: str, read: Callable[[], Image.Image], path: Path | None = None) -> Sample:
        if self.recipe is None:
            self.recipe = recipe_for(Preprocess(), self.ports, self.notify)
        recipe, photo = self.recipe, Photo(name, read, path, frame_size(self.frame))

        def load() -> Feed:
            return self.defaults | picture_feed(photo.open(), self.all_ports, recipe, self.frame)

        return Sample(name, load, photo=photo)

    def _arrays(self, given: Any, where: str) -> list[Sample]:
        named: dict[str, Array | StoredArray] = dict(given) if isinstance(given, Mapping) else {"arr_0": given}
        own_names = {port.alias: port.name for port in self.ports if port.name not in named}
        named = {own_names.get(name, name): array for name, array in named.items()}
        inputs = [port.name for port in self.ports]
        labels = next((named.pop(key) for key in _LABEL_KEYS if key in named and key not in self._names), None)
        if len(named) == len(inputs) == 1 and (axes := self._picture_axes(only := next(iter(named.values())))):
            samples = self._pictures(only, axes, where)
        else:
            if list(named) == [f"arr_{slot}" for slot in range(len(inputs))]:
                named = dict(zip(inputs, named.values(), strict=True))
            if missing := [name for name in inputs if name not in named]:
                held = f"it holds {', '.join(map(repr, named)) or 'nothing'}"
                raise OfframpError(f"{where} has no array for the input {', '.join(map(repr, missing))}; {held}")
            samples = self._tensors({port: named[port.name] for port in self.all_ports if port.name in named}, where)
        if labels is None or math.prod(labels.shape) != len(samples):
            return samples
        return [replace(s, label=str(label)) for s, label in zip(samples, labels[...].ravel(), strict=True)]

    def _picture_axes(self, array: Array | StoredArray) -> str | None:
        """How the last axes of an array of pictures lie. Bytes are pixels, unless the input itself takes them."""
        (port,), shape = self.ports, array.shape
        takes_them = port.dtype == np.uint8 and port.shape[-3:] == shape[-3:]
        if self.frame or array.dtype != np.uint8 or len(shape) < 2 or takes_them:
            return None
        try:
            layout, _, _, channels = image.geometry(port.shape, (self.recipe or {}).get("layout"))
        except ValueError:
            return None
        if not self.recipe and not (needs_normalisation(port) and len(port.shape) == 4):
            return None
        if len(shape) > 2 and shape[-3:] == port.shape[-3:]:
            return layout[1:]
        if len(shape) > 2 and shape[-1] in (1, 3):
            return "HWC"
        if (len(shape) > 3 and shape[-3] in (1, 3)) or (len(shape) == 3 and shape[0] == channels == 3):
            return "CHW"
        return "HW" if len(shape) < 4 else None

    def _pictures(self, array: Array | StoredArray, axes: str, where: str) -> list[Sample]:
        stacked, own = array.shape[: -len(axes)], array.shape[-len(axes) :]

        def read(index: int) -> Image.Image:
            row, at = divmod(index, math.prod(stacked[1:]))
            pixels = (array[row : row + 1] if stacked else array[...]).reshape(-1, *own)[at]
            pixels = np.moveaxis(pixels, 0, 2) if axes == "CHW" else np.atleast_3d(pixels)
            return Image.fromarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)))

        names = [f"{where}[{at}]" for at in range(math.prod(stacked))] if stacked else [where]
        return [self._picture(name, functools.partial(read, at)) for at, name in enumerate(names)]

    def _tensors(self, arrays: Mapping[Port, Array | StoredArray], where: str) -> list[Sample]:
        """An input that has a single sample, beside stacks, keeps it throughout."""
        parts = [(port, array, rows_per_sample(array.shape, port, where)) for port, array in arrays.items()]
        counts = {port.name: array.shape[0] // step for port, array, step in parts if step}
        if len(set(counts.values())) > 1:
            raise OfframpError(f"{where}: the inputs have different numbers of samples: {counts}")

        def load(name: str, at: int) -> Feed:
            return self.defaults | {
                port.name: conform(array[at * step : (at + 1) * step] if step else array[...], port, name)
                for port, array, step in parts
            }

        names = [f"{where}[{at}]" for at in range(max(counts.values()))] if counts else [where]
        samples = (
            Sample(name, functools.partial(load, name, at), opens=len(names) > 1 and not at)
            for at, name in enumerate(names)
        )
        return [self._with_frame(sample, any(port.name == REGION for port in arrays)) for sample in samples]

    def _with_frame(self, sample: Sample, has_region: bool) -> Sample:
        """A camera frame is a photo too."""
        if (frame := self.frame) is None:
            return sample

        def read() -> Image.Image:
            return Image.fromarray(decode_frame(sample.load()[self.ports[0].name], frame))

        photo = Photo(sample.name, read, None, frame_size(frame))
        if has_region:
            photo.region = lambda: sample.load()[REGION].tolist()
        return replace(sample, photo=photo)


def _as_array(value: Any, where: str) -> Array:
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise OfframpError(f"{where} is not an array: {error}") from None


def _starts_like_an_image(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4).startswith((b"\xff\xd8\xff", b"\x89PNG"))
