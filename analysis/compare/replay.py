"""Runs the source model with some of its tensors replaced, which is how an error is traced to its cause."""

from collections.abc import Callable, Mapping

import numpy as np

from offramp.deploy.loader.layers import LayerTensor
from offramp.ir import Array, Function, Module, Value, interpret
from offramp.ir.probes import output_parts
from offramp.quantizer.graph.network import changing

_MOST_PARTS = 16  # more are the steps of a sequence or the tiles of a map, which share one scale


def named_values(source: Module) -> dict[str, Value]:
    """Of the values that only rearrange or convert one another under one name, the last is the source's tensor."""
    values = [*source.main.params, *(value for node in source.main.nodes for value in node.outputs)]
    return {value.label.name: value for value in values if value.label}


def part_masks(function: Function, slot: int) -> list[Array]:
    """Which elements of an output each of its parts fills. Empty unless it is concatenated from a few."""
    numbers = output_parts(function, slot)
    count = int(numbers.max(initial=0)) + 1
    return [numbers == part for part in range(count)] if 1 < count <= _MOST_PARTS else []


def run_source(source: Module, feed: Mapping[str, Array], replace: Callable[[Value, Array], Array]) -> None:
    """`replace` sees each tensor as it is computed, and returns what later layers get in its place."""
    main, given = source.main, {**source.defaults, **feed}
    arguments = [*(given[name] for name in source.input_names), *source.state]
    known = {value: replace(value, array) for value, array in zip(main.params, arguments, strict=True)}
    for _ in interpret(main.nodes, known, changing(replace)):
        pass


def to_real(value: Value, stored: Array) -> Array:
    """Real values, in the source model's layout."""
    reals = value.quant.decode(stored) if value.quant else stored
    return value.label.restore(reals) if value.label else reals


def to_stored(value: Value, reals: Array) -> Array:
    """The inverse of `to_real`."""
    assert value.label
    axes = value.label.axes
    laid_out = reals.reshape([value.shape[axis] for axis in axes]).transpose(np.argsort(axes).tolist())
    return value.quant.encode(laid_out) if value.quant else laid_out.astype(value.dtype)


def tapped_real(value: Value, tap: LayerTensor) -> Array:
    """The bundle's form of a source tensor. One of integers is the codes themselves, whatever their scale."""
    assert value.label
    restored = tap.restored() if np.dtype(value.dtype).kind == "f" else in_source_layout(tap, tap.data)
    return restored.reshape(value.label.shape)


def in_source_layout(tap: LayerTensor, array: Array) -> Array:
    assert tap.label is not None
    return array.transpose(tap.label.axes).reshape(tap.label.shape)
