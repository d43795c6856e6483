"""Colours, captions and overlays, for the tasks' pictures."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from offramp.ir import Array
from offramp.messages import printable

Colour = tuple[int, int, int]
_GOLDEN_RATIO = 0.618034  # steps of this around the hue circle keep neighbouring classes apart
_OPACITY = 0.5
_LONGEST_CAPTION = 48


def colour_of(index: int) -> Colour:
    red, green, blue = colorsys.hsv_to_rgb((0.15 + index * _GOLDEN_RATIO) % 1, 0.6, 255)
    return int(red), int(green), int(blue)


def tint(picture: Image.Image, mask: Array, colour: Colour) -> None:
    """Colours the picture where `mask`, which may have another size, is set."""
    alpha = Image.fromarray(mask.astype(np.uint8) * np.uint8(255 * _OPACITY))
    picture.paste(colour, mask=alpha.resize(picture.size, Image.Resampling.BILINEAR))


class Pen:
    """Draws lines and text at a size that suits the picture."""

    def __init__(self, picture: Image.Image) -> None:
        self._draw, self._size = ImageDraw.Draw(picture), picture.size
        self._stroke = max(1, round(max(picture.size) / 320))
        self._text_size = max(10, round(max(picture.size) / 44))
        self._font = ImageFont.load_default(self._text_size)
        self._line_height = round(self._text_size * 1.3)

    def box(self, corners: Sequence[float], colour: Colour) -> None:
        (left, right), (top, bottom) = sorted(corners[::2]), sorted(corners[1::2])
        self._draw.rectangle((left, top, right, bottom), outline=colour, width=self._stroke)

    def line(self, points: Sequence[tuple[float, float]], colour: Colour) -> None:
        self._draw.line(points, colour, self._stroke, joint="curve")

    def dot(self, centre: tuple[float, float], colour: Colour) -> None:
        (x, y), radius = centre, 2 * self._stroke
        self._draw.ellipse((x - radius, y - radius, x + radius, y + radius), colour, "black")

    def caption(self, text: str, left: float, bottom: float, colour: Colour) -> None:
        """Above `bottom`, or as near to that as the picture's edges allow."""
        text = printable(text if len(text) <= _LONGEST_CAPTION else f"{text[:30]}...{text[-12:]}")
        width = self._draw.textlength(text, self._font) + 4 * self._stroke
        left, top = max(0, min(left, self._size[0] - width)), max(0, bottom - self._line_height)
        self._draw.rectangle((left, top, left + width, top + self._line_height), colour)
        self._draw.text((left + 2 * self._stroke, top), text, "black", self._font)

    def legend(self, entries: Sequence[tuple[str, Colour]]) -> None:
        for row, (text, colour) in enumerate(entries, 1):
            self.caption(text, 0, row * self._line_height, colour)
