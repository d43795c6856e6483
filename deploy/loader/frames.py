"""Camera frames: how their bytes are laid out, and how they are read from files and turned to and from RGB."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from offramp.errors import OfframpError

RAW_SUFFIXES = (".nv12", ".yuyv", ".yuv", ".rgb", ".bgr", ".raw")
PIXEL_BYTES = {"rgb": 3, "bgr": 3, "nv12": 1, "yuyv": 2}  # in a row; NV12 has its colour in further rows
# The weights of red and blue in luma, and whether the codes span 0 to 255, not 16 to 235 (ITU-R BT.601, BT.709, T.871).
COLORSPACES = {"bt601": (0.299, 0.114, False), "bt709": (0.2126, 0.0722, False), "jpeg": (0.299, 0.114, True)}
_MOST_FRAME_PIXELS, _MOST_STRIDE = 16384, 65536


@dataclass(frozen=True)
class Frame:
    """A camera's frames: `format` is "rgb", "bgr", "nv12" or "yuyv".

    `stride` is the bytes from one row to the next, by default with no padding. `colorspace` matters to the last two.
    """

    format: str
    width: int
    height: int
    stride: int = 0
    colorspace: str = "bt601"

    def __post_init__(self) -> None:
        for name, choices in (("format", PIXEL_BYTES), ("colorspace", COLORSPACES)):
            given = getattr(self, name)
            if str(given).lower() not in choices:
                raise OfframpError(f"a frame's {name} must be one of {', '.join(choices)}, not {given!r}")
            object.__setattr__(self, name, given.lower())
        self._check_size("width", self.width, 4, _MOST_FRAME_PIXELS)
        self._check_size("height", self.height, 2, _MOST_FRAME_PIXELS)
        self._check_size("stride", self.stride or self.row_bytes, self.row_bytes, _MOST_STRIDE)
        if (self.is_yuv and self.width % 2) or (self.format == "nv12" and self.height % 2):
            raise OfframpError(f"{self.format} pixels share their colour in pairs, so {self} must have an even size")

    def _check_size(self, name: str, given: object, least: int, most: int) -> None:
        if not isinstance(given, (int, np.integer)) or not least <= given <= most:
            raise OfframpError(f"this frame's {name} must be a whole number from {least} to {most}, not {given!r}")
        object.__setattr__(self, name, int(given))

    def __str__(self) -> str:
        """As `--frame` takes it."""
        words = [f"{self.format}:{self.width}x{self.height}"]
        if self.stride != self.row_bytes:
            words.append(f"stride={self.stride}")
        if self.colorspace != "bt601":
            words.append(f"colorspace={self.colorspace}")
        return ",".join(words)

    @property
    def is_yuv(self) -> bool:
        return self.format in ("nv12", "yuyv")

    @property
    def row_bytes(self) -> int:
        return self.width * PIXEL_BYTES[self.format]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the uint8 array that holds one: as OpenCV has it, or rows by stride if the rows are padded."""
        if self.format == "nv12":
            return self.height * 3 // 2, self.stride
        if self.stride != self.row_bytes:
            return self.height, self.stride
        return self.height, self.width, PIXEL_BYTES[self.format]


def as_frame(given: Frame | str | Mapping[str, Any]) -> Frame:
    """From its spelling on the command line, or its entry in a bundle's metadata."""
    if isinstance(given, Frame):
        return given
    if isinstance(given, Mapping):
        return Frame(**given)
    parts = re.fullmatch(r"(\w+):(\d{1,9})x(\d{1,9})((?:,stride=\d{1,9}|,colorspace=\w+)*)", str(given).lower())
    if not parts:
        raise OfframpError(
            f"a frame is written FORMAT:WIDTHxHEIGHT, as in nv12:1920x1080 or "
            f"nv12:1920x1080,stride=2048,colorspace=bt709, not {given!r}"
        )
    extras = dict(re.findall(r"(\w+)=(\w+)", parts[4]))
    return Frame(
        parts[1], int(parts[2]), int(parts[3]), int(extras.get("stride", 0)), extras.get("colorspace", "bt601")
    )


