"""Everything that a user can choose about a compile, checked before any work starts."""

import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from offramp.deploy.bundle import is_library_name
from offramp.deploy.frames import Frame, as_frame
from offramp.errors import OfframpError
from offramp.quantizer import Calibration, QuantizeOptions, Recipe
from offramp.targets.cpu.target import Target, find_target
from offramp.targets.cpu.tuned import KernelOptions
from offramp.targets.cpu.tuned.tuning import Tuner
from offramp.targets.soc import Soc, load_soc
from offramp.tasks.data.labels import LabelSource
from offramp.tasks.data.preprocess import Preprocess
from offramp.tasks.data.samples import SampleSource

BITS = (8, 16, 32)
POLICIES = ("latency", "coverage")
DEBUG_LEVELS = range(5)
_SWITCHES = ("offload", "tap_all", "winograd", "tune")
DEBUG_VARIABLE = "TIDL_RELAY_IMPORT_DEBUG"


@dataclass(frozen=True, kw_only=True)
class CompileOptions:
    """The keywords of `offramp.compile`, which docs/reference.md explains."""

    calibration: SampleSource | None = None
    preprocess: Preprocess | None = None
    labels: LabelSource | None = None
    task: str | None = None
    head: str | None = None
    max_length: int | None = None
    frame: Frame | str | None = None
    library_name: str | None = None
    soc: str | os.PathLike[str] | Soc = "am68a"
    target: str = "host"
    bits: int = 8
    latency_budget: float | None = None
    offload: bool = True
    policy: str = "latency"
    max_subgraphs: int | None = None
    deny: Sequence[str] = ()
    input_shapes: Mapping[str, Sequence[int]] | None = None
    outputs: Sequence[str] | None = None
    signature: str | None = None
    effort: str | Recipe = "full"
    widen: Sequence[str] = ()
    saved_calibration: str | os.PathLike[str] | None = None
    max_loss: float | None = None
    validation: SampleSource | None = None
    tap_all: bool = False
    winograd: bool = True
    tuning: str | os.PathLike[str] | None = None
    tune: bool = False
    debug_level: int | None = None

    def __post_init__(self) -> None:
        for name in ("deny", "widen", "outputs"):
            if name != "outputs" or self.outputs is not None:  # None is the model's own outputs, and () is none
                object.__setattr__(self, name, _names(name, getattr(self, name)))
        for name, (holds, wanted) in {
            "bits": (_is_whole(self.bits) and self.bits in BITS, "8, 16 or 32"),
            "policy": (self.policy in POLICIES, "'latency' or 'coverage'"),
            **{name: (getattr(self, name) in (True, False), "True or False") for name in _SWITCHES},
            "max_subgraphs": (
                self.max_subgraphs is None or (_is_whole(self.max_subgraphs) and self.max_subgraphs >= 0),
                "a whole number, 0 or more",
            ),
            "frame": (isinstance(self.frame, Frame | str | None), "an offramp.Frame, or text such as 'nv12:1920x1080'"),
            "library_name": (
                self.library_name is None or is_library_name(self.library_name),
                "a C identifier that no system library has, such as 'faces'",
            ),
            "target": (isinstance(self.target, str), "the name of a target"),
            "preprocess": (isinstance(self.preprocess, Preprocess | None), "an offramp.Preprocess"),
            "labels": (isinstance(self.labels, os.PathLike | Iterable | None), "a file or a list of names"),
            "max_length": (
                self.max_length is None or (_is_whole(self.max_length) and self.max_length > 0),
                "a whole number, 1 or more",
            ),
            "input_shapes": (isinstance(self.input_shapes, Mapping | None), "a mapping from input name to shape"),
            "signature": (isinstance(self.signature, str | None), "the name of a signature"),
            "saved_calibration": (isinstance(self.saved_calibration, str | os.PathLike | None), "a file's path"),
            "max_loss": (
                self.max_loss is None or (isinstance(self.max_loss, numbers.Real) and 0 <= self.max_loss <= 100),
                "a number of points from 0 to 100",
            ),
            "tuning": (isinstance(self.tuning, str | os.PathLike | None), "a file's path"),
            "debug_level": (self.debug_level is None or self.debug_level in DEBUG_LEVELS, "from 0 to 4"),
        }.items():
            if not holds:
                raise OfframpError(f"{name} must be {wanted}, not {getattr(self, name)!r}")
        if self.max_loss is not None and self.validation is None:
            raise OfframpError("max_loss is judged on data that calibration does not see: give --validation too")
        _ = self.chip, self.cpu, self.kernels, self.quantizing, self.verbosity, self.camera_frame  # each checks itself

    @cached_property
    def camera_frame(self) -> Frame | None:
        return None if self.frame is None else as_frame(self.frame)

    @cached_property
    def chip(self) -> Soc:
        return self.soc if isinstance(self.soc, Soc) else load_soc(self.soc)

    @cached_property
    def cpu(self) -> Target:
        return find_target(self.target)

    @cached_property
    def kernels(self) -> KernelOptions:
        if self.tuning is not None:
            return KernelOptions(self.tap_all, self.winograd, Tuner(self.tuning, self.cpu, self.tune))
        if self.tune:
            raise OfframpError("tuning needs a file for its choices; name one with --tuning (tuning=)")
        return KernelOptions(self.tap_all, self.winograd)

    @cached_property
    def quantizing(self) -> QuantizeOptions:
        saved = None if self.saved_calibration is None else Calibration.load(self.saved_calibration)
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


def _is_whole(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _names(option: str, given: Any) -> tuple[str, ...]:
    """One name may stand for a list of one."""
    if given is None:
        return ()
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) for name in names):
        raise OfframpError(f"{option} must be a list of names, not {given!r}")
    return names
