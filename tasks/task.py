"""What every task provides. A task is one file with one subclass, and a row in `planning.TASKS`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar, cast

import numpy as np
from PIL import Image

from offramp import ir
from offramp.deploy.vision.image import geometry
from offramp.deploy.vision.predictor import setting_inputs
from offramp.deploy.vision.results import Display, read_result
from offramp.deploy.vision.view import View
from offramp.errors import OfframpError
from offramp.frontends.metadata import Metadata
from offramp.ir import Array, Module, Value
from offramp.ir import builder as b
from offramp.messages import Notify, silent
from offramp.tasks.data.labels import Classes
from offramp.tasks.data.ports import Port, describe, input_ports, output_ports
from offramp.tasks.data.preprocess import Recipe
from offramp.tasks.data.samples import Sample
from offramp.tasks.region import REGION, REGION_TYPE, Region, whole_frame

Json = dict[str, Any]
Outputs = Mapping[str, Array]  # by name, trimmed to their valid lengths
Prediction = TypeVar("Prediction")
Truth = TypeVar("Truth")

VIEW = "view"  # the role of where a frame lies in its masks
COUNT = "count"  # the role of the valid length that all of a decoder's other results share, along their first axis
OVERFLOW = "overflow"  # the role of the flag that says that there were more results than the bound


@dataclass(frozen=True)
class Subject:
    """A source model whose head is to be recognised."""

    module: Module
    classes: int | None = None  # how many names there are for its classes, if any
    max_length: int | None = None  # the most detections to keep, if the user said
    own: Metadata = field(default_factory=Metadata)
    known_canvas: Json | None = None  # of a model whose input has given way to a camera's frame

    @cached_property
    def outputs(self) -> list[Port]:
        return output_ports(self.module)

    @cached_property
    def canvas(self) -> Json:
        """The `size` (width, height) and `layout` of the one image that the model takes."""
        if self.known_canvas:
            return {key: self.known_canvas[key] for key in ("size", "layout")}
        for port in input_ports(self.module):
            try:
                layout, height, width, _ = geometry(port.shape)
            except ValueError:
                continue
            if len(port.shape) == 4 and port.shape[0] > 1:
                raise OfframpError(f"this task takes one image at a time, but the input is {describe(port)}")
            if len(port.shape) > 2:
                return {"size": [width, height], "layout": layout}
        raise OfframpError("this task needs a model that takes an image, and none of its inputs has that shape")

    def misfit(self, problem: str, remedy: str) -> OfframpError:
        return OfframpError(f"{problem}: the model gives {', '.join(map(describe, self.outputs))}. {remedy}")


class Decoder:
    """The graph that a task adds to a model, while it is being built."""

    def __init__(self, module: Module, frame_size: Sequence[int] | None, defaults: Mapping[str, float]) -> None:
        self.module, self._defaults = module, defaults
        self.frame_size = frame_size  # of the camera's frames, if the bundle takes those
        self.region: Region | None = None
        self.settings: dict[str, tuple[Value, Array]] = {}

    def setting(self, role: str) -> Value:
        """A number that can change at run time. It becomes an optional input."""
        self.settings[role] = ir.parameter(ir.TensorType((1,))), np.array([self._defaults[role]], np.float32)
        return b.reshape(self.settings[role][0], ())

    def placed(self, points: Value) -> Value:
        """[..., 2], from the pixels of the model's input to those that results are in."""
        return self.region.to_frame(points) if self.region else points


@dataclass(frozen=True)
class Labelling:
    """Where a data set's labels may be."""

    data: Any  # what the samples were read from
    labels: Any = None
    offset: int = 0  # added to the data's class numbers
    notify: Notify = silent


