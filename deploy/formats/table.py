"""Generates table.c: the `ofr_program` of runtime/core/program.h, and what a library for Linux exports of it."""

import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from offramp.deploy.formats.description import Json
from offramp.deploy.layout import EntryLayout, Layout
from offramp.deploy.loader.bundle import Port, task_of_entry
from offramp.deploy.loader.frames import as_frame
from offramp.targets.program import Entry, Program, Routine

_NAMES_IN_A_MESSAGE = 4


def exported_name(routine: Routine) -> str:
    """The prefix keeps a CPU node's function apart from those of the C library."""
    return routine.name if routine.device == "accelerator" else f"offramp_node_{routine.name}"


def generate_table(program: Program, layout: Layout, description: Json, stamp: str) -> str:
    described = [description, *description.get("other_entries", ())]
    pictures = [_picture_size(description, number) for number in range(len(described))]
    states = [
        c_struct(bytes=state.nbytes, offset=offset, initial_offset=initial_offset_text(state.initial_offset))
        for state, offset in zip(program.states, layout.state_offsets, strict=True)
    ]
    table = c_struct(
        "\n    ",
        stamp=c_string(stamp),
        target=c_string(program.target.name),
        features=c_string(" ".join(program.target.features)),
        input_count=len(description["inputs"]),
        output_count=len(description["outputs"]),
        entry_count=len(program.entries),
        state_count=len(states),
        entries=c_array(
            "struct ofr_entry", map(_entry, program.entries, layout.entries, described, pictures), "\n    "
        ),
        states=c_array("struct ofr_state", states),
        weight_bytes=len(program.weights),
        arena_bytes=layout.arena_bytes,
        state_bytes=layout.state_bytes,
        scratch_bytes=layout.scratch_bytes,
        workspace_bytes=layout.workspace_bytes,
        context=description.get("context", 0),
        **_meaning_of_ports(description),
    )
    symbols = dict.fromkeys(routine.symbol for entry in program.entries for routine in entry.routines)
    declarations = "".join(f"ofr_routine {symbol};\n" for symbol in symbols)
    return f'#include "core/program.h"\n\n{declarations}\nconst struct ofr_program ofr_table = {table};\n'


def generate_exports(program: Program, description: Json) -> str:
    """A function for each node that TVM calls, one for the bundle if it has a name, and its source model."""
    lines = ['#include "posix/library.h"', ""]
    lines += [f"OFR_EXPORT_NODE({exported_name(r)}, {index})" for index, r in enumerate(program.entries[0].routines)]
    if "source" in description:
        lines.append(f"const struct ofr_source ofr_source = {_source(description)};")
    if library_name := description.get("library_name"):
        lines.append(f"OFR_EXPORT_BUNDLE({library_name})")
    return "\n".join(["", *lines, ""])


def _source(description: Json) -> str:
    source = description["source"]
    files = [f"{{{c_string(name)}, {size}, {crc}u}}" for name, size, crc in source["files"]]
    fields = {
        "format": c_string(source["format"]),
        "file_count": len(files),
        "files": c_array("struct ofr_source_file", files),
    }
    if "subgraph" not in source:
        return c_struct(**fields)
    tensors = [source[side].get(port["name"], -1) for side in ("inputs", "outputs") for port in description[side]]
    return c_struct(
        **fields,
        **{f"anchor_{key}": int(number) for key, number in source["anchor"].items()},
        subgraph=source["subgraph"],
        subgraph_count=len(source["wirings"]),
        wirings=c_array("uint32_t", source["wirings"]),
        port_tensors=c_array("int", tensors),
    )


def initial_offset_text(offset: int | None) -> object:
    return "OFR_ZEROS" if offset is None else offset


def _picture_size(description: Json, number: int) -> Sequence[int]:
    if "frame" in description:
        return as_frame(description["frame"]).size
    return tuple(task_of_entry(description, number).get("size", (0, 0)))


def _entry(entry: Entry, layout: EntryLayout, described: Json, picture: Sequence[int]) -> str:
    successors: list[list[int]] = [[] for _ in entry.routines]
    for index, predecessors in enumerate(layout.predecessors):
        for predecessor in predecessors:
            successors[predecessor].append(index)
    nodes = [
        _node(routine, described["nodes"][index], layout, index, successors[index], entry.conversions.get(index, -1))
        for index, routine in enumerate(entry.routines)
    ]
    return c_struct(
        ports=c_array("offramp_tensor", map(_tensor, described["inputs"] + described["outputs"]), "\n        "),
        node_count=len(nodes),
        nodes=c_array("struct ofr_node", nodes, "\n        "),
        picture_width=picture[0],
        picture_height=picture[1],
    )


