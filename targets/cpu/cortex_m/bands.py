"""Runs neighbouring layers together, a band of rows at a time, where that lowers the peak of RAM. See `mcu_bands.h`.

A network's first layers have its largest maps, and only a few rows of each are needed at once.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from offramp.ir import Array, Value
from offramp.targets.cpu.codegen.emitter import routine
from offramp.targets.cpu.codegen.sources import Sources
from offramp.targets.cpu.cortex_m.calls import Call, Tensors
from offramp.targets.cpu.cortex_m.streams import ALIGNMENT, Stream, Streamed, aligned
from offramp.targets.cpu.kernel import Kernel
from offramp.targets.cpu.tuned.shape import initializer

_MOST_STAGES = 16  # as a turn in mcu_bands.h can number


@dataclass(frozen=True)
class _Stage:
    """Each array has an item for the start, and one for the end of each band."""

    call: Call
    stream: Stream
    done: Array  # items
    written: Array  # bytes of output
    needed: Array  # the first byte of input that is still needed


@dataclass(frozen=True, eq=False)
class Banded(Call):
    stages: tuple[_Stage, ...]
    firsts: tuple[Array, ...]  # for each stage: the byte at which its buffer starts during each band
    buffers: tuple[int, ...]  # their places in scratch, and then that of the stages' own scratch

    def kernel(self, sources: Sources) -> Kernel:
        places = {value: ~slot for slot, value in enumerate(self.inputs)}
        places |= {stage.call.outputs[0]: number for number, stage in enumerate(self.stages)}
        weights = [stage.stream.weights.ljust(aligned(len(stage.stream.weights)), b"\0") for stage in self.stages]
        stages = [
            [sources.symbol(stage.stream.source(len(operands), is_stage=True)), at, buffer, len(operands), operands]
            for stage, at, buffer in zip(
                self.stages, accumulate(map(len, weights), initial=0), self.buffers, strict=False
            )
            for operands in [[places[value] for value in stage.call.inputs]]
        ]
        turns = list(self._turns())
        shape = ["KERNEL(stages)", "KERNEL(turns)", len(stages), len(turns), len(self.inputs), self.buffers[-1]]
        source = (
            '#include "mcu_bands.h"\n'
            f"static const struct mcu_stage KERNEL(stages)[] = {initializer(stages)};\n"
            f"static const struct mcu_turn KERNEL(turns)[] = {initializer(turns)};\n"
            f"static const struct mcu_bands KERNEL(shape) = {initializer(shape)};\n"
        ) + routine(["mcu_bands(&KERNEL(shape), frame);"])
        nodes = tuple(node for kernel in self.kernels for node in kernel.nodes)
        return Kernel(nodes, self.inputs, self.outputs, source, b"".join(weights), self.scratch_bytes)

    def _turns(self) -> Iterator[tuple[int, int, int, int]]:
        starts = [0] * len(self.stages)
        for band in range(len(self.firsts[0])):
            for number, stage in enumerate(self.stages):
                if stage.done[band + 1] > stage.done[band]:
                    first = int(self.firsts[number][band])
                    kept = aligned(int(stage.written[band])) - first if first > starts[number] else 0
                    starts[number] = first
                    yield number, int(stage.done[band + 1]), first, kept


def _stage(call: Call, stream: Stream, earlier: Sequence[_Stage], bands: int) -> _Stage:
    """It does all that its inputs allow. If they are whole from the start, it does an even share in each band."""
    written = [stage.written for stage in earlier if stage.call.outputs[0] in call.inputs]
    done = np.arange(bands + 1) * stream.items // bands
    if written:
        done = np.searchsorted(stream.reads.ends, np.min(written, axis=0), "right")
    size = call.inputs[0].type.nbytes
    return _Stage(
        call, stream, done, np.append(0, stream.writes.ends)[done], np.append(stream.reads.starts, size)[done]
    )


def _banded(stages: Sequence[_Stage]) -> Banded:
    *inner, last = stages

    def needed(value: Value) -> Array:
        return np.asarray(np.min([stage.needed[:-1] for stage in stages if value in stage.call.inputs], axis=0))

    firsts = []
    for stage in inner:  # its own next item may step back
        rewritten = np.append(stage.stream.writes.starts, stage.written[-1])[stage.done[:-1]]
        firsts.append(np.minimum(needed(stage.call.outputs[0]), rewritten) // ALIGNMENT * ALIGNMENT)
    sizes = [aligned(int((stage.written[1:] - first).max())) for stage, first in zip(inner, firsts, strict=True)]
    made = {stage.call.outputs[0] for stage in stages}
    inputs = tuple(dict.fromkeys(value for stage in stages for value in stage.call.inputs if value not in made))
    return Banded(
        tuple(stage.call.kernels[0] for stage in stages),
        inputs,
        last.call.outputs,
        sum(sizes) + max(stage.call.scratch_bytes for stage in stages),
        {value: int((last.written[1:] - needed(value)).max()) for value in inputs},
        tuple(stages),
        (*firsts, np.zeros_like(firsts[0])),
        tuple(accumulate(sizes, initial=0)),
    )


def _runs_from(
    start: int, calls: Sequence[Call], last_uses: dict[Value, int], tensors: Tensors, bands: int
) -> Iterator[Call]:
    """The call at `start`, and each run of calls from it of which only the last one's output is needed later."""
    yield calls[start]
    stages: list[_Stage] = []
    for end, call in enumerate(calls[start : start + _MOST_STAGES], start):
        (kernel,) = call.kernels
        if not isinstance(kernel, Streamed):
            return
        stages.append(_stage(call, kernel.stream, stages, bands))
        if end > start and all(last_uses[stage.call.outputs[0]] <= end for stage in stages[:-1]):
            yield _banded(stages)
        if call.outputs[0] in tensors.elsewhere:
            return


def in_bands(calls: Sequence[Call], tensors: Tensors, bands: int) -> list[Call]:
    """Reaches the lowest peak with as few calls in bands as it can. More bands hold fewer rows, and cost more turns."""
    last_uses = tensors.last_uses(calls)
    alive = {value for value in tensors.inputs if last_uses[value] >= 0}
    options: list[list[tuple[Call, int]]] = []  # from each call on: the runs, and what each needs
    for start, call in enumerate(calls):
        options.append([])
        for run in _runs_from(start, calls, last_uses, tensors, bands):
            dying = [value for value in run.inputs if last_uses[value] < start + len(run.kernels)]
            options[start].append((run, tensors.total(alive) + tensors.added_by(run, dying)))
        alive = {value for value in (*alive, *call.outputs) if last_uses[value] > start}

    peaks = {len(calls): 0}
    for start in reversed(range(len(calls))):
        peaks[start] = min(max(need, peaks[start + len(run.kernels)]) for run, need in options[start])
    plans: dict[int, list[Call]] = {len(calls): []}
    for start in reversed(range(len(calls))):
        fitting = [
            [run, *plans[end]]
            for run, need in options[start]
            if need <= peaks[0] and (end := start + len(run.kernels)) in plans
        ]
        if fitting:
            plans[start] = max(fitting, key=lambda plan: sum(not isinstance(run, Banded) for run in plan))
    return plans[0]
