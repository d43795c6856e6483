"""`offramp.export`: the calibrated model, for other toolchains. Each file is run and judged before it is written."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from offramp import pipeline
from offramp.analysis.report import Fidelity, Validation
from offramp.atomic import check_folder, replacing_folder
from offramp.errors import OfframpError
from offramp.exporters import exporters_for
from offramp.exporters.exporter import Exporter, name_some
from offramp.exporters.names import port_names
from offramp.exports import record
from offramp.exports.ends import END_FOLDERS, End, ends_of
from offramp.exports.judging import Judged, judge_files, read_back, readable_models
from offramp.exports.reading import runnable
from offramp.frontends import Source
from offramp.frontends.in_memory import AnyModel, as_source
from offramp.host import require_linux
from offramp.ir import Module
from offramp.ir.passes import simplify
from offramp.ir.passes.small_weights import decode_blocks
from offramp.loading import Prepared, prepare
from offramp.max_loss import search_within_loss
from offramp.messages import Notify, Progress, describe_failure, silent
from offramp.options import CompileOptions, listing_keywords, options_for
from offramp.pipeline import Lowered
from offramp.quantizer import Calibration
from offramp.streams.frames import as_streams
from offramp.tasks.camera import plan_camera
from offramp.tasks.data.ports import input_ports
from offramp.tasks.scoring import open_dataset


@dataclass(frozen=True)
class Export:
    """`files` gives the purpose of each file or bundle that was written. `notices` says what did not travel, and why.

    `fidelity` has the verdict on each model, and `validation` the score of each that was given one.
    """

    files: Mapping[Path, str]
    notices: tuple[str, ...]
    fidelity: Mapping[Path, Fidelity] = field(default_factory=dict)
    validation: Mapping[Path, Validation] = field(default_factory=dict)


@listing_keywords
def export(model: AnyModel, folder: str | os.PathLike[str], *, example_inputs: Any = None, **keywords: Any) -> Export:
    """Writes the calibrated model into `folder`, in the forms that the SoC's own tools take.

    Each model is read back and judged against the source, and one that is far worse than the simulation is not written.
    Nothing is printed, and on any failure the folder stays as it was. docs/export.md describes the files.
    """
    return write_export(as_source(model, example_inputs), folder, keywords)


def write_export(
    model: Source,
    folder: str | os.PathLike[str],
    keywords: Mapping[str, Any],
    listener: Notify = silent,
    progress: Progress = silent,
) -> Export:
    """`listener` hears each notice as it arises, and `progress` each step of the long stages."""
    builds_code = any(keywords.get(name) is not None for name in ("task", "frame", "validation"))
    options = options_for("export", keywords, target="host" if builds_code else "portable")
    if len(options.shapes) > 1:
        raise OfframpError("an exported model has one set of input shapes; export each into a folder of its own")
    if builds_code:
        require_linux("exporting with --task, --frame or --validation")
    purposes = {name: purpose for one in exporters_for(options.chip) for name, purpose in one.files.items()}
    _check_destination(model, folder, purposes)
    try:
        return _Exporting(model, options, listener, progress).write(Path(folder), purposes)
    except (OSError, MemoryError) as error:
        raise OfframpError(describe_failure(error)) from error


def _check_destination(model: Source, folder: str | os.PathLike[str], names: Mapping[str, str]) -> None:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise OfframpError(f"the export's folder must be a path, not {folder!r}")
    check_folder(folder, "the export")
    replaced = [Path(folder, name).resolve() for name in names]
    if isinstance(model, str | os.PathLike) and Path(model).resolve() in replaced:
        raise OfframpError(f"exporting to {folder} would replace the model itself; choose another folder")


def _without_camera(model: Prepared) -> Prepared:
    framing = model.camera.metadata.keys() - {"preprocess"}
    metadata = {key: value for key, value in model.metadata.items() if key not in framing}
    return replace(model, camera=plan_camera(None, model.imported, None, silent), metadata=metadata)


class _Exporting:
    """One export. Each exporter adds to `files`, `judged`, `scores` and `ends`, and then all are written together."""

    def __init__(self, source: Source, options: CompileOptions, listener: Notify, progress: Progress) -> None:
        self.source, self.options, self.listener, self.progress = source, options, listener, progress
        self.notices: list[str] = []
        self.model = prepare(source, options, self.notify)
        self.network = _without_camera(self.model)  # the files take the network's own inputs
        self.module = decode_blocks(simplify(self.model.imported))
        self.files: dict[str, bytes] = {}
        self.judged: dict[str, Judged] = {}
        self.scores: dict[str, Validation] = {}
        self.ends: dict[str, End] = {}
        self.calibration: Calibration | None = None
        self._for_the_chip: Lowered | None = None

    def notify(self, notice: str) -> None:
        if notice not in self.notices:
            self.notices.append(notice)
            self.listener(notice)

    def write(self, folder: Path, purposes: Mapping[str, str]) -> Export:
        """A SoC with several exporters gets the files of those that can take the model, and a notice for each other."""
        failures: dict[str, OfframpError] = {}
        for exporter in exporters_for(self.options.chip):
            try:
                self._add(exporter)
            except OfframpError as error:
                failures[", ".join(exporter.files)] = error
        if not self.files:
            raise next(iter(failures.values()))
        self._describe_ports()
        for names, why in failures.items():
            self.notify(f"{names} could not be written: {why}")
        with replacing_folder(folder, "the export", ours=[*purposes, *END_FOLDERS, record.FOLDER]) as new:
            for name, content in self.files.items():
                (new / name).write_bytes(content)
            for end in self.ends.values():
                self.progress("compiling C", 0, 1)
                end.build(new, self.options.cpu)
            legends = {name: one.shipped.legend for name, one in self.judged.items() if one.shipped}
            record.write_record(new, folder, self.source, self.options, self.network, legends, self.calibration)
        written = {name: purposes[name] for name in purposes if name in self.files}
        written |= {name: end.purpose for name, end in self.ends.items()}
        return Export(
            {folder / name: purpose for name, purpose in written.items()},
            tuple(self.notices),
            {folder / name: one.fidelity for name, one in self.judged.items()},
            {folder / name: score for name, score in self.scores.items()},
        )

    def _add(self, exporter: Exporter) -> None:
        lowered, score = self._build_for(exporter)
        for notice in lowered.notices:
            self.notify(notice)
        if (calibration := lowered.quantized.calibration) and calibration.float_layers:
            self.notify(f"calibration left {name_some(list(calibration.float_layers))} in floats, on the CPU")
        files = exporter.contents(lowered.quantized, self.options.chip, self.notify)
        self.progress("checking the export", 0, 1)
        judged = judge_files(files, exporter, lowered.quantized, self.network, score)
        for name in readable_models(exporter, files)[:1]:
            self.scores |= {name: score} if score else {}
            if shipped := judged[name].shipped:
                self.ends = {end.folder: end for end in ends_of(name, shipped, self.model)} | self.ends
        self.files |= files
        self.judged |= judged
        self.calibration = self.calibration or calibration

    def _lower(self, options: CompileOptions) -> Lowered:
        return self._as_given() if options is self.options else self._calibrate(options)

    def _calibrate(self, options: CompileOptions) -> Lowered:
        return pipeline.lower(self.module, self.model.samples, options, self.progress)

    def _as_given(self) -> Lowered:
        self._for_the_chip = self._for_the_chip or self._calibrate(self.options)
        return self._for_the_chip

    def _build_for(self, exporter: Exporter) -> tuple[Lowered, Validation | None]:
        """With validation data, what is scored is the file that each build would give."""
        options, source = self._options_for(exporter), self.network.imported
        if options.validation is None:
            return self._lower(options), None

        def shipped(lowered: Lowered) -> Module:
            files = exporter.contents(lowered.quantized, self.options.chip, silent)
            name = readable_models(exporter, files)[0]
            return runnable(read_back(name, files[name], exporter, lowered.quantized, source).module())

        task, recipe = self.network.task, self.network.recipe
        data = open_dataset(task, options.validation, input_ports(source), recipe, notify=self.notify)
        data = replace(data, samples=as_streams(data.samples)) if options.state else data
        return search_within_loss(options, self._lower, data, source, self.progress, shipped, exporter.widens)

    def _options_for(self, exporter: Exporter) -> CompileOptions:
        """A format with rules of its own gets its own calibration, unless an accelerator has set the rules."""
        options, rules = self.options, exporter.rules
        if options.chip.has_accelerator or rules is None or self._as_given().quantized.calibration is None:
            return options
        if self.model.samples is None:
            raise OfframpError("its format has other rules than the saved calibration; give --calibration too")
        names = ", ".join(exporter.files)
        self.notify(f"{names} is calibrated under its format's rules, so a bundle does not predict it")
        chip = replace(options.chip, numerics=rules.numerics, limits=rules.limits)
        return replace(options, soc=chip, saved_calibration=None)

    def _describe_ports(self) -> None:
        """Says how the exported model's inputs and outputs differ from the source's."""
        module = self.module
        if module.state:
            inputs, outputs = (", ".join(names[-len(module.state) :]) for names in port_names(module))
            self.notify(f"the model's state became the inputs {inputs} and the outputs {outputs}; feed each back")
        for name, length in module.lengths.items():
            self.notify(f"the output {name} is padded along axis {length.axis}, and {length.output} holds its length")
