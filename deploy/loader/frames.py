"""Camera frames: how their bytes are laid out, and how they are read from files and turned to and from RGB."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from offramp.errors import OfframpError


class Component(NamedTuple):
    """Where a format keeps one of R, G and B, or of Y, U and V."""

    plane: int
    offset: int  # of the first sample in a row
    step: int  # bytes from one sample to the next
    x_shift: int = 0  # 1 if two columns share a sample
    y_shift: int = 0  # 1 if two rows do


def _packed(step: int, *offsets: int) -> tuple[Component, ...]:
    return tuple(Component(0, offset, step) for offset in offsets)


FORMATS = {
    "rgb": _packed(3, 0, 1, 2),
    "bgr": _packed(3, 2, 1, 0),
    "rgba": _packed(4, 0, 1, 2),
    "bgra": _packed(4, 2, 1, 0),
    "grey": _packed(1, 0),
    "nv12": (Component(0, 0, 1), Component(1, 0, 2, 1, 1), Component(1, 1, 2, 1, 1)),
    "nv21": (Component(0, 0, 1), Component(1, 1, 2, 1, 1), Component(1, 0, 2, 1, 1)),
    "i420": (Component(0, 0, 1), Component(1, 0, 1, 1, 1), Component(2, 0, 1, 1, 1)),
    "yuyv": (Component(0, 0, 2), Component(0, 1, 4, 1), Component(0, 3, 4, 1)),
    "uyvy": (Component(0, 1, 2), Component(0, 0, 4, 1), Component(0, 2, 4, 1)),
}
RAW_SUFFIXES = (*(f".{name}" for name in FORMATS), ".yuv", ".raw")
# The weights of red and blue in luma, and whether the codes span 0 to 255, not 16 to 235 (ITU-R BT.601, BT.709, T.871).
COLORSPACES = {
    "bt601": (0.299, 0.114, False),
    "bt709": (0.2126, 0.0722, False),
    "bt709-full": (0.2126, 0.0722, True),
    "jpeg": (0.299, 0.114, True),
}
GREY = (0.299, 0.587, 0.114)  # ITU-R BT.601, as Pillow and OpenCV have it
_MOST_FRAME_PIXELS, _MOST_STRIDE = 16384, 65536
_BAND_ROWS = 64  # colours are converted in bands, since a large frame would take gigabytes as floats


@dataclass(frozen=True)
class Frame:
    """A camera's frames, in one of the formats that docs/camera-frames.md lists.

    `stride` is the bytes from one row to the next, and `rows` is how many the first plane has room for; by default
    neither is padded. `rotation` is how far clockwise a frame must turn to be upright, in degrees.
    """

    format: str
    width: int
    height: int
    stride: int = 0
    colorspace: str = "bt601"
    rows: int = 0
    rotation: int = 0

    def __post_init__(self) -> None:
        for name, choices in (("format", FORMATS), ("colorspace", COLORSPACES)):
            given = getattr(self, name)
            if str(given).lower() not in choices:
                raise OfframpError(f"a frame's {name} must be one of {', '.join(choices)}, not {given!r}")
            object.__setattr__(self, name, given.lower())
        self._check_size("width", self.width, 4, _MOST_FRAME_PIXELS)
        self._check_size("height", self.height, 2, _MOST_FRAME_PIXELS)
        self._check_size("stride", self.stride or self.row_bytes, self.row_bytes, _MOST_STRIDE)
        self._check_size("rows", self.rows or self.height, self.height, _MOST_FRAME_PIXELS)
        if self.rotation not in (0, 90, 180, 270):
            raise OfframpError(f"a frame's rotation must be 0, 90, 180 or 270 degrees, not {self.rotation!r}")
        object.__setattr__(self, "rotation", int(self.rotation))
        last = self.components[-1]
        halved = (
            [self.width] * last.x_shift + [self.height, self.rows] * last.y_shift + [self.stride] * (last.plane > 1)
        )
        if any(size % 2 for size in halved):
            raise OfframpError(f"{self.format} pixels share their colour in pairs, so {self} must have an even size")

    def _check_size(self, name: str, given: object, least: int, most: int) -> None:
        if not isinstance(given, (int, np.integer)) or not least <= given <= most:
            raise OfframpError(f"this frame's {name} must be a whole number from {least} to {most}, not {given!r}")
        object.__setattr__(self, name, int(given))

    def __str__(self) -> str:
        """As `--frame` takes it."""
        usual = {"stride": self.row_bytes, "colorspace": "bt601", "rows": self.height, "rotation": 0}
        extras = [f"{name}={getattr(self, name)}" for name in usual if getattr(self, name) != usual[name]]
        return ",".join([f"{self.format}:{self.width}x{self.height}", *extras])

    @property
    def components(self) -> tuple[Component, ...]:
        return FORMATS[self.format]

    @property
    def is_yuv(self) -> bool:
        return bool(self.components[-1].x_shift)

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of the upright picture."""
        return (self.height, self.width) if self.rotation % 180 else (self.width, self.height)

    @property
    def row_bytes(self) -> int:
        return self.width * self.components[0].step

    @property
    def planes(self) -> list[tuple[int, int]]:
        """Each plane's offset and stride in bytes. They follow one another."""
        found, end = [], 0
        for one in {one.plane: one for one in self.components}.values():
            stride = (self.stride * one.step >> one.x_shift) // self.components[0].step if one.plane else self.stride
            found.append((end, stride))
            end += stride * (self.rows >> one.y_shift)
        return found

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the uint8 array that holds one: as OpenCV has it, or rows by stride if the rows are padded."""
        if self.components[-1].plane:
            return self.rows * 3 // 2, self.stride
        if self.stride != self.row_bytes or self.stride == self.width:
            return self.rows, self.stride
        return self.rows, self.width, self.components[0].step


def as_frame(given: Frame | str | Mapping[str, Any]) -> Frame:
    """From its spelling on the command line, or its entry in a bundle's metadata."""
    if isinstance(given, Frame):
        return given
    if isinstance(given, Mapping):
        return Frame(**given)
    optional = [field.name for field in fields(Frame)[3:]]
    parts = re.fullmatch(r"(\w+):(\d{1,9})x(\d{1,9})((?:,\w+=[\w-]{1,12})*)", str(given).lower())
    extras = re.findall(r"(\w+)=([\w-]+)", parts[4]) if parts else []
    if not parts or len(set(optional) & {name for name, _ in extras}) != len(extras):
        raise OfframpError(
            f"a frame is written FORMAT:WIDTHxHEIGHT, and then any of {', '.join(optional)} once each, as in "
            f"nv12:1920x1080,stride=2048,colorspace=bt709; not {given!r}"
        )
    values: dict[str, Any] = {name: int(text) if text.isdecimal() else text for name, text in extras}
    return Frame(parts[1], int(parts[2]), int(parts[3]), **values)


