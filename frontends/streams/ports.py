"""Takes inputs and outputs out of a model's ports, as constants or as state."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from offramp.errors import OfframpError
from offramp.frontends.options import require_known
from offramp.ir import Array, Function, Module, Value, constant
from offramp.ir import builder as b
from offramp.ir.rewrite import inline

_STATE_WORDS = re.compile(
    r"state|hidden|cache|past|present|memory|prev|next|(^|[^a-z])[hc][n\d]?($|[^a-z])", re.IGNORECASE
)


def constant_for(name: str, port: Value, given: ArrayLike) -> Value:
    """One number fills the input. A quantized input takes real values."""
    try:
        array = np.asarray(given)
        if array.dtype.kind not in "biuf":
            raise ValueError
        array = array.reshape(port.shape) if array.size == port.size else np.broadcast_to(array.reshape(()), port.shape)
    except ValueError:
        raise OfframpError(f"the constant {name!r} must be one number, or numbers in the shape {port.shape}") from None
    with np.errstate(all="ignore"):
        converted = array.astype(port.dtype)
    if converted.dtype.kind != "f" and not np.array_equal(converted, array):
        raise OfframpError(f"the input {name!r} takes {port.dtype}, which cannot hold {array[converted != array][0]}")
    return b.convert(constant(converted), port.quant)


def with_constants(module: Module, constants: Mapping[str, ArrayLike]) -> Module:
    if not constants:
        return module
    require_known(constants, module.input_names, "constants", "an input")
    main, inputs = module.main, module.inputs
    fixed = {inputs[name]: constant_for(name, inputs[name], given) for name, given in constants.items()}
    results = inline(main, [fixed.get(value, value) for value in main.params])
    params = [value for value in main.params if value not in fixed]
    return _without_inputs(replace(module, main=Function(main.name, params, results)), set(constants))


def _without_inputs(module: Module, names: set[str]) -> Module:
    return replace(
        module,
        input_names=tuple(name for name in module.input_names if name not in names),
        defaults={name: array for name, array in module.defaults.items() if name not in names},
        aliases={alias: name for alias, name in module.aliases.items() if name not in names},
    )


def with_state(module: Module, pairs: Mapping[str, str]) -> Module:
    """Each output of `pairs` feeds its input in the next run. The first run gets zeros, or the input's default."""
    if not pairs:
        return module
    inputs, outputs = module.inputs, dict(zip(module.output_names, module.outputs, strict=True))
    require_known(pairs, module.output_names[: module.visible_outputs], "state", "an output")
    require_known(pairs.values(), inputs, "state", "an input")
    if len(set(pairs.values())) < len(pairs):
        raise OfframpError("state feeds one input from two outputs; give each input once")
    if len(pairs) == len(set(module.output_names[: module.visible_outputs])):
        raise OfframpError(
            "state takes every output, so a run would return nothing; name another tensor with --outputs"
        )
    for output, name in pairs.items():
        before, after = inputs[name], outputs[output]
        if (before.shape, before.dtype) != (after.shape, after.dtype) or output in module.lengths:
            raise OfframpError(
                f"the output {output!r} ({after.type}) cannot feed the input {name!r} ({before.type}): state keeps one "
                "shape and type. For a decoder's growing cache, use --context"
            )
    main, kept = module.main, [slot for slot, name in enumerate(module.output_names) if name not in pairs]
    params = [value for name, value in inputs.items() if name not in pairs.values()]
    params += [*main.params[len(inputs) :], *(inputs[name] for name in pairs.values())]
    results = [*(main.results[slot] for slot in kept), *main.results[len(module.output_names) :]]
    results += [b.convert(outputs[output], inputs[name].quant) for output, name in pairs.items()]
    initial = [module.defaults.get(name, _zeros(inputs[name])) for name in pairs.values()]
    return replace(
        _without_inputs(module, set(pairs.values())),
        main=Function(main.name, params, results),
        output_names=tuple(module.output_names[slot] for slot in kept),
        state=(*module.state, *initial),
    )


def _zeros(port: Value) -> Array:
    return np.full(port.shape, port.quant.zero_point if port.quant else 0, port.type.storage)


def likely_state(module: Module) -> dict[str, str]:
    """Outputs with the type of an input, where both names speak of state, and other ports would remain."""
    free, pairs = dict(module.inputs), {}
    for output, value in zip(module.output_names[: module.visible_outputs], module.outputs, strict=False):
        alike = [
            name
            for name, port in free.items()
            if (port.shape, port.dtype) == (value.shape, "float32") and all(map(_STATE_WORDS.search, (name, output)))
        ]
        for name in difflib.get_close_matches(output, alike, 1, 0):
            pairs[output] = name
            del free[name]
    return pairs if free and len(pairs) < module.visible_outputs else {}
