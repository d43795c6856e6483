"""What a run shows of its layers: their times and their outputs."""

from __future__ import annotations

import base64
import contextlib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from offramp.atomic import replacing_folder, write_file
from offramp.deploy.loader.bundle import GRAPH_FILE, LIBRARY_FILE, Bundle, read_bundle
from offramp.errors import OfframpError
from offramp.messages import printable

if TYPE_CHECKING:  # a device's Python may be too old to evaluate these
    Origins = tuple[tuple[str, str], ...]  # the name and type of each source node behind a layer
    TensorKey = tuple[int, int, int]  # node, layer and output


@dataclass(frozen=True)
class LayerTime:
    name: str
    op: str
    origins: Origins
    start_ms: float
    ms: float


@dataclass(frozen=True)
class NodeTime:
    name: str
    device: str
    start_ms: float
    ms: float
    layers: tuple[LayerTime, ...]


@dataclass(frozen=True)
class Profile:
    """Times on the CPU that ran the bundle. The accelerator is simulated there, so none of them is its time."""

    nodes: tuple[NodeTime, ...]

    @property
    def total_ms(self) -> float:
        return sum(node.ms for node in self.nodes)

    def trace(self) -> dict[str, Any]:
        """In the Trace Event format that Perfetto and chrome://tracing open."""
        tracks = {"cpu": (1, "CPU"), "accelerator": (2, "Accelerator (simulated on this CPU)")}
        events: list[dict[str, Any]] = [
            {"name": "thread_name", "ph": "M", "pid": 1, "tid": track, "args": {"name": title}}
            for track, title in tracks.values()
        ]
        for node in self.nodes:
            spans: list[tuple[NodeTime | LayerTime, str]] = [(node, "node")]
            for span, category in spans + [(layer, layer.op) for layer in node.layers]:
                timing = {"ts": 1e3 * span.start_ms, "dur": 1e3 * span.ms}
                where = {"pid": 1, "tid": tracks[node.device][0]}
                events.append({"name": span.name, "cat": category, "ph": "X", **timing, **where})
        return {"traceEvents": events, "displayTimeUnit": "ms"}

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        write_file(path, json.dumps(self.trace()), "the trace")

    def __str__(self) -> str:
        lines = ["Milliseconds on this CPU; the accelerator is simulated."]
        for node in self.nodes:
            lines.append(f"{node.ms:10.3f}  {node.name} ({node.device})")
            lines += [f"{layer.ms:10.3f}    {layer.name} ({layer.op})" for layer in node.layers]
        return "\n".join([*map(printable, lines), f"{self.total_ms:10.3f}  in all"])


def make_profile(metadata: Mapping[str, Any], spans: Iterable[tuple[float, float]]) -> Profile:
    """`spans` holds the start and length of each node, followed by those of its layers."""
    remaining = iter(spans)
    nodes = []
    for node in metadata["nodes"]:
        start_ms, ms = next(remaining)
        layers = [LayerTime(layer["name"], layer["op"], _origins(layer), *next(remaining)) for layer in node["layers"]]
        nodes.append(NodeTime(node["name"], node["device"], start_ms, ms, tuple(layers)))
    return Profile(tuple(nodes))


@dataclass(frozen=True)
class SourceTensor:
    """A tensor of the source model, which equals `(real / gains).transpose(axes).reshape(shape)`."""

    name: str
    axes: tuple[int, ...]
    shape: tuple[int, ...]
    gains: tuple[float, ...]

    @staticmethod
    def from_json(entry: Mapping[str, Any]) -> SourceTensor:
        gains = np.frombuffer(base64.b64decode(entry.get("gains", "")), "<f4")
        return SourceTensor(entry["name"], tuple(entry["axes"]), tuple(entry["shape"]), tuple(gains.tolist()))


