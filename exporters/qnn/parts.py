"""Compiles a model one NPU part at a time, and joins the results to the nodes that stay on the CPU.

Given the whole model, the provider would take its float layers too, and run them in float16.
"""

from collections import defaultdict
from dataclasses import dataclass

import onnx
from onnx import compose, helper, utils

from offramp.exporters.onnx.model import drop_unread, reads
from offramp.exporters.onnx.placement import DEQUANTIZE, QUANTIZE
from offramp.exporters.qnn.emulator import Emulator, options_of

_ON_NPU = onnx.StringStringEntryProto(key="device", value="npu")
_CONTEXT_OPSET = helper.make_opsetid("com.microsoft", 1)


@dataclass(frozen=True)
class Compiled:
    """`model` has `parts` EPContext nodes. `refused` names the offloaded nodes that the compiler left to the CPU."""

    model: onnx.ModelProto
    parts: int
    refused: list[str]


def place_on_npu(node: onnx.NodeProto) -> None:
    node.metadata_props.append(_ON_NPU)


def _stages(graph: onnx.GraphProto) -> list[int]:
    """For each node, the first turn in which it can run. The CPU has the even turns, and the NPU the odd ones.

    A rounding runs where its operand was made, so that only codes cross.
    """
    stages, ready = [], defaultdict[str, int](int)
    for node in graph.node:
        stage = max((ready[name] for name in reads(node)), default=0)
        if node.op_type not in (QUANTIZE, DEQUANTIZE) and stage % 2 != (_ON_NPU in node.metadata_props):
            stage += 1
        stages.append(stage)
        ready.update(dict.fromkeys(node.output, stage))
    return stages


def _ports(graph: onnx.GraphProto, stages: list[int], stage: int) -> tuple[list[str], list[str]]:
    """What a stage reads from the others, and makes for them. Each side decodes for itself."""
    codes = {node.output[0]: node.input[0] for node in graph.node if node.op_type == DEQUANTIZE}
    known = {"", *(tensor.name for tensor in graph.initializer)} - {port.name for port in graph.input}
    made, read_inside, read_outside = dict[str, None](), dict[str, None](), {port.name for port in graph.output}
    for node, at in zip(graph.node, stages, strict=True):
        if node.op_type != DEQUANTIZE and at == stage:
            made |= dict.fromkeys(node.output)
            read_inside |= dict.fromkeys(codes.get(name, name) for name in node.input)
        elif node.op_type != DEQUANTIZE:
            read_outside.update(reads(node))
    read_outside = {codes.get(name, name) for name in read_outside}
    inputs = [name for name in read_inside if name not in made and name not in known]
    return inputs, [name for name in made if name in read_outside]


def compile_in_parts(model: onnx.ModelProto, tools: Emulator) -> Compiled:
    source, joined = model.graph, onnx.ModelProto()
    joined.CopyFrom(model)
    joined.opset_import.append(_CONTEXT_OPSET)
    del joined.graph.node[:], joined.graph.value_info[:]
    stages, extractor, refused = _stages(source), utils.Extractor(model), []
    results = {port.name for port in source.output}
    for stage in sorted(set(stages)):
        nodes = [node for node, at in zip(source.node, stages, strict=True) if at == stage]
        if stage % 2:
            inputs, outputs = _ports(source, stages, stage)
            part, name = extractor.extract_model(inputs, outputs), f"part{stage // 2}"
            helper.set_model_props(part, options_of(model))
            before, after = _narrow_indices(part.graph, name)
            graph = _apart(tools.compile(part, name) or part, name)
            refused += [node.name for node in graph.node if node.op_type not in ("EPContext", QUANTIZE, DEQUANTIZE)]
            joined.graph.initializer.extend(graph.initializer)
            joined.graph.value_info.extend(one for one in (*graph.output, *graph.value_info) if one.name not in results)
            decoders = (node for node in nodes if node.op_type == DEQUANTIZE and node.input[0] in outputs)
            nodes = [*before, *graph.node, *after, *decoders]
        joined.graph.node.extend(nodes)
    drop_unread(joined.graph)
    return Compiled(joined, sum(node.op_type == "EPContext" for node in joined.graph.node), refused)


def _narrow_indices(part: onnx.GraphProto, name: str) -> tuple[list[onnx.NodeProto], list[onnx.NodeProto]]:
    """Makes the part's int64 ports int32, since a compiled part cannot run with them. Returns the CPU's casts."""
    before, after = [], []
    for port in (*part.input, *part.output):
        if port.type.tensor_type.elem_type == onnx.TensorProto.INT64:
            is_input, wide, narrow = port in part.input, port.name, f"{name}/{port.name}/int32"
            narrowing = helper.make_node("Cast", [wide], [narrow], to=onnx.TensorProto.INT32)
            widening = helper.make_node("Cast", [narrow], [wide], to=onnx.TensorProto.INT64)
            port.name, port.type.tensor_type.elem_type = narrow, onnx.TensorProto.INT32
            if is_input:
                before.append(narrowing)
                part.node.insert(0, widening)
            else:
                part.node.append(narrowing)
                after.append(widening)
    return before, after


def _apart(part: onnx.ModelProto, name: str) -> onnx.GraphProto:
    """The part's graph, sharing no name with the rest of the model but its ports'."""
    graph = compose.add_prefix_graph(
        part.graph, f"{name}/", rename_nodes=False, rename_inputs=False, rename_outputs=False
    )
    for node in graph.node:
        if node.op_type == DEQUANTIZE:
            node.name = f"{name}/{node.name}"
    return graph
