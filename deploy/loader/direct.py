"""The quickest way from Python into a bundle, for inputs that need nothing done to them.

Looping over the ports takes Python as long as a tiny model runs. So the loops are unrolled into a function for each
entry, as `dataclasses` does for fields. Its text has only numbers from the bundle, never names.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from offramp.deploy.loader.bundle import Entry
from offramp.deploy.loader.library import DATA_FIELD, Library

_TEXT = """
def run(given):
    if len(given) != {count}:
        return None
{checks}
    outputs = {outputs} = [{fresh}]
    if call(handle, pack({objects}), {entry}, {field}):
        raise error()
    return outputs
"""
_CHECK = """
    a{0} = given.get(name{0})
    if type(a{0}) is not ndarray or a{0}.dtype is not dtype{0} or a{0}.shape != shape{0} or not a{0}.flags.carray:
        return None
"""


def direct_run(entry: Entry, library: Library, handle: ctypes.c_void_p) -> Callable[[dict[str, Any]], Any]:
    """A function from inputs to fresh outputs. It gives None unless the inputs are just as the entry takes them."""
    ports, count = (*entry.inputs, *entry.outputs), len(entry.inputs)
    scope: dict[str, Any] = {
        "call": library.run_objects,
        "handle": handle,
        "error": library.error,
        "ndarray": np.ndarray,
        "empty": np.empty,
        "pack": struct.Struct(f"{len(ports)}P").pack,
    }
    for at, port in enumerate(ports):
        scope.update({f"name{at}": port.name, f"shape{at}": port.shape, f"dtype{at}": port.dtype})
    outputs = range(count, len(ports))
    text = _TEXT.format(
        count=count,
        checks="".join(map(_CHECK.format, range(count))),
        outputs=f"[{', '.join(f'a{at}' for at in outputs)}]",
        fresh=", ".join(f"empty(shape{at}, dtype{at})" for at in outputs),
        objects=", ".join(f"id(a{at})" for at in range(len(ports))),
        entry=entry.number,
        field=DATA_FIELD,
    )
    exec(text, scope)
    run: Callable[[dict[str, Any]], Any] = scope.pop("run")  # left there, it would keep the library in a cycle
    return run
