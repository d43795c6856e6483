"""A compiled module, as the code generator hands it to the bundle writer."""

from collections.abc import Mapping
from dataclasses import dataclass

from offramp.ir import Module, Node, Value
from offramp.ir.ops.control import Device
from offramp.targets.cpu.target import Target


@dataclass(frozen=True)
class Step:
    """One kernel of a routine. `step_done` reports it by its index in `Routine.steps`, with these outputs."""

    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]


@dataclass(frozen=True)
class Routine:
    """One node of the deployed graph: an accelerator subgraph, or a fused group of CPU operators."""

    name: str  # a C identifier, unique in the program: tidl_0, tidl_1, ... on the accelerator
    symbol: str  # the `ofr_routine` in `Program.sources`, with hidden visibility; routines may share one
    device: Device
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    weights: bytes
    scratch_bytes: int
    workspace_bytes: int
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class Program:
    """Routines in an order that can run.

    A value that a routine reads is a parameter of `module.main` or an earlier routine's output: never a constant. It
    may have been written with another shape or type of the same size. Each of `results` is written by one routine,
    in the result's own shape and type, and appears once.
    """

    module: Module
    target: Target
    routines: tuple[Routine, ...]
    results: tuple[Value, ...]  # where each of `module.main.results` is left
    sources: Mapping[str, str]  # C files by name
