"""The first stage of a compile: reads the model and the user's data, so that a mistake shows before the long stages."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offramp import __version__, pipeline
from offramp.frontends import Source
from offramp.ir import Module
from offramp.messages import Notify
from offramp.options import CompileOptions
from offramp.tasks.camera import Camera, plan_camera
from offramp.tasks.data.ports import input_ports
from offramp.tasks.data.preprocess import Recipe, recipe_for
from offramp.tasks.data.samples import Samples
from offramp.tasks.planning import AnyTask


@dataclass(frozen=True)
class Prepared:
    name: str
    imported: Module
    task: AnyTask
    camera: Camera
    samples: Samples | None
    recipe: Recipe | None
    metadata: dict[str, Any]  # for the bundle

    def whole(self, network: Module) -> Module:
        """From the camera's frame to the task's results. Both ends stay out of calibration."""
        return self.camera.attach(self.task.attach(network, self.camera.recipe, self.camera.size))


def prepare(source: Source, options: CompileOptions, notify: Notify) -> Prepared:
    imported = pipeline.import_source(source, options, notify)
    task = pipeline.choose_task(source, imported, options, notify)
    imported = task.with_defaults(imported)
    options = pipeline.with_own_preprocess(source, imported, options, notify)
    samples = pipeline.load_samples(imported, options, notify)
    recipe = samples.recipe if samples else None
    if options.preprocess:
        recipe = recipe_for(options.preprocess, input_ports(imported), notify)
    camera, name = plan_camera(options.camera_frame, imported, recipe, notify), _name_of(source)
    metadata: dict[str, Any] = {"model": name, "offramp_version": __version__, "soc": options.chip.name}
    metadata |= {key: value for key, value in (("library_name", options.library_name), ("preprocess", recipe)) if value}
    return Prepared(name, imported, task, camera, samples, recipe, metadata | task.metadata | camera.metadata)


def _name_of(source: Source) -> str:
    """A file's name may hold bytes that are not text."""
    return "model" if isinstance(source, Module) else os.fsencode(Path(source).name).decode(errors="replace")
