"""Ranges and biases as a TIDLNetQuantParams message in protobuf's text form, which spares TI's own calibration.

TI reads only the ranges and the biases, and derives its scales from them. The other fields are filled to agree.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from offramp.exporters.tidl.layers import LayerGraph, TidlLayer
from offramp.ir import Array, Quant
from offramp.quantizer.formats import range_of

_ELEMENT_TYPES = {"uint8": 0, "int8": 1, "uint16": 2, "int16": 3, "int32": 5}  # TI's eTIDL_ElementType
_INDENT = "  "


def prototxt(graph: LayerGraph, formats: Mapping[str, Quant]) -> bytes:
    """`graph` is a float model with one subgraph, and `formats` says how its tensors are stored."""
    formats = _through_rearrangements(graph, formats)
    made = {layer.output for layer in graph.layers}
    read = dict.fromkeys(name for layer in graph.layers for name in layer.inputs)
    entries = [_entry(name, "Data", formats[name]) for name in read if name in formats and name not in made]
    entries += [
        [*_entry(layer.output, layer.type, formats[layer.output]), *_parameters(layer, graph, formats)]
        for layer in graph.layers
        if layer.output in formats
    ]
    lines = [f"num_layers: {len(entries)}", "quant_type: SYMMETRIC", "calib_type: PERTENSOR"]
    lines += [line for entry in entries for line in _block("layers", entry)]
    return "".join(f"{line}\n" for line in lines).encode()


def _through_rearrangements(graph: LayerGraph, formats: Mapping[str, Quant]) -> dict[str, Quant]:
    """The ONNX model has transposes and reshapes of its own, whose operand and result share a format."""
    known = dict(formats)
    pairs = [(layer.inputs[0], layer.output) for layer in graph.layers if layer.only_rearranges]
    for source, target in (*pairs, *((result, operand) for operand, result in reversed(pairs))):
        if source in known:
            known.setdefault(target, known[source])
    return known


def _entry(name: str, type: str | None, quant: Quant) -> list[str]:
    span = range_of(quant)
    return [
        f"layer_name: {_quoted(name)}",
        *([f'layer_type: "TIDL_{type}Layer"'] if type else []),
        f"bit_depth: {quant.bits}",
        *_block("outputs", _tensor(span.low, span.high, f"{'int' if span.low < 0 else 'uint'}{quant.bits}")),
    ]


def _parameters(layer: TidlLayer, graph: LayerGraph, formats: Mapping[str, Quant]) -> Iterator[str]:
    """A layer's constants come in this order among its operands, before the bounds of a fused clip."""
    fields = {"Convolution": ("weights", "bias"), "InnerProduct": ("weights", "bias"), "PReLU": ("slope",)}
    operands = [name for node in layer.nodes if node.op_type != "Clip" for name in node.input]
    constants: list[Array] = [array for name in operands if (array := graph.stored_constant(name)) is not None]
    bits = formats.get(layer.inputs[0], formats[layer.output]).bits
    for field, array in zip(fields.get(layer.type or "", ()), constants, strict=False):
        if field == "bias":
            values = [f"value: {value!r}" for value in array.ravel().tolist()]
            yield from _block(field, [*_tensor(array.min(), array.max(), "int32", array.size), *values])
        else:
            yield from _block(field, _tensor(array.min(), array.max(), f"int{bits}"))


def _tensor(low: float, high: float, dtype: str, size: int = 1) -> list[str]:
    """TI's scale is the inverse of ours: codes per unit."""
    low, high, codes = float(low), float(high), np.iinfo(dtype)
    step = max(high / codes.max, low / (codes.min or -1)) or 1.0
    return [
        f"min: {low!r}",
        f"max: {high!r}",
        f"size: {size}",
        f"element_type: {_ELEMENT_TYPES[dtype]}",
        f"scale: {1 / step!r}",
        "zero_point: 0",
    ]


def _block(field: str, lines: list[str]) -> list[str]:
    return [f"{field} {{", *(_INDENT + line for line in lines), "}"]


def _quoted(text: str) -> str:
    """Octal escapes keep any name one string on one line."""
    plain = (chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\' else f"\\{byte:03o}" for byte in text.encode())
    return f'"{"".join(plain)}"'
