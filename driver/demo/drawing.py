"""Draws the demo's labelled images: one shape each, in any colour, size, place and rotation, over a noisy gradient."""

from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageDraw

from offramp.ir import Array

SIZE = 80
_OVERSAMPLING = 2


def _outline(radii: list[float]) -> Array:
    """Evenly spaced corners at the given distances from the centre, as complex numbers."""
    return np.asarray(radii * np.exp(2j * np.pi * np.arange(len(radii)) / len(radii)))


_CROSS_ARM = np.array([0.95 - 0.28j, 0.95 + 0.28j, 0.28 + 0.28j])

# Each shape is its outline, followed by the outlines of its holes.
_SHAPES: dict[str, list[Array]] = {
    "circle": [_outline([0.85] * 48)],
    "cross": [np.concatenate([_CROSS_ARM * 1j**turn for turn in range(4)])],
    "hexagon": [_outline([0.95] * 6)],
    "ring": [_outline([0.9] * 48), _outline([0.5] * 48)],
    "square": [_outline([1.0] * 4)],
    "star": [_outline([1.0, 0.45] * 5)],
    "triangle": [_outline([1.0] * 3)],
}
CLASSES = tuple(_SHAPES)


def _coverage(shape: str, rng: np.random.Generator) -> Array:
    """How much of each pixel the shape covers, from 0 to 1."""
    side = SIZE * _OVERSAMPLING
    radius = rng.uniform(0.22, 0.44) * side
    centre = complex(*rng.uniform(radius, side - radius, 2))
    placement = radius * np.exp(2j * np.pi * rng.random())
    mask = Image.new("L", (side, side))
    for index, outline in enumerate(_SHAPES[shape]):
        corners = centre + outline * placement
        ImageDraw.Draw(mask).polygon([(corner.real, corner.imag) for corner in corners], fill=0 if index else 255)
    return np.asarray(mask.reduce(_OVERSAMPLING), np.float32)[..., None] / 255


def draw(shape: str, rng: np.random.Generator) -> Array:
    """RGB pixels, [SIZE, SIZE, 3]."""
    paper = rng.uniform(0, 255, 3)
    ink = (paper + rng.uniform(70, 185, 3)) % 255  # far from the paper in every channel
    rows, columns = np.mgrid[-1 : 1 : SIZE * 1j, -1 : 1 : SIZE * 1j][..., None]
    light = rows * rng.uniform(-20, 20) + columns * rng.uniform(-20, 20)
    noise = rng.standard_normal((SIZE, SIZE, 3), np.float32) * rng.uniform(0, 12)
    pixels = paper + (ink - paper) * _coverage(shape, rng) + light + noise
    return np.asarray(pixels.clip(0, 255).round(), np.uint8)


def labelled_images(count: int, seed: int) -> Iterator[tuple[Array, int]]:
    """Images and their indices in CLASSES, which take turns."""
    rng = np.random.default_rng(seed)
    for index in range(count):
        label = index % len(CLASSES)
        yield draw(CLASSES[label], rng), label
