"""The TFLite file, and what a user must know of how it differs from the source."""

from pathlib import Path

from offramp.exporters.exporter import Exporter, name_some, subgraphs_of
from offramp.exporters.tflite.model import to_tflite
from offramp.ir import Node
from offramp.ir.traits import computes
from offramp.messages import Notify
from offramp.quantizer import Quantized, subgraph_of
from offramp.targets.soc import Soc, load_soc

MODEL = "int8.tflite"


def _contents(quantized: Quantized, _soc: Soc, notify: Notify) -> dict[str, bytes]:
    module = quantized.module
    written = to_tflite(module)
    if written.channels_last:
        notify(f"{MODEL} takes {name_some(written.channels_last)} channels-last, as [N, H, W, C]")
    names = (*module.input_names, *module.output_names)
    ports = (*written.main.params[: len(module.input_names)], *written.main.results)
    if floats := [name for name, port in zip(names, ports, strict=False) if port.type.storage == "float32"]:
        notify(f"{MODEL} has floats for {name_some(floats)}, since the layers next to them are not quantized")
    in_codes = {node.name for subgraph in subgraphs_of(module) for node in subgraph.nodes if node.output.quant}
    in_codes -= {
        node.name for node in module.main.nodes if not subgraph_of(node)
    }  # a source node may fall back in part
    in_floats = dict.fromkeys(node.name for node in written.main.nodes if _computes_floats(node))
    if fallen_back := [name for name in in_floats if name in in_codes]:
        notify(
            f"TFLite has no integer kernel for {name_some(fallen_back)}, so {MODEL} computes that in floats, "
            "which no NPU will take"
        )
    return {MODEL: written.content}


def _computes_floats(node: Node) -> bool:
    return computes(node) and all(value.type.storage == "float32" for value in node.outputs)


TFLITE = Exporter(
    {MODEL: "the quantized model, for LiteRT and the compilers of NPUs"},
    _contents,
    load_soc(Path(__file__).with_name("litert.toml")).numerics,
)
