"""Chooses a model's task at compile time, and finds it again in a bundle."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from offramp.deploy.loader.bundle import Bundle
from offramp.deploy.vision.ports import class_count
from offramp.errors import OfframpError
from offramp.frontends.metadata import Metadata
from offramp.ir import Module, Shape
from offramp.messages import Notify, silent
from offramp.tasks.classify import Classify
from offramp.tasks.data.labels import Classes, LabelSource, read_labels
from offramp.tasks.data.ports import Port
from offramp.tasks.detect import Detect
from offramp.tasks.embed import Embed
from offramp.tasks.oriented import Oriented
from offramp.tasks.pose import Pose
from offramp.tasks.segment import Instances, Segment
from offramp.tasks.task import Json, Subject, Task, classes_of
from offramp.tasks.tensors import Tensors

AnyTask = Task[Any, Any]
TASKS: dict[str, type[AnyTask]] = {task.name: task for task in (Classify, Detect, Segment, Pose, Oriented, Embed)}


def bounds_detections(name: str | None) -> bool:
    """Whether `max_length` is the task's, and so cuts nothing inside the model."""
    return name in TASKS and TASKS[name].annotated


def plan_task(
    module: Module,
    name: str | None = None,
    head: str | None = None,
    labels: LabelSource | None = None,
    own: Metadata | None = None,
    max_length: int | None = None,
    notify: Notify = silent,
    settings: Mapping[str, float | None] | None = None,
) -> AnyTask:
    """`own` is what the model's file says. Its names serve where the user gives none and they fit."""
    if name not in (None, *TASKS):
        raise OfframpError(f"task must be one of {', '.join(TASKS)}, not {name!r}")
    if name is None and head is not None:
        raise OfframpError("a head belongs to a task; say which with --task (task=)")
    if not isinstance(labels, str | os.PathLike | None):
        labels = list(labels)  # they are read twice
    own = own or Metadata()
    named = own.labels if labels is None else read_labels(labels, Classes(), silent)
    subject = Subject(module, len(named) or None, max_length, own)
    spec: Json = {"name": name} | TASKS[name].recognise(subject, head) if name else {}
    classes = spec.get("classes") if name else class_count(subject.outputs)
    # A single map of scores stands for two classes, and only the second may have a name.
    lone = spec.get("variant") in ("probability", "logit") and len(named) == 1
    if labels is not None:
        named = read_labels(labels, replace(classes_of(spec), count=1 if lone else classes), notify)
    elif named and (lone or len(named) == classes or (name and TASKS[name].annotated and classes is None)):
        notify(f"the names of the classes are taken from the model's metadata: {', '.join(named[:3])}, ...")
    else:
        named = []
    task = task_for(spec, subject.outputs, ["background", *named] if lone else named)
    given = {role: float(value) for role, value in (settings or {}).items() if value is not None}
    if given and not task.default_settings:
        raise OfframpError(f"{min(given)} is a threshold on detections; give it with a --task that makes them")
    if given:
        spec["settings"] = given
    task.attach(module)  # names the ports that the task adds
    task.settings(given, notify)
    return task


def check_alike(tasks: Sequence[AnyTask], entries: Sequence[Module]) -> None:
    """Each entry has a decoder for its own size, but a bundle has one set of ports and their defaults."""
    wholes = [task.attach(entry) for task, entry in zip(tasks, entries, strict=True)]
    shared = [
        (whole.output_names, whole.overflow, *map(task.spec.get, ("head", "classes", "filled")))
        for task, whole in zip(tasks, wholes, strict=True)
    ]
    # The C API finds the size that masks belong to by the shapes of the outputs.
    sizes: dict[tuple[Shape, ...], list[int]] = {}
    mistakable = any(
        sizes.setdefault(tuple(value.shape for value in whole.outputs), task.spec["size"]) != task.spec["size"]
        for task, whole in zip(tasks, wholes, strict=True)
        if isinstance(task, Instances)
    )
    if mistakable or any(one != shared[0] for one in shared):
        raise OfframpError(
            f"the task {tasks[0].name!r} gives unlike results at these shapes; compile a bundle for each"
        )


def task_of(bundle: Bundle, labels: LabelSource | None = None) -> AnyTask:
    """With no task stored, `labels` that name each score of the first output show a model to be a classifier."""
    spec = bundle.metadata.get("task", {})
    if spec and spec["name"] not in TASKS:
        raise OfframpError(f"{bundle.folder} is for the task {spec['name']!r}, which needs a newer Offramp")
    added = spec.get("outputs", {}).values()
    ports = [port for port in bundle.visible_outputs if port.name not in added]
    if labels is not None and not spec and class_count(ports[:1]):
        return task_for(spec, ports, read_labels(labels, Classes(count=class_count(ports)), silent))
    return task_for(spec, ports, bundle.metadata.get("labels", []))


def task_for(spec: Json, ports: Sequence[Port], labels: Sequence[str]) -> AnyTask:
    """With no task named, one vector of scores is taken for a classifier's."""
    if not spec:
        return (Classify if class_count(ports, labels) else Tensors)(spec, ports, labels)
    return (Instances if "prototypes" in spec else TASKS[spec["name"]])(spec, ports, labels)
