"""Generates deploy_graph.json, for TVM's graph executor."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from offramp.deploy.formats.description import Json
from offramp.deploy.formats.table import exported_name
from offramp.deploy.formats.weights import Param, Weights, name_for_tvm
from offramp.deploy.layout import Layout
from offramp.deploy.loader.bundle import FORMAT_VERSION, seal_graph
from offramp.ir import TensorType, Value
from offramp.targets.cpu.kernel import aligned
from offramp.targets.program import Program


@dataclass(frozen=True)
class _Entry:
    """One output of one node."""

    node: int
    slot: int
    type: TensorType
    storage: int

    @property
    def reference(self) -> list[int]:
        return [self.node, self.slot, 0]


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[Json] = []
        self.entries: list[_Entry] = []
        self.row_starts = [0]
        self._storages = 0

    def new_storage(self) -> int:
        self._storages += 1
        return self._storages - 1

    def argument(self, name: str, type: TensorType) -> _Entry:
        return self._add({"op": "null", "name": name_for_tvm(name), "inputs": []}, [(type, self.new_storage())])[0]

    def param(self, param: Param) -> _Entry:
        return self.argument(param.name, TensorType((param.size,), "uint8"))

    def call(
        self, name: str, function: str, inputs: Sequence[_Entry], outputs: Sequence[tuple[TensorType, int]]
    ) -> list[_Entry]:
        counts = {"num_inputs": str(len(inputs)), "num_outputs": str(len(outputs))}
        attrs = {"func_name": function, **counts, "flatten_data": "0"}
        references = [entry.reference for entry in inputs]
        return self._add({"op": "tvm_op", "name": name, "attrs": attrs, "inputs": references}, outputs)

    def _add(self, node: Json, outputs: Sequence[tuple[TensorType, int]]) -> list[_Entry]:
        entries = [_Entry(len(self.nodes), slot, type, storage) for slot, (type, storage) in enumerate(outputs)]
        self.nodes.append(node)
        self.entries += entries
        self.row_starts.append(len(self.entries))
        return entries

    def to_json(self, heads: Sequence[_Entry]) -> Json:
        return {
            "nodes": self.nodes,
            "arg_nodes": [index for index, node in enumerate(self.nodes) if node["op"] == "null"],
            "node_row_ptr": self.row_starts,
            "heads": [entry.reference for entry in heads],
            "attrs": {
                "dltype": ["list_str", [entry.type.storage for entry in self.entries]],
                "storage_id": ["list_int", [entry.storage for entry in self.entries]],
                "shape": ["list_shape", [list(entry.type.shape) for entry in self.entries]],
            },
        }


def executor_graph(program: Program, layout: Layout, weights: Weights) -> Json:
    """The arguments of each call are in the order that runtime/tvm.c reads them."""
    module, graph = program.module, _Graph()
    entries = {value: graph.argument(name, value.type) for name, value in module.inputs.items()}
    stamp = graph.param(weights.stamp)
    states = [graph.param(param) for param in weights.states]
    entries |= zip(module.main.params[len(entries) :], states, strict=True)
    cpu_weights = {content: graph.param(param) for content, param in weights.cpu.items()}
    scratch_storage = graph.new_storage()

    dying: dict[int, list[Value]] = defaultdict(list)
    for placed in layout.arena:
        dying[placed.last].append(placed.value)
    reusable = {placed.value for placed in layout.arena}
    free: list[int] = []
    for index, routine in enumerate(program.routines):
        inputs = [stamp, *(entries[value] for value in routine.inputs)]
        if routine.device == "cpu" and routine.weights:
            inputs.append(cpu_weights[routine.weights])
        outputs = [(v.type, free.pop() if free and v in reusable else graph.new_storage()) for v in routine.outputs]
        scratch = TensorType((aligned(routine.scratch_bytes) + aligned(routine.workspace_bytes or 1),), "uint8")
        written = graph.call(routine.name, exported_name(routine), inputs, [*outputs, (scratch, scratch_storage)])
        entries |= zip(routine.outputs, written[:-1], strict=True)
        free += [entries[value].storage for value in dying[index]]

    results = [entries[value] for value in program.results]
    count = len(module.output_names)
    if states:
        graph.call("update_state", "offramp_update_state", results[count:], [(e.type, e.storage) for e in states])
    return graph.to_json(results[:count])


def graph_file(graph: Json, metadata: Json, build_id: str, checksums: Mapping[str, tuple[int, int]]) -> bytes:
    """`metadata` comes last, because TVM stops reading there. It ends with what runtime/files.c reads."""
    ending = {"format_version": FORMAT_VERSION, "build_id": build_id}
    listed = "".join(f'"{name}": [{size}, {crc}], ' for name, (size, crc) in checksums.items())
    head = f'{{\n{_members(graph, " ")} "metadata": {{\n{_members(metadata | ending, "  ")}  "checksums": {{{listed}'
    return seal_graph(head.encode(errors="backslashreplace"))


def _members(members: Json, indent: str) -> str:
    """A line for each member, and for each object in a list."""
    lines = []
    for name, value in members.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            text = "[" + ",".join(f"\n{indent} {_json(item)}" for item in value) + "]"
        else:
            text = _json(value)
        lines.append(f"{indent}{_json(name)}: {text},\n")
    return "".join(lines)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
