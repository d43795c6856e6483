"""Video files and cameras, through OpenCV."""

import contextlib
import math
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from offramp.atomic import replacing_file
from offramp.errors import OfframpError

# What `--draw` encodes each kind of file with. OpenCV's own builds have no H.264 encoder.
CODECS = {".mp4": "mp4v", ".m4v": "mp4v", ".mov": "mp4v", ".mkv": "mp4v", ".avi": "MJPG", ".webm": "VP80"}
_SUFFIXES = (*CODECS, ".mpg", ".mpeg", ".ts", ".wmv", ".flv", ".h264", ".h265", ".mjpeg")
USUAL_RATE = 30.0


def camera_number(source: str) -> int | None:
    found = re.fullmatch(r"(?:camera:|/dev/video)(\d{1,4})", source)
    return int(found[1]) if found else None


def is_video(source: str) -> bool:
    return camera_number(source) is not None or Path(source).suffix.lower() in _SUFFIXES


def _opencv() -> Any:
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")  # our own errors say what went wrong
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    try:
        import cv2
    except ImportError:
        raise OfframpError("video files and cameras need OpenCV; install Offramp's `video` extra") from None
    return cv2


class Video:
    """Iterating gives the pictures in turn, upright and in RGB. A camera's never end."""

    def __init__(self, source: str) -> None:
        self.name, self._camera, cv2 = source, camera_number(source), _opencv()
        if self._camera is None and not os.path.isfile(source):
            raise OfframpError(f"{source} does not exist")
        # An absolute path, since FFmpeg would take a name with a colon for a protocol.
        self._capture = cv2.VideoCapture(os.path.abspath(source) if self._camera is None else self._camera)
        if not self._capture.isOpened():
            raise self._unreadable()
        rate = self._capture.get(cv2.CAP_PROP_FPS)
        self.rate: float = rate if math.isfinite(rate) and rate > 0 else USUAL_RATE

    def __iter__(self) -> Iterator[Image.Image]:
        count = 0
        while (frame := self._capture.read())[0]:
            count += 1
            yield Image.fromarray(frame[1][..., ::-1])
        if not count or self.is_camera:
            raise self._unreadable()

    @property
    def is_camera(self) -> bool:
        return self._camera is not None

    def close(self) -> None:
        self._capture.release()

    def _unreadable(self) -> OfframpError:
        if self._camera is None:
            return OfframpError(f"{self.name} is damaged, or not a video that OpenCV reads")
        return OfframpError(
            f"{self.name} gives no picture; check that it is connected, and that no other program has it"
        )


@contextlib.contextmanager
def video_writer(path: Path, rate: float) -> Iterator[Callable[[Image.Image], None]]:
    """Gives a function that adds a picture. The file is replaced only if all of them could be written."""
    cv2, sizes = _opencv(), list[tuple[int, int]]()
    writer = cv2.VideoWriter()
    with replacing_file(path, "the video") as new:

        def write(picture: Image.Image) -> None:
            codec = cv2.VideoWriter.fourcc(*CODECS[path.suffix.lower()])
            if not sizes and not writer.open(os.path.abspath(new), codec, rate, picture.size):
                raise OfframpError(f"OpenCV cannot write {path}; try a name that ends in .avi")
            sizes.append(picture.size)
            writer.write(np.ascontiguousarray(np.asarray(picture.resize(sizes[0]))[..., ::-1]))

        try:
            yield write
        finally:
            writer.release()
        # OpenCV says nothing when a write fails.
        if cv2.VideoCapture(os.path.abspath(new)).get(cv2.CAP_PROP_FRAME_COUNT) < max(len(sizes) - 1, 1):
            raise OfframpError(f"{path} could not be written whole; free some space, or write to another disk")
