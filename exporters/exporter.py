"""What an exporter is, and what all of them ask of a module."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

from offramp.ir import Array, Function, Module
from offramp.messages import Notify
from offramp.quantizer import Quantized, subgraph_of
from offramp.targets.soc import Soc

# Opens a file in its maker's own tool, which then takes the source's inputs by name and gives its outputs in order.
OpenRunner = Callable[[Path], AbstractContextManager[Callable[[Mapping[str, Array]], Sequence[Array]]]]
# The same for the named tensors inside a file. For each it gives the name that it has once rounded, and its values.
Layers = Callable[[Mapping[str, Array]], Mapping[str, tuple[str, Array]]]
OpenLayers = Callable[[Path, Sequence[str]], AbstractContextManager[Layers]]


@dataclass(frozen=True)
class Exporter:
    """`files` gives the purpose of each file that `contents` may return. An exporter itself writes nothing to disk.

    `rules` are the numerics and limits of a format that has its own. They hold where no accelerator sets any.
    Each ONNX or TFLite file is read back by our importer and judged, unless it is among the `runners`.
    """

    files: Mapping[str, str]
    contents: Callable[[Quantized, Soc, Notify], dict[str, bytes]]
    rules: Soc | None = None
    runners: Mapping[str, OpenRunner] = field(default_factory=dict)
    open_layers: OpenLayers | None = None  # for the first of the files
    unrounded: tuple[str, ...] = ()  # the files that hold the float model
    widens: bool = True  # whether the chip's tools take 16-bit layers
    channels_last: Callable[[Module], Sequence[str]] = lambda module: ()  # the inputs whose layout the files change


def subgraphs_of(module: Module) -> list[Function]:
    return [subgraph for node in module.main.nodes if (subgraph := subgraph_of(node))]


def name_some(names: Sequence[str], most: int = 3) -> str:
    """For a notice."""
    listed = ", ".join(names[:most])
    return f"{listed} and {len(names) - most} more" if len(names) > most else listed