class Task(ABC, Generic[Prediction, Truth]):
    """What a model's outputs mean: how they are decoded, scored and shown.

    `spec` is the `task` entry of a bundle's metadata, and `ports` are the source model's outputs.
    """

    name: ClassVar[str]
    metrics: ClassVar[Mapping[str, str]] = {}  # the title of each key of `figures`; the first is the task's own
    agreement_title: ClassVar[str]
    default_settings: ClassVar[Mapping[str, float]] = {}
    scoring_settings: ClassVar[Mapping[str, float]] = {}
    annotated: ClassVar[bool] = False  # its labels are in files of their own, not in the samples' names

    def __init__(self, spec: Json, ports: Sequence[Port], labels: Sequence[str] = ()) -> None:
        self.spec, self.ports, self.labels = spec, ports, labels

    # Decoding

    @classmethod
    @abstractmethod
    def recognise(cls, subject: Subject, head: str | None) -> Json:
        """The `spec` for a model: all that `decode` needs to know of it."""

    def decode(self, decoder: Decoder) -> dict[str, Value]:
        """The outputs to add to the bundle, by role."""
        return {}

    def read(self, outputs: Outputs, view: View | None) -> Prediction:
        """One of `deploy.vision.results`. `view` is None for a model that takes no image."""
        return cast(Prediction, read_result(self.spec, self.ports, outputs, view, self.name == "classify"))

    def makes_sense(self, prediction: Prediction, where: str) -> bool:
        """Raises an error if the source model's result shows its head to be misread. False if it shows nothing."""
        return True

    # The metric

    def truths(self, samples: Sequence[Sample], labelling: Labelling) -> dict[int, Truth] | None:
        """The labels, by sample. Those left out are not scored. None if the data has no labels."""
        return None

    def titles(self, truths: Sequence[Truth]) -> Mapping[str, str]:
        """Those of `metrics` that these labels allow."""
        return self.metrics

    def figures(self, truths: Sequence[Truth], predictions: Sequence[Prediction]) -> dict[str, float]:
        """Fractions, under the keys of `titles`."""
        return {}

    def review(self, truths: Sequence[Truth], predictions: Sequence[Prediction], labelling: Labelling) -> None:
        """Tells the user if the labels seem not to be the model's."""
        return

    @abstractmethod
    def agreement(self, reference: Sequence[Prediction], predictions: Sequence[Prediction]) -> float:
        """A fraction that stands in for the metric on data with no labels. It is 1 if the two are the same."""

    # Showing

    @property
    def display(self) -> Display:
        return Display(self.labels)

    def paint(self, picture: Image.Image, prediction: Prediction) -> Image.Image:
        """`picture` is the photo, at any scale."""
        return picture

    # What all tasks share

    @property
    def metadata(self) -> Json:
        entries = {"task": self.spec, "labels": list(self.labels)}
        return {key: value for key, value in entries.items() if value}

    @property
    def defaults(self) -> dict[str, float]:
        return {**self.default_settings, **self.spec.get("settings", {})}

    def classes(self, labelling: Labelling) -> Classes:
        count = self.spec["classes"] or len(self.labels) or None
        return replace(classes_of(self.spec), names=self.labels, count=count, offset=labelling.offset)

    def settings(self, wanted: Mapping[str, float | None], notify: Notify = silent) -> dict[str, Array]:
        return setting_inputs(self.spec, wanted, notify)

    def view(self, sample: Sample, recipe: Recipe | None) -> View | None:
        """An array stands for a photo of the input's own size."""
        if (canvas := self.spec.get("size")) is None:
            return None
        if sample.photo is None:
            return View.of({}, canvas, canvas)
        return View.of(recipe or {}, sample.photo.size, canvas, sample.photo.frame, sample.photo.region())

    def draw(self, sample: Sample, prediction: Prediction, longest_side: int | None = None) -> Image.Image | None:
        """None if the sample is not a picture."""
        if sample.photo is None:
            return None
        picture = sample.photo.open()
        if longest_side:
            picture.thumbnail((longest_side, longest_side))
        return self.paint(picture, prediction)

    def with_defaults(self, module: Module) -> Module:
        """The model, with the inputs that the task fills in made optional."""
        filled = {
            name: np.full(module.inputs[name].shape, value, module.inputs[name].type.storage)
            for name, value in self.spec.get("filled", {}).items()
        }
        return replace(module, defaults={**module.defaults, **filled})

    def attach(self, module: Module, recipe: Recipe | None = None, frame_size: Sequence[int] | None = None) -> Module:
        """The model with the decoder after it. Its own inputs and outputs stay, and stay first.

        This comes after quantization, so the decoder is float CPU code that calibration never sees. With `frame_size`,
        boxes are in the pixels of such a frame.
        """
        decoder, region = Decoder(module, frame_size, self.defaults), ir.parameter(REGION_TYPE)
        with ir.originating_from(ir.Origin(f"{self.name} head", "Decode")):
            if frame_size and "size" in self.spec:
                decoder.region = Region(region, recipe or {}, self.spec["size"])
            results = self.decode(decoder)
            if decoder.region and results.keys() & {"masks", "class_map"}:
                results[VIEW] = decoder.region.view()
        if not results:
            return module
        names = _port_names([*decoder.settings, *results], module)
        self.spec["inputs"] = {role: names[role] for role in decoder.settings}
        self.spec["outputs"] = {role: names[role] for role in results if role not in (COUNT, OVERFLOW)}
        if frame_size and decoder.region:  # the camera stage will share it
            decoder.settings[REGION], names[REGION] = (region, whole_frame(frame_size)), REGION
        return _extended(self.with_defaults(module), decoder.settings, results, names)


