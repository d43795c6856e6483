"""Generates deploy_graph.json, for TVM's graph executor."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from offramp.deploy.formats.description import Json
from offramp.deploy.formats.params import Param, Params, name_for_tvm
from offramp.deploy.formats.table import exported_name
from offramp.deploy.layout import Layout
from offramp.deploy.loader.bundle import FORMAT_VERSION, seal_graph
from offramp.ir import TensorType, Value
from offramp.targets.cpu.kernel import aligned
from offramp.targets.program import Program


@dataclass(frozen=True)
class _Output:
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
        self.entries: list[_Output] = []
        self.row_starts = [0]
        self._storages = 0

    def new_storage(self) -> int:
        self._storages += 1
        return self._storages - 1

    def argument(self, name: str, type: TensorType) -> _Output:
        return self._add({"op": "null", "name": name_for_tvm(name), "inputs": []}, [(type, self.new_storage())])[0]

    def param(self, param: Param) -> _Output:
        return self.argument(param.name, TensorType((param.size,), "uint8"))

    def call(
        self, name: str, function: str, inputs: Sequence[_Output], outputs: Sequence[tuple[TensorType, int]]
    ) -> list[_Output]:
        counts = {"num_inputs": str(len(inputs)), "num_outputs": str(len(outputs))}
        attrs = {"func_name": function, **counts, "flatten_data": "0"}
        references = [entry.reference for entry in inputs]
        return self._add({"op": "tvm_op", "name": name, "attrs": attrs, "inputs": references}, outputs)

    def _add(self, node: Json, outputs: Sequence[tuple[TensorType, int]]) -> list[_Output]:
        entries = [_Output(len(self.nodes), slot, type, storage) for slot, (type, storage) in enumerate(outputs)]
        self.nodes.append(node)
        self.entries += entries
        self.row_starts.append(len(self.entries))
        return entries

    def to_json(self, heads: Sequence[_Output]) -> Json:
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


def executor_graph(program: Program, layout: Layout, params: Params) -> Json:
    """The first entry. The arguments of each call are in the order that runtime/adapters/tvm.c reads them."""
    entry, arena, graph = program.entries[0], layout.entries[0].arena, _Graph()
    module = entry.module
    tensors = {value: graph.argument(name, value.type) for name, value in module.inputs.items()}
    stamp, started, weights = map(graph.param, (params.stamp, params.started, params.weights))
    if states := module.main.params[len(tensors) :]:
        kept = [(value.type, graph.new_storage()) for value in states]
        tensors |= zip(
            states, graph.call("start_state", "offramp_start_state", [stamp, weights, started], kept), strict=True
        )
    scratch_storage = graph.new_storage()

    dying: dict[int, list[Value]] = defaultdict(list)
    for placed in arena:
        dying[placed.last].append(placed.value)
    reusable = {placed.value for placed in arena}
    free: list[int] = []
    for index, routine in enumerate(entry.routines):
        inputs = [stamp, weights, *(tensors[value] for value in routine.inputs)]
        outputs = [(v.type, free.pop() if free and v in reusable else graph.new_storage()) for v in routine.outputs]
        scratch = TensorType((aligned(routine.scratch_bytes) + aligned(routine.workspace_bytes or 1),), "uint8")
        written = graph.call(routine.name, exported_name(routine), inputs, [*outputs, (scratch, scratch_storage)])
        tensors |= zip(routine.outputs, written[:-1], strict=True)
        free += [tensors[value].storage for value in dying[index]]

    results = [tensors[value] for value in entry.results]
    count = len(module.output_names)
    if states:
        graph.call("update_state", "offramp_update_state", results[count:], kept)
    return graph.to_json(results[:count])


def graph_file(graph: Json, metadata: Json, build_id: str, checksums: Mapping[str, tuple[int, int]]) -> bytes:
    """`metadata` comes last, because TVM stops reading there. It ends with what runtime/posix/files.c reads."""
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
