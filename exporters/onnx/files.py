"""The calibrated model for any tool that reads ONNX: quantized, and as a float model with the ranges beside it."""

import json
from collections.abc import Iterator
from functools import cached_property

from offramp.exporters.exporter import Exporter, subgraphs_of
from offramp.exporters.onnx.model import to_onnx
from offramp.exporters.onnx.writer import Dialect
from offramp.ir import Module, Node, Quant
from offramp.messages import Notify
from offramp.quantizer import Quantized
from offramp.quantizer.formats import range_of
from offramp.targets.soc import Soc

RANGES_VERSION = 1
QDQ, EQUALIZED, RANGES = "qdq.onnx", "equalized.onnx", "ranges.json"
FILES = {
    QDQ: "the quantized model, in QuantizeLinear and DequantizeLinear pairs",
    EQUALIZED: "the float model with its channels equalized, for a tool that calibrates",
    RANGES: "the ranges of its tensors",
}


class OnnxModels:
    """The quantized model and the float one that it rounds, both as ONNX."""

    def __init__(self, quantized: Quantized, soc: Soc) -> None:
        self.quantized, self.dialect = quantized, Dialect(soc.limits)
        self.qdq = to_onnx(quantized.module, self.dialect)
        self.equalized = to_onnx(quantized.equalized, self.dialect, quantized.ceilings)

    @cached_property
    def counterparts(self) -> dict[Node, Node]:
        """From each offloaded node of the float module to the same node in the quantized one."""
        return dict(zip(_offloaded(self.quantized.equalized), _offloaded(self.quantized.module), strict=True))

    @cached_property
    def formats(self) -> dict[str, Quant]:
        """How the quantized model stores each offloaded tensor of the float one."""
        formats: dict[str, Quant] = {}
        for exact, rounded in self.counterparts.items():
            for value, stored in zip((*exact.inputs, exact.output), (*rounded.inputs, rounded.output), strict=True):
                if stored.quant and not stored.is_constant:
                    formats.setdefault(self.equalized.tensors[value], stored.quant)
                    if value in self.equalized.capped:
                        formats[self.equalized.capped[value]] = stored.quant
        return formats

    def contents(self, notify: Notify) -> dict[str, bytes]:
        if self.quantized.calibration is None:
            notify(f"no layer was calibrated, so {QDQ} and {EQUALIZED} are the same model")
        ranges = {name: _range_entry(quant) for name, quant in self.formats.items()}
        return {
            QDQ: self.qdq.model.SerializeToString(),
            EQUALIZED: self.equalized.model.SerializeToString(),
            RANGES: json.dumps({"format_version": RANGES_VERSION, "tensors": ranges}, indent=1).encode() + b"\n",
        }


def _offloaded(module: Module) -> Iterator[Node]:
    """Conversions aside, the quantized module and the equalized one have the same nodes."""
    return (node for subgraph in subgraphs_of(module) for node in subgraph.nodes if node.op != "convert")


def _range_entry(quant: Quant) -> dict[str, object]:
    span = range_of(quant)
    return {
        "min": span.low,
        "max": span.high,
        "dtype": quant.dtype,
        "scale": quant.scale,
        "zero_point": quant.zero_point,
    }


def _contents(quantized: Quantized, soc: Soc, notify: Notify) -> dict[str, bytes]:
    return OnnxModels(quantized, soc).contents(notify)


ONNX = Exporter(FILES, _contents, unrounded=(EQUALIZED,))
