"""How image files become a model's input."""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from offramp.deploy.vision.image import geometry
from offramp.deploy.vision.predictor import needs_normalisation
from offramp.errors import OfframpError
from offramp.messages import Notify, silent

if TYPE_CHECKING:
    from offramp.frontends.metadata import Metadata
    from offramp.tasks.data.ports import Port

Recipe = dict[str, Any]
CHANNELS, LAYOUTS = ("RGB", "BGR", "L"), ("NCHW", "NHWC")
FITS = ("stretch", "letterbox", "letterbox-centred")
MAX_SIDE = 16384


_DEFAULTS: Recipe = {"resize": None, "crop": None, "mean": [0.0], "std": [1.0], "channels": "RGB", "fit": "stretch"}
_USUAL_RECIPES = (
    "--std 255 for Ultralytics' YOLOs and most DETRs; "
    "--mean 123.675,116.28,103.53 --std 58.395,57.12,57.375 for torchvision and timm; "
    "--mean 127.5 --std 127.5 for TensorFlow's and MediaPipe's models; "
    "--std 1 for raw pixels from 0 to 255, as YOLOX takes"
)


@dataclass(frozen=True, kw_only=True)
class Preprocess:
    """Resize, crop the centre, order the channels, and compute `(pixel - mean) / std` on pixels from 0 to 255.

    `resize` is the shorter side, or (height, width). `crop` is the input's own size, which is its default after a
    resize. With neither, `fit` brings the whole image to the input's size. `mean` and `std` are one number or one per
    channel, in the order of `channels`. `layout` is needed only where the input's shape leaves it in doubt.
    What is left out comes from the bundle, a saved calibration or the model's metadata.
    """

    resize: int | tuple[int, int] | None = None
    crop: int | tuple[int, int] | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    channels: str | None = None
    fit: str | None = None
    layout: str | None = None

    def __post_init__(self) -> None:
        for name in ("resize", "crop"):
            object.__setattr__(self, name, _size(name, getattr(self, name)))
        for name in ("mean", "std"):
            object.__setattr__(self, name, _per_channel(name, getattr(self, name)))
        if self.std is not None and np.min(self.std) <= 0:
            raise OfframpError(f"std must be positive, not {self.std}")
        for name, choices in (("channels", CHANNELS), ("fit", FITS), ("layout", LAYOUTS)):
            if getattr(self, name) not in (*choices, None):
                raise OfframpError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
        if self.fit not in ("stretch", None) and (self.resize or self.crop):
            raise OfframpError("a letterbox keeps the whole image, so it takes no resize or crop")


def settled(
    given: Preprocess | None, own: Metadata, saved: Mapping[str, Any] | None, ports: Sequence[Port], notify: Notify
) -> Preprocess | None:
    """What the user gave, completed from a saved calibration's recipe, or else from the model's metadata."""
    if saved:
        if odd := ({"mean", "std", "channels"} - saved.keys()) | (saved.keys() - vars(Preprocess()).keys()):
            raise OfframpError(f"the saved calibration's preprocess lacks or misnames {min(odd)!r}; calibrate again")
        recipe = recipe_for(given or Preprocess(), ports, notify, saved)
        for name in ("mean", "std", "channels"):
            if not (recipe[name] == saved[name] if name == "channels" else np.allclose(recipe[name], saved[name])):
                raise OfframpError(
                    f"the saved calibration is of images with {name} {saved[name]}, not {recipe[name]}; "
                    f"leave --{name} out, or calibrate again"
                )
        return Preprocess(**recipe)
    stated = _stated(own, given or Preprocess(), ports)
    try:
        recipe_for(Preprocess(**stated), ports, silent, _DEFAULTS)
    except OfframpError:  # the metadata is not that of an image, or is wrong
        return given
    if not stated:
        return given
    flags = (
        f"--{name} {','.join(f'{x:g}' if isinstance(x, float) else str(x) for x in np.ravel(value).tolist())}"
        for name, value in stated.items()
    )
    notify(f"images are prepared as the model's metadata says: {' '.join(flags)}")
    return Preprocess(**recipe_for(given or Preprocess(), ports, notify, stated))


