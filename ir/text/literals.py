"""The text form's words and literals, in both directions."""

import dataclasses
import json
import re
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec
import numpy as np

from offramp.errors import GraphError
from offramp.ir.activation import Activation
from offramp.ir.graph import Function, Label
from offramp.ir.types import Quant
from offramp.ir.window import Window

MAGIC = "offramp-ir"
VERSION = 3
ELIDED = "..."

_RECORDS = {record.__name__: record for record in (Activation, Label, Quant, Window)}
_WORDS = {"True": True, "False": False, "None": None}
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|//.*|[%@#]?[\w.+-]+|\S')
_LONGEST_SHOWN = 16


def format_literal(value: Any, names: Mapping[Function, str], whole: bool = True) -> str:
    """Unless `whole`, long lists of numbers are cut short."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Function):
        return names[value]
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, tuple):
        shown = value if whole or len(value) <= _LONGEST_SHOWN else value[:4]
        items = [format_literal(item, names, whole) for item in shown]
        return f"({', '.join(items if shown is value else [*items, ELIDED])})"
    if dataclasses.is_dataclass(value):
        fields = (field.name for field in dataclasses.fields(value) if getattr(value, field.name) != field.default)
        listed = ", ".join(f"{name}={format_literal(getattr(value, name), names, whole)}" for name in fields)
        return f"{type(value).__name__}({listed})"
    return repr(value)


def check_keywords(owner: str, takes: Callable[..., Any], keywords: Mapping[str, Any]) -> None:
    """Holds keyword arguments to the annotations of what takes them, since they come from a file."""
    hints = typing.get_type_hints(takes)
    for name, value in keywords.items():
        if name not in hints:
            raise GraphError(f"{owner} has no attribute {name!r}")
        try:
            msgspec.convert(value, hints[name])
        except msgspec.ValidationError:
            raise GraphError(f"{value!r} is not a valid {name} of {owner}") from None


class Tokens:
    """One line, read from left to right."""

    def __init__(self, line: str, functions: Mapping[str, Function]) -> None:
        self._pending: list[str] = [token for token in reversed(_TOKEN.findall(line)) if not token.startswith("//")]
        self._functions = functions

    def peek(self, ahead: int = 0) -> str:
        return self._pending[-1 - ahead] if ahead < len(self._pending) else ""

    def unexpected(self, wanted: str) -> GraphError:
        if self.peek() == ELIDED:
            return GraphError("this listing leaves out long constants, so it is for reading only")
        return GraphError(f"expected {wanted}, not {repr(self.peek()[:40]) if self.peek() else 'the end of the line'}")

    def accept(self, token: str) -> bool:
        found = self.peek() == token
        del self._pending[len(self._pending) - found :]
        return found

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.unexpected(repr(token))

    def take(self, pattern: str, wanted: str) -> str:
        if not re.fullmatch(pattern, self.peek()):
            raise self.unexpected(wanted)
        return self._pending.pop()

    def finish(self) -> None:
        if self._pending:
            raise self.unexpected("the end of the line")

    def each(self, opening: str = "(", closing: str = ")") -> Iterator[None]:
        """Stops at each item of a bracketed list, for the caller to read it."""
        self.expect(opening)
        while not self.accept(closing):
            yield
            if self.peek() != closing and not self.accept(","):
                raise self.unexpected(f"',' or {closing!r}")

    def string(self) -> str:
        return str(json.loads(self.take(r'".*"', "a quoted string")))

    def keyword(self) -> tuple[str, Any]:
        name = self.take(r"[a-z_]+", "an attribute's name")
        self.expect("=")
        return name, self.literal()

    def literal(self) -> Any:
        token = self.peek()
        if token == "(":
            return tuple(self.literal() for _ in self.each())
        if token.startswith('"'):
            return self.string()
        if token.startswith("@"):
            if token not in self._functions:
                raise GraphError(f"the function {token} is not defined above")
            return self._functions[self._pending.pop()]
        if token in _WORDS:
            return _WORDS[self._pending.pop()]
        if token in _RECORDS:
            record = _RECORDS[self._pending.pop()]
            fields = dict(self.keyword() for _ in self.each())
            if fields.get("rounding") == "half_even_v1":  # format 2 could hold this second name
                fields["rounding"] = "half_even"
            check_keywords(token, record, fields)
            return record(**fields)
        number = self.take(r"[+-]?(\d+\.?\d*([eE][+-]?\d+)?|inf|nan)", "a value")
        return int(number) if number.lstrip("+-").isdigit() else float(number)
