"""A model's inputs and outputs, and how an array is made to fit an input."""

from dataclasses import replace
from typing import Any

import numpy as np

from offramp.deploy.loader.bundle import Length, Port
from offramp.deploy.vision.ports import describe, padded, real_values
from offramp.errors import OfframpError
from offramp.ir import Array, Module, Quant, Shape, Value

__all__ = ["Port", "conform", "describe", "input_ports", "output_ports", "padded", "real_values", "rows_per_sample"]


def input_ports(module: Module) -> list[Port]:
    defaults = {name: tuple(array.ravel().tolist()) for name, array in module.defaults.items()}
    aliases = {name: alias for alias, name in module.aliases.items()}
    return [
        replace(_port(name, value), default=defaults.get(name), alias=aliases.get(name))
        for name, value in module.inputs.items()
    ]


def output_ports(module: Module, bookkeeping: bool = False) -> list[Port]:
    """Those that a run returns. With `bookkeeping`, the valid lengths and the overflow flag follow them."""
    lengths = {name: Length(length.axis, length.output) for name, length in module.lengths.items()}
    named = zip(module.output_names, module.outputs, strict=True)
    ports = [replace(_port(name, value), length=lengths.get(name)) for name, value in named]
    return ports if bookkeeping else ports[: module.visible_outputs]


def _port(name: str, value: Value) -> Port:
    codes = (value.quant.scale, value.quant.zero_point) if value.quant else (None, None)
    return Port(name, value.shape, np.dtype(value.type.storage), *codes)


def rows_per_sample(shape: Shape, port: Port, where: str) -> int | None:
    """How much of the first axis is one sample, in a stack of them. None if the array is a single sample."""
    wanted = port.shape
    if shape == wanted or (1, *shape) == wanted:
        return None
    if shape[1:] == wanted:
        return 1
    if wanted and wanted[0] and shape and shape[1:] == wanted[1:] and shape[0] % wanted[0] == 0:
        return wanted[0]
    if wanted[:2] == (1, 1) and shape[1:] == wanted[2:] and shape:  # grey images with no channel axis
        return 1
    reordered = len(wanted) > 2 and sorted(shape[-3:]) == sorted(wanted[-3:]) and shape[-3:] != wanted[-3:]
    remedy = "transpose it to the model's layout" if reordered else "give one sample of that shape, or a stack of them"
    raise OfframpError(f"{where}: the input {port.name!r} takes the shape {wanted}, not {shape}; {remedy}")


def conform(array: Array, port: Port, where: str) -> Array:
    """One sample in the input's dtype. Floats given to a quantized input are real values, and integers are codes."""
    if array.dtype.kind not in "biuf":
        raise OfframpError(f"{where}: the input {port.name!r} takes numbers, not {array.dtype}")
    array = array.reshape(port.shape)
    if array.dtype.kind == "f" and port.scale is not None:
        return _encode(array, Quant.of(port.dtype.name, port.scale, port.zero_point or 0), f"{where}: {port.name!r}")
    with np.errstate(all="ignore"):
        converted: Array = np.array(array, port.dtype, order="C")
    if port.dtype.kind != "f" and not np.array_equal(converted, array):
        odd: Any = array[converted != array][0]
        raise OfframpError(f"{where}: the input {port.name!r} takes {port.dtype}, which cannot hold {odd}")
    return converted


def _encode(reals: Array, quant: Quant, where: str) -> Array:
    low, high = quant.decode(np.array(quant.limits))
    if not np.isfinite(reals).all():
        raise OfframpError(f"{where} holds non-finite values, which have no {quant.dtype} code")
    if np.mean((reals < low - quant.scale) | (reals > high + quant.scale)) > 0.5:
        raise OfframpError(
            f"{where} is quantized and holds values from {low:.4g} to {high:.4g}, but most of these floats lie outside "
            f"that range; if they are codes already, save them as {quant.dtype}"
        )
    return quant.encode(reals.astype(np.float32))
