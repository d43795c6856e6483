"""The converters, by family. Importing a family enters it in the table."""

from offramp.frontends.tflite.ops import (  # noqa: F401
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