def rgb_to_components(frame: Frame) -> np.ndarray[Any, Any]:
    """The 4x4 matrix that takes (R, G, B, 1) to a pixel's three stored components and 1."""
    if not frame.is_yuv:
        return np.eye(4)[[0, 1, 2, 3] if frame.format == "rgb" else [2, 1, 0, 3]]
    red, blue, full_range = COLORSPACES[frame.colorspace]
    luma_gain, chroma_gain, black = (1.0, 1.0, 0) if full_range else (219 / 255, 224 / 255, 16)
    luma = np.array([red, 1 - red - blue, blue])
    u = (np.array([0, 0, 1]) - luma) / (2 - 2 * blue)
    v = (np.array([1, 0, 0]) - luma) / (2 - 2 * red)
    return np.array([[*luma * luma_gain, black], [*u * chroma_gain, 128], [*v * chroma_gain, 128], [0, 0, 0, 1]])


def _transform_colours(pixels: np.ndarray[Any, Any], matrix: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    matrix = matrix.astype(np.float32)
    return np.asarray(pixels.astype(np.float32) @ matrix[:3, :3].T + matrix[:3, 3])


def _nearest_bytes(values: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    return np.asarray(np.rint(values).clip(0, 255), np.uint8)


def encode_frame(rgb: np.ndarray[Any, Any], frame: Frame | Mapping[str, Any]) -> np.ndarray[Any, Any]:
    """The frame that shows a picture of [height, width, 3] bytes."""
    frame = as_frame(frame)
    height, width = frame.height, frame.width
    if rgb.shape != (height, width, 3):
        raise OfframpError(f"the picture is {rgb.shape[1]}x{rgb.shape[0]}, and the bundle takes frames of {frame}")
    components = _transform_colours(rgb, rgb_to_components(frame))
    luma, chroma = components[..., 0], components[..., 1:]
    if frame.format == "nv12":
        chroma = chroma.reshape(height // 2, 2, width // 2, 2, 2).mean(axis=(1, 3))
        components = np.concatenate([luma, chroma.reshape(height // 2, width)])
    elif frame.format == "yuyv":
        chroma = chroma.reshape(height, width // 2, 2, 2).mean(axis=2)
        components = np.stack([luma, chroma.reshape(height, width)], axis=-1)
    rows = _nearest_bytes(components).reshape(-1, frame.row_bytes)
    return np.pad(rows, ((0, 0), (0, frame.stride - frame.row_bytes))).reshape(frame.shape)


def decode_frame(array: np.ndarray[Any, Any], frame: Frame | Mapping[str, Any]) -> np.ndarray[Any, Any]:
    """The picture in a frame, as [height, width, 3] bytes of RGB."""
    frame = as_frame(frame)
    height, width = frame.height, frame.width
    rows = array.reshape(-1, frame.stride)[:, : frame.row_bytes]
    if frame.is_yuv:
        luma = rows[:height] if frame.format == "nv12" else rows[:, ::2]
        chroma = rows[height:].repeat(2, axis=0) if frame.format == "nv12" else rows[:, 1::2]
        rows = np.dstack([luma, chroma.reshape(height, -1, 2).repeat(2, axis=1)])
    return _nearest_bytes(_transform_colours(rows.reshape(height, width, 3), np.linalg.inv(rgb_to_components(frame))))


def read_frames(path: str | os.PathLike[str], frame: Frame | Mapping[str, Any]) -> list[np.ndarray[Any, Any]]:
    """The frames of a raw file, which is mapped and not read until they are used."""
    frame = as_frame(frame)
    size, frame_bytes = os.path.getsize(path), frame.shape[0] * frame.stride
    if not size or size % frame_bytes:
        raise OfframpError(
            f"{path} has {size} bytes, and a frame of {frame} has {frame_bytes}; "
            "give whole frames of that format, size and stride, or compile with another --frame"
        )
    return list(np.asarray(np.memmap(path, np.uint8, "r")).reshape(-1, *frame.shape))
