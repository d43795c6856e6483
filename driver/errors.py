"""The errors that Offramp raises. This module imports nothing of ours, so every folder may use it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace


class OfframpError(Exception):
    """Something that the user can put right. The message names the cause and the remedy."""


@dataclass(frozen=True)
class Refusal:
    """One node that cannot be compiled, under its name and type in the source model."""

    name: str
    op_type: str
    reason: str

    def __str__(self) -> str:
        return f"{self.name} ({self.op_type}): {self.reason}"


class UnsupportedError(OfframpError):
    """A valid model that Offramp cannot compile. `refusals` lists every offending node."""

    def __init__(self, refusals: Iterable[Refusal]) -> None:
        self.refusals = tuple(refusals)
        super().__init__(self.refusals)

    def __str__(self) -> str:
        count = len(self.refusals)
        heading = f"{count} node{'s' * (count != 1)} cannot be compiled:"
        alike: dict[tuple[str, str], list[Refusal]] = {}
        for refusal in self.refusals:
            alike.setdefault((refusal.op_type, refusal.reason), []).append(refusal)
        return "\n  ".join([heading, *map(_once, alike.values())])


def _once(alike: list[Refusal]) -> str:
    """A cause that repeats, as in each layer of a decoder, with its first few nodes."""
    names = ", ".join(refusal.name for refusal in alike[:3]) + (f" and {len(alike) - 3} more" if alike[3:] else "")
    return str(replace(alike[0], name=names))


class GraphError(OfframpError):
    """An operation was given operands or attributes that do not fit it."""
