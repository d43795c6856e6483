"""`offramp.compile`: the pipeline's stages in order, and what they leave in the bundle's folder."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from offramp.analysis.compare.layers import Pair
from offramp.analysis.compare.provenance import CALIBRATION, record_source
from offramp.analysis.report import Fidelity, LayerError, Report, Validation, Widening, build_report, write_report
from offramp.analysis.report.samples import show_samples
from offramp.analysis.verification import layers_fit_in_memory, verify_bundle
from offramp.config import record_config
from offramp.debugging import LAYERS, DebugLog
from offramp.deploy.firmware.writer import write_firmware
from offramp.deploy.formats.destination import TEMP_DIR, check_destination
from offramp.deploy.loader.bundle import GRAPH_FILE, read_bundle
from offramp.deploy.writer import write_bundle
from offramp.errors import OfframpError
from offramp.frontends import Source
from offramp.frontends.in_memory import AnyModel, HeldModel, as_source
from offramp.host import require_linux
from offramp.ir import Module
from offramp.ir.passes import simplify
from offramp.ir.text import format_module
from offramp.loading import Prepared, import_options, prepare
from offramp.max_loss import search_within_loss
from offramp.messages import Notify, Progress, describe_failure, silent
from offramp.options import CompileOptions, listing_keywords, options_for
from offramp.partitioner.estimates import on_core
from offramp.pipeline import Lowered
from offramp.streams.entries import lower_entries
from offramp.streams.frames import as_streams
from offramp.streams.shapes import packed_alike
from offramp.targets.cpu.codegen import generate
from offramp.targets.cpu.cortex_m.targets import Microcontroller
from offramp.tasks.data.ports import input_ports
from offramp.tasks.data.samples import Feed
from offramp.tasks.scoring import open_dataset


@listing_keywords
def compile(model: AnyModel, folder: str | os.PathLike[str], *, example_inputs: Any = None, **keywords: Any) -> Report:
    """Compiles a model into a bundle in `folder`, and checks the bundle against the model.

    `model` is an ONNX, TFLite, .pt2 or IR text file, or the same in memory, or what a `Builder` built, or a
    `torch.nn.Module` with its `example_inputs`. A float model needs `calibration`, some of its real inputs, unless
    `offload` is False.

    Nothing is printed: the report holds the notices and warnings. On any failure the previous bundle stays whole.
    docs/reference.md explains each keyword.
    """
    return Compilation(as_source(model, example_inputs), options_for("compile", keywords)).write(folder)


@dataclass
class Compilation:
    """One compile. `listener` hears each notice as it arises, and `progress` each step of the long stages."""

    source: Source
    options: CompileOptions
    listener: Notify = silent
    progress: Progress = silent
    plugins: Sequence[str] = ()  # the files that were loaded for it, to record
    _notices: list[str] = field(default_factory=list)

    def write(self, folder: str | os.PathLike[str]) -> Report:
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
            raise OfframpError(f"the bundle's folder must be a path, not {folder!r}")
        require_linux("compiling")
        try:
            check_destination(folder)
            return self._write(folder)
        except (OSError, MemoryError) as error:
            raise OfframpError(describe_failure(error)) from error

    def _write(self, folder: str | os.PathLike[str]) -> Report:
        debug = DebugLog(self.options.verbosity)
        self.progress("importing", 0, 1)
        model = prepare(self.source, self.options, self._notify)
        debug.finished("import", model.imported)

        self.progress("partitioning", 0, 1)
        entries, validation = self._lower(model, debug)
        lowered = entries[0]
        for notice in lowered.quantized.notices:
            self._notify(notice)

        self.progress("compiling C", 0, 1)
        options, pairs = self.options, zip(model.entries, entries, strict=True)
        whole = Module.join([one.whole(entry.quantized.module) for one, entry in pairs])
        metadata = model.metadata | {"bits": int(lowered.options.bits)}
        reports = []

        def finish(staged: Path) -> None:
            debug.finished("build")
            reports.append(self._check_and_report(staged, Path(folder), model, entries, validation, debug))
            debug.finished("report")

        if isinstance(options.cpu, Microcontroller):
            write_firmware(whole, options.cpu, folder, metadata, finish, options.kernels, options.ram, options.flash)
        else:
            program = generate(whole, options.cpu, packed_alike(options.kernels) if whole.others else options.kernels)
            debug.finished("generate")
            write_bundle(program, folder, metadata, finish)
        return reports[0]

    def _lower(self, model: Prepared, debug: DebugLog) -> tuple[list[Lowered], Validation | None]:
        """Each entry. Validation data has the shapes of the first."""
        modules = [simplify(entry.imported) for entry in model.entries]
        debug.finished("simplify", modules[0])
        tried: list[list[Lowered]] = []

        def lower(options: CompileOptions) -> Lowered:
            tried.append(lower_entries(modules, model.samples, options, self.progress, debug.finished))
            return tried[-1][0]

        if self.options.validation is None:
            lower(self.options)
            return tried[0], None
        ports = input_ports(model.imported)
        data = open_dataset(model.task, self.options.validation, ports, model.recipe, notify=self._notify)
        data = replace(data, samples=as_streams(data.samples)) if self.options.state else data
        best, validation = search_within_loss(self.options, lower, data, model.imported, self.progress)
        return next(entries for entries in tried if entries[0] is best), validation

    def _notify(self, notice: str) -> None:
        if notice not in self._notices:
            self._notices.append(notice)
            self.listener(notice)

    def _verify(
        self, staged: Path, prepared: Prepared, entries: list[Lowered], validation: Validation | None, kept: Feed | None
    ) -> tuple[Fidelity, list[Pair]]:
        """The first entry's verdict with every entry's warnings, and its layers on the sample `kept`."""
        (model, *others), quantized = prepared.entries, entries[0].quantized
        is_lossy = quantized.module.is_quantized and prepared.samples is not None
        by_layer = (is_lossy and layers_fit_in_memory(quantized.module)) or self.options.verbosity >= LAYERS
        judge = model.judge(quantized.calibration is not None)
        compared = (kept or next(iter(judge.feeds), None)) if by_layer else None
        fidelity, pairs = verify_bundle(staged, model.whole(quantized.module), judge, validation, compared)
        warnings = list(fidelity.warnings)
        for other, entry in zip(others, entries[1:], strict=True):
            verdict, _ = verify_bundle(staged, other.whole(entry.quantized.module), other.judge(), None, None)
            shapes = ", ".join(f"{name} {list(value.shape)}" for name, value in other.imported.inputs.items())
            warnings += [f"at {shapes}: {text}" for text in verdict.warnings]
        return replace(fidelity, warnings=tuple(warnings)), pairs

    def _check_and_report(
        self,
        staged: Path,
        folder: Path,
        prepared: Prepared,
        entries: list[Lowered],
        validation: Validation | None,
        debug: DebugLog,
    ) -> Report:
        self.progress("checking the bundle", 0, 1)
        model, lowered, quantized = prepared.entries[0], entries[0], entries[0].quantized
        kept = model.frames[0] if model.frames else None
        fidelity, pairs = self._verify(staged, prepared, entries, validation, kept)
        debug.save(staged / TEMP_DIR / "debug", pairs)
        debug.finished("verify")

        self.progress("writing the report", 0, 1)
        report = build_report(
            parts := on_core(lowered.parts, self.options.cpu),
            ends=model.ends(parts),
            model=model.name,
            notices=self._notices,
            target=self.options.cpu.name,
            quantized=quantized.module,
            widened=[Widening(one.layer, one.reason) for one in quantized.widened],
            fidelity=fidelity,
            validation=validation,
            layer_errors=[LayerError(p.layer.tensor, p.layer.total.sqnr_db, p.layer.added.sqnr_db) for p in pairs],
            memory=(bundle := read_bundle(staged)).metadata["memory"],
            files={name: (staged / name).stat().st_size for name in (GRAPH_FILE, *bundle.files)},
        )
        for notice in report.notices:
            self._notify(notice)
        shown = show_samples(staged, model.task, model.imported, quantized.module, model.held_out or model.samples)
        write_report(report, staged / TEMP_DIR, shown)
        (staged / TEMP_DIR / "module.ir").write_text(format_module(quantized.module, constants=False), "utf-8")
        if quantized.calibration:
            replace(quantized.calibration, preprocess=model.recipe).save(staged / CALIBRATION)
        path = record_source(staged, folder, self.source, import_options(self.options), kept)
        if isinstance(self.source, HeldModel):
            path = self.source.made_from or path
        record_config(staged, folder, path, self.plugins, self.options, lowered.options)
        return report
