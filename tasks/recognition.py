"""Chooses a detector's head. A head that the evidence leaves in doubt must be asked for."""

import msgspec

from offramp.errors import OfframpError
from offramp.frontends.metadata import Metadata
from offramp.tasks.data.ports import input_ports
from offramp.tasks.heads import ALIASES, HEADS, find_head, head_names
from offramp.tasks.heads.evidence import Evidence
from offramp.tasks.heads.head import Match
from offramp.tasks.heads.plugin import PLUGINS
from offramp.tasks.task import Json, Subject, require_head

# For each task that needs more than boxes: the role of that field, and what to call it.
_NEEDS = {"pose": ("keypoints", "key points"), "oriented": ("angle", "an angle for each box")}
_MOST_CELLS_FOR_PROTOTYPE = 5  # pixels along a side: prototypes are finer than any level that finds boxes


def find_prototypes(subject: Subject) -> tuple[int, int] | None:
    """Which output holds the maps that a YOLO mixes its masks from, and the axis along which they lie."""
    (width, height), shapes = subject.canvas["size"], [port.shape for port in subject.outputs]
    axes = (1, 3) if subject.canvas["layout"] == "NCHW" else (3, 1)
    maps = [
        (plane, at, axis)
        for at, shape in enumerate(shapes)
        for axis in (axes if len(shape) == 4 else ())
        if (plane := shape[2:] if axis == 1 else shape[1:3])[0] * width == plane[1] * height
    ]
    if not maps or len(shapes) < 2:
        return None
    plane, at, axis = max(maps, key=lambda entry: entry[0])
    others = [shape for other, shape in enumerate(shapes) if other != at]
    if all(len(shape) == 3 for shape in others):
        return None if any(shape[1:] == plane for shape in others) else (at, axis)  # a segmenter's scores and argmax
    # Cut before its decoding, a YOLO gives a map for each level too.
    alone = all(plane not in (shape[2:], shape[1:3]) for shape in others)
    return (at, axis) if alone and len(others) > 2 and width < plane[1] * _MOST_CELLS_FOR_PROTOTYPE else None


def recognise_head(subject: Subject, task: str, asked: str | None) -> Json:
    """The part of a task's `spec` that says how its model's outputs are decoded."""
    require_head(task, asked, head_names())
    prototypes, name = find_prototypes(subject), asked if asked in PLUGINS else ALIASES.get(asked or "", asked)
    evidence = _evidence(subject, task, prototypes)
    matches = _matches(evidence, name, subject.own)
    if not matches and prototypes and task != "segment":  # the finest map may be a level of the head after all
        matches = _matches(evidence := _evidence(subject, task, None), name, subject.own)
    usable = {head: match for head, match in matches.items() if _gives(match, task)}
    if matches and not usable:
        raise _wrong_task(subject, task, next(iter(matches.values())))
    certain = [head for head, match in usable.items() if match.certain]
    fitting = " or ".join(f"--head {head}" for head in certain or usable)
    if name is not None and name not in usable:
        raise subject.misfit(
            f"the head {name} does not fit the outputs, since it reads {find_head(name).expects}",
            f"Try {fitting}" if usable else "No other head fits either",
        )
    if not usable:
        known = "; ".join(f"{name}: {head.expects}" for name, head in HEADS.items())
        raise subject.misfit("no known head fits the outputs", f"A --plugin can add one to these: {known}")
    if name is None and len(certain) != 1:
        raise subject.misfit("the head cannot be told from the model", f"Say which it is with {fitting}")
    name = name or certain[0]
    filled = _size_input(subject) if name == "detr" and not usable[name].variant else {}
    layout: Json = msgspec.json.decode(msgspec.json.encode(usable[name]))
    return subject.canvas | layout | {"head": name, "filled": filled}


def _matches(evidence: Evidence, asked: str | None, own: Metadata) -> dict[str, Match]:
    heads = {asked: PLUGINS[asked]} if asked in PLUGINS else HEADS
    matches = {name: match for name, head in heads.items() if (match := head.match(evidence))}
    if not own.task or asked in PLUGINS:
        return matches
    # The model's file speaks against a head that finds other classes than it names, or misses the angle of its boxes.
    return {
        name: match
        for name, match in matches.items()
        if (not own.labels or match.classes in (None, len(own.labels)))
        and (own.task != "oriented" or "angle" in match.parts)
    }


def _evidence(subject: Subject, task: str, prototypes: tuple[int, int] | None) -> Evidence:
    own = subject.own
    if own.task == "classify":
        raise OfframpError(f"the model's metadata says that it classifies, so --task {task} does not fit it")
    return Evidence(
        subject.module,
        subject.canvas["size"],
        slots=[at for at in range(len(subject.outputs)) if not prototypes or at != prototypes[0]],
        names=subject.classes,
        task=own.task or task,
        exporter_head=own.head,
        point_shape=own.point_shape,
        coefficients=subject.outputs[prototypes[0]].shape[prototypes[1]] if prototypes else 0,
    )


def _gives(match: Match, task: str) -> bool:
    """A pose model or a segmenter also gives plain boxes. Turned boxes would be wrong as those."""
    return _NEEDS[task][0] in match.parts if task in _NEEDS else "angle" not in match.parts


def _wrong_task(subject: Subject, task: str, match: Match) -> OfframpError:
    right = next((other for other, (role, _) in _NEEDS.items() if role in match.parts), "detect")
    problem = f"--task {task} needs {_NEEDS[task][1]}" if task in _NEEDS else "the model's boxes are turned"
    return subject.misfit(problem, f"Use --task {right}")


def _size_input(subject: Subject) -> dict[str, int]:
    """The input that takes a photo's size, if there is one. Given a square, the order of its sides does not matter."""
    ports = [port for port in input_ports(subject.module) if port.shape in ((2,), (1, 2)) and port.scale is None]
    return {ports[0].name: max(subject.canvas["size"])} if len(ports) == 1 else {}
