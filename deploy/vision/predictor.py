"""Runs a bundle on a picture, prepared as pictures were at compile time."""

from __future__ import annotations

import numbers
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from PIL import Image

from offramp.deploy.loader.bundle import Port
from offramp.deploy.loader.frames import as_frame, encode_frame
from offramp.deploy.vision.image import LETTERBOX_GREY, frame_placement, geometry, placed, prepare, read_image, to_rgb
from offramp.deploy.vision.ports import class_count
from offramp.deploy.vision.results import Display, read_result
from offramp.deploy.vision.view import View, region_in_frame
from offramp.errors import OfframpError
from offramp.messages import Notify

if TYPE_CHECKING:
    from numpy.typing import NDArray

REGION = "frame_region"


class Runnable(Protocol):
    """A bundle that runs here, natively or under QEMU."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    metadata: dict[str, Any]

    def run(self, inputs: Mapping[str, Any]) -> list[NDArray[Any]]: ...
    def reset(self) -> None: ...


def frame_size(frame: Mapping[str, Any] | None) -> tuple[int, int] | None:
    return as_frame(frame).size if frame else None


def prepared_for(port: Port, image: Image.Image, recipe: Mapping[str, Any]) -> NDArray[Any]:
    return prepare(image, recipe, port.shape, port.dtype.name, port.scale, port.zero_point)


def picture_feed(
    image: Image.Image, ports: Sequence[Port], recipe: Mapping[str, Any], frame: Mapping[str, Any] | None
) -> dict[str, NDArray[Any]]:
    """The inputs for an RGB picture. For a camera's bundle, it is put in a frame, and is the region of that frame."""
    port, size = next(port for port in ports if port.default is None), frame_size(frame)
    if not (frame and size):
        return {port.name: prepared_for(port, image, recipe)}
    place = frame_placement(image.size, size)
    corner = placed(image, place, (place.width, place.height))
    feed = {port.name: encode_frame(np.asarray(corner), frame, LETTERBOX_GREY)}
    if image.size == size:
        return feed
    if all(port.name != REGION for port in ports):
        raise OfframpError("the bundle takes only pictures of {} x {}; compile it again to give it any".format(*size))
    return {**feed, REGION: region_in_frame(image.size, size, None)}


def needs_normalisation(port: Port) -> bool:
    """Whether an input takes real values. Bytes, and integers with no scale, are the pixels themselves."""
    return port.dtype.kind == "f" or (port.scale is not None and port.dtype.itemsize > 1)


def setting_inputs(spec: Mapping[str, Any], wanted: Mapping[str, float | None], notify: Notify) -> dict[str, Any]:
    """The part of a feed that changes the `wanted` settings of a task, each a fraction. None leaves one as it is."""
    names = spec.get("inputs", {})
    feed: dict[str, Any] = {}
    for role, value in wanted.items():
        if value is not None and not (isinstance(value, numbers.Real) and 0 <= float(value) <= 1):
            raise OfframpError(f"{role} must be from 0 to 1, not {value!r}")
        if value is not None and role in names:
            feed[names[role]] = np.array([value], np.float32)
        elif value is not None:
            reason = "suppresses nothing" if names else "was not compiled with --task detect"
            notify(f"--{role.replace('_', '-')} has no effect, since the bundle {reason}")
    return feed


