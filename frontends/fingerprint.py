"""What lets an adapter inside ONNX Runtime or LiteRT tell whether the model there is a bundle's own."""

import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from offramp.frontends.identity import external_files
from offramp.frontends.options import ImportOptions
from offramp.ir import Module
from offramp.ir.text import is_module_text
from offramp.messages import silent


def fingerprint(path: Path, imported: Module, options: ImportOptions) -> dict[str, Any] | None:
    """None for a model that neither runtime could load as it was compiled."""
    if is_module_text(path):
        return None
    data = path.read_bytes()
    files = [["", len(data), zlib.crc32(data)]]
    if data[4:8] == b"TFL3":
        subgraph = _tflite_subgraph(data, imported, options)
        return subgraph and {"format": "TFLite", "files": files, **subgraph}
    files += (
        [name, *_size_and_crc(path.parent / name)] for name in external_files(data) if (path.parent / name).is_file()
    )
    return {"format": "ONNX", "files": files}


def _size_and_crc(path: Path) -> tuple[int, int]:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            crc = zlib.crc32(block, crc)
        return file.tell(), crc


def _tflite_subgraph(data: bytes, imported: Module, options: ImportOptions) -> dict[str, Any] | None:
    """runtime/adapters/litert.c says how these are used."""
    import tflite  # slow to load

    from offramp.frontends.tflite.external import external_buffers
    from offramp.frontends.tflite.reader import Signature
    from offramp.frontends.tflite.signatures import choose_signature

    model = tflite.Model.GetRootAs(data)
    graphs = list(map(model.Subgraphs, range(model.SubgraphsLength())))
    tables = map(model.SignatureDefs, range(model.SignatureDefsLength()))
    signatures = [
        Signature((s.SignatureKey() or b"").decode(errors="replace"), s.SubgraphIndex(), {}, {}) for s in tables
    ]
    chosen = choose_signature(signatures, replace(options, notify=silent)).subgraph
    inputs, outputs = _indices(graphs[chosen], "Inputs"), _indices(graphs[chosen], "Outputs")
    if options.outputs is not None or len(inputs) != len(imported.input_names) or external_buffers(model):
        return None
    wirings = list(map(_wiring, graphs))
    twins = [graph for at, graph in enumerate(graphs) if at != chosen and wirings[at] == wirings[chosen]]
    shared = {anchor for graph in twins for anchor in _anchors(model, graph)}
    anchor = next((anchor for anchor in _anchors(model, graphs[chosen]) if anchor not in shared), None)
    return anchor and {
        "subgraph": chosen,
        "wirings": wirings,
        "anchor": dict(zip(("tensor", "is_name", "offset"), anchor, strict=True)),
        "inputs": dict(zip(imported.input_names, inputs, strict=True)),
        "outputs": dict(zip(imported.output_names, outputs, strict=False)),
    }


def _indices(table: Any, name: str) -> list[int]:
    return list(map(getattr(table, name), range(getattr(table, name + "Length")())))


def _wiring(graph: Any) -> int:
    total = 0
    for operator in map(graph.Operators, range(graph.OperatorsLength())):
        for index in _indices(operator, "Inputs") + _indices(operator, "Outputs"):
            total = (total * 31 + index) % 2**32
    return total


def _anchors(model: Any, graph: Any) -> Iterator[tuple[int, bool, int]]:
    """Each tensor's name and constant data, with its offset in the file."""
    name_slot, data_slot = 10, 4  # of the schema's Tensor and Buffer
    for index, tensor in enumerate(map(graph.Tensors, range(graph.TensorsLength()))):
        if tensor.Name():
            yield index, True, tensor._tab.Vector(tensor._tab.Offset(name_slot))
        if tensor.Buffer() and (buffer := model.Buffers(tensor.Buffer())).DataLength():
            yield index, False, buffer._tab.Vector(buffer._tab.Offset(data_slot))
