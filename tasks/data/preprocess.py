"""How image files become a model's input."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from offramp.errors import OfframpError

if TYPE_CHECKING:
    from offramp.frontends.metadata import Metadata
    from offramp.tasks.data.ports import Port

Recipe = dict[str, Any]
CHANNELS, LAYOUTS = ("RGB", "BGR", "L"), ("NCHW", "NHWC")
FITS = ("stretch", "letterbox", "letterbox-centred")
MAX_SIDE = 16384


class _NotGiven(float):
    """A default, which the same number from the user can be told from."""


_NO_MEAN, _NO_STD = _NotGiven(0), _NotGiven(1)


@dataclass(frozen=True, kw_only=True)
class Preprocess:
    """Resize, crop the centre, order the channels, and compute `(pixel - mean) / std` on pixels from 0 to 255.

    `resize` is the shorter side, or (height, width). `crop` is the input's own size, which is its default after a
    resize. With neither, `fit` brings the whole image to the input's size. `mean` and `std` are one number or one per
    channel, in the order of `channels`. `layout` is needed only where the input's shape leaves it in doubt.
    """

    resize: int | tuple[int, int] | None = None
    crop: int | tuple[int, int] | None = None
    mean: float | Sequence[float] = _NO_MEAN
    std: float | Sequence[float] = _NO_STD
    channels: str = "RGB"
    fit: str = "stretch"
    layout: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "_normalises", self.mean is not _NO_MEAN or self.std is not _NO_STD)
        for name in ("resize", "crop"):
            object.__setattr__(self, name, _size(name, getattr(self, name)))
        for name in ("mean", "std"):
            object.__setattr__(self, name, _per_channel(name, getattr(self, name)))
        if np.min(self.std) <= 0:
            raise OfframpError(f"std must be positive, not {self.std}")
        for name, choices in (("channels", CHANNELS), ("fit", FITS), ("layout", (*LAYOUTS, None))):
            if getattr(self, name) not in choices:
                listed = ", ".join(filter(None, choices))
                raise OfframpError(f"{name} must be one of {listed}, not {getattr(self, name)!r}")
        if self.fit != "stretch" and (self.resize or self.crop):
            raise OfframpError("a letterbox keeps the whole image, so it takes no resize or crop")


def with_own_normalisation(
    given: Preprocess | None, own: Metadata, ports: Sequence[Port], notify: Callable[[str], None]
) -> Preprocess | None:
    """Fills in the mean and std that the model's file states, if the user gave neither.

    An input of uint8 takes the pixels themselves, whatever they stand for.
    """
    if not (own.mean and own.std) or getattr(given, "_normalises", False) or any(p.dtype == np.uint8 for p in ports):
        return given
    try:
        stated = replace(given or Preprocess(), mean=own.mean, std=own.std)
        recipe_for(stated, ports, lambda _: None)
    except OfframpError:  # the metadata is not that of an image, or is wrong
        return given
    mean, std = (", ".join(f"{number:g}" for number in numbers) for numbers in (own.mean, own.std))
    notify(f"pixels are normalised as the model's metadata says: mean {mean}, std {std}; --mean and --std override it")
    return stated


def recipe_for(preprocess: Preprocess, ports: Sequence[Port], notify: Callable[[str], None]) -> Recipe:
    """What the bundle stores and `image.prepare` follows, checked against the model's input."""
    from offramp.deploy.vision.image import geometry  # Pillow is not needed until there are images

    ports = [port for port in ports if port.default is None]
    if len(ports) != 1:
        raise OfframpError(f"images feed a model with one input, and this one has {len(ports)}; give it arrays")
    (port,) = ports
    try:
        layout, height, width, channels = geometry(port.shape, preprocess.layout)
    except ValueError as error:
        raise OfframpError(f"the input {port.name!r} cannot take images: {error}; give it arrays") from None
    if preprocess.crop and tuple(np.broadcast_to(preprocess.crop, 2)) != (height, width):
        raise OfframpError(f"crop is {preprocess.crop}, but the input {port.name!r} takes {height} x {width} images")
    needed = (height, width) if isinstance(preprocess.resize, tuple) else min(height, width)
    if preprocess.resize and np.any(np.less(preprocess.resize, needed)):
        raise OfframpError(
            f"resize is {preprocess.resize}, but the input {port.name!r} takes {height} x {width} images"
        )
    mean, std = np.array(preprocess.mean), np.array(preprocess.std)
    if max(mean.size, std.size) > channels:
        raise OfframpError(f"the input {port.name!r} has one channel, so mean and std are single numbers")
    if np.all((mean > 0) & (mean < 1)) and np.all(std < 1):
        notify("mean and std are all below 1, so they are taken as fractions of 255, as torchvision writes them")
        mean, std = mean * 255, std * 255
    return asdict(preprocess) | {"mean": mean.tolist(), "std": std.tolist(), "layout": layout}


def _size(name: str, size: Any) -> int | tuple[int, int] | None:
    if size is None:
        return None
    sides = list(size) if isinstance(size, Sequence | np.ndarray) else [size]
    if len(sides) not in (1, 2) or not all(isinstance(s, numbers.Integral) and 0 < int(s) <= MAX_SIDE for s in sides):
        raise OfframpError(f"{name} is a number of pixels up to {MAX_SIDE}, or a (height, width) pair, not {size!r}")
    return int(sides[0]) if len(sides) == 1 else (int(sides[0]), int(sides[1]))


def _per_channel(name: str, given: Any) -> tuple[float, ...]:
    try:
        values = tuple(map(float, np.ravel(given)))
    except (TypeError, ValueError):
        values = ()
    if len(values) not in (1, 3) or not all(map(math.isfinite, values)):
        raise OfframpError(f"{name} is one finite number or three, not {given!r}")
    return values
