"""The IR as text, for people to read and for `parse_module` to read back. docs/extending.md describes the syntax."""

from offramp.ir.text.parser import is_module_text, parse_module
from offramp.ir.text.printer import format_module

__all__ = ["format_module", "is_module_text", "parse_module"]
