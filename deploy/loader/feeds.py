"""Checks a caller's arrays against a model's inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from offramp.deploy.loader.bundle import Bundle, Entry, Port
from offramp.errors import OfframpError


def default_inputs(ports: Sequence[Port]) -> dict[str, np.ndarray[Any, Any]]:
    optional = [port for port in ports if port.default is not None]
    return {port.name: np.array(port.default, port.dtype).reshape(port.shape) for port in optional}


def choose_entry(
    bundle: Bundle, inputs: Mapping[str, Any], exact: bool = True, defaults: Mapping[str, Any] | None = None
) -> tuple[Entry, list[np.ndarray[Any, Any]]]:
    """The entry for the inputs' shapes, and their arrays. A decoder takes any number of tokens unless it is `exact`."""
    given = {**(defaults or default_inputs(bundle.inputs)), **by_own_names(bundle.inputs, inputs)}
    for port in bundle.inputs:
        if port.name not in given:
            raise OfframpError(f"input {port.name!r} is missing; the model's inputs are {_names(bundle.inputs)}")
    arrays = [given[port.name] for port in bundle.inputs]
    shapes = [array.shape for array in arrays]
    for entry in bundle.entries:
        if shapes == [port.shape for port in entry.inputs]:
            return entry, arrays
    any_width = bool(bundle.metadata.get("context")) and not exact
    if any_width and not (len(shapes[0]) == 2 and shapes[0][0] == 1 and 0 < shapes[0][1] < 2**31):
        name = bundle.inputs[0].name
        raise OfframpError(f"input {name!r} has shape {shapes[0]}, and the model needs (1, n) for n tokens")
    if any_width or len(bundle.entries) == 1:
        for at, port in enumerate(bundle.inputs[any_width:], any_width):
            if port.shape != shapes[at]:
                raise OfframpError(f"input {port.name!r} has shape {shapes[at]}, and the model needs {port.shape}")
        return bundle.entries[0], arrays

    def listed(shapes: Sequence[tuple[int, ...]]) -> str:
        return ", ".join(f"{port.name!r} {shapes[at]}" for at, port in enumerate(bundle.inputs))

    known = "; or ".join(listed([port.shape for port in entry.inputs]) for entry in bundle.entries)
    raise OfframpError(f"the inputs have the shapes {listed(shapes)}, and the bundle was compiled for {known}")


def by_own_names(ports: Sequence[Port], inputs: Mapping[str, Any]) -> dict[str, np.ndarray[Any, Any]]:
    """The inputs given, as contiguous, aligned arrays. Memory is rearranged where it must be, but no value is cast."""
    if not isinstance(inputs, Mapping):
        kind = type(inputs).__name__
        raise OfframpError(f"give the inputs as a dict by name, not as {kind}; the names are {_names(ports)}")
    known = {name: port for port in ports for name in (port.alias, port.name) if name is not None}
    for name in inputs:
        if name not in known:
            raise OfframpError(f"the model has no input {name!r}; its inputs are {_names(ports)}")
        if known[name].name != name and known[name].name in inputs:
            raise OfframpError(f"input {known[name].name!r} is given twice, since {name!r} is another name for it")
    return {known[name].name: _checked_array(known[name], given) for name, given in inputs.items()}


def _names(ports: Sequence[Port]) -> str:
    return ", ".join(repr(port.name) for port in ports) or "none"


def _checked_array(port: Port, given: Any) -> np.ndarray[Any, Any]:
    try:
        array = np.asarray(given)
    except (ValueError, TypeError) as error:
        raise OfframpError(f"input {port.name!r} is not an array: {error}") from None
    if array.dtype != port.dtype and array.dtype.name != port.dtype.name:  # a name is slow, but has no byte order
        remedy = f"convert it with .astype('{port.dtype}')"
        if port.scale is not None:
            remedy = f"it is quantized, so pass round(real / {port.scale:.9g}) + {port.zero_point}"
        raise OfframpError(f"input {port.name!r} has dtype {array.dtype}, and the model needs {port.dtype}; {remedy}")
    return array if array.dtype == port.dtype and array.flags.carray else np.require(array, port.dtype, ["C", "A"])
