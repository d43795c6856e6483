"""A build's flags as a TOML file, which `--config` reads and every compile records. Its paths are relative to it."""

import difflib
import os
import tomllib
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from offramp.deploy.loader.frames import Frame
from offramp.errors import OfframpError
from offramp.messages import describe_failure
from offramp.options import KEYWORDS, CompileOptions
from offramp.tasks.data.text import read_text

RECORD = "tempDir/build.toml"
_OTHER_PATHS = ("model", "output", "plugin")
# A saved calibration has settled these.
_SETTLED = ("calibration", "effort", "latency_budget", "widen", "validation", "max_loss")


def read_config(path: Path, keys: Collection[str]) -> dict[str, Any]:
    """`keys` are the flags without their dashes. An underscore may stand for a hyphen."""
    try:
        table = tomllib.loads(read_text(path))
    except OSError as error:
        raise OfframpError(describe_failure(error)) from None
    except tomllib.TOMLDecodeError as error:
        raise OfframpError(f"{path} is not TOML: {error}. Quote text, and a Windows path in single quotes") from None
    found: dict[str, Any] = {}
    for spelt, value in table.items():
        key = spelt.replace("_", "-")
        if key not in keys:
            nearest = difflib.get_close_matches(key.lower(), keys, 1, 0)
            raise OfframpError(f"{path} has the unknown key {spelt!r}; did you mean {nearest[0]!r}?")
        if key in found:
            raise OfframpError(f"{path} gives {key} twice; keep one")
        found[key] = _with_paths(key, value, lambda text: os.path.normpath(path.parent / os.path.expanduser(text)))
    return found


def record_config(
    staged: Path, folder: Path, model: Path, plugins: Sequence[str], given: CompileOptions, chosen: CompileOptions
) -> None:
    """Into `staged`, which will become `folder`. `chosen` is what a search made of the `given` options.

    Samples that were in memory cannot be named, so the calibration that they gave stands for them.
    """
    beside = (folder / RECORD).parent
    flags: dict[str, Any] = {"model": model, "output": folder, "plugin": list(plugins)}
    in_memory = not all(isinstance(data, str | os.PathLike | None) for data in (given.calibration, given.validation))
    options = chosen if in_memory else given
    for name in KEYWORDS:
        value = getattr(options, name)
        if not (in_memory and name in _SETTLED) and value is not None:
            flags |= _as_flags(name, value)
    if in_memory and (staged / RECORD).with_name("calibration.json").exists():
        flags["saved_calibration"] = beside / "calibration.json"
    table = {name.replace("_", "-"): value for name, value in flags.items() if value != []}
    table = {key: _with_paths(key, value, lambda text: _relative(text, beside)) for key, value in table.items()}
    (staged / RECORD).write_text(tomli_w.dumps(table), "utf-8", "replace")


def _relative(path: str, start: Path) -> str:
    return os.path.relpath(os.path.abspath(path), os.path.abspath(start))


def _as_flags(name: str, value: Any) -> dict[str, Any]:
    if name == "preprocess":
        return {field: _plain(one) for field, one in vars(value).items() if one is not None}
    if name == "labels" and not isinstance(value, str | os.PathLike):
        return {name: list(map(str, value))}
    if name == "soc" and not isinstance(value, str | os.PathLike):
        return {name: value.name}
    if name == "effort" and not isinstance(value, str):
        return {}
    return {} if _plain(value) == _plain(getattr(CompileOptions, name)) else {name: _plain(value)}


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    return str(value) if isinstance(value, Frame) else value.tolist() if hasattr(value, "tolist") else value


def _with_paths(key: str, value: Any, change: Callable[[str], str]) -> Any:
    keyword = KEYWORDS.get(key.replace("-", "_"))
    if key == "plugin" and isinstance(value, list):
        return [_with_paths(key, item, change) for item in value]
    if not isinstance(value, str | os.PathLike):
        return value
    text = os.fspath(value)
    names_a_file = key == "soc" and (text.endswith(".toml") or os.sep in text)
    is_path = key in _OTHER_PATHS or names_a_file or (keyword and keyword.metavar in ("FILE", "PATH"))
    return change(text) if is_path else text
