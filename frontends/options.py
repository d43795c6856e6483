"""What a caller may say about a model before it is imported, and what that means for any format."""

import difflib
import numbers
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from offramp.errors import OfframpError
from offramp.ir.types import Shape
from offramp.messages import Notify, silent

# An extent is a number, or is open: a symbol's name, or None. The whole shape is None where even the rank is open.
DeclaredShape = Sequence[int | str | None] | None


@dataclass(frozen=True)
class ImportOptions:
    """`outputs` names the tensors at which to cut the graph. `notify` hears of each choice made for the user."""

    input_shapes: Mapping[str, Sequence[int]] | None = None
    outputs: Sequence[str] | None = None
    notify: Notify = silent
    signature: str | None = None  # which of a TFLite model's entry points
    max_length: int | None = None  # the bound of results whose length depends on the data
    constants: Mapping[str, ArrayLike] = field(default_factory=dict)  # inputs that are fixed
    state: Mapping[str, str] = field(default_factory=dict)  # for an output, the input that it feeds in the next run
    context: int | None = None  # the tokens that a decoder's cache has room for

    def bind_shapes(self, declared: Mapping[str, DeclaredShape]) -> dict[str, Shape]:
        """A static shape for each input. A symbol bound on one input holds for the rest, and an open batch is 1."""
        given = self.input_shapes or {}
        require_known(given, declared, "input_shapes", "an input")
        shapes = {name: _checked(name, shape, declared[name]) for name, shape in given.items()}
        for name, value in self.constants.items():
            if name in declared and name not in shapes and not _is_fixed(declared[name]):
                array = np.asarray(value, object)
                if declared[name] is None or array.ndim == len(declared[name] or ()):
                    shapes[name] = _checked(name, array.shape, declared[name])
        symbols = {
            symbol: extent
            for name, shape in shapes.items()
            for symbol, extent in zip(declared[name] or (), shape, strict=False)
            if isinstance(symbol, str)
        }
        rest = {name: shape for name, shape in declared.items() if name not in shapes}
        batches = {shape[0]: 1 for shape in rest.values() if shape and isinstance(shape[0], str)}
        unbound = []
        for name, shape in rest.items():
            extents = [(batches | symbols).get(extent) if isinstance(extent, str) else extent for extent in shape or ()]
            if shape is None or None in extents[1:]:
                unbound.append(f"{name!r} {_format(shape)}")
                continue
            shapes[name] = tuple(1 if extent is None else extent for extent in extents)
            if shape and not isinstance(shape[0], int) and shape[0] not in symbols:
                self.notify(f"input {name!r} {_format(shape)} has an open batch size; using {_format(shapes[name])}")
        if not self.context and any(name.startswith("'past_key_values.") for name in unbound):
            raise OfframpError(
                "the model is a decoder whose cache has an open length; say how many tokens it must hold with "
                "--context (context=)"
            )
        if unbound:
            raise OfframpError(
                f"the model leaves the shape of {' and '.join(unbound)} open; "
                "give every extent with input_shapes= or --input-shapes"
            )
        return {name: shapes[name] for name in declared}

    def choose_outputs(self, own: Sequence[str], tensors: Collection[str]) -> list[str]:
        """The names of the tensors to compute: the model's `own` outputs, unless the user cut it elsewhere."""
        if self.outputs is None:
            if not own:
                raise OfframpError("the model has no outputs")
            return list(own)
        names = [self.outputs] if isinstance(self.outputs, str) else list(self.outputs)
        if not names:
            raise OfframpError("outputs is empty; name at least one tensor")
        require_known(names, tensors, "outputs", "a tensor")
        return names


def require_known(names: Collection[str], known: Collection[str], option: str, what: str) -> None:
    for name in names:
        if name not in known:
            few = len(known) <= 8
            listed = ", ".join(map(repr, known if few else difflib.get_close_matches(str(name), list(known))))
            hint = f"; {'it has' if few else 'the nearest names are'} {listed}" if listed else ""
            raise OfframpError(f"{option} names {name!r}, which is not {what} of the model{hint}")


def _is_fixed(shape: DeclaredShape) -> bool:
    return shape is not None and all(isinstance(extent, int) for extent in shape)


def _format(shape: DeclaredShape) -> str:
    return "(any rank)" if shape is None else f"[{', '.join('?' if at is None else str(at) for at in shape)}]"


def _checked(name: str, given: Sequence[int], declared: DeclaredShape) -> Shape:
    try:
        shape = tuple(given)
    except TypeError:
        shape = (-1,)
    if not all(isinstance(extent, numbers.Integral) and int(extent) >= 0 for extent in shape):
        raise OfframpError(f"input_shapes gives {name!r} the shape {given!r}; it must be a list of whole numbers")
    if declared is not None and (
        len(declared) != len(shape)
        or any(isinstance(fixed, int) and fixed != extent for fixed, extent in zip(declared, shape, strict=True))
    ):
        raise OfframpError(
            f"input_shapes gives {name!r} the shape {_format(shape)}, but the model fixes it as {_format(declared)}"
        )
    return tuple(map(int, shape))