def _stated(own: Metadata, given: Preprocess, ports: Sequence[Port]) -> Recipe:
    """What the metadata has that the user left out. An input of uint8 takes the pixels, whatever they stand for."""
    stated: Recipe = {}
    if own.mean and own.std and given.mean is given.std is None and all(port.dtype != np.uint8 for port in ports):
        stated |= {"mean": own.mean, "std": own.std}
    if own.fit and not (given.fit or given.resize or given.crop):
        with contextlib.suppress(ValueError, IndexError):
            _, height, width, _ = geometry(ports[0].shape, given.layout)
            stated |= {"resize": min(height, width)} if own.fit == "crop" else {"fit": own.fit}
    return stated


def recipe_for(
    preprocess: Preprocess, ports: Sequence[Port], notify: Notify, base: Mapping[str, Any] | None = None
) -> Recipe:
    """What the bundle stores and `image.prepare` follows, checked against the model's input.

    `preprocess` changes only what it names of `base`, which is an earlier recipe or a part of one.
    """
    ports = [port for port in ports if port.default is None]
    if len(ports) != 1:
        raise OfframpError(f"images feed a model with one input, and this one has {len(ports)}; give it arrays")
    (port,), given = ports, {name: value for name, value in asdict(preprocess).items() if value is not None}
    levels = {name: np.array(given[name]) for name in ("mean", "std") if name in given}
    if levels and all(np.all((numbers > 0) & (numbers < 1)) for numbers in levels.values()):
        notify("mean and std are all below 1, so they are taken as fractions of 255, as torchvision writes them")
        given |= ({} if base and "std" in base else {"std": [255.0]}) | {n: x * 255 for n, x in levels.items()}
    if given.keys() & {"resize", "crop", "fit"}:  # a letterbox and a crop exclude each other
        given = ({"fit": "stretch"} if given.keys() & {"resize", "crop"} else {"resize": None, "crop": None}) | given
    known = {**(base or {}), **given}
    whole = Preprocess(**_DEFAULTS | known)
    try:
        layout, height, width, channels = geometry(port.shape, whole.layout)
    except ValueError as error:
        raise OfframpError(f"the input {port.name!r} cannot take images: {error}; give it arrays") from None
    takes = f"but the input {port.name!r} takes {height} x {width} images"
    if whole.crop and tuple(np.broadcast_to(whole.crop, 2)) != (height, width):
        raise OfframpError(f"crop is {whole.crop}, {takes}")
    needed = (height, width) if isinstance(whole.resize, tuple) else min(height, width)
    if whole.resize and np.any(np.less(whole.resize, needed)):
        raise OfframpError(f"resize is {whole.resize}, {takes}")
    if needs_normalisation(port) and not known.keys() & {"mean", "std"}:
        raise OfframpError(
            f"nothing says how pixels are normalised for the input {port.name!r}, and a guess would give wrong "
            f"results that look right. Give what the model was trained with: {_USUAL_RECIPES}"
        )
    mean, std = np.array(whole.mean), np.array(whole.std)
    if max(mean.size, std.size) > channels:
        raise OfframpError(f"the input {port.name!r} has one channel, so mean and std are single numbers")
    return asdict(whole) | {"mean": mean.tolist(), "std": std.tolist(), "layout": layout}


def _size(name: str, size: Any) -> int | tuple[int, int] | None:
    if size is None:
        return None
    sides = list(size) if isinstance(size, Sequence | np.ndarray) else [size]
    if len(sides) not in (1, 2) or not all(isinstance(s, numbers.Integral) and 0 < int(s) <= MAX_SIDE for s in sides):
        raise OfframpError(f"{name} is a number of pixels up to {MAX_SIDE}, or a (height, width) pair, not {size!r}")
    return int(sides[0]) if len(sides) == 1 else (int(sides[0]), int(sides[1]))


def _per_channel(name: str, given: Any) -> tuple[float, ...] | None:
    if given is None:
        return None
    try:
        values = tuple(map(float, np.ravel(given)))
    except (TypeError, ValueError):
        values = ()
    if len(values) not in (1, 3) or not all(map(math.isfinite, values)):
        raise OfframpError(f"{name} is one finite number or three, not {given!r}")
    return values
