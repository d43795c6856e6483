"""`offramp.export`: the calibrated model, for other toolchains. It takes a compile's steps, and builds no code."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from offramp import loading, pipeline
from offramp.atomic import check_folder, replacing_folder
from offramp.errors import OfframpError
from offramp.exporters import exporters_for
from offramp.exporters.exporter import Exporter
from offramp.frontends import Source
from offramp.frontends.in_memory import AnyModel, as_source
from offramp.ir import Module
from offramp.ir.passes.small_weights import decode_blocks
from offramp.messages import Notify, Progress, describe_failure, silent
from offramp.options import CompileOptions, listing_keywords, options_for
from offramp.quantizer import Quantized


@dataclass(frozen=True)
class Export:
    """`files` gives the purpose of each file that was written. `notices` says what did not travel, and why."""

    files: Mapping[Path, str]
    notices: tuple[str, ...]


@listing_keywords
def export(model: AnyModel, folder: str | os.PathLike[str], *, example_inputs: Any = None, **keywords: Any) -> Export:
    """Writes the calibrated model into `folder`, in the forms that the SoC's own tools take. Needs no C compiler.

    Takes the keywords of `offramp.compile` that bear on the model, its partition and its calibration. Nothing is
    printed, and on any failure the folder stays as it was. docs/export.md describes the files.
    """
    return write_export(as_source(model, example_inputs), folder, keywords)


def write_export(
    model: Source,
    folder: str | os.PathLike[str],
    keywords: Mapping[str, Any],
    listener: Notify = silent,
    progress: Progress = silent,
) -> Export:
    """`listener` hears each notice as it arises, and `progress` each step of the calibration."""
    options = options_for("export", keywords, target="portable")  # no code is built, so the host's CPU does not matter
    if len(options.shapes) > 1:
        raise OfframpError("an exported model has one set of input shapes; export each into a folder of its own")
    purposes = {name: purpose for one in exporters_for(options.chip) for name, purpose in one.files.items()}
    _check_destination(model, folder, purposes)
    notices: list[str] = []

    def notify(notice: str) -> None:
        if notice not in notices:
            notices.append(notice)
            listener(notice)

    try:
        files = _contents(model, options, notify, progress)
    except (OSError, MemoryError) as error:
        raise OfframpError(describe_failure(error)) from error
    with replacing_folder(folder, "the export", ours=list(purposes)) as new:
        for name, content in files.items():
            (new / name).write_bytes(content)
    return Export({Path(folder, name): purposes[name] for name in purposes if name in files}, tuple(notices))


def _check_destination(model: Source, folder: str | os.PathLike[str], names: Mapping[str, str]) -> None:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise OfframpError(f"the export's folder must be a path, not {folder!r}")
    check_folder(folder, "the export")
    replaced = [Path(folder, name).resolve() for name in names]
    if isinstance(model, str | os.PathLike) and Path(model).resolve() in replaced:
        raise OfframpError(f"exporting to {folder} would replace the model itself; choose another folder")


def _contents(model: Source, options: CompileOptions, notify: Notify, progress: Progress) -> dict[str, bytes]:
    """A SoC with several exporters gets the files of those that can take the model, and a notice for each other."""
    module = loading.load_source(model, options, notify)
    options = loading.with_own_preprocess(model, module, options, notify)
    samples = loading.load_samples(module, options, notify)

    def calibrate(options: CompileOptions) -> Quantized:
        lowered = pipeline.lower(decode_blocks(module), samples, options, progress)
        for notice in lowered.notices:
            notify(notice)
        return lowered.quantized

    def calibrate_for(exporter: Exporter) -> Quantized:
        rules, calibration = exporter.rules, quantized.calibration
        if options.chip.has_accelerator or rules is None or calibration is None:
            return quantized
        if samples is None:
            raise OfframpError("its format has other rules than the saved calibration; give --calibration too")
        notify(f"{', '.join(exporter.files)} is calibrated under its format's rules, so a bundle does not predict it")
        return calibrate(
            replace(
                options, soc=replace(options.chip, numerics=rules.numerics, limits=rules.limits), saved_calibration=None
            )
        )

    quantized = calibrate(options)
    files: dict[str, bytes] = {}
    failures: dict[str, OfframpError] = {}
    for exporter in exporters_for(options.chip):
        try:
            files |= exporter.contents(calibrate_for(exporter), options.chip, notify)
        except OfframpError as error:
            failures[", ".join(exporter.files)] = error
    if not files:
        raise next(iter(failures.values()))
    _describe_ports(module, notify)
    for names, why in failures.items():
        notify(f"{names} could not be written: {why}")
    return files


def _describe_ports(module: Module, notify: Notify) -> None:
    """Says how the exported model's inputs and outputs differ from the source's."""
    if module.state:
        notify(
            "the model's state became the inputs state_N and the outputs next_state_N; feed each back for the next run"
        )
    for name, length in module.lengths.items():
        notify(f"the output {name} is padded along axis {length.axis}, and {length.output} holds its length")
