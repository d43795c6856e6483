"""Loads the model and the user's data, so that a mistake shows before the long stages."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from offramp import __version__, frontends, quantizer
from offramp.analysis.verdict import FEWEST_SAMPLES, Judge, hold_out, samples_to_judge
from offramp.errors import OfframpError
from offramp.frontends import ImportOptions, Source
from offramp.frontends.fingerprint import fingerprint
from offramp.frontends.identity import identify
from offramp.frontends.metadata import read_metadata
from offramp.ir import Module, verify
from offramp.ir.passes import simplify
from offramp.messages import Notify, silent
from offramp.options import CompileOptions
from offramp.partitioner import Partition
from offramp.partitioner.estimates import Ends, ends_of
from offramp.pipeline import partition_model
from offramp.streams.frames import as_streams, hold_out_stream
from offramp.streams.ports import check_ports
from offramp.streams.shapes import in_shapes_of, open_mixture
from offramp.tasks.camera import Camera, plan_camera
from offramp.tasks.data.ports import input_ports
from offramp.tasks.data.preprocess import Recipe, recipe_for, settled
from offramp.tasks.data.samples import Samples, for_calibration, open_samples
from offramp.tasks.planning import AnyTask, bounds_detections, check_alike, plan_task
from offramp.tasks.scoring import check_head


@dataclass(frozen=True)
class Prepared:
    name: str
    imported: Module
    task: AnyTask
    camera: Camera
    samples: Samples | None  # to calibrate on
    held_out: Samples | None  # to judge by
    recipe: Recipe | None
    metadata: dict[str, Any]  # for the bundle
    others: tuple[tuple[Module, AnyTask], ...] = ()  # the entries after `imported`
    saved: quantizer.Calibration | None = None

    @cached_property
    def entries(self) -> list["Prepared"]:
        """Each entry alone, with samples of its own shapes."""
        if not self.others:
            return [self]
        judged = self.held_out or self.samples
        return [
            replace(self, imported=one, task=task, others=(), samples=None, held_out=in_shapes_of(one, judged))
            for one, task in ((self.imported, self.task), *self.others)
        ]

    @cached_property
    def frames(self) -> Samples | None:
        """As the bundle takes them: the held-out samples, or else any."""
        return self.camera.frames_like(self.held_out or self.samples, self.imported)

    def judge(self, calibrated: bool = True) -> Judge:
        """Where nothing was `calibrated`, any sample will do."""
        source = self.camera.attach(self.imported)
        frames = self.held_out if calibrated and not self.held_out else self.frames
        return Judge(source, self.whole(self.imported), self.task, frames, self.saved.ranges if self.saved else {})

    def whole(self, network: Module) -> Module:
        """From the camera's frame to the task's results. Both ends stay out of calibration."""
        return self.camera.attach(self.task.attach(network, self.camera.recipe, self.camera.size))

    def ends(self, parts: Partition) -> Ends:
        """What those two add to the estimate."""
        return ends_of(parts.module, self.camera.attach(parts.module), self.whole(parts.module), parts.soc)


def import_options(options: CompileOptions, notify: Notify = silent) -> ImportOptions:
    return ImportOptions(
        options.shapes[0],
        options.outputs,
        notify,
        signature=options.signature,
        max_length=None if bounds_detections(options.task) else options.max_length,
        constants=options.constants or {},
        state=options.state or {},
        context=options.context,
    )


def import_entries(source: Source, options: CompileOptions, notify: Notify = silent) -> tuple[Module, ...]:
    """The model at each of its shapes. They share one calibration, which knows them by the first one's digests."""
    chosen = import_options(options, notify)
    modules = [frontends.import_source(source, replace(chosen, input_shapes=shapes)) for shapes in options.shapes]
    module = Module.join([entry for one in modules for entry in one.entries])
    if len(modules) > 1:
        verify(module)
    check_ports(modules[0], options, notify)
    if options.calibration is not None or options.saved_calibration is not None:
        module = replace(module, digests=identify(source, modules[0], chosen))
    return module.entries


def load_source(source: Source, options: CompileOptions, notify: Notify = silent) -> Module:
    """The first entry."""
    return simplify(import_entries(source, options, notify)[0])


