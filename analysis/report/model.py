"""The report's data. Every `estimated_` figure comes from the timing model, and none was measured on a board.

Times are None where the SoC's description gives no figures for its CPU.
"""

import dataclasses
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from offramp.ir.ops.control import Device

FORMAT_VERSION = 1
_DB_LIMIT = 200.0  # JSON has no infinity, so this stands for "identical"


@dataclass(frozen=True)
class Layer:
    """What became of one node of the source model, with those that were fused into it."""

    name: str
    op_type: str
    fused: tuple[str, ...]  # the other source nodes
    device: Device
    subgraph: str | None
    shape: tuple[int, ...]  # of its result, in the source's layout
    bits: int
    macs: int
    computes: bool  # does more than move or convert data
    estimated_ms: float | None
    estimated_live_bytes: int  # of all the tensors that are alive while it runs
    reads: tuple[int, ...]  # indices into `Report.layers`
    rule: str | None = None  # these four say why it is on the CPU, and what that costs
    reason: str | None = None
    remedy: str | None = None
    estimated_fallback_ms: float | None = None
    rewritten: str | None = None  # the limit that it broke, if it was offloaded in another form
    sqnr_db: float | None = None
    added_db: float | None = None


@dataclass(frozen=True)
class Subgraph:
    name: str
    layers: int
    inputs: int
    outputs: int
    macs: int
    estimated_ms: float | None  # with its hand-over
    estimated_handover_ms: float | None


@dataclass(frozen=True)
class Tensor:
    """An input with the layers that read it, or an output with the layer that writes it."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    layers: tuple[int, ...]


@dataclass(frozen=True)
class Advice:
    change: str
    layers: tuple[str, ...]
    estimated_gain_ms: float | None


@dataclass(frozen=True)
class Widening:
    """A layer that was given 16 bits."""

    name: str
    reason: str


@dataclass(frozen=True)
class SmallWeightCount:
    """The weights of one width that float layers and embedding tables keep as codes."""

    bits: int
    weights: int
    rounds_inputs: bool  # whether any of those layers rounds its input as it comes


@dataclass(frozen=True)
class OutputFidelity:
    name: str
    sqnr_db: float
    top1_agreement: float | None = None  # a share of the samples, for an output that holds class scores
    cosine: float | None = None
    basis: str = ""  # what the figures are of, where the whole output would mislead


@dataclass(frozen=True)
class Fidelity:
    """How close the bundle's outputs are to the source model's. `method` says what was run, or why nothing was."""

    method: str
    outputs: tuple[OutputFidelity, ...] = ()
    warnings: tuple[str, ...] = ()
    metric: str | None = None  # what `agreement` is, from 0 to 1, for a task that finds many things in each sample
    agreement: float | None = None


@dataclass(frozen=True)
class Validation:
    """The build's score on the user's validation data, from 0 to 100."""

    metric: str
    samples: int
    source_points: float
    points: float
    trials: int  # how many builds were scored
    flags: tuple[str, ...]  # what the search added to the user's own; with them, a compile needs no search


@dataclass(frozen=True)
class LayerError:
    """Signal-to-error ratios of one layer's result: in all, and for the error that the layer itself adds."""

    layer: str  # a node or tensor of the source model
    sqnr_db: float
    added_db: float | None = None


@dataclass(frozen=True, kw_only=True, repr=False)
class ReportData:
    """What a compile or a check found. `report.x` and `report["x"]` hold report.json's key x."""

    format_version: int = FORMAT_VERSION
    model: str
    soc: str
    has_accelerator: bool = True  # if not, what counts as offloaded runs in integers on the CPU
    target: str | None  # None from a check, which builds nothing
    bits: int
    policy: str
    total_macs: int
    offloaded_macs: int
    estimated_ms: float | None
    estimated_accelerator_ms: float | None
    estimated_handover_ms: float | None
    estimated_arm_ms: float | None
    estimated_cpu_only_ms: float | None
    estimated_frame_ms: float | None = None  # this and the next are parts of the time on Arm
    estimated_head_ms: float | None = None
    estimated_for: str | None = None  # the core and its clock, where the SoC's description has no CPU
    estimated_weight_bytes: int
    estimated_activation_bytes: int
    on_chip_bytes: int
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    subgraphs: tuple[Subgraph, ...]
    advice: tuple[Advice, ...]  # the largest gain first
    notices: tuple[str, ...]
    widened: tuple[Widening, ...] = ()
    small_weights: tuple[SmallWeightCount, ...] = ()
    fidelity: Fidelity | None = None
    validation: Validation | None = None
    files: Mapping[str, int] = field(default_factory=dict)  # the bundle's, with their sizes
    layers: tuple[Layer, ...]
    memory: Mapping[str, Any] = field(default_factory=dict)  # the bundle's own plan, on the CPU that runs it

    @property
    def fallbacks(self) -> tuple[Layer, ...]:
        """The layers that compute on the CPU."""
        return tuple(layer for layer in self.layers if layer.device == "cpu" and layer.computes)

    def __getitem__(self, key: str) -> Any:
        if key not in self.__dataclass_fields__:
            raise KeyError(key)
        return _plain(getattr(self, key))

    def to_dict(self) -> dict[str, Any]:
        return {key: self[key] for key in self.__dataclass_fields__}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1, allow_nan=False) + "\n"

    def __repr__(self) -> str:
        time = "" if self.estimated_ms is None else f": estimated {self.estimated_ms:.2f} ms"
        return f"<Report of {self.model} on the {self.soc}{time}>"


def _plain(item: Any) -> Any:
    """As JSON would hand it back."""
    if dataclasses.is_dataclass(item):
        item = vars(item)
    if isinstance(item, Mapping):
        return {key: _plain(value) for key, value in item.items()}
    if isinstance(item, tuple | list):
        return [_plain(value) for value in item]
    if isinstance(item, float) and not math.isfinite(item):
        return _DB_LIMIT if item > 0 else -_DB_LIMIT
    return item
