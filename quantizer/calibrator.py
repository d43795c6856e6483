"""Takes the steps of a recipe in order, and writes down what they decide."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from offramp.ir import Value
from offramp.quantizer.adapters import insert_adapters
from offramp.quantizer.assembly import Weights
from offramp.quantizer.calibration import Calibration
from offramp.quantizer.channels import Classes
from offramp.quantizer.equalization import Gains, equalize, fill_powers_of_two
from offramp.quantizer.fitting import fit_layers
from offramp.quantizer.formats import Range, activation_format
from offramp.quantizer.network import Network, Samples, Subset, evenly_spaced
from offramp.quantizer.noise import NoiseModel
from offramp.quantizer.observer import Statistics
from offramp.quantizer.options import Progress, QuantizeOptions, Recipe
from offramp.quantizer.pixels import Pixels, recover_pixels
from offramp.quantizer.ranges import measure_tails, reached_range
from offramp.quantizer.rescale import rescale
from offramp.quantizer.sensitivity import Sensitivity, measure_sensitivity
from offramp.quantizer.storage import Group, find_groups, find_sources
from offramp.targets.soc import Numerics

_FEW_SAMPLES = 32  # with fewer samples than this, even min/max ranges get a margin
_FEWEST_FOR_TAILS = 10
_UNNOTICED = 1e-6  # of the outputs' power: 60 dB
_SAFE_MARGIN = 5  # in tail scales


@dataclass
class Calibrator:
    """Holds what every recipe shares for one network. Its groups may be widened until the first `run`."""

    network: Network
    numerics: Numerics
    options: QuantizeOptions
    statistics: Statistics
    samples: Samples  # those that the steps may fit
    progress: Progress

    def __post_init__(self) -> None:
        self._sources = find_sources(self.network, self.numerics)
        widen_small = self.numerics.widens_small_tensors or self.options.latency_budget is not None
        self.groups = find_groups(
            self.network, self.numerics, self.options.bits, lambda value: self.statistics[value].extent, widen_small
        )
        self._equalized: dict[tuple[int, ...], tuple[Gains, Classes]] = {}  # by the groups' widths

    @cached_property
    def sensitivity(self) -> Sensitivity:
        thorough = self.options.latency_budget is not None
        return measure_sensitivity(self.network, self.samples, self.statistics, self.progress, thorough)

    @cached_property
    def pixels(self) -> Mapping[Group, Pixels]:
        candidates = self.groups if self.options.recipe.recover_pixels else []
        return recover_pixels(self.network, self.samples, candidates, self.statistics, self.numerics)

    @cached_property
    def noise(self) -> NoiseModel:
        model = NoiseModel.of(self.network.layers, self.groups, self.statistics, self.sensitivity, self.numerics)
        return replace(model, tensors=[term for term in model.tensors if term.group not in self.pixels])

    def gains(self, recipe: Recipe) -> Gains:
        """For the widths that the groups have at the moment."""
        gains = self._equalize()[0] if recipe.equalize else Gains()
        inputs = {group.rounded[0]: pixels for group, pixels in self.pixels.items() if recipe.recover_pixels}
        offsets = {value: pixels.offsets for value, pixels in inputs.items() if pixels.offsets.any()}
        return Gains(
            {**gains.gains, **{value: pixels.gains for value, pixels in inputs.items()}}, offsets, gains.clamps
        )

    def with_adapters(self, values: list[Value]) -> "Calibrator":
        """The same for the network with adapters after `values`. No sample is read again: an adapter is an identity."""
        network, old_of = insert_adapters(self.network, values)
        statistics = {new: self.statistics[old] for new, old in old_of.items() if old in self.statistics}
        adapted = replace(self, network=network, statistics=statistics)
        adapted.sensitivity = Sensitivity(
            {new: self.sensitivity.tensors[old_of[new]] for new in statistics},
            {new: self.sensitivity.sums[old] for new, old in zip(network.layers, self.network.layers, strict=True)},
            {new: self.sensitivity.inexact[old_of[new]] for new in statistics},
        )
        old_groups = {value: group for group in self.groups for value in group.members}
        pixels = {}
        for group in adapted.groups:
            value = group.rounded[0]
            is_adapter = value.node and old_of.get(value.node.inputs[0]) is old_of[value] and value.node.op == "mul"
            group.bits = 8 if is_adapter else old_groups[old_of[value]].bits
            group.weight_bits = old_groups[old_of[value]].weight_bits
            if old_groups[old_of[value]] in self.pixels:
                pixels[group] = self.pixels[old_groups[old_of[value]]]
        adapted.pixels = pixels
        return adapted

    def run(self, recipe: Recipe) -> Calibration:
        """`recipe` takes no step that the options' own does not."""
        gains, ranges = self._choose_ranges(recipe)
        weights = self._fit(recipe, gains, ranges) if recipe.fits_layers else {}
        names = self.network.names
        return Calibration(
            self.network.fingerprint,
            self.numerics,
            self.options.bits,
            {name: ranges[value] for value, name in names.items() if value in ranges},
            (),
            {names[value]: gain for value, gain in gains.gains.items() if (gain != 1).any()},
            {names[value]: offsets for value, offsets in gains.offsets.items()},
            {names[value]: gain for value, gain in gains.clamps.items()},
            {names[value]: layer for value, layer in weights.items()},
        )

    def _equalize(self) -> tuple[Gains, Classes]:
        if (widths := tuple(group.bits for group in self.groups)) not in self._equalized:
            inexact = [group for group in self.groups if group not in self.pixels]
            self._equalized[widths] = equalize(self.network, inexact, self.statistics, self.noise, self.numerics)
        return self._equalized[widths]

    def _choose_ranges(self, recipe: Recipe) -> tuple[Gains, dict[Value, Range]]:
        """Also returns the final gains: on a SoC with power-of-two scales, they are stretched to fill each range."""
        gains, pixels = self.gains(recipe), self.pixels if recipe.recover_pixels else {}
        inexact = [group for group in self.groups if group not in pixels]
        observed = max((seen.samples for seen in self.statistics.values()), default=0)
        margin = 1 if recipe.equalize or observed < _FEW_SAMPLES else 0
        ranges = {group: reached_range(group, self.statistics, gains, margin) for group in inexact}
        tails = {}
        if recipe.trim_ranges and (narrow := [group for group in inexact if group.bits == 8]):
            known = self.statistics, gains, self.sensitivity
            some = Subset(
                self.samples,
                evenly_spaced(total := len(self.samples), self.network.affordable(total, _FEWEST_FOR_TAILS)),
            )
            tails = measure_tails(self.network, some, narrow, *known, self.progress)
            ranges |= {group: tail.best() for group, tail in tails.items()}
        if recipe.trim_ranges:
            ranges |= {group: self._without_headroom(group, gains, ranges[group]) for group in self._cramped(gains)}
        if self.numerics.power_of_two:
            if recipe.equalize:
                gains, ranges = fill_powers_of_two(gains, self._equalize()[1], ranges, self.noise, self.numerics)
            ranges |= {group: tail.best_power_of_two(ranges[group], self.numerics) for group, tail in tails.items()}
        ranges |= {group: replace(exact.range, bits=group.bits) for group, exact in pixels.items()}
        return gains, {v: g.conform(span) for g, span in ranges.items() for v in g.members if self._sources[v] is v}

    def _cramped(self, gains: Gains) -> list[Group]:
        """The 16-bit groups whose rounding shows in the outputs, and that therefore have no bit to spare."""
        wide = [term for term in self.noise.tensors if term.group.bits == 16]
        return [term.group for term in wide if term.error(gains.of, 16) > _UNNOTICED]

    def _without_headroom(self, group: Group, gains: Gains, span: Range) -> Range:
        tight = reached_range(replace(group, bits=8), self.statistics, gains, _SAFE_MARGIN)
        return replace(span, low=max(span.low, tight.low), high=min(span.high, tight.high))

    def _fit(self, recipe: Recipe, gains: Gains, ranges: dict[Value, Range]) -> dict[Value, Weights]:
        rescaled = rescale(self.network, gains)
        layers = {new: old for old, new in rescaled.layers.items() if not old.inputs[1].quant}
        weight_bits = {node: group.weight_bits for group in self.groups for node in group.readers}
        importance, rules = {}, {}
        for new, old in layers.items():
            gain_is_folded = rescaled.values[old.output] is new.output
            importance[new] = self.sensitivity.sums[old] / (gains.of(old.output) ** 2 if gain_is_folded else 1)
            rules[new] = self.numerics.for_weights_of(new)
            if weight_bits.get(old) == 8:
                rules[new] = replace(rules[new], weight_bits=8)
        formats = rescaled.formats(self._sources, ranges, lambda span: activation_format(span, self.numerics))
        fitted = fit_layers(
            rescaled.network, self.samples, formats, importance, rules, recipe, self.numerics, self.progress
        )
        return {layers[new].output: weights for new, weights in fitted.items()}