def _meaning_of_ports(description: Json) -> dict[str, object]:
    """The fields behind the C API's defaults, valid lengths, labels, detections and frames."""
    inputs, outputs = (list(map(Port.from_json, description[side])) for side in ("inputs", "outputs"))
    input_at, output_at = ({port.name: index for index, port in enumerate(ports)} for ports in (inputs, outputs))
    lengths = [
        c_struct(axis=port.length.axis, output=output_at[port.length.output]) if port.length else c_struct(axis=-1)
        for port in outputs
    ]
    task, labels = description.get("task", {}), description.get("labels") or []
    return {
        "defaults": c_array("void *const", map(default_words, inputs)),
        "lengths": c_array("struct ofr_length", lengths),
        "overflow": output_at[description["overflow"]] if "overflow" in description else -1,
        "label_count": len(labels),
        "labels": c_array("char *const", map(c_string, labels), "\n        "),
        "task_inputs": _roles(task.get("inputs", {}), input_at),
        "task_outputs": _roles(task.get("outputs", {}), output_at),
        "frame": _frame(description["frame"]) if "frame" in description else "NULL",
    }


def default_words(port: Port) -> str:
    """As 64-bit words, which are aligned for any dtype."""
    if port.default is None:
        return "NULL"
    data = np.array(port.default, port.dtype).tobytes()
    words = np.frombuffer(data.ljust(len(data) // 8 * 8 + 8, b"\0"), "<u8")
    return c_array("uint64_t", map(hex, words))


def _roles(port_names: Mapping[str, str], index_of: Mapping[str, int]) -> str:
    roles = [c_struct(name=c_string(role), index=index_of[name]) for role, name in port_names.items()]
    return c_array("struct ofr_role", [*roles, "{0}"])


def _frame(entry: Json) -> str:
    sizes = {key: entry[key] for key in ("width", "height", "stride")}
    return c_array("offramp_frame_format", [c_struct(format=f"OFFRAMP_{entry['format'].upper()}", **sizes)])


def _node(
    routine: Routine, described: Json, layout: EntryLayout, index: int, successors: Sequence[int], converts: int
) -> str:
    places = [layout.places[value] for value in (*routine.inputs, *routine.outputs)]
    return c_struct(
        name=c_string(routine.name),
        source_names=c_string(_source_names(described)),
        routine=routine.symbol,
        device=f"OFR_{routine.device.upper()}",
        input_count=len(routine.inputs),
        output_count=len(routine.outputs),
        operands=c_array("struct ofr_operand", (f"{{OFR_{place.upper()}, {at}}}" for place, at in places)),
        weights_offset=routine.weights_offset,
        scratch_bytes=routine.scratch_bytes,
        converted_input=converts,
        predecessor_count=len(layout.predecessors[index]),
        successor_count=len(successors),
        successors=c_array("int", successors),
        layer_count=len(described["layers"]),
        layers=c_array("struct ofr_layer", map(_layer, described["layers"]), "\n            "),
    )


def _source_names(node: Json) -> str:
    names = list(dict.fromkeys(f"{name} ({op})" for layer in node["layers"] for name, op in layer["origins"]))
    more = ["..."] * (len(names) > _NAMES_IN_A_MESSAGE)
    return ", ".join(names[:_NAMES_IN_A_MESSAGE] + more) or str(node["name"])


def _layer(layer: Json) -> str:
    outputs = c_array("offramp_tensor", map(_tensor, layer["outputs"]))
    return c_struct(
        name=c_string(layer["name"]), op=c_string(layer["op"]), output_count=len(layer["outputs"]), outputs=outputs
    )


def _tensor(entry: Json) -> str:
    port = Port.from_json(entry)
    return c_struct(
        name=c_string(port.name),
        dtype=f"OFFRAMP_{port.dtype.name.upper()}",
        rank=len(port.shape),
        shape=c_array("int64_t", port.shape),
        bytes=port.nbytes,
        scale=float(port.scale or 0).hex(),
        zero_point=port.zero_point or 0,
    )


def c_struct(lead: str = " ", /, **fields: object) -> str:
    return "{" + ",".join(f"{lead}.{name} = {value}" for name, value in fields.items()) + " }"


def c_array(element: str, items: Iterable[object], lead: str = " ") -> str:
    listed = ",".join(f"{lead}{item}" for item in items)
    return f"(const {element}[]){{{listed} }}" if listed else "NULL"


def c_string(text: str) -> str:
    """Names are data: all but the plainest characters are escaped."""
    encoded = text.encode(errors="backslashreplace")
    return '"' + re.sub(rb"[^\w .,:/+()-]", lambda match: b"\\%03o" % match[0][0], encoded).decode() + '"'