def classes_of(spec: Json) -> Classes:
    return Classes(count=spec.get("classes"), highest=spec.get("highest_class"), from_one=spec.get("head") == "ssd")


def _port_names(roles: Sequence[str], module: Module) -> dict[str, str]:
    prefix = "task_"
    while any(name.startswith(prefix) for name in (*module.input_names, *module.output_names)):
        prefix += "_"
    return {role: prefix + role for role in roles}


def _extended(
    module: Module, settings: Mapping[str, tuple[Value, Array]], results: Mapping[str, Value], names: Mapping[str, str]
) -> Module:
    """New inputs go before the state, and new outputs before the bookkeeping, of which the count becomes the first."""
    roles = sorted((role for role in results if role != OVERFLOW), key=lambda role: role == COUNT)
    params = [ir.set_label(param, names[role]) for role, (param, _) in settings.items()]
    outputs = list(zip(module.output_names, module.outputs, strict=True))
    outputs[module.visible_outputs : module.visible_outputs] = [
        (names[role], ir.set_label(results[role], names[role])) for role in roles
    ]
    overflow = module.overflow
    if OVERFLOW in results and overflow:  # the flag comes last
        outputs[-1] = (
            overflow,
            ir.set_label(outputs[-1][1] | b.reshape(results[OVERFLOW], outputs[-1][1].shape), overflow),
        )
    elif OVERFLOW in results:
        overflow = names[OVERFLOW]
        outputs.append((overflow, ir.set_label(results[OVERFLOW], overflow)))
    main, inputs = module.main, len(module.input_names)
    values = [*(value for _, value in outputs), *main.results[len(module.output_names) :]]
    lengths = {names[role]: ir.ValidLength(0, names[COUNT]) for role in roles[:-1] if COUNT in results and role != VIEW}
    return replace(
        module,
        main=ir.Function(main.name, (*main.params[:inputs], *params, *main.params[inputs:]), values),
        input_names=(*module.input_names, *(names[role] for role in settings)),
        output_names=tuple(name for name, _ in outputs),
        defaults={**module.defaults, **{names[role]: default for role, (_, default) in settings.items()}},
        lengths={**module.lengths, **lengths},
        overflow=overflow,
    )


def require_head(task: str, head: str | None, heads: Sequence[str]) -> None:
    if head is not None and head not in heads:
        known = f"its heads are {', '.join(heads)}" if heads else "it takes none"
        raise OfframpError(f"{head!r} is not a head of the task {task}; {known}")
