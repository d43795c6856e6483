"""Stands for the names that TI's scripts use from `tvm` itself."""

import contextlib
import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from offramp.compat import graph_executor, relay, tidl
from offramp.compat.graph_executor import Device, LoadedLibrary, NDArray
from offramp.compat.lenient import read_file
from offramp.compat.notices import check_keywords

__all__ = ["contrib", "cpu", "nd", "relay", "runtime", "transform"]


def cpu(dev_id: int = 0) -> Device:
    return Device("cpu", dev_id)


def _pass_context(opt_level: int = 2, **keywords: Any) -> contextlib.AbstractContextManager[None]:
    """Offramp always applies all its passes, at any level."""
    unused = ("required_pass", "disabled_pass", "instruments", "config")
    check_keywords("PassContext", keywords, (), dict.fromkeys(unused, "Offramp has none of Relay's passes"))
    return contextlib.nullcontext()


def _load_module(path: str | os.PathLike[str], fmt: str = "") -> LoadedLibrary:
    return LoadedLibrary(read_file(path), str(Path(path).parent))


contrib = SimpleNamespace(graph_executor=graph_executor, tidl=tidl)
nd = SimpleNamespace(array=NDArray, NDArray=NDArray)
runtime = SimpleNamespace(load_module=_load_module)
transform = SimpleNamespace(PassContext=_pass_context)
