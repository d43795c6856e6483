"""Describes a program as JSON, in the source model's names, for the graph's metadata and the library's table."""

import base64
from dataclasses import asdict
from typing import Any

import numpy as np

from offramp.deploy.layout import Layout
from offramp.ir import Label, Module, Value
from offramp.targets.program import Entry, Program, Routine, Step

Json = dict[str, Any]


def describe(program: Program, layout: Layout) -> Json:
    """The first entry's ports and nodes stand at the top level."""
    target = program.target
    first, *others = map(describe_entry, program.entries)
    return {
        **first,
        **({"other_entries": others} if others else {}),
        "target": {"name": target.name, "machine": target.machine, "features": list(target.features)},
        "memory": _memory(program.entries[0], layout),
    }


def describe_entry(entry: Entry) -> Json:
    return {**_ports(entry.module), "nodes": list(map(_node, entry.routines))}


def _ports(module: Module) -> Json:
    inputs = [_tensor(name, value) for name, value in module.inputs.items()]
    outputs = [_tensor(name, value) for name, value in zip(module.output_names, module.outputs, strict=True)]
    aliases = {name: alias for alias, name in module.aliases.items()}
    for port in inputs:
        if port["name"] in aliases:
            port["alias"] = aliases[port["name"]]
        if port["name"] in module.defaults:
            port["default"] = np.ravel(module.defaults[port["name"]]).tolist()
    for port in outputs:
        if port["name"] in module.lengths:
            port["length"] = asdict(module.lengths[port["name"]])
    overflow = {"overflow": module.overflow} if module.overflow else {}
    return {"inputs": inputs, "outputs": outputs, **overflow}


def _tensor(name: str, value: Value) -> Json:
    quant = {"scale": value.quant.scale, "zero_point": value.quant.zero_point} if value.quant else {}
    return {"name": name, "shape": list(value.shape), "dtype": value.type.storage, **quant}


def _memory(first: Entry, layout: Layout) -> Json:
    buffers = [
        {
            "name": placed.value.label.name if placed.value.label else first.routines[placed.first].name,
            "offset": placed.offset,
            "bytes": placed.value.type.nbytes,
            "first": placed.first,
            "last": placed.last,
        }
        for placed in layout.entries[0].arena
    ]
    return {
        "arena_bytes": layout.arena_bytes,
        "scratch_bytes": layout.scratch_bytes,
        "workspace_bytes": layout.workspace_bytes,
        "state_bytes": layout.state_bytes,
        "buffers": buffers,
    }


def _node(routine: Routine) -> Json:
    return {
        "name": routine.name,
        "device": routine.device,
        "weight_bytes": routine.weight_bytes,
        "scratch_bytes": routine.scratch_bytes,
        "layers": list(map(_layer, routine.steps)),
    }


def _layer(step: Step) -> Json:
    origins = list(dict.fromkeys(origin for node in step.nodes for origin in node.origins))
    op = "+".join(dict.fromkeys(node.op for node in step.nodes)) or "copy"
    name = origins[0].name if origins else op
    outputs = [
        _tensor(value.label.name, value) | {"label": _label(value.label)} if value.label else _tensor(name, value)
        for value in step.outputs
    ]
    return {"name": name, "op": op, "origins": [[o.name, o.op_type] for o in origins], "outputs": outputs}


def _label(label: Label) -> Json:
    gains = {"gains": base64.b64encode(np.array(label.gains, "<f4").tobytes()).decode()} if label.gains else {}
    return {"name": label.name, "axes": list(label.axes), "shape": list(label.shape), **gains}
