"""Finds and reads a description, of any format version up to the current one."""

import os
import tomllib
from pathlib import Path
from typing import Any

from offramp.errors import OfframpError
from offramp.targets.soc import schema
from offramp.targets.soc.description import Soc

FORMAT_VERSION = 2
_BUILT_IN = Path(__file__).parent
# Version 1 had no keys for these rules: they held for every description.
_IMPLIED_BY_VERSION_1 = {
    "equal_strides": True,
    "undilated": ["conv2d_transpose", "max_pool2d", "avg_pool2d"],
    "innermost_axis": ["argmax"],
    "final_indices": True,
    "whole_batch": True,
    "unit_steps": True,
    "zero_padding": True,
    "power_of_two_resize": True,
    "resize_modes": ["nearest", "shifted_nearest", "half_pixel_linear", "asymmetric_linear"],
}


def built_in_socs() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.toml"))


def load_soc(name_or_path: str | os.PathLike[str]) -> Soc:
    """A built-in SoC by name, or the one that a TOML file describes."""
    path = _locate(name_or_path)
    mistakes: list[str] = []
    table = _current_table(path, mistakes)
    soc: Soc = schema.read(Soc, table, "", mistakes)
    if "accelerator" in table and "memory" not in table:
        mistakes.append("memory: is missing")
    if mistakes:
        raise OfframpError("\n  ".join([f"the SoC description {path} has mistakes:", *mistakes]))
    return soc


def _locate(name_or_path: object) -> Path:
    names = built_in_socs()
    if isinstance(name_or_path, str) and name_or_path.lower() in names:
        return _BUILT_IN / f"{name_or_path.lower()}.toml"
    if isinstance(name_or_path, str | os.PathLike) and os.path.exists(name_or_path):
        return Path(name_or_path)
    raise OfframpError(f"unknown SoC {str(name_or_path)!r}; use {', '.join(names)} or the path of a TOML description")


def _current_table(path: Path, mistakes: list[str]) -> dict[str, Any]:
    """The file's keys in the current format, laid over those of the description that it is based on."""
    table = _parse(path)
    version = table.pop("format_version", None)
    if type(version) is not int or version < 1:
        mistakes.append(f"format_version: must be from 1 to {FORMAT_VERSION}")
    elif version > FORMAT_VERSION:
        raise OfframpError(
            f"{path}: format_version is {version}, but this Offramp reads up to {FORMAT_VERSION}; upgrade Offramp"
        )
    elif version == 1 and isinstance(table.get("limits"), dict):  # what is malformed is left for the schema to report
        table["limits"] = limits = _IMPLIED_BY_VERSION_1 | table["limits"]
        if isinstance(limits.get("operators"), list):  # its arg_reduce could only find the largest
            limits["operators"] = ["argmax" if name == "arg_reduce" else name for name in limits["operators"]]
    if (base := table.pop("based_on", None)) is None:
        return table
    if base not in built_in_socs():
        raise OfframpError(f"{path}: based_on must be one of {', '.join(built_in_socs())}, not {base!r}")
    return _laid_over(_current_table(_locate(base), mistakes), table)


def _parse(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise OfframpError(f"cannot read the SoC description {path}: {error.strerror}") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise OfframpError(f"the SoC description {path} is not valid TOML: {error}") from None


def _laid_over(base: dict[str, Any], table: dict[str, Any]) -> dict[str, Any]:
    """Each key replaces the base's whole value. A key that is `false`, where that is no flag, only removes it."""
    merged = base | table
    for name, keys in table.items():
        if isinstance(keys, dict) and isinstance(inherited := base.get(name), dict):
            lifted = [key for key in inherited if keys.get(key) is False and not isinstance(inherited[key], bool)]
            merged[name] = {key: value for key, value in (inherited | keys).items() if key not in lifted}
    return merged