def with_own_preprocess(source: Source, module: Module, options: CompileOptions, notify: Notify) -> CompileOptions:
    """The options, with what the user left out of `preprocess` taken from a saved calibration or the model's file."""
    saved = calibration.preprocess if (calibration := options.quantizing.calibration) else None
    stated = settled(options.preprocess, read_metadata(source), saved, input_ports(module), notify)
    return options if stated is options.preprocess else replace(options, preprocess=stated)


def choose_task(source: Source, module: Module, options: CompileOptions, notify: Notify = silent) -> AnyTask:
    own, settings = read_metadata(source), {"min_score": options.min_score, "max_overlap": options.max_overlap}
    return plan_task(module, options.task, options.head, options.labels, own, options.max_length, notify, settings)


def load_samples(
    module: Module, options: CompileOptions, notify: Notify = silent, others: Sequence[Module] = ()
) -> Samples | None:
    """The calibration data, if any was given."""
    source, ports = options.calibration, input_ports(module)
    if source is None:
        return None
    samples = open_mixture(
        source, [module, *others], partial(open_samples, preprocess=options.preprocess, notify=notify)
    )
    samples = as_streams(samples) if options.state else samples
    if not options.calibrates:
        return samples
    return for_calibration(
        samples, ports, str(source) if isinstance(source, str | os.PathLike) else "the calibration data"
    )


def prepare(source: Source, options: CompileOptions, notify: Notify) -> Prepared:
    imported, *others = import_entries(source, options, notify)
    task = choose_task(source, imported, options, notify)
    tasks = [choose_task(source, other, options) if options.task else task for other in others]
    if options.task and others:
        check_alike([task, *tasks], [imported, *others])
    imported, others = task.with_defaults(imported), list(map(task.with_defaults, others))
    options = with_own_preprocess(source, imported, options, notify)
    samples = load_samples(imported, options, notify, others)
    if samples:
        check_head(task, imported, samples, notify)
    recipe = samples.recipe if samples else None
    if options.preprocess:
        recipe = recipe_for(options.preprocess, input_ports(imported), notify)
    camera, name = plan_camera(options.camera_frame, imported, recipe, notify), name_of(source)
    samples, held_out = _split(camera.as_seen(samples, imported), imported, options)
    optional = {
        "library_name": options.library_name,
        "preprocess": recipe,
        "source": not isinstance(source, Module) and fingerprint(Path(source), imported, import_options(options)),
        "context": imported.context,
        "streams": bool(options.state),
        "other_tasks": options.task and [one.spec for one in tasks],
    }
    metadata: dict[str, Any] = {"model": name, "offramp_version": __version__, "soc": options.chip.name}
    metadata |= {key: value for key, value in optional.items() if value} | task.metadata | camera.metadata
    entries, saved = tuple(zip(others, tasks, strict=True)), options.quantizing.calibration
    return Prepared(name, imported, task, camera, samples, held_out, recipe, metadata, entries, saved)


def _split(samples: Samples | None, imported: Module, options: CompileOptions) -> tuple[Samples | None, Samples | None]:
    """The samples to calibrate on, and those to judge by."""
    if not samples:
        return None, None
    kept, held_out = (hold_out_stream if samples.starts else hold_out)(samples, imported)
    if not options.calibrates:
        return samples, held_out if samples.starts else samples.spread(samples_to_judge(imported))
    if not held_out:
        _require_enough_samples(imported, options, len(samples))
    return kept, held_out


def _require_enough_samples(imported: Module, options: CompileOptions, count: int) -> None:
    """Fitting weights to very few samples looks accurate on those alone, and leaves none to show otherwise."""
    if options.saved_calibration is not None:
        return
    if options.effort == "minmax" or isinstance(options.effort, quantizer.Recipe):  # as TI's scripts give it
        return
    with_samples, without = (partition_model(simplify(imported), options, calibrated) for calibrated in (True, False))
    if len(with_samples.subgraph_of) > len(without.subgraph_of):
        raise OfframpError(
            f"calibration needs {FEWEST_SAMPLES} samples or more, so that the result can be judged on one that it has "
            f"not seen, and has {count}; give more, or --effort minmax to go unchecked"
        )


def name_of(source: Source) -> str:
    """A file's name may hold bytes that are not text."""
    return "model" if isinstance(source, Module) else os.fsencode(Path(source).name).decode(errors="replace")
