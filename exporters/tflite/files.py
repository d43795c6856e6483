"""The TFLite file, and what a user must know of how it differs from the source."""

from collections.abc import Iterator

from offramp.exporters.exporter import Exporter, name_some, subgraphs_of
from offramp.exporters.tflite.codes import live_formats
from offramp.exporters.tflite.micro import micro_lacks
from offramp.exporters.tflite.model import Written, to_tflite, with_ports
from offramp.exporters.tflite.rules import LITERT
from offramp.ir import Module
from offramp.ir.traits import computes
from offramp.messages import Notify
from offramp.quantizer import Quantized, subgraph_of
from offramp.targets.soc import Soc

MODEL = "int8.tflite"


def _contents(quantized: Quantized, soc: Soc, notify: Notify) -> dict[str, bytes]:
    written = to_tflite(quantized.module, soc)
    for notice in (*_port_notices(quantized.module, written), *_operator_notices(quantized.module, written, soc)):
        notify(notice)
    return {MODEL: written.content}


def _port_notices(module: Module, written: Written) -> Iterator[str]:
    if written.channels_last:
        yield f"{MODEL} takes {name_some(written.channels_last)} channels-last, as [N, H, W, C]"
    model = written.subgraphs[0]
    ports = [*zip(model.inputs, module.main.params, strict=True), *zip(model.outputs, module.main.results, strict=True)]
    if floats := [port.name for port, _ in ports if port.dtype == "float32"]:
        yield f"{MODEL} has floats for {name_some(floats)}, since the layers next to them are not quantized"
    for port, value in ports:
        if value.dtype in ("bool", "int64") and port.dtype != value.dtype:
            yield f"{MODEL} has {port.name} in {port.dtype}, where the source has {value.dtype}"


def _operator_notices(module: Module, written: Written, soc: Soc) -> Iterator[str]:
    offloaded = {node.name for subgraph in subgraphs_of(module) for node in subgraph.nodes if node.output.quant}
    offloaded -= {node.name for node in module.main.nodes if not subgraph_of(node)}  # it may fall back in part
    left = [node for node in written.on_cpu if node.name in offloaded and computes(node)]
    if names := list(dict.fromkeys(node.name for node in left if soc.limits.codes_only or not live_formats(node))):
        yield f"TFLite has no integer form of {name_some(names)} that an NPU takes, so that runs on the CPU"
    operators = (operator for operators in written.on_cpu.values() for operator in operators)
    if lacking := list(dict.fromkeys(filter(None, map(micro_lacks, operators)))):
        yield f"TFLite Micro has no kernel for {name_some(lacking)}, so {MODEL} needs LiteRT or tflite-runtime"


TFLITE = Exporter(
    {MODEL: "the quantized model, for LiteRT and the compilers of NPUs"},
    _contents,
    LITERT,
    channels_last=lambda module: with_ports(module)[1],
)
