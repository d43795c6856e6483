"""Everything that a user can choose about a compile, in one list, and checked before any work starts."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, TypeVar

from numpy.typing import ArrayLike

from offramp.deploy.loader.bundle import is_library_name
from offramp.deploy.loader.frames import Frame, as_frame
from offramp.errors import OfframpError
from offramp.keywords import (
    FILE,
    NAMES,
    SWITCH,
    Keyword,
    Kind,
    as_names,
    checked_later,
    instance,
    keyword,
    number,
    one_of,
    whole,
)
from offramp.quantizer import Calibration, QuantizeOptions, Recipe
from offramp.streams.keywords import UNCALIBRATED_DECODER, Shapes, is_pairs, is_shapes
from offramp.targets.cpu.cortex_m.targets import MICROCONTROLLERS
from offramp.targets.cpu.target import TARGET_NAMES, Target, find_target
from offramp.targets.cpu.tuned import KernelOptions
from offramp.targets.cpu.tuned.tuning import Tuner
from offramp.targets.soc import Soc, load_soc
from offramp.tasks.data.labels import LabelSource
from offramp.tasks.data.preprocess import Preprocess
from offramp.tasks.data.samples import SampleSource

F = TypeVar("F", bound=Callable[..., Any])

_OF_CALIBRATION = ("bits", "latency_budget", "widen", "saved_calibration", "max_loss")
DEBUG_LEVELS = range(5)
DEBUG_VARIABLE = "TIDL_RELAY_IMPORT_DEBUG"


@dataclass(frozen=True, kw_only=True)
class CompileOptions:
    """The keywords of `offramp.compile`, which docs/reference.md explains."""

    # fmt: off
    # The model
    input_shapes: Shapes | Sequence[Shapes] | None = keyword(
        None, Kind("a mapping from input name to shape, or a list of them", is_shapes, dict), "NAME=SHAPE",
        "Fix an input's open extents, as in image=1,3,224,224; repeatable. A / parts several.", also="check export")
    constants: Mapping[str, ArrayLike] | None = keyword(
        None, instance(Mapping, "a mapping from input name to value", dict), "NAME=VALUE",
        "Fix an input's value, as in sr=16000; repeatable.", also="check export")
    state: Mapping[str, str] | None = keyword(
        None, Kind("a mapping from output name to input name", is_pairs, dict), "OUT=IN",
        "Feed an output to an input of the next run, inside the bundle; repeatable.", also="check export")
    context: int | None = keyword(
        None, whole(1), "N", "Keep a decoder's keys and values for N tokens, inside the bundle.", also="check")
    outputs: Sequence[str] | None = keyword(
        None, NAMES, "NAME,...", "Cut the model at these tensors.", also="check export")
    signature: str | None = keyword(
        None, instance(str, "the name of a signature"), "NAME",
        "Which of a TFLite model's signatures to compile.", also="check export")
    max_length: int | None = keyword(
        None, whole(1), "N", "Room for detections, and other results whose length varies.", also="check export")

    # What stands before it and after it
    preprocess: Preprocess | None = keyword(
        None, instance(Preprocess, "an offramp.Preprocess", Preprocess), "", "", also="check export")
    frame: Frame | str | None = keyword(
        None, instance(Frame | str, "an offramp.Frame, or text such as 'nv12:1920x1080'"), "FORMAT:WxH",
        "Take camera frames, as in nv12:1920x1080, or another of the manual's formats.", also="check export")
    task: str | None = keyword(
        None, checked_later(), "TASK", "classify, detect, segment, pose, oriented or embed: decode it in the bundle.",
        also="check export")
    head: str | None = keyword(
        None, checked_later(), "HEAD", "How to decode them, where the model does not show it.", also="check export")
    min_score: float | None = keyword(
        None, number(0, 1), "S", "The bundle keeps detections that score over this (default 0.25).", also="export")
    max_overlap: float | None = keyword(
        None, number(0, 1), "IOU", "It drops a box that overlaps a better one by more than this (default 0.65).",
        also="export")
    labels: LabelSource | None = keyword(
        None, instance(os.PathLike | Iterable, "a file or a list of names"), "FILE",
        "Class names, to store in the bundle.", also="check export")

    # The partition
    soc: str | os.PathLike[str] | Soc = keyword(
        "am68a", checked_later(), "SOC",
        "am68a (default), another TI or Ethos-U chip, cpu, or a TOML file.", also="check export")
    bits: int = keyword(
        8, one_of(8, 16, 32), "8|16|32",
        "Width of offloaded float layers: 8 (default), 16, or 32 for float.", also="check export")
    offload: bool = keyword(
        True, SWITCH, "", "Use the accelerator (default), or only the CPU.", also="check export")
    policy: str = keyword(
        "latency", one_of("latency", "coverage"), "POLICY",
        "latency (default) offloads what pays; coverage, all that is allowed.", also="check export")
    max_subgraphs: int | None = keyword(
        None, whole(0), "N", "At most this many subgraphs (default: the SoC's limit).", also="check export")
    deny: Sequence[str] = keyword(
        (), NAMES, "NAME,...", "Keep these operator types or layers on the CPU.", also="check export")

    # Calibration
    calibration: SampleSource | None = keyword(
        None, checked_later(), "PATH", "Real inputs: a folder, a list file, an .npz or an .npy.", also="export")
    effort: str | Recipe = keyword(
        "full", checked_later(), "EFFORT",
        "minmax, balanced or full (default): more is slower and closer.", also="export")
    latency_budget: float | None = keyword(
        None, checked_later(float), "X", "Widen layers to 16 bits within X times the estimate.", also="export")
    widen: Sequence[str] = keyword(
        (), NAMES, "NAME,...", "Keep these layers at 16 bits.", also="export")
    saved_calibration: str | os.PathLike[str] | Calibration | None = keyword(
        None, instance(str | os.PathLike | Calibration, FILE.wanted), "FILE",
        "Reuse an earlier tempDir/calibration.json.", also="export")
    validation: SampleSource | None = keyword(
        None, checked_later(), "PATH", "Data to score the build on, with or without labels.", also="export")
    max_loss: float | None = keyword(
        None, number(0, 100), "POINTS", "Find the fastest build that loses no more there.", also="export")
    weight_bits: int | None = keyword(
        None, one_of(8, 4), "8|4", "In place of calibration: small weights, and inputs rounded as they come.")

    # The code
    target: str = keyword(
        "host", instance(str, "the name of a target"), "CPU",
        f"What runs the bundle: {', '.join((*TARGET_NAMES, *MICROCONTROLLERS))}.", also="check export")
    ram: int | None = keyword(
        None, whole(1), "BYTES", "For a Cortex-M: the most RAM that the arena may take.")
    flash: int | None = keyword(
        None, whole(1), "BYTES", "For a Cortex-M: the most flash that the library may take.")
    library_name: str | None = keyword(
        None, Kind("a C identifier that no system library has, such as 'faces'", is_library_name), "NAME",
        "Make it libNAME.so (.a for a Cortex-M), so that a C program can link several bundles.")
    tap_all: bool = keyword(
        False, SWITCH, "", "Store every quantized tensor, so that compare has a row for each.")
    tuning: str | os.PathLike[str] | None = keyword(
        None, FILE, "FILE", "Take the convolutions' tiles from this file.")
    tune: bool = keyword(
        False, SWITCH, "", "Measure the layers that the --tuning file lacks, and add them to it.")
    debug_level: int | None = keyword(
        None, one_of(*DEBUG_LEVELS), "0..4", "Log the stages, and keep more in tempDir/debug.")
    # fmt: on

    def __post_init__(self) -> None:
        for name, declared in KEYWORDS.items():
            value = getattr(self, name)
            if value is None and getattr(CompileOptions, name) is None:
                continue
            if declared.kind is NAMES:
                object.__setattr__(self, name, as_names(name, value))
            elif not declared.kind.holds(value):
                raise OfframpError(f"{name} must be {declared.kind.wanted}, not {value!r}")
        if len(self.shapes) > 1 and (self.frame or self.context):
            raise OfframpError("frame and context take one set of input shapes; compile a bundle for each")
        if self.context:
            if self.calibration is not None or self.saved_calibration is not None:
                raise OfframpError(UNCALIBRATED_DECODER)
            object.__setattr__(self, "offload", False)
        if self.max_loss is not None and self.validation is None:
            raise OfframpError("max_loss is judged on data that calibration does not see: give --validation too")
        if self.weight_bits and (clash := [name for name in _OF_CALIBRATION if self._is_given(name)]):
            raise OfframpError(f"weight_bits takes the place of calibration, so it does not go with {clash[0]}")
        if self.target in MICROCONTROLLERS and (self.tuning or self.tune):
            raise OfframpError(f"the {self.target}'s kernels have no tiles to tune; leave out --tuning and --tune")
        if self.target not in MICROCONTROLLERS and (self.ram or self.flash):
            raise OfframpError("--ram and --flash are budgets for a microcontroller; name one with --target")
        _ = self.chip, self.cpu, self.kernels, self.quantizing, self.verbosity, self.camera_frame  # each checks itself

    @property
    def shapes(self) -> list[Shapes]:
        """Those of each entry."""
        return list(self.input_shapes) if isinstance(self.input_shapes, Sequence) else [self.input_shapes or {}]

    @property
    def calibrates(self) -> bool:
        return self.offload and self.bits != 32 and not self.weight_bits

    def _is_given(self, name: str) -> bool:
        return bool(getattr(self, name) != getattr(CompileOptions, name))

    @cached_property
    def camera_frame(self) -> Frame | None:
        return None if self.frame is None else as_frame(self.frame)

    @cached_property
    def chip(self) -> Soc:
        if self.target in MICROCONTROLLERS and not self._is_given("soc"):  # no TI chip has one for its CPU
            return load_soc("cpu")
        return self.soc if isinstance(self.soc, Soc) else load_soc(self.soc)

    @cached_property
    def cpu(self) -> Target:
        return find_target(self.target, MICROCONTROLLERS)

    @cached_property
    def kernels(self) -> KernelOptions:
        if self.tuning is not None:
            return KernelOptions(self.tap_all, Tuner(self.tuning, self.cpu, self.tune))
        if self.tune:
            raise OfframpError("tuning needs a file for its choices; name one with --tuning (tuning=)")
        return KernelOptions(self.tap_all)

    @cached_property
    def quantizing(self) -> QuantizeOptions:
        given = self.saved_calibration
        saved = given if isinstance(given, Calibration | None) else Calibration.load(given)
        return QuantizeOptions(
            bits=self.bits,
            effort=self.effort,
            latency_budget=self.latency_budget,
            widen=tuple(self.widen),
            calibration=saved,
        )

    @cached_property
    def verbosity(self) -> int:
        """`debug_level`, or else what the vendor's environment variable says."""
        if self.debug_level is not None:
            return self.debug_level
        level = os.environ.get(DEBUG_VARIABLE, "").strip() or "0"
        if level not in map(str, DEBUG_LEVELS):
            raise OfframpError(f"{DEBUG_VARIABLE} must be from 0 to 4, not {level!r}")
        return int(level)


KEYWORDS: dict[str, Keyword] = {field.name: field.metadata["keyword"] for field in fields(CompileOptions)}


def keywords_of(function: str) -> list[str]:
    return [name for name, declared in KEYWORDS.items() if function in declared.functions]


def options_for(function: str, given: Mapping[str, Any], **defaults: Any) -> CompileOptions:
    """`defaults` are the function's own, where they differ from a compile's."""
    taken = keywords_of(function)
    if unknown := [name for name in given if name not in taken]:
        raise OfframpError(f"{function} takes no option {unknown[0]!r}; it takes {', '.join(taken)}")
    return CompileOptions(**{**defaults, **given})


def listing_keywords(function: F) -> F:
    """Shows `help` and editors each keyword that the function takes, which its `**` would hide."""
    own, listed = inspect.signature(function), inspect.signature(CompileOptions).parameters
    *named, rest = own.parameters.values()
    taken = [listed[name] for name in keywords_of(function.__name__)]
    vars(function)["__signature__"] = own.replace(parameters=[*named, *taken, rest])
    return function
