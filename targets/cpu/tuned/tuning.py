"""Chooses each convolution's tile by measuring the candidates, and keeps the choices in a file.

Layers are named by their shapes and types alone, so one file serves any model that has them.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import msgspec

from offramp.atomic import write_file
from offramp.errors import OfframpError
from offramp.targets.cpu.target import Target, runs_here
from offramp.targets.cpu.tuned.context import cheapest
from offramp.targets.cpu.tuned.epilogue import Tail
from offramp.targets.cpu.tuned.measure import least_seconds
from offramp.targets.cpu.tuned.shape import Tiling
from offramp.targets.layers.definitions import Convolution
from offramp.targets.layers.small_weights import SmallConvolution

VERSION = 1
_MEASURED = 8  # candidates for a layer
_HOPELESS = 1.5  # times the least estimated cost
_NOISE = 0.02  # a smaller gain over the estimated best is not believed

Choices = dict[str, dict[str, str | None]]  # the tile, by target and layer


class _Header(msgspec.Struct):
    """What every version of the file has."""

    format: Literal["offramp-tuning"]
    version: int


class _File(_Header):
    targets: Choices = msgspec.field(default_factory=dict)


def _layer_name(layer: Convolution, tail: Tail) -> str:
    def sizes(numbers: Sequence[int]) -> str:
        return "x".join(map(str, numbers))

    window, stage = layer.window, tail.output or layer.output
    words = [layer.input.storage, sizes(layer.input.shape), "to", stage.type.storage, sizes(stage.type.shape)]
    words += [f"kernel {sizes(window.kernel)} strides {sizes(window.strides)} dilations {sizes(window.dilations)}"]
    words += [f"groups {layer.groups}", stage.curve.kind if stage.curve else ""]
    words += [f"weights of {layer.small.bits} bits" if isinstance(layer, SmallConvolution) else ""]
    words += ["table" if tail.table else "", "add" if tail.add else ""]
    return " ".join(filter(None, words))


def _shortlist(candidates: Sequence[Tiling]) -> list[Tiling]:
    """The cheapest by estimate, which comes first, the cheapest of each other method, and then the next cheapest."""
    ranked = sorted(candidates, key=lambda tiling: tiling.cost())
    ranked = [tiling for tiling in ranked if tiling.cost() <= _HOPELESS * ranked[0].cost()]
    leaders: dict[str, Tiling] = {}
    for tiling in ranked:
        leaders.setdefault(tiling.name.rpartition(" ")[0], tiling)
    return list({tiling.name: tiling for tiling in (*leaders.values(), *ranked)}.values())[:_MEASURED]


def _read(path: Path) -> Choices:
    remedy = "make one with --tune (tune=True)"
    try:
        content = path.read_bytes()
        version = msgspec.json.decode(content, type=_Header).version
    except OSError as error:
        raise OfframpError(f"cannot read the tuning file {path}: {error.strerror}; {remedy}") from None
    except (ValueError, RecursionError):
        raise OfframpError(f"{path} is not a tuning file; name another, or {remedy}") from None
    if version > VERSION:
        raise OfframpError(f"{path} is a tuning file of version {version}; use a newer Offramp")
    try:
        return msgspec.json.decode(content, type=_File).targets
    except ValueError as error:
        raise OfframpError(f"the tuning file {path} is damaged ({error}); delete it, and {remedy}") from None


class Tuner:
    """A `Chooser` that follows a file. If it `measures`, it adds each layer that the file lacks, as it meets it."""

    def __init__(self, path: str | os.PathLike[str], target: Target, measures: bool) -> None:
        self._path, self._target, self._measures = Path(path), target, measures
        if measures and not runs_here(target):
            raise OfframpError(
                f"this CPU cannot run the target {target.name}, so it cannot tune for it; "
                "tune on the board, and give that file to --tuning (tuning=) here"
            )
        self._choices = {} if measures and not self._path.exists() else _read(self._path)
        if not measures and target.name not in self._choices:
            held = ", ".join(map(repr, self._choices)) or "no target"
            raise OfframpError(f"{path} has tiles for {held}, and none for {target.name}; add them with --tune")
        self._tiles = self._choices.setdefault(target.name, {})
        self._save()  # so that a file that cannot be written is found before any work

    def _save(self) -> None:
        if self._measures:
            content = msgspec.json.encode(_File("offramp-tuning", VERSION, self._choices))
            write_file(self._path, msgspec.json.format(content, indent=1).decode() + "\n", "the tuning file")

    def _fastest(self, layer: Convolution, tail: Tail, candidates: Sequence[Tiling]) -> Tiling:
        tilings, result = _shortlist(candidates), (tail.output or layer.output).type
        types = [layer.input, *([result] if tail.add else []), result]
        seconds = least_seconds([tiling.build() for tiling in tilings], types, self._target)
        return tilings[seconds.index(min(seconds)) if min(seconds) < (1 - _NOISE) * seconds[0] else 0]

    def __call__(self, layer: Convolution, tail: Tail, candidates: Sequence[Tiling]) -> Tiling:
        """A tile that the file names is used only if it is a candidate, and so exact for these weights."""
        name = _layer_name(layer, tail)
        if self._measures and name not in self._tiles:
            self._tiles[name] = self._fastest(layer, tail, candidates).name
            self._save()
        named = [tiling for tiling in candidates if tiling.name == self._tiles.get(name)]
        return cheapest(layer, tail, named or candidates)
