"""Writes compared tensors as .npy files, and compares two dumps of a bundle's layers."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from offramp.analysis.compare.layers import ComparedLayer, Pair
from offramp.atomic import replacing_folder
from offramp.deploy.loader.layers import LayerTensor
from offramp.errors import OfframpError
from offramp.ir import Array


def save_pairs(pairs: Iterable[Pair], folder: Path) -> list[Path]:
    """Two files a layer, both of real values in the source model's layout."""
    arrays: dict[str, Array] = {}
    for position, pair in enumerate(pairs):
        stem = f"{pair.layer.node}_{pair.layer.index:03}_{re.sub(r'[^A-Za-z0-9]+', '-', pair.layer.tensor)[:60]}"
        if f"{stem}.float.npy" in arrays:
            stem += f"_{position}"
        arrays |= {f"{stem}.float.npy": pair.expected, f"{stem}.quantized.npy": pair.actual}
    with replacing_folder(folder, "the tensors") as new:
        for name, array in arrays.items():
            np.save(new / name, array)
    return [folder / name for name in arrays]


def pair_dumps(first: Sequence[LayerTensor], second: Sequence[LayerTensor]) -> list[Pair]:
    """The tensors that both dumps hold, by their source names or else their places. `first` is the expected one."""
    others = dict(_keyed(second))
    pairs = []
    for key, tap in _keyed(first):
        if key in others and (expected := _values(tap)).shape == (actual := _values(others[key])).shape:
            name, op_type = tap.origins[0] if tap.origins else (tap.name, tap.op)
            layer = ComparedLayer(name, op_type, key[0], tap.node, tap.layer, tap.device, tap.data.dtype.name)
            layer.total.add(expected, actual)
            pairs.append(Pair(layer, expected, actual))
    if not pairs:
        raise OfframpError("the two dumps have no tensor in common; they must come from the same model")
    return pairs


def _keyed(taps: Sequence[LayerTensor]) -> Iterator[tuple[tuple[str, int], LayerTensor]]:
    seen: dict[str, int] = {}
    for tap in taps:
        name = tap.label.name if tap.label else f"{tap.node}:{tap.layer}"
        seen[name] = seen.get(name, 0) + 1
        yield (name, seen[name]), tap


def _values(tap: LayerTensor) -> Array:
    return tap.restored() if tap.label else tap.real()
