"""What becomes of a keyword that Offramp does not act on: a warning if the vendor's tools know it, or else an error."""

import difflib
import warnings
from collections.abc import Collection, Iterable, Mapping

from offramp.errors import OfframpError


def warn(message: str) -> None:
    warnings.warn(f"offramp: {message}", stacklevel=3)


def check_keywords(owner: str, given: Iterable[str], used: Collection[str], unused: Mapping[str, str]) -> None:
    """`unused` says why each of its keywords has no effect."""
    for name in given:
        if name in unused:
            warn(f"{name} has no effect: {unused[name]}")
        elif name not in used:
            nearest = difflib.get_close_matches(str(name), [*used, *unused], 1)
            raise OfframpError(
                f"{owner} has no option {name!r}" + "".join(f"; did you mean {one!r}?" for one in nearest)
            )
