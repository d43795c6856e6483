"""Chooses integer formats and weights for the accelerator's subgraphs, from samples of the model's inputs."""

from offramp.quantizer.calibration import Calibration, Widened
from offramp.quantizer.network import Samples
from offramp.quantizer.options import EFFORTS, QuantizeOptions, Recipe
from offramp.quantizer.pipeline import Quantized, quantize

__all__ = ["EFFORTS", "Calibration", "QuantizeOptions", "Quantized", "Recipe", "Samples", "Widened", "quantize"]
