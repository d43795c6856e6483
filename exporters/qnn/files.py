"""The files for a Hexagon: the quantized model, and what Qualcomm's compiler makes of it."""

import onnx

from offramp.errors import OfframpError
from offramp.exporters.exporter import Exporter, name_some, subgraphs_of
from offramp.exporters.onnx import files as onnx_files
from offramp.exporters.onnx.files import QDQ
from offramp.exporters.onnx.model import to_onnx
from offramp.exporters.onnx.placement import DEQUANTIZE, QUANTIZE, stays_float
from offramp.exporters.qnn import emulator
from offramp.exporters.qnn.emulator import COMPILER_OPTIONS
from offramp.exporters.qnn.forms import DIALECT
from offramp.exporters.qnn.layers import open_layers
from offramp.exporters.qnn.parts import compile_in_parts, place_on_npu
from offramp.exporters.qnn.rewrites import avoid_faults
from offramp.ir import Module, Node
from offramp.messages import Notify
from offramp.quantizer import Quantized
from offramp.targets.soc import Soc

CONTEXT = "context.onnx"
FILES = {QDQ: onnx_files.FILES[QDQ], CONTEXT: "the same, compiled for the NPU by Qualcomm's compiler"}
_MARKED_IR_VERSION = 10  # the first whose nodes have metadata


def to_qnn(module: Module, soc: Soc) -> onnx.ModelProto:
    """The model carries the compiler's options, and a mark on each node that is for the NPU."""
    if unknown := [key for key in soc.compiler_options if key not in COMPILER_OPTIONS]:
        raise OfframpError(
            f"the description of the {soc.name} has the unknown compiler option {unknown[0]!r}; "
            f"use {', '.join(COMPILER_OPTIONS)}"
        )
    module = avoid_faults(module)
    written = to_onnx(module, DIALECT)
    written.model.ir_version = _MARKED_IR_VERSION
    onnx.helper.set_model_props(written.model, dict(soc.compiler_options))
    layers = (node for body in subgraphs_of(module) for node in body.nodes if _is_for_npu(node))
    offloaded = {name for layer in layers for name in written.nodes[layer]}
    for node in written.model.graph.node:
        if node.name in offloaded and node.op_type not in (QUANTIZE, DEQUANTIZE):
            place_on_npu(node)
    return written.model


def _is_for_npu(node: Node) -> bool:
    live = [value for value in node.inputs if not value.is_constant]
    return not stays_float(node) and all(value.quant or value.dtype != "float32" for value in live)


def _contents(quantized: Quantized, soc: Soc, notify: Notify) -> dict[str, bytes]:
    model = to_qnn(quantized.module, soc)
    files = {QDQ: model.SerializeToString()}
    if reason := emulator.missing():
        notify(f"{CONTEXT} is not written, and {QDQ} was not tried in the emulator: {reason}")
        return files
    with emulator.start() as tools:
        compiled = compile_in_parts(model, tools)
    if compiled.refused:
        notify(f"Qualcomm's compiler refused {name_some(compiled.refused)}, which will run on the CPU")
    if not compiled.parts:
        notify(f"{CONTEXT} is not written, since no layer runs on the NPU")
        return files
    return files | {CONTEXT: compiled.model.SerializeToString()}


QNN = Exporter(FILES, _contents, runners={CONTEXT: emulator.open_model}, open_layers=open_layers)
