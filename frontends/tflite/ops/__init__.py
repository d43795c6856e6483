"""The converters, by family. Importing a family enters it in the table."""

from offramp.frontends.tflite.ops import control, custom, elementwise, indexing, layers, movement, recurrent, reduction

__all__ = ["control", "custom", "elementwise", "indexing", "layers", "movement", "recurrent", "reduction"]
