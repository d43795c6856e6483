"""One rule of the allowlist, and the verdict on a node that breaks it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from offramp.ir import Node
from offramp.targets.soc import Limits

Check = Callable[[Node, Limits], str | None]

LISTED = "those that the limit names"  # stands in place of a constraint's operators


@dataclass(frozen=True)
class Fallback:
    """Why a node runs on the CPU."""

    rule: str
    reason: str
    remedy: str = ""


@dataclass(frozen=True)
class Constraint:
    """`check` returns nothing if the node meets the rule, and else the reason, with the offending value.

    Its docstring states the rule for the manual, where `{...}` stands for a key of the description's limits.
    """

    name: str
    check: Check
    remedy: str
    ops: tuple[str, ...]  # empty for every operator
    key: str | None
    wide_only: bool  # it concerns only layers with 16-bit operands

    def holds_for(self, limits: Limits) -> bool:
        if self.key is None:
            return True
        limit = getattr(limits, self.key)
        return limit is not None and limit is not False

    def operators(self, limits: Limits) -> tuple[str, ...]:
        return tuple(getattr(limits, self.key) or ()) if self.key and self.ops == (LISTED,) else self.ops

    def covers(self, operator: str, limits: Limits) -> bool:
        return (not self.ops or operator in self.operators(limits)) and self.holds_for(limits)

    def statement(self, limits: Limits) -> str:
        """The rule in words, with this SoC's figures."""
        return (self.check.__doc__ or "").format_map({key: words(value) for key, value in vars(limits).items()})


def constraint(
    *ops: str, remedy: str, key: str | None = None, wide_only: bool = False
) -> Callable[[Check], Constraint]:
    """Makes a function a constraint, which takes the function's name."""
    return lambda check: Constraint(check.__name__.replace("_", "-"), check, remedy, ops, key, wide_only)


def by(extents: Iterable[int]) -> str:
    return "x".join(map(str, extents))


def words(limit: object) -> str:
    if isinstance(limit, tuple):
        return ", ".join(by(item) if isinstance(item, tuple) else str(item) for item in limit)
    if isinstance(limit, Mapping):
        return "; ".join(
            f"{words(value)} {'at stride' if isinstance(key, int) else 'for'} {key}" for key, value in limit.items()
        )
    return str(limit)
