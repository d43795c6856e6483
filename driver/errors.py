"""The errors that Offramp raises. This module imports nothing of ours, so every folder may use it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass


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
        return "\n  ".join([heading, *map(str, self.refusals)])


class GraphError(OfframpError):
    """An operation was given operands or attributes that do not fit it."""
