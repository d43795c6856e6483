"""Checks a caller's arrays against a model's inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from offramp.deploy.bundle import Port
from offramp.errors import OfframpError


def checked_inputs(ports: Sequence[Port], inputs: Mapping[str, Any]) -> list[np.ndarray[Any, Any]]:
    """Contiguous, aligned arrays in the ports' order. Memory is rearranged where it must be, but no value is cast."""
    names = ", ".join(repr(port.name) for port in ports) or "none"
    if not isinstance(inputs, Mapping):
        raise OfframpError(f"give the inputs as a dict by name, not as {type(inputs).__name__}; the names are {names}")
    known = {port.name for port in ports}
    for name in inputs:
        if name not in known:
            raise OfframpError(f"the model has no input {name!r}; its inputs are {names}")
    for port in ports:
        if port.name not in inputs:
            raise OfframpError(f"input {port.name!r} is missing; the model's inputs are {names}")
    return [_checked_array(port, inputs[port.name]) for port in ports]


def _checked_array(port: Port, given: Any) -> np.ndarray[Any, Any]:
    try:
        array = np.asarray(given)
    except (ValueError, TypeError) as error:
        raise OfframpError(f"input {port.name!r} is not an array: {error}") from None
    if array.dtype.name != port.dtype.name:
        remedy = f"convert it with .astype('{port.dtype}')"
        if port.scale is not None:
            remedy = f"it is quantized, so pass round(real / {port.scale:.9g}) + {port.zero_point}"
        raise OfframpError(f"input {port.name!r} has dtype {array.dtype}, and the model needs {port.dtype}; {remedy}")
    if array.shape != port.shape:
        raise OfframpError(f"input {port.name!r} has shape {array.shape}, and the model needs {port.shape}")
    return np.require(array, port.dtype, ["C", "A"])
