"""User-defined operators: what an importer does with a node that it does not know."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from offramp.errors import OfframpError
from offramp.ir import Value
from offramp.ir.refusals import Unsupported

Converter = Callable[..., Value | Sequence[Value]]

_converters: dict[tuple[str, str], Converter] = {}


def register(domain: str, name: str, convert: Converter) -> None:
    """`convert(*operands, **attributes)` builds the node's results. TFLite's custom operators are in domain "tflite".

    An omitted optional operand is None. Registering a name again replaces its converter.
    """
    _converters[domain, name] = convert


def find(domain: str, name: str) -> Converter | None:
    return _converters.get((domain, name))


def run(convert: Converter, operands: Sequence[Value | None], attributes: Mapping[str, Any]) -> list[Value]:
    """Calls a user's converter. What goes wrong in it refuses the node."""
    try:
        built = convert(*operands, **attributes)
    except OfframpError as error:
        raise Unsupported(f"its registered converter failed: {error}") from error
    except MemoryError:
        raise
    except Exception as error:
        raise Unsupported(f"its registered converter raised {type(error).__name__}: {error}") from error
    results: list[Any] = list(built) if isinstance(built, tuple | list) else [built]
    if not all(isinstance(result, Value) for result in results):
        raise Unsupported(f"its registered converter returned {built!r}, not tensors")
    return results
