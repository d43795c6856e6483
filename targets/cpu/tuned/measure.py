"""Times kernels on this machine."""

import ctypes
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from offramp.ir import Array, TensorType
from offramp.targets import toolchain
from offramp.targets.cpu.kernel import ALIGNMENT
from offramp.targets.cpu.target import Target
from offramp.targets.cpu.tuned.shape import KernelPlan

_LEAST_ROUNDS, _MOST_ROUNDS = 5, 200
_SECONDS = 0.1  # of running, for all of a layer's kernels
_SPREAD = 16  # steps; some kernels' time depends on the data, and a network's codes mostly lie near the zero point


def _aligned(data: bytes) -> Array:
    spacious = np.zeros(len(data) + ALIGNMENT, np.uint8)
    start = -spacious.ctypes.data % ALIGNMENT
    spacious[start : start + len(data)] = np.frombuffer(data, np.uint8)
    return spacious[start:]


def _typical(type: TensorType) -> bytes:
    values = np.random.default_rng(0).standard_normal(type.shape, np.float32)
    return (type.quant.encode(values * _SPREAD * type.quant.scale) if type.quant else values).tobytes()


def _load(plans: Sequence[KernelPlan], target: Target) -> ctypes.CDLL:
    lines = ['#include "measure.h"']
    for index, plan in enumerate(plans):
        lines += [f"#define KERNEL(name) candidate{index}_##name", plan.source, "#undef KERNEL"]
    names = ", ".join(f"candidate{index}_run" for index in range(len(plans)))
    lines += [f"ofr_routine *const ofr_candidates[] = {{{names}}};"]
    with tempfile.TemporaryDirectory(prefix="offramp-") as folder:
        sources = toolchain.write_sources({"candidates.c": "\n".join(lines)}, Path(folder))
        toolchain.build_library(sources, target, Path(folder, "candidates.so"))
        return ctypes.CDLL(str(Path(folder, "candidates.so")))


def least_seconds(plans: Sequence[KernelPlan], types: Sequence[TensorType], target: Target) -> list[float]:
    """Each kernel's fastest run on one thread, on tensors of these types. They take turns, to share any slow spell."""
    measure = _load(plans, target).ofr_measure
    measure.restype, measure.argtypes = ctypes.c_double, (ctypes.c_int, *[ctypes.c_void_p] * 3)
    tensors = [_aligned(_typical(type)) for type in types]
    addresses = (ctypes.c_void_p * len(tensors))(*(tensor.ctypes.data for tensor in tensors))
    weights = [_aligned(plan.weights) for plan in plans]
    workspace = _aligned(bytes(max(plan.workspace_bytes for plan in plans)))
    rounds: list[list[float]] = []
    while len(rounds) < _LEAST_ROUNDS or (len(rounds) < _MOST_ROUNDS and np.sum(rounds) < _SECONDS):
        rounds.append(
            [measure(at, addresses, own.ctypes.data, workspace.ctypes.data) for at, own in enumerate(weights)]
        )
    return [min(seconds) for seconds in zip(*rounds, strict=True)]
