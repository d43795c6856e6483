"""Runs a bundle on a picture, prepared as pictures were at compile time."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from PIL import Image

from offramp.deploy.loader.bundle import Port
from offramp.deploy.loader.frames import encode_frame
from offramp.deploy.vision.image import geometry, prepare
from offramp.deploy.vision.ports import class_count
from offramp.deploy.vision.results import read_result
from offramp.deploy.vision.view import View
from offramp.errors import OfframpError

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Runnable(Protocol):
    """A bundle that runs here, natively or under QEMU."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    metadata: dict[str, Any]

    def run(self, inputs: Mapping[str, Any]) -> list[NDArray[Any]]: ...
    def reset(self) -> None: ...


def input_for(image: Image.Image, port: Port, recipe: Mapping[str, Any], frame: Mapping[str, Any] | None) -> Any:
    """What an input holds for an RGB picture: a camera's frame if it takes those, or else the prepared pixels."""
    if frame:
        return encode_frame(np.asarray(image), frame)
    return prepare(image, recipe, port.shape, port.dtype.name, port.scale, port.zero_point)


class Predictor:
    def __init__(self, model: Runnable) -> None:
        self._model, self._spec, self._frame = model, model.metadata.get("task", {}), model.metadata.get("frame")
        self._recipe, self.labels = model.metadata.get("preprocess") or {}, model.metadata.get("labels", [])
        self._own_outputs = [port for port in model.outputs if port.name not in self._spec.get("outputs", {}).values()]
        required = [port for port in model.inputs if port.default is None]
        if len(required) != 1:
            raise OfframpError(f"the model has {len(required)} inputs, and an image feeds one")
        self._port = port = required[0]
        if not self._recipe and port.dtype.itemsize > 1:
            raise OfframpError("the bundle does not say how to prepare images; compile it again with --mean and --std")
        try:
            if not self._frame:
                geometry(port.shape, self._recipe.get("layout"))
        except ValueError as error:
            raise OfframpError(f"input {port.name!r} does not take images: {error}") from None

    def result(self, image: Image.Image, settings: Mapping[str, float | None]) -> Any:
        given = {name: settings.get(role) for role, name in self._spec.get("inputs", {}).items()}
        feed = {name: np.array([value], np.float32) for name, value in given.items() if value is not None}
        arrays = self._model.run({self._port.name: input_for(image, self._port, self._recipe, self._frame), **feed})
        outputs = {port.name: arrays[at] for at, port in enumerate(self._model.outputs)}
        canvas = self._spec.get("size")
        view = canvas and View.of(self._recipe, image.size, canvas, bool(self._frame))
        classifies = bool(self._spec or class_count(self._own_outputs, self.labels))
        return read_result(self._spec, self._own_outputs, outputs, view, classifies)
