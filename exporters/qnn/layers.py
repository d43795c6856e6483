"""A quantized model's inner tensors, as Qualcomm's emulator computes them."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from offramp.exporters.exporter import Layers
from offramp.exporters.onnx.placement import DEQUANTIZE, QUANTIZE
from offramp.exporters.qnn import emulator
from offramp.exporters.qnn.parts import compile_in_parts
from offramp.ir import Array


@contextlib.contextmanager
def open_layers(path: Path, names: Sequence[str]) -> Iterator[Layers]:
    """The model is compiled again, with those tensors as further outputs."""
    model = emulator.read_model(path)
    graph, described = model.graph, {one.name: one for one in (*model.graph.value_info, *model.graph.output)}
    rounded = {node.output[0]: node.input[0] for node in graph.node if node.op_type == QUANTIZE}
    decoded = {rounded.get(node.input[0]): node.output[0] for node in graph.node if node.op_type == DEQUANTIZE}
    outputs = [port.name for port in graph.output]
    shown = {name: decoded.get(name, name) for name in names if name in decoded or name in outputs}
    for name in shown.values():
        if name not in outputs:
            graph.output.append(described[name])
            outputs.append(name)
    with emulator.start() as tools:
        run = tools.load(compile_in_parts(model, tools).model)

        def layers(feed: Mapping[str, Array]) -> dict[str, tuple[str, Array]]:
            results = dict(zip(outputs, run(feed), strict=True))
            return {name: (tensor, results[tensor]) for name, tensor in shown.items()}

        yield layers