class Predictor:
    def __init__(self, model: Runnable) -> None:
        self._model, self._spec, self._frame = model, model.metadata.get("task", {}), model.metadata.get("frame")
        self._recipe, self.labels = model.metadata.get("preprocess") or {}, model.metadata.get("labels", [])
        self._own_outputs = [port for port in model.outputs if port.name not in self._spec.get("outputs", {}).values()]
        required = [port for port in model.inputs if port.default is None]
        if len(required) != 1:
            raise OfframpError(f"the model has {len(required)} inputs, and an image feeds one")
        self._port = port = required[0]
        try:
            if not self._frame:
                geometry(port.shape, self._recipe.get("layout"))
        except ValueError as error:
            raise OfframpError(f"input {port.name!r} does not take images: {error}") from None
        if not self._recipe and needs_normalisation(port):
            raise OfframpError("the bundle does not say how to prepare images; compile it again with --mean and --std")

    def settings(self, min_score: float | None, max_overlap: float | None, notify: Notify) -> dict[str, Any]:
        return setting_inputs(self._spec, {"min_score": min_score, "max_overlap": max_overlap}, notify)

    def result(self, picture: Any, settings: Mapping[str, Any], region: Sequence[float] | None = None) -> Any:
        """One of those in `results`."""
        (feed, size), frame = self._feed(picture), frame_size(self._frame)
        if region is not None:
            if not frame:
                raise OfframpError("only a bundle that was compiled with --frame takes a region; crop the picture")
            feed[REGION] = region_in_frame(size, frame, region)
        arrays = self._model.run({**feed, **settings})
        outputs = {port.name: arrays[at] for at, port in enumerate(self._model.outputs)}
        canvas = self._spec.get("size")
        view = canvas and View.of(self._recipe, size, canvas, frame, region)
        classifies = bool(self._spec or class_count(self._own_outputs, self.labels))
        return read_result(self._spec, self._own_outputs, outputs, view, classifies)

    def _feed(self, picture: Any) -> tuple[dict[str, NDArray[Any]], tuple[int, int]]:
        """With the picture's size."""
        is_buffer, size = isinstance(picture, (bytes, bytearray, memoryview)), frame_size(self._frame)
        array = np.frombuffer(picture, np.uint8) if is_buffer else picture
        if size and isinstance(array, np.ndarray) and array.shape in (self._port.shape, (self._port.nbytes,)):
            return {self._port.name: array.reshape(self._port.shape)}, size
        if size and is_buffer:
            raise OfframpError(f"a frame of this bundle has {self._port.nbytes} bytes, not {array.size}")
        image = _as_image(picture)
        return picture_feed(image, self._model.inputs, self._recipe, self._frame), image.size


def _as_image(picture: Any) -> Image.Image:
    is_path = isinstance(picture, (str, os.PathLike))
    if isinstance(picture, np.ndarray):
        if picture.dtype != np.uint8 or picture.shape[2:] not in ((), (1,), (3,), (4,)) or picture.ndim < 2:
            raise OfframpError(
                f"pixels are uint8 of [height, width] or [height, width, 3], in RGB, not {picture.dtype} of "
                f"{list(picture.shape)}; give what is prepared already to `run`"
            )
        picture = Image.fromarray(picture[..., 0] if picture.shape[2:] == (1,) else picture)
    if not (is_path or isinstance(picture, Image.Image)):
        raise OfframpError(f"a picture is a path, a Pillow image, an array or a frame, not {type(picture).__name__}")
    try:
        image = read_image(picture) if is_path else to_rgb(picture)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise OfframpError(f"cannot read {picture if is_path else 'the image'}: {cause}") from None
    if not (image.width and image.height):
        raise OfframpError("the picture has no pixels")
    return image


def predict(
    model: Runnable, picture: Any, top: int, min_score: float | None, max_overlap: float | None, region: Any
) -> dict[str, Any]:
    """`Model.predict`."""
    if not isinstance(top, numbers.Integral) or top < 1:
        raise OfframpError(f"top must be a whole number, 1 or more, not {top!r}")
    if region is not None:
        given, region = region, np.ravel(np.array(region, object)).tolist()
        if len(region) != 5 or not all(isinstance(number, numbers.Real) for number in region):
            raise OfframpError(f"a region is centre x, centre y, width, height and an angle, not {given!r}")
    predictor = Predictor(model)
    inputs = predictor.settings(min_score, max_overlap, warnings.warn)
    named = {"input": os.fspath(picture)} if isinstance(picture, (str, os.PathLike)) else {}
    return {**named, **predictor.result(picture, inputs, region).record(Display(predictor.labels, int(top)))}
