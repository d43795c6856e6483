"""Chooses integer formats and weights for the accelerator's subgraphs, from samples of the model's inputs."""

from offramp.quantizer.calibration import Calibration, Widened
from offramp.quantizer.dynamic_range import NeedsFloat
from offramp.quantizer.network import Samples, subgraph_of
from offramp.quantizer.options import EFFORTS, QuantizeOptions, Recipe
from offramp.quantizer.pipeline import Quantized, quantize

__all__ = [
    "EFFORTS",
    "Calibration",
    "NeedsFloat",
    "QuantizeOptions",
    "Quantized",
    "Recipe",
    "Samples",
    "Widened",
    "quantize",
    "subgraph_of",
]
