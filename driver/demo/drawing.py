"""Draws the demo's labelled images: shapes of any colour, size, place and rotation, over a noisy gradient."""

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


def _coverage(outlines: list[Array], width: int, height: int) -> Array:
    """How much of each pixel a shape covers, from 0 to 1. Its outlines are in oversampled pixels."""
    mask = Image.new("L", (width * _OVERSAMPLING, height * _OVERSAMPLING))
    for index, corners in enumerate(outlines):
        ImageDraw.Draw(mask).polygon([(corner.real, corner.imag) for corner in corners], fill=0 if index else 255)
    return np.asarray(mask.reduce(_OVERSAMPLING), np.float32)[..., None] / 255


def _placed(shape: str, centre: complex, radius: float, rng: np.random.Generator) -> list[Array]:
    placement = radius * np.exp(2j * np.pi * rng.random())
    return [centre + outline * placement for outline in _SHAPES[shape]]


def _ink(paper: Array, rng: np.random.Generator) -> Array:
    return np.asarray((paper + rng.uniform(70, 185, 3)) % 255)  # far from the paper in every channel


def _light_and_noise(width: int, height: int, rng: np.random.Generator) -> Array:
    rows, columns = np.mgrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j][..., None]
    light = rows * rng.uniform(-20, 20) + columns * rng.uniform(-20, 20)
    return np.asarray(light + rng.standard_normal((height, width, 3), np.float32) * rng.uniform(0, 12))


def draw(shape: str, rng: np.random.Generator) -> Array:
    """RGB pixels, [SIZE, SIZE, 3]."""
    paper, side = rng.uniform(0, 255, 3), SIZE * _OVERSAMPLING
    ink, blemishes = _ink(paper, rng), _light_and_noise(SIZE, SIZE, rng)
    radius = rng.uniform(0.22, 0.44) * side
    outlines = _placed(shape, complex(*rng.uniform(radius, side - radius, 2)), radius, rng)
    pixels = paper + (ink - paper) * _coverage(outlines, SIZE, SIZE) + blemishes
    return np.asarray(pixels.clip(0, 255).round(), np.uint8)


def draw_scene(
    width: int, height: int, radii: tuple[float, float], attempts: int, rng: np.random.Generator
) -> tuple[Array, list[int], Array]:
    """RGB pixels with up to `attempts` shapes that lie apart; each one's index in CLASSES; and their boxes' corners."""
    paper = rng.uniform(0, 255, 3)
    pixels, labels, boxes = paper + _light_and_noise(width, height, rng), [], []
    circles: dict[complex, float] = {}
    for radius in rng.uniform(*radii, attempts):
        centre = complex(*rng.uniform(radius, (width - radius, height - radius)))
        if all(abs(centre - other) > radius + reach for other, reach in circles.items()):
            circles[centre] = radius
            labels.append(int(rng.integers(len(CLASSES))))
            outlines = _placed(CLASSES[labels[-1]], centre * _OVERSAMPLING, radius * _OVERSAMPLING, rng)
            pixels += (_ink(paper, rng) - paper) * _coverage(outlines, width, height)
            points = np.stack([outlines[0].real, outlines[0].imag], 1) / _OVERSAMPLING
            boxes.append([*points.min(0), *points.max(0)])
    return np.asarray(pixels.clip(0, 255).round(), np.uint8), labels, np.array(boxes)


def labelled_images(count: int, seed: int) -> Iterator[tuple[Array, int]]:
    """Images and their indices in CLASSES, which take turns."""
    rng = np.random.default_rng(seed)
    for index in range(count):
        label = index % len(CLASSES)
        yield draw(CLASSES[label], rng), label
