"""TFLite flatbuffers to the IR."""

import offramp.frontends.tflite.ops  # noqa: F401 (fills the table)
from offramp.frontends.tflite.model import import_tflite
from offramp.frontends.tflite.table import CONVERTERS

__all__ = ["CONVERTERS", "import_tflite"]
