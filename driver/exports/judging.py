"""Runs each exported model on held-out samples, and refuses one that is far worse than what it was written from."""

import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from offramp.analysis.report import Fidelity, Validation
from offramp.analysis.verdict import Build, Judge
from offramp.errors import OfframpError, UnsupportedError
from offramp.exporters.exporter import Exporter
from offramp.exports.emulated import Emulated
from offramp.exports.reading import MODEL_SUFFIXES, Legend, Shipped, source_tensors
from offramp.ir import Module
from offramp.loading import Prepared
from offramp.quantizer import Quantized

# Two integer runs that round a few ties differently drift apart by several dB. So a file is at fault only if it is
# this much further from the source than the simulation is, and is poor in itself as well.
_WORSE_DB = 10
_POOR_DB = {"float": 40, "quantized": 20, "quantized, on noise": 10}
# A simulation that is mostly error is no measure. On noise, a detector's scores are a code or two, so it must be sound.
_SOUND_ON_NOISE_DB = 20
_FEW_INTEGERS = 64  # in so small an output, one index that changes looks like a total loss


@dataclass(frozen=True)
class Judged:
    """`shipped` is None for a file that our importer did not read."""

    fidelity: Fidelity
    shipped: Shipped | None


def read_back(name: str, content: bytes, exporter: Exporter, quantized: Quantized, source: Module) -> Shipped:
    built = quantized.equalized if name in exporter.unrounded else quantized.module
    legend = Legend(tuple(exporter.channels_last(built)), source_tensors(built))
    with tempfile.TemporaryDirectory(prefix="offramp-") as scratch:
        Path(scratch, name).write_bytes(content)
        return Shipped.read(Path(scratch, name), source, legend)


def readable_models(exporter: Exporter, files: Mapping[str, bytes]) -> list[str]:
    """The one that goes to the board comes first."""
    return [name for name in files if name.endswith(MODEL_SUFFIXES) and name not in exporter.runners]


def judge_files(
    files: Mapping[str, bytes], exporter: Exporter, quantized: Quantized, model: Prepared, scored: Validation | None
) -> dict[str, Judged]:
    """`model` has no camera, since the files take the network's own inputs."""
    all_were_seen = bool(model.samples) and not model.held_out  # a fault still shows on those
    judge, judged = model.judge(quantized.calibration is not None and not all_were_seen), {}
    expected: dict[bool, Fidelity] = {}
    for name in (name for name in files if name.endswith(MODEL_SUFFIXES)):
        built = quantized.equalized if (unrounded := name in exporter.unrounded) else quantized.module
        if name in exporter.runners:
            judged[name] = Judged(_run_by_its_tool(name, files, exporter, judge, built, model), None)
        else:
            try:
                shipped = read_back(name, files[name], exporter, quantized, model.imported)
            except UnsupportedError as error:
                judged[name] = Judged(Fidelity(f"not run: Offramp cannot import {name}: {error}"), None)
                continue
            build = Build.evaluated(f"read {name} back and ran it", model.whole(shipped.module()), judge.starts)
            judged[name] = Judged(judge.verdict(build, scored), shipped)
        if unrounded not in expected:
            expected[unrounded] = judge.verdict(Build.evaluated("", model.whole(built), judge.starts))
        kind = "float" if not built.is_quantized else "quantized" if model.samples else "quantized, on noise"
        if losses := list(_losses(judged[name].fidelity, expected[unrounded], model.imported, kind)):
            raise OfframpError(
                f"{name} is far worse than the simulation that it was written from: {'; '.join(losses)}. That is a "
                "fault, so please report it. --deny may avoid the layer that causes it: compile, and run "
                "`offramp compare` for the layers' names"
            )
    if all_were_seen:
        judged = {name: _on_calibration_samples(one) for name, one in judged.items()}
    return judged


def _on_calibration_samples(judged: Judged) -> Judged:
    method = judged.fidelity.method.replace("held-out", "calibration")
    return replace(judged, fidelity=replace(judged.fidelity, method=method))


def _losses(found: Fidelity, expected: Fidelity, source: Module, kind: str) -> Iterator[str]:
    for got, wanted, value in zip(found.outputs, expected.outputs, source.outputs, strict=False):
        is_fickle = value.dtype != "float32" and value.size < _FEW_INTEGERS and not got.basis
        is_measure = wanted.sqnr_db > (_SOUND_ON_NOISE_DB if kind == "quantized, on noise" else 0) and not is_fickle
        if is_measure and got.sqnr_db < min(wanted.sqnr_db - _WORSE_DB, _POOR_DB[kind]):
            yield f"{got.name!r} has {got.sqnr_db:.1f} dB where that has {wanted.sqnr_db:.1f}"


def _run_by_its_tool(
    name: str, files: Mapping[str, bytes], exporter: Exporter, judge: Judge, built: Module, model: Prepared
) -> Fidelity:
    """The simulation's layers stand in for the tool's, which would take another compile to see."""
    with tempfile.TemporaryDirectory(prefix="offramp-") as scratch:
        for other, content in files.items():
            Path(scratch, other).write_bytes(content)
        emulated = Emulated(Path(scratch, name), exporter)
        with emulated.runner(model.imported, model.task, model.camera.recipe, judge.starts) as run:
            layers = Build.evaluated("", model.whole(built)).layers
            return judge.verdict(Build(f"ran {name} in its maker's emulator", built.is_quantized, run, layers))
