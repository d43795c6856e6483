"""One calibration in progress: what the steps read, and what they have decided so far."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from offramp.ir import Array, Value
from offramp.messages import Progress
from offramp.quantizer.formats import Range
from offramp.quantizer.graph.assembly import Weights
from offramp.quantizer.graph.channels import Classes
from offramp.quantizer.graph.groups import Group, find_sources
from offramp.quantizer.graph.network import Network, Samples, Subset, evenly_spaced, with_state
from offramp.quantizer.graph.rescale import Gains, Pixels
from offramp.quantizer.options import QuantizeOptions
from offramp.quantizer.statistics.histograms import Histograms
from offramp.quantizer.statistics.judge import Judge
from offramp.quantizer.statistics.noise import NoiseModel
from offramp.quantizer.statistics.observer import Statistics
from offramp.quantizer.statistics.sensitivity import Sensitivity, measure_sensitivity
from offramp.quantizer.stored.calibration import Calibration, Widened
from offramp.quantizer.stored.matching import sketch
from offramp.targets.soc import Soc

_HELD_OUT_SHARE, _MOST_HELD_OUT = 1 / 8, 8
_FEWEST_TO_SPLIT = 4  # with fewer samples, all are fitted and the same ones judge


class Job:
    def __init__(self, network: Network, soc: Soc, samples: Samples, options: QuantizeOptions, progress: Progress):
        self.network, self.soc, self.numerics, self.options = network, soc, soc.numerics, options
        self.recipe, self.progress = options.recipe_for(soc.numerics), progress
        # For each input that the driver made from photos: an all-black one and an all-white one.
        self.pixel_bounds: Mapping[str, tuple[Array, Array]] = getattr(samples, "bounds", {})
        self.samples = with_state(network.module, samples)
        self.other_shapes: Sequence[tuple[Network, Samples]] = ()
        self.fitting_samples, self.judging_samples = _split(self.samples, bool(options.cheaper_efforts))
        # What the steps fill in, in their order.
        self.gated: tuple[str, ...] = ()
        self.statistics: Statistics = {}
        self.groups: list[Group] = []
        self.widened: list[Widened] = []
        self.pixels: dict[Group, Pixels] = {}
        self.equalized = Gains()
        self.classes: Classes | None = None  # None while `equalized` does not suit the groups' widths
        self.adapters: tuple[str, ...] = ()
        self.harms: dict[str, float] = {}
        self.ranges: dict[Group, Range] = {}
        self.histograms: dict[Group, Histograms] = {}
        self.weights: dict[Value, Weights] = {}
        self.notices: tuple[str, ...] = ()

    @cached_property
    def sensitivity(self) -> Sensitivity:
        return measure_sensitivity(self.network, self.fitting_samples, self.statistics, self.progress)

    @cached_property
    def noise(self) -> NoiseModel:
        model = NoiseModel.of(self.network.layers, self.groups, self.statistics, self.sensitivity, self.numerics)
        return replace(model, tensors=[term for term in model.tensors if term.group not in self.pixels])

    @cached_property
    def judge(self) -> Judge:
        return Judge(self.network, self.judging_samples, self.statistics)

    @property
    def inexact_groups(self) -> list[Group]:
        return [group for group in self.groups if group not in self.pixels]

    @property
    def gains(self) -> Gains:
        """Those of equalization and of exact pixels together."""
        inputs = {group.rounded[0]: pixels for group, pixels in self.pixels.items()}
        gains = {**self.equalized.gains, **{value: pixels.gains for value, pixels in inputs.items()}}
        offsets = {value: pixels.offsets for value, pixels in inputs.items() if pixels.offsets.any()}
        return Gains(gains, offsets, self.equalized.clamps)

    @property
    def tensor_ranges(self) -> dict[Value, Range]:
        """For each tensor that is not a copy, its group's range within the SoC's rules."""
        sources = find_sources(self.network, self.numerics)
        ranges = self.ranges | {group: pixels.range for group, pixels in self.pixels.items()}
        return {v: group.conform(span) for group, span in ranges.items() for v in group.members if sources[v] is v}

    def calibration(self) -> Calibration:
        names, gains, ranges = self.network.names, self.gains, self.tensor_ranges
        return Calibration(
            source=self.network.module.digests,
            fingerprint=self.network.fingerprint,
            bits=self.options.bits,
            numerics=self.numerics,
            gated=self.gated,
            adapters=self.adapters,
            ranges={name: ranges[value] for value, name in names.items() if value in ranges},
            widened=tuple(self.widened),
            gains={names[value]: gain for value, gain in gains.gains.items() if (gain != 1).any()},
            offsets={names[value]: offsets for value, offsets in gains.offsets.items()},
            clamps={names[value]: gain for value, gain in gains.clamps.items()},
            weights={names[value]: weights for value, weights in self.weights.items()},
            sketches={names[value]: sketch(value.node) for value in self.weights if value.node},
        )


def _split(samples: Samples, hold_out: bool) -> tuple[Samples, Samples]:
    """The samples to fit, and those to judge by."""
    total = len(samples)
    count = min(math.ceil(total * _HELD_OUT_SHARE), _MOST_HELD_OUT) if total >= _FEWEST_TO_SPLIT else total
    judging = sorted(total - 1 - index for index in evenly_spaced(total, count))
    fitted = Subset(samples, sorted({*range(total)} - {*judging})) if hold_out and count < total else samples
    return fitted, Subset(samples, judging)
