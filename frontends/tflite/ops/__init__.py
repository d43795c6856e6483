"""The converters, by family. Importing a family enters it in the table."""

from offramp.frontends.tflite.ops import (
    bounded,
    control,
    custom,
    elementwise,
    indexing,
    layers,
    movement,
    recurrent,
    reduction,
)

__all__ = ["bounded", "control", "custom", "elementwise", "indexing", "layers", "movement", "recurrent", "reduction"]
