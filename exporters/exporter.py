"""What an exporter is, and what all of them ask of a module."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from offramp.ir import Function, Module
from offramp.messages import Notify
from offramp.quantizer import Quantized, subgraph_of
from offramp.targets.soc import Soc


@dataclass(frozen=True)
class Exporter:
    """`files` gives the purpose of each file that `contents` may return. An exporter itself writes nothing to disk.

    `rules` are the numerics and limits of a format that has its own. They hold where no accelerator sets any.
    """

    files: Mapping[str, str]
    contents: Callable[[Quantized, Soc, Notify], dict[str, bytes]]
    rules: Soc | None = None


def subgraphs_of(module: Module) -> list[Function]:
    return [subgraph for node in module.main.nodes if (subgraph := subgraph_of(node))]


def name_some(names: Sequence[str], most: int = 3) -> str:
    """For a notice."""
    listed = ", ".join(names[:most])
    return f"{listed} and {len(names) - most} more" if len(names) > most else listed
