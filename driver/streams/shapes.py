"""What a bundle of several shapes needs beside its entries: samples of any of them, and one packing of each weight."""

import hashlib
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from offramp.errors import OfframpError
from offramp.ir import Module
from offramp.targets.cpu.tuned import KernelOptions
from offramp.targets.cpu.tuned.epilogue import Tail
from offramp.targets.cpu.tuned.shape import Tiling
from offramp.targets.layers.definitions import Convolution
from offramp.tasks.data.listing import ARRAY_SUFFIXES, list_folder
from offramp.tasks.data.ports import Port, input_ports
from offramp.tasks.data.samples import Feed, Samples, SampleSource

Open = Callable[[SampleSource, Sequence[Port]], Samples]


def open_mixture(source: SampleSource, entries: Sequence[Module], open: Open) -> Samples:
    """Each item of a list, and each array file of a folder, is read for the first entry that it fits."""
    failures = []
    for entry in entries:
        try:
            return open(source, input_ports(entry))
        except OfframpError as error:
            failures.append(error)
    items = _items_of(source) if len(entries) > 1 else []
    if not items:
        raise failures[0]
    parts = [open_mixture(item, entries, open) for item in items]
    if isinstance(source, list | tuple) and all(isinstance(item, list | tuple) for item in source):
        parts = [
            replace(part, items=[replace(one, opens=not at) for at, one in enumerate(part.items)]) for part in parts
        ]
    return replace(parts[0], items=[item for part in parts for item in part.items])


def _items_of(source: SampleSource) -> Sequence[SampleSource]:
    if isinstance(source, str | os.PathLike) and Path(source).is_dir():
        paths = [entry.path for entry in list_folder(Path(source), lambda _: None)]
        return paths if all(path.suffix.lower() in ARRAY_SUFFIXES for path in paths) else []
    return source if isinstance(source, list | tuple) else []


def with_shapes_of(entry: Module, samples: Samples) -> Samples:
    ports = entry.inputs.items()
    return samples.pick(at for at, feed in enumerate(samples) if all(feed[name].shape == x.shape for name, x in ports))


def in_shapes_of(entry: Module, samples: Samples | None) -> Samples | None:
    """To judge an entry by: the samples that have its shapes, or else all of them, cropped or repeated to fit."""
    if not samples:
        return samples
    shapes = {name: value.shape for name, value in entry.inputs.items()}

    def fitted(at: int) -> Feed:
        feed: Feed = samples[at]
        for name, shape in shapes.items():
            feed[name] = feed[name][
                np.ix_(*(np.arange(new) % old for new, old in zip(shape, feed[name].shape, strict=True)))
            ]
        return feed

    if own := with_shapes_of(entry, samples):
        return own
    return replace(
        samples, items=[replace(item, load=partial(fitted, at), photo=None) for at, item in enumerate(samples.items)]
    )


def packed_alike(options: KernelOptions) -> KernelOptions:
    """A layer keeps the method and the width of tile that it had in an earlier entry, since those lay out its weights.

    The pool then holds one copy. The tile's height is still chosen for each shape.
    """
    packings: dict[bytes, str] = {}

    def packing(tiling: Tiling) -> str:
        return re.sub(r"\d+x", "", tiling.name)

    def choose(layer: Convolution, tail: Tail, candidates: Sequence[Tiling]) -> Tiling:
        key = hashlib.sha256(layer.weights.tobytes()).digest()
        alike = [tiling for tiling in candidates if packing(tiling) == packings.get(key)]
        chosen = options.choose(layer, tail, alike or candidates)
        packings.setdefault(key, packing(chosen))
        return chosen

    return replace(options, choose=choose)
