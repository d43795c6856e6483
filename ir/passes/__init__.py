"""Passes that keep a model's meaning and bring it to the form that the rest of the compiler expects."""

from offramp.ir.passes.pipeline import expand_transposed_convolutions, simplify

__all__ = ["expand_transposed_convolutions", "simplify"]
