"""What `offramp export` writes: the calibrated model, in the forms that other toolchains take."""

import json
from collections.abc import Iterable, Iterator

from offramp.exporters.onnx.model import Written, to_onnx
from offramp.ir import Module, Node, Quant
from offramp.ir.traits import WEIGHTED, computes
from offramp.quantizer import Quantized
from offramp.quantizer.formats import range_of

FORMAT_VERSION = 1
QDQ, EQUALIZED, RANGES = "qdq.onnx", "equalized.onnx", "ranges.json"
DENIED, WIDE_OUTPUTS, WIDE_WEIGHTS = (
    "deny_list.txt",
    "output_feature_16bit_names_list.txt",
    "params_16bit_names_list.txt",
)
FILES = {
    QDQ: "the quantized model, in QuantizeLinear and DequantizeLinear pairs",
    EQUALIZED: "the float model with its channels equalized, for a tool that calibrates",
    RANGES: "the ranges of its tensors",
    DENIED: "its nodes that stay on the CPU",
    WIDE_OUTPUTS: "its tensors that need 16 bits",
    WIDE_WEIGHTS: "its layers whose weights need 16 bits, by the name of their output",
}


def contents(quantized: Quantized) -> dict[str, bytes]:
    floats = to_onnx(quantized.equalized)
    formats, wide_weights = _formats(quantized, floats)
    ranges = {
        name: {
            "min": range_of(quant).low,
            "max": range_of(quant).high,
            "dtype": quant.dtype,
            "scale": quant.scale,
            "zero_point": quant.zero_point,
        }
        for name, quant in formats.items()
    }
    on_cpu = [node for node in quantized.equalized.main.nodes if node.op != "call" and computes(node)]
    return {
        QDQ: to_onnx(quantized.module).model.SerializeToString(),
        EQUALIZED: floats.model.SerializeToString(),
        RANGES: json.dumps({"format_version": FORMAT_VERSION, "tensors": ranges}, indent=1).encode() + b"\n",
        DENIED: _lines(name for node in on_cpu for name in floats.nodes[node]),
        WIDE_OUTPUTS: _lines(name for name, quant in formats.items() if quant.bits == 16),
        WIDE_WEIGHTS: _lines(wide_weights),
    }


def _offloaded(module: Module) -> Iterator[Node]:
    """Conversions aside, the quantized module and the equalized one have the same nodes."""
    calls = (node for node in module.main.nodes if node.op == "call")
    return (node for call in calls for node in call.attrs["function"].nodes if node.op != "convert")


def _formats(quantized: Quantized, floats: Written) -> tuple[dict[str, Quant], list[str]]:
    """How each tensor of the float model is stored in the quantized one, and the layers with 16-bit weights."""
    formats: dict[str, Quant] = {}
    wide_weights = []
    for rounded, exact in zip(_offloaded(quantized.module), _offloaded(quantized.equalized), strict=True):
        for stored, value in zip((*rounded.inputs, rounded.output), (*exact.inputs, exact.output), strict=True):
            if stored.quant and not stored.is_constant:
                formats.setdefault(floats.tensors[value], stored.quant)
        if rounded.op in WEIGHTED and (quant := rounded.inputs[1].quant) and quant.bits == 16:
            wide_weights.append(floats.tensors[exact.output])
    return formats, wide_weights


def _lines(names: Iterable[str]) -> bytes:
    return "".join(f"{name}\n" for name in names).encode()
