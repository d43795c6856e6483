"""`offramp.compile`: the pipeline's stages in order, and what they leave in the bundle's folder."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from offramp import __version__, pipeline
from offramp.analysis.compare.provenance import CALIBRATION, record_source
from offramp.analysis.report import LayerError, Report, Validation, Widening, build_report, write_report
from offramp.analysis.report.samples import show_samples
from offramp.analysis.verification import verify_bundle
from offramp.debugging import LAYERS, DebugLog
from offramp.deploy.bundle import GRAPH_FILE, LIBRARY_FILE, PARAMS_FILE, read_bundle
from offramp.deploy.destination import TEMP_DIR, check_destination
from offramp.deploy.frames import Frame
from offramp.deploy.writer import write_bundle
from offramp.errors import OfframpError
from offramp.frontends import Source
from offramp.host import require_linux
from offramp.ir import Module
from offramp.ir.text import format_module
from offramp.max_loss import search_within_loss
from offramp.messages import Notify, Progress, describe_failure, silent
from offramp.options import CompileOptions
from offramp.pipeline import Lowered
from offramp.quantizer import Quantized
from offramp.reuse import simplify_for
from offramp.targets.cpu.codegen import generate
from offramp.tasks.camera import Camera, plan_camera
from offramp.tasks.data.labels import LabelSource
from offramp.tasks.data.ports import input_ports
from offramp.tasks.data.preprocess import Preprocess, Recipe, recipe_for
from offramp.tasks.data.samples import Samples, SampleSource
from offramp.tasks.planning import AnyTask
from offramp.tasks.scoring import open_dataset


def compile(
    model: Source,
    folder: str | os.PathLike[str],
    *,
    calibration: SampleSource | None = None,
    preprocess: Preprocess | None = None,
    labels: LabelSource | None = None,
    task: str | None = None,
    head: str | None = None,
    max_length: int | None = None,
    frame: Frame | str | None = None,
    library_name: str | None = None,
    soc: str | os.PathLike[str] = "am68a",
    target: str = "host",
    bits: int = 8,
    latency_budget: float | None = None,
    offload: bool = True,
    policy: str = "latency",
    max_subgraphs: int | None = None,
    deny: Sequence[str] = (),
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    outputs: Sequence[str] | None = None,
    signature: str | None = None,
    effort: str = "full",
    widen: Sequence[str] = (),
    saved_calibration: str | os.PathLike[str] | None = None,
    max_loss: float | None = None,
    validation: SampleSource | None = None,
    tap_all: bool = False,
    winograd: bool = True,
    tuning: str | os.PathLike[str] | None = None,
    tune: bool = False,
    debug_level: int | None = None,
) -> Report:
    """Compiles a model into a bundle in `folder`, and checks the bundle against the model.

    `model` is an ONNX, TFLite or IR text file, or what a `Builder` built. A float model needs `calibration`, some of
    its real inputs, unless `offload` is False. Nothing is printed: the report holds the notices and warnings. On any
    failure the previous bundle stays whole. docs/reference.md explains each keyword.
    """
    keywords = {name: value for name, value in locals().items() if name not in ("model", "folder")}
    return Compilation(model, CompileOptions(**keywords)).write(folder)


@dataclass
class Compilation:
    """One compile. `listener` hears each notice as it arises, and `progress` each step of the long stages."""

    source: Source
    options: CompileOptions
    listener: Notify = silent
    progress: Progress = silent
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
        options, debug = self.options, DebugLog(self.options.verbosity)

        self.progress("importing", 0, 1)
        imported = pipeline.import_source(self.source, options, self._notify)
        task = pipeline.choose_task(self.source, imported, options, self._notify)
        imported = task.with_defaults(imported)
        options = self.options = pipeline.with_own_preprocess(self.source, imported, options, self._notify)
        samples = pipeline.load_samples(imported, options, self._notify)
        metadata = self._metadata(imported, samples) | task.metadata
        camera = plan_camera(options.camera_frame, imported, metadata.get("preprocess"), self._notify)
        metadata |= camera.metadata
        debug.finished("import", imported)

        self.progress("partitioning", 0, 1)
        module = simplify_for(imported, options.quantizing.calibration)
        debug.finished("simplify", module)
        lowered, validation = self._lower(module, imported, task, samples, metadata.get("preprocess"), debug)
        quantized = lowered.quantized
        metadata["bits"] = int(lowered.options.bits)
        for notice in quantized.notices:
            self._notify(notice)

        self.progress("compiling C", 0, 1)
        whole = camera.attach(task.attach(quantized.module, camera.recipe, camera.size))
        program = generate(whole, options.cpu, options.kernels)
        debug.finished("generate")
        reports = []

        def finish(staged: Path) -> None:
            debug.finished("build")
            feeds = camera.frames_like(samples, imported)
            report = self._check_and_report(staged, imported, lowered, camera, feeds, validation, debug)
            write_report(report, staged / TEMP_DIR, show_samples(staged, task, imported, quantized.module, samples))
            reports.append(report)
            self._keep_for_people(staged, quantized, feeds)
            debug.finished("report")

        write_bundle(program, folder, metadata, finish)
        return reports[0]

    def _lower(
        self,
        module: Module,
        imported: Module,
        task: AnyTask,
        samples: Samples | None,
        recipe: Recipe | None,
        debug: DebugLog,
    ) -> tuple[Lowered, Validation | None]:
        def lower(options: CompileOptions) -> Lowered:
            return pipeline.lower(module, samples, options, self.progress, debug.finished)

        if self.options.validation is None:
            return lower(self.options), None
        data = open_dataset(task, self.options.validation, input_ports(imported), recipe, notify=self._notify)
        return search_within_loss(self.options, lower, data, imported, self.progress)

    @property
    def _name(self) -> str:
        """A file's name may hold bytes that are not text."""
        return (
            "model" if isinstance(self.source, Module) else os.fsencode(Path(self.source).name).decode(errors="replace")
        )

    def _notify(self, notice: str) -> None:
        if notice not in self._notices:
            self._notices.append(notice)
            self.listener(notice)

    def _metadata(self, module: Module, samples: Samples | None) -> dict[str, Any]:
        options = self.options
        metadata: dict[str, Any] = {"model": self._name, "offramp_version": __version__}
        metadata |= {"soc": options.chip.name}
        if options.library_name:
            metadata["library_name"] = options.library_name
        if options.preprocess:
            metadata["preprocess"] = recipe_for(options.preprocess, input_ports(module), self._notify)
        elif samples and samples.recipe:
            metadata["preprocess"] = samples.recipe
        return metadata

    def _check_and_report(
        self,
        staged: Path,
        imported: Module,
        lowered: Lowered,
        camera: Camera,
        samples: Samples | None,
        validation: Validation | None,
        debug: DebugLog,
    ) -> Report:
        self.progress("checking the bundle", 0, 1)
        quantized = lowered.quantized
        by_layer = (quantized.module.is_quantized and samples is not None) or self.options.verbosity >= LAYERS
        is_embedding = {"embed": True, "classify": False}.get(self.options.task or "")
        source, built = camera.attach(imported), camera.attach(quantized.module)
        fidelity, pairs = verify_bundle(staged, source, built, samples, by_layer, is_embedding)
        debug.save(staged / TEMP_DIR / "debug", pairs)
        debug.finished("verify")

        self.progress("writing the report", 0, 1)
        report = build_report(
            lowered.parts,
            model=self._name,
            notices=self._notices,
            target=self.options.cpu.name,
            quantized=quantized.module,
            widened=[Widening(one.layer, one.reason) for one in quantized.widened],
            fidelity=fidelity,
            validation=validation,
            layer_errors=[LayerError(p.layer.tensor, p.layer.total.sqnr_db, p.layer.added.sqnr_db) for p in pairs],
            memory=read_bundle(staged).metadata["memory"],
            files={name: (staged / name).stat().st_size for name in (GRAPH_FILE, LIBRARY_FILE, PARAMS_FILE)},
        )
        for notice in report.notices:
            self._notify(notice)
        return report

    def _keep_for_people(self, staged: Path, quantized: Quantized, samples: Samples | None) -> None:
        (staged / TEMP_DIR / "module.ir").write_text(format_module(quantized.module, constants=False), "utf-8")
        if quantized.calibration:
            quantized.calibration.save(staged / CALIBRATION)
        record_source(staged, self.source, pipeline.import_options(self.options), samples[0] if samples else None)
