"""Chooses integer formats and weights for the accelerator's subgraphs, from samples of the model's inputs."""

from offramp.quantizer.build import Quantized
from offramp.quantizer.graph.network import Samples, subgraph_of
from offramp.quantizer.options import EFFORTS, QuantizeOptions, Recipe
from offramp.quantizer.pipeline import quantize
from offramp.quantizer.planner.floats import NeedsFloat
from offramp.quantizer.stored.calibration import Calibration, Widened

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