def rgb_to_components(frame: Frame) -> np.ndarray[Any, Any]:
    """A row for each component: its gains for R, G and B, and its offset."""
    if not frame.is_yuv:
        return np.eye(3, 4) if len(frame.components) == 3 else np.array([[*GREY, 0]])
    red, blue, full_range = COLORSPACES[frame.colorspace]
    luma_gain, chroma_gain, black = (1.0, 1.0, 0) if full_range else (219 / 255, 224 / 255, 16)
    luma = np.array([red, 1 - red - blue, blue])
    u = (np.array([0, 0, 1]) - luma) / (2 - 2 * blue)
    v = (np.array([1, 0, 0]) - luma) / (2 - 2 * red)
    return np.array([[*luma * luma_gain, black], [*u * chroma_gain, 128], [*v * chroma_gain, 128]])


def components_to_rgb(frame: Frame) -> np.ndarray[Any, Any]:
    """A row for each of R, G and B: its gain for each component, and its offset."""
    if len(frame.components) == 1:
        return np.array([[1.0, 0.0]] * 3)
    return np.linalg.inv(np.vstack([rgb_to_components(frame), [0, 0, 0, 1]]))[:3]


def _mixed(pixels: np.ndarray[Any, Any], matrix: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    matrix = matrix.astype(np.float32)
    return np.asarray(pixels.astype(np.float32) @ matrix[:, :-1].T + matrix[:, -1])


def _nearest_bytes(values: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    return np.asarray(np.rint(values).clip(0, 255), np.uint8)


def _samples(
    array: np.ndarray[Any, Any], frame: Frame, top: int, rows: int
) -> Iterator[tuple[Component, np.ndarray[Any, Any]]]:
    """Each component, with a view of its samples in that many rows from `top`."""
    for one in frame.components:
        (start, stride), height = frame.planes[one.plane], frame.height >> one.y_shift
        plane = array.reshape(-1)[start : start + height * stride].reshape(height, stride)
        band = plane[top >> one.y_shift : (top + rows) >> one.y_shift]
        yield one, band[:, one.offset :: one.step][:, : frame.width >> one.x_shift]


def encode_frame(
    rgb: np.ndarray[Any, Any], frame: Frame | Mapping[str, Any], fill: int | None = None
) -> np.ndarray[Any, Any]:
    """The frame that shows an upright picture of [height, width, 3] bytes; with a grey `fill`, in its corner."""
    frame, (height, width) = as_frame(frame), rgb.shape[:2]
    if rgb.shape != (*frame.size[::-1], 3) and (fill is None or width > frame.size[0] or height > frame.size[1]):
        raise OfframpError(f"the picture is {width}x{height}, and the bundle takes frames of {frame}")
    array, matrix, turns = np.zeros(frame.shape, np.uint8), rgb_to_components(frame), frame.rotation // 90
    if fill is not None:
        greys = _nearest_bytes(_mixed(np.full(3, fill), matrix))
        for index, (_, samples) in enumerate(_samples(array, frame, 0, frame.height)):
            samples[:] = greys[index]
        pads = [(0, min(own % 2, whole - own)) for own, whole in ((height, frame.size[1]), (width, frame.size[0]))]
        rgb = np.pad(rgb, [*pads, (0, 0)], constant_values=fill)  # to whole samples of chroma
    rgb = np.rot90(rgb, turns)
    first_row, left = (frame.height - len(rgb)) * (turns in (1, 2)), (frame.width - rgb.shape[1]) * (turns in (2, 3))
    for top in range(0, len(rgb), _BAND_ROWS):
        band = _mixed(rgb[top : top + _BAND_ROWS], matrix)
        for index, (one, samples) in enumerate(_samples(array, frame, first_row + top, len(band))):
            tall, wide = 1 << one.y_shift, 1 << one.x_shift
            sharing = [band[y::tall, x::wide, index] for y in range(tall) for x in range(wide)]
            samples[:, left // wide : (left + band.shape[1]) // wide] = _nearest_bytes(np.mean(sharing, axis=0))
    return array


def decode_frame(array: np.ndarray[Any, Any], frame: Frame | Mapping[str, Any]) -> np.ndarray[Any, Any]:
    """The upright picture in a frame, as [height, width, 3] bytes of RGB."""
    frame = as_frame(frame)
    rgb = np.empty((frame.height, frame.width, 3), np.uint8)
    for top in range(0, frame.height, _BAND_ROWS):
        band = [
            samples.repeat(1 << one.y_shift, axis=0).repeat(1 << one.x_shift, axis=1)
            for one, samples in _samples(array, frame, top, _BAND_ROWS)
        ]
        rgb[top : top + _BAND_ROWS] = _nearest_bytes(_mixed(np.dstack(band), components_to_rgb(frame)))
    return np.ascontiguousarray(np.rot90(rgb, -frame.rotation // 90))


def read_frames(path: str | os.PathLike[str], frame: Frame | Mapping[str, Any]) -> list[np.ndarray[Any, Any]]:
    """The frames of a raw file, which is mapped and not read until they are used."""
    frame, named = as_frame(frame), os.path.splitext(path)[1][1:].lower()
    if (named in FORMATS and named != frame.format) or (named == "yuv" and not frame.is_yuv):
        raise OfframpError(
            f"{path} is named as {named}, and the bundle takes frames of {frame}; "
            f"compile with another --frame, or end the name in .{frame.format} if that is what it holds"
        )
    size, frame_bytes = os.path.getsize(path), frame.shape[0] * frame.stride
    if not size or size % frame_bytes:
        raise OfframpError(
            f"{path} has {size} bytes, and a frame of {frame} has {frame_bytes}; "
            "give whole frames of that format, size and stride, or compile with another --frame"
        )
    return list(np.asarray(np.memmap(path, np.uint8, "r")).reshape(-1, *frame.shape))
