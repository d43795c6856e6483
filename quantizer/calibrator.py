"""Takes the steps of a recipe in order, and writes down what they decide."""

from dataclasses import replace
from functools import cached_property

from offramp.ir import Value
from offramp.quantizer.assembly import Weights
from offramp.quantizer.calibration import Calibration
from offramp.quantizer.channels import Classes
from offramp.quantizer.equalization import Gains, equalize, fill_powers_of_two
from offramp.quantizer.fitting import fit_layers
from offramp.quantizer.formats import Range
from offramp.quantizer.network import Network, Samples
from offramp.quantizer.noise import NoiseModel
from offramp.quantizer.observer import observe
from offramp.quantizer.options import Progress, QuantizeOptions
from offramp.quantizer.pixels import recover_pixels
from offramp.quantizer.precision import widen_by_name, widen_within_budget
from offramp.quantizer.ranges import ignore_flat_tails, measure_tails, reached_range
from offramp.quantizer.rescale import rescale
from offramp.quantizer.sensitivity import Sensitivity, find_probes, measure_sensitivity
from offramp.quantizer.storage import find_groups, find_sources
from offramp.targets.soc import Soc

_FEW_SAMPLES = 32  # with fewer samples than this, even min/max ranges get a margin


class Calibrator:
    def __init__(
        self, network: Network, soc: Soc, samples: Samples, options: QuantizeOptions, progress: Progress
    ) -> None:
        self._network, self._soc, self._samples, self._progress = network, soc, samples, progress
        self._options, self._recipe, self._numerics = options, options.recipe, soc.numerics
        self._sources = find_sources(network, soc.numerics)
        self._statistics = observe(network, samples, [*self._sources, *find_probes(network)], progress)
        widen_small = soc.numerics.widens_small_tensors or options.latency_budget is not None
        self._groups = find_groups(
            network, soc.numerics, options.bits, lambda value: self._statistics[value].extent, widen_small
        )
        self._widened = widen_by_name(network, self._groups, options.widen)
        ignore_flat_tails(network, self._statistics, {v: group.bits for group in self._groups for v in group.members})
        candidates = self._groups if self._recipe.recover_pixels else []
        self._pixels = recover_pixels(network, samples, candidates, self._statistics, self._numerics)
        self._inexact = [group for group in self._groups if group not in self._pixels]

    def run(self) -> Calibration:
        if (budget := self._options.latency_budget) is not None:
            gains, _ = self._equalize()
            self._widened += widen_within_budget(self._network, self._groups, self._noise, gains, self._soc, budget)
        gains, ranges = self._choose_ranges(*self._equalize())
        weights = self._fit(gains, ranges) if self._recipe.fits_layers else {}
        names = self._network.names
        return Calibration(
            self._network.fingerprint,
            self._numerics,
            self._options.bits,
            {name: ranges[value] for value, name in names.items() if value in ranges},
            tuple(self._widened),
            {names[value]: gain for value, gain in gains.gains.items() if (gain != 1).any()},
            {names[value]: offsets for value, offsets in gains.offsets.items()},
            {names[value]: gain for value, gain in gains.clamps.items()},
            {names[value]: layer for value, layer in weights.items()},
        )

    @cached_property
    def _sensitivity(self) -> Sensitivity:
        return measure_sensitivity(self._network, self._samples, self._statistics, self._progress)

    @cached_property
    def _noise(self) -> NoiseModel:
        model = NoiseModel.of(self._network.layers, self._groups, self._statistics, self._sensitivity, self._numerics)
        return replace(model, tensors=[term for term in model.tensors if term.group not in self._pixels])

    def _equalize(self) -> tuple[Gains, Classes | None]:
        gains, classes = Gains(), None
        if self._recipe.equalize:
            free = {value for group in self._inexact for value in group.members}
            gains, classes = equalize(self._network, free, self._statistics, self._noise, self._numerics)
        inputs = {group.rounded[0]: pixels for group, pixels in self._pixels.items()}
        offsets = {value: pixels.offsets for value, pixels in inputs.items() if pixels.offsets.any()}
        return Gains(
            {**gains.gains, **{v: pixels.gains for v, pixels in inputs.items()}}, offsets, gains.clamps
        ), classes

    def _choose_ranges(self, gains: Gains, classes: Classes | None) -> tuple[Gains, dict[Value, Range]]:
        """Also returns the final gains: on a SoC with power-of-two scales, they are stretched to fill each range."""
        margin = 1 if self._recipe.equalize or len(self._samples) < _FEW_SAMPLES else 0
        ranges = {group: reached_range(group, self._statistics, gains, margin) for group in self._inexact}
        tails = {}
        if self._recipe.trim_ranges and (narrow := [group for group in self._inexact if group.bits == 8]):
            known = self._statistics, gains, self._sensitivity
            tails = measure_tails(self._network, self._samples, narrow, *known, self._progress)
            ranges |= {group: tail.best() for group, tail in tails.items()}
        if self._numerics.power_of_two:
            if classes:
                gains, ranges = fill_powers_of_two(gains, classes, ranges, self._noise, self._numerics)
            ranges |= {group: tail.best_power_of_two(ranges[group], self._numerics) for group, tail in tails.items()}
        ranges |= {group: replace(pixels.range, bits=group.bits) for group, pixels in self._pixels.items()}
        return gains, {v: g.conform(span) for g, span in ranges.items() for v in g.members if self._sources[v] is v}

    def _fit(self, gains: Gains, ranges: dict[Value, Range]) -> dict[Value, Weights]:
        rescaled = rescale(self._network, gains)
        layers = {new: old for old, new in rescaled.layers.items() if not old.inputs[1].quant}
        importance = {}
        for new, old in layers.items():
            gain_is_folded = rescaled.values[old.output] is new.output
            importance[new] = self._sensitivity.sums[old] / (gains.of(old.output) ** 2 if gain_is_folded else 1)
        formats = rescaled.formats(self._sources, ranges, self._numerics)
        fitted = fit_layers(
            rescaled.network, self._samples, formats, importance, self._recipe, self._numerics, self._progress
        )
        return {layers[new].output: weights for new, weights in fitted.items()}
