"""Ultralytics' data.yaml, which says where a data set's photos are, and names its classes."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Any

import msgspec
import yaml

from offramp.errors import OfframpError
from offramp.tasks.data.text import read_text, require_form

_NEARBY_NAMES = ("data.yaml", "dataset.yaml", "data.yml")
_Count = Annotated[int, msgspec.Meta(ge=1)]


class DataYaml(msgspec.Struct):
    names: list[str] | dict[int, str] = []
    path: str = ""
    train: str | list[str] = ""
    val: str | list[str] = ""
    test: str | list[str] = ""
    kpt_shape: tuple[_Count, Annotated[int, msgspec.Meta(ge=2, le=3)]] | str = ""  # key points, and numbers for each
    file: str = ""

    @property
    def names_by_index(self) -> dict[int, str]:
        return self.names if isinstance(self.names, dict) else dict(enumerate(self.names))

    def photos(self, *splits: str) -> list[Path]:
        """The folders or list files of the first of these splits that it names."""
        for split in splits:
            if entries := self._entries(split):
                found = list(map(self._find, entries))
                if None in found:
                    missing = entries[found.index(None)]
                    raise OfframpError(f"{self.file}: its {split} photos, {missing}, are not there; correct its `path`")
                return list(filter(None, found))
        raise OfframpError(f"{self.file} has no `{splits[0]}` entry to say where its photos are")

    def holds(self, photo: Path) -> bool:
        entries = [entry for split in ("train", "val", "test") for entry in self._entries(split)]
        places = [place.resolve() for place in map(self._find, entries) if place]
        return any(photo.resolve().is_relative_to(place if place.is_dir() else place.parent) for place in places)

    def _entries(self, split: str) -> list[str]:
        given = getattr(self, split)
        return list(filter(None, [given] if isinstance(given, str) else given))

    def _find(self, entry: str) -> Path | None:
        """`path` is often that of another computer, and Roboflow begins each entry with a `../` too many."""
        home, entry = Path(self.file).parent, entry.replace("\\", "/")
        places = (home / self.path / entry, home / entry, home / entry.removeprefix("../"))
        return next(filter(os.path.exists, places), None)


def is_yaml(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() in (".yaml", ".yml")


def read_data_yaml(path: str | os.PathLike[str]) -> DataYaml:
    """Every scalar is read as text, since a class may be called `no`, `null` or `007`."""
    try:
        data = yaml.load(read_text(Path(path)), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise OfframpError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    found = require_form(data, DataYaml, f"{path} is not a data.yaml, as Ultralytics has them")
    if found.kpt_shape and isinstance(found.kpt_shape, str):
        raise OfframpError(f"{path}: kpt_shape is the count of key points and of numbers for each, as in [17, 3]")
    return msgspec.structs.replace(found, file=os.fspath(path))


def data_yaml_in(folder: Path) -> Path | None:
    return next(filter(os.path.isfile, (folder / name for name in _NEARBY_NAMES)), None)


def data_yaml_of(photo: Path) -> DataYaml | None:
    """The nearest one above the photo, if the photo is of its data set."""
    path = next(filter(None, map(data_yaml_in, photo.absolute().parents[:4])), None)
    return found if path and (found := read_data_yaml(path)).holds(photo) else None
