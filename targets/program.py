"""A compiled module: entries, their routines, and one pool of weights. It knows no operating system."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from offramp.ir import Module, Node, Value
from offramp.ir.ops.control import Device
from offramp.targets.cpu.kernel import Weights
from offramp.targets.cpu.target import Target


@dataclass(frozen=True)
class Step:
    """One kernel of a routine. `step_done` reports it by its index in `Routine.steps`, with these outputs."""

    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]


@dataclass(frozen=True)
class Routine:
    """One node of the deployed graph: an accelerator subgraph, or a fused group of CPU operators."""

    name: str  # a C identifier, unique in its entry: tidl_0, tidl_1, ... on the accelerator
    symbol: str  # the `ofr_routine` in `Program.sources`, with hidden visibility; routines may share one
    device: Device
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    weights_offset: int  # the place in `Program.weights` from which it finds its own
    weight_bytes: int  # how much of the pool it reads
    scratch_bytes: int
    workspace_bytes: int
    steps: tuple[Step, ...]

    @property
    def has_journal(self) -> bool:
        """Whether it replaces rows of its first input, and has a second output that can undo that."""
        return (
            self.device == "cpu"
            and len(self.outputs) == 2
            and [node.op for step in self.steps for node in step.nodes] == ["scatter"]
        )


@dataclass(frozen=True)
class Entry:
    """The model at one set of shapes, as routines in an order that can run.

    A value that a routine reads is a parameter of `module.main` or an earlier routine's output: never a constant. It
    may have been written with another shape or type of the same size. Each of `results` is written by one routine,
    in the result's own shape and type, and appears once.
    """

    module: Module
    routines: tuple[Routine, ...]
    results: tuple[Value, ...]  # where each of `module.main.results` is left

    @cached_property
    def conversions(self) -> dict[int, int]:
        """The routines that read one input that can be held and nothing else, each with that input's number."""
        numbers = {value: number for number, value in enumerate(holdable_inputs(self.module))}
        return {
            index: numbers[routine.inputs[0]]
            for index, routine in enumerate(self.routines)
            if len(routine.inputs) == 1
            and routine.inputs[0] in numbers
            and set(routine.outputs).isdisjoint(self.results)
        }

    @cached_property
    def journals(self) -> dict[int, Value]:
        """For each item of state that a routine can update in place, where that routine saves the rows it replaces."""
        inputs, outputs = len(self.module.input_names), len(self.module.output_names)
        slots = {
            pair: at
            for at, pair in enumerate(zip(self.module.main.params[inputs:], self.results[outputs:], strict=True))
        }
        ends = {(r.inputs[0], r.outputs[0]): r.outputs[1] for r in self.routines if r.has_journal}
        return {slot: ends[pair] for pair, slot in slots.items() if pair in ends}


@dataclass(frozen=True)
class State:
    """A tensor that lasts from one run to the next."""

    nbytes: int
    initial_offset: int | None  # in `Program.weights`; None if it starts as zeros
    in_place: bool  # runs change some rows of its one copy, and do not write a second


@dataclass(frozen=True)
class Program:
    """The entries share the state, and their ports differ only in shape."""

    target: Target
    entries: tuple[Entry, ...]
    states: tuple[State, ...]
    weights: bytes
    sources: Mapping[str, str]  # C files by name


def holdable_inputs(module: Module) -> list[Value]:
    """Keeping what a run made of an input costs memory. It pays in a stream where another input does the changing."""
    return list(module.inputs.values()) if module.state and len(module.inputs) > 1 else []


def store_states(entries: Sequence[Entry], pool: Weights) -> tuple[State, ...]:
    module = entries[0].module
    values = module.main.params[len(module.input_names) :]
    initial = [np.asarray(a, value.type.storage).tobytes() for a, value in zip(module.state, values, strict=True)]
    return tuple(
        State(
            len(data), pool.add(data) if data.strip(b"\0") else None, all(slot in entry.journals for entry in entries)
        )
        for slot, data in enumerate(initial)
    )