@dataclass(frozen=True, eq=False)
class LayerTensor:
    """One output of one layer, as the bundle's code stored it."""

    node: str
    device: str
    layer: int
    slot: int
    name: str
    op: str
    origins: Origins
    data: np.ndarray[Any, Any]
    scale: float | None
    zero_point: int | None
    label: SourceTensor | None

    def real(self) -> np.ndarray[Any, Any]:
        if self.scale is None:
            return self.data
        return np.asarray((self.data.astype(np.float32) - np.float32(self.zero_point or 0)) * np.float32(self.scale))

    def restored(self) -> np.ndarray[Any, Any]:
        """As the source model has it, where `label` says which of its tensors this is."""
        real = self.real()
        if self.label is None:
            return real
        if self.label.gains:
            real = real / np.array(self.label.gains, np.float32)
        return real.transpose(self.label.axes).reshape(self.label.shape)


def layer_tensors(metadata: Mapping[str, Any], arrays: Mapping[TensorKey, np.ndarray[Any, Any]]) -> list[LayerTensor]:
    tensors = []
    for (node_index, layer_index, slot), data in sorted(arrays.items()):
        node = metadata["nodes"][node_index]
        layer = node["layers"][layer_index]
        output = layer["outputs"][slot]
        label = SourceTensor.from_json(output["label"]) if "label" in output else None
        place = (node["name"], node["device"], layer_index, slot)
        quant = (output.get("scale"), output.get("zero_point"))
        tensors.append(LayerTensor(*place, layer["name"], layer["op"], _origins(layer), data, *quant, label))
    return tensors


def dump_name(node: str, layer: int, slot: int) -> str:
    return f"{node}.{layer}.{slot}.npy"


def write_dump(bundle: Bundle, tensors: Iterable[LayerTensor], folder: str | os.PathLike[str]) -> None:
    if any(Path(folder, name).exists() for name in (LIBRARY_FILE, *bundle.files)):
        raise OfframpError(f"{folder} holds a bundle; dump into another folder")
    with replacing_folder(folder, "the dump") as new:
        (new / GRAPH_FILE).write_bytes(bundle.graph)
        for tensor in tensors:
            np.save(new / dump_name(tensor.node, tensor.layer, tensor.slot), tensor.data)


def read_dump(folder: str | os.PathLike[str]) -> list[LayerTensor]:
    """Reads what `Model.dump` or `offramp-run --dump` wrote: an .npy for each tensor, and a copy of the graph."""
    if not Path(folder, GRAPH_FILE).is_file():
        raise OfframpError(f"{folder} is not a dump of layer tensors; write one with `offramp-run --dump`")
    *earlier, last = read_bundle(folder).entries
    for entry in earlier:  # the tensors' shapes tell which entry ran
        with contextlib.suppress(OfframpError):
            return _read_entry(folder, entry.metadata)
    return _read_entry(folder, last.metadata)


def _read_entry(folder: str | os.PathLike[str], metadata: Mapping[str, Any]) -> list[LayerTensor]:
    arrays = {}
    for node_index, node in enumerate(metadata["nodes"]):
        for layer_index, layer in enumerate(node["layers"]):
            for slot, output in enumerate(layer["outputs"]):
                path = Path(folder, dump_name(node["name"], layer_index, slot))
                arrays[node_index, layer_index, slot] = _read_dumped(path, output)
    return layer_tensors(metadata, arrays)


def _read_dumped(path: Path, output: Mapping[str, Any]) -> np.ndarray[Any, Any]:
    try:
        array: np.ndarray[Any, Any] = np.load(path)
    except (OSError, ValueError, EOFError):
        raise OfframpError(f"{path} is missing or damaged; write the dump again") from None
    if list(array.shape) != output["shape"] or array.dtype != output["dtype"]:
        raise OfframpError(f"{path} is from another bundle; write the dump again")
    return array


def _origins(layer: Mapping[str, Any]) -> Origins:
    return tuple((name, op_type) for name, op_type in layer["origins"])
