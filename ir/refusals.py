"""How an importer says no: node by node, so that one error can list them all."""

import contextlib
from collections.abc import Iterator

from offramp.errors import GraphError, OfframpError, Refusal, UnsupportedError
from offramp.ir import Array, Origin, Value, originating_from

PLUGIN_HINT = "define it with offramp.register_operator and load that file with --plugin"
CUT_HINT = "cut the graph before it with outputs=[...] or --outputs, and do this step in the application"
DATA_DEPENDENT_SHAPE = f"the shape of its output depends on the data; {CUT_HINT}"
UNKNOWN_OPERATOR = f"Offramp does not know this operator; {PLUGIN_HINT}"

# What Python and NumPy raise when a converter meets operands or attributes that its format forbids.
MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class Unsupported(Exception):
    """Raised by a converter: the node is valid, but cannot be compiled for the reason given."""


def known(value: Value, what: str) -> Array:
    """The contents of an operand that decides a shape or the code to generate."""
    if not value.is_constant:
        raise Unsupported(f"its {what} must be known at compile time, not computed from the inputs; {CUT_HINT}")
    return value.array


class Refusals:
    """The nodes refused so far."""

    def __init__(self) -> None:
        self._found: dict[Refusal, None] = {}

    def __iter__(self) -> Iterator[Refusal]:
        return iter(self._found)

    def add(self, origin: Origin, reason: str) -> None:
        self._found[Refusal(origin.name, origin.op_type, reason)] = None

    @contextlib.contextmanager
    def converting(self, origin: Origin) -> Iterator[None]:
        """Around one source node's converter. `Unsupported` is recorded and swallowed; a malformed node is an error."""
        try:
            with originating_from(origin):
                yield
        except Unsupported as reason:
            self.add(origin, str(reason))
        except UnsupportedError as inner:  # from the nodes of a body
            self._found |= dict.fromkeys(inner.refusals)
        except (GraphError, *MALFORMED) as error:
            self.raise_if_any()
            detail = " ".join(str(error).split()) or type(error).__name__
            raise OfframpError(f"the node {origin.name!r} ({origin.op_type}) is not valid: {detail}") from error
        except MemoryError as error:
            raise OfframpError(
                f"out of memory while importing the node {origin.name!r} ({origin.op_type}); "
                "free some memory, or check that the node's shapes are as you expect"
            ) from error

    def raise_if_any(self) -> None:
        if self._found:
            raise UnsupportedError(self._found)
