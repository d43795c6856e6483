"""The steps in order. `calibrate` decides everything from samples, and `realize` builds a module from the decisions."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from offramp.errors import OfframpError
from offramp.ir import Module, Quant, Value
from offramp.quantizer.assembly import assemble
from offramp.quantizer.boundaries import open_boundaries
from offramp.quantizer.calibration import Calibration, Widened
from offramp.quantizer.equalization import Gains, equalize, fill_powers_of_two
from offramp.quantizer.fitting import fit_layers
from offramp.quantizer.formats import Range, activation_format, range_of
from offramp.quantizer.network import Network, Samples, channels
from offramp.quantizer.noise import NoiseModel
from offramp.quantizer.options import Progress, QuantizeOptions
from offramp.quantizer.pixels import recover_pixels
from offramp.quantizer.precision import widen_by_name, widen_within_budget
from offramp.quantizer.ranges import measure_tails, reached_range
from offramp.quantizer.rescale import Rescaled, rescale
from offramp.quantizer.sensitivity import find_probes, measure_sensitivity
from offramp.quantizer.storage import find_groups, find_sources
from offramp.quantizer.survey import survey
from offramp.targets.soc import Numerics, Soc


@dataclass(frozen=True)
class Quantized:
    """`equalized` is the float module that `module` rounds, and `ranges` are those of its labelled tensors."""

    module: Module
    equalized: Module
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    widened: tuple[Widened, ...] = ()
    calibration: Calibration | None = None


def quantize(
    module: Module,
    soc: Soc,
    samples: Samples | None,
    options: QuantizeOptions | None = None,
    progress: Progress | None = None,
) -> Quantized:
    """Gives integer types and constants to the accelerator's subgraphs. Their boundaries keep their types."""
    options = options or QuantizeOptions()
    network = open_boundaries(module, soc.numerics)
    if options.bits == 32 or not find_sources(network):
        widen_by_name(network, [], options.widen)
        return Quantized(module, module)
    if options.calibration:
        _require_match(options.calibration, network, soc, options.bits)
        return realize(network, options.calibration)
    if not samples:
        return Quantized(module, module)
    return realize(network, calibrate(network, soc, samples, options, progress or (lambda *_: None)))


def calibrate(
    network: Network, soc: Soc, samples: Samples, options: QuantizeOptions, progress: Progress
) -> Calibration:
    recipe, numerics, sources = options.recipe, soc.numerics, find_sources(network)
    weighs_errors = recipe.equalize or recipe.trim_ranges or recipe.fits_layers or options.latency_budget is not None
    seen = survey(network, samples, [*sources, *(find_probes(network) if weighs_errors else [])], progress)
    groups = find_groups(network, options.bits, lambda value: seen[value].extent)
    widened = widen_by_name(network, groups, options.widen)

    entries = {
        g.rounded[0]: g for g in groups if g.bits == 8 and not g.rounded[1:] and g.rounded[0].producer("convert")
    }
    pixels = recover_pixels(network, samples, list(entries), seen, numerics) if recipe.recover_pixels else {}
    exact = {entries[value]: found.range for value, found in pixels.items()}
    inexact = [group for group in groups if group not in exact]
    free = {value for group in inexact for value in group.members} if recipe.equalize else set()

    gains = Gains()
    if weighs_errors:
        sensitivity = measure_sensitivity(network, samples, seen, progress)
        model = NoiseModel.of(network.layers, groups, seen, sensitivity, numerics)
        model = replace(model, tensors=[term for term in model.tensors if term.group not in exact])
        gains, classes = equalize(network, free, seen, model, numerics)
        if options.latency_budget is not None:
            widened += widen_within_budget(network, groups, model, gains, soc, options.latency_budget)
            gains, classes = equalize(network, free, seen, model, numerics)
    gains = replace(
        gains,
        gains={**gains.gains, **{value: found.gains for value, found in pixels.items()}},
        offsets={value: found.offsets for value, found in pixels.items() if found.offsets.any()},
    )

    ranges = {
        group: reached_range(group, seen, gains, 1.0 if recipe.equalize or len(samples) < 8 else 0.0)
        for group in inexact
    }
    tails = {}
    if recipe.trim_ranges and (narrow := [group for group in inexact if group.bits == 8]):
        tails = measure_tails(network, samples, narrow, seen, gains, sensitivity, numerics, progress)
        ranges |= {group: tail.best() for group, tail in tails.items()}
    if numerics.power_of_two and recipe.equalize:
        gains, ranges = fill_powers_of_two(gains, classes, ranges, model, numerics)
    if numerics.power_of_two:
        ranges |= {group: tail.best_power_of_two(ranges[group], numerics) for group, tail in tails.items()}
    ranges |= {group: replace(span, bits=group.bits) for group, span in exact.items()}
    spans = {value: ranges[group] for group in groups for value in group.members if sources[value] is value}

    fitted = {}
    if recipe.fits_layers:
        rescaled = rescale(network, gains)
        layers = {new: old for old, new in rescaled.layers.items() if not old.inputs[1].quant}
        importance = {
            new: sensitivity.sums[old] / (gains.of(old.output) ** 2 if rescaled.values[old.output].node is new else 1)
            for new, old in layers.items()
        }
        formats = _formats(network, rescaled, spans, numerics)
        found = fit_layers(rescaled.network, samples, formats, importance, recipe, numerics, progress)
        fitted = {layers[new].output: weights for new, weights in found.items()}

    names = network.names
    return Calibration(
        network.fingerprint,
        numerics,
        options.bits,
        {name: spans[value] for value, name in names.items() if value in spans},
        tuple(widened),
        {names[value]: gain for value, gain in gains.gains.items() if (gain != 1).any()},
        {names[value]: offsets for value, offsets in gains.offsets.items()},
        {names[value]: gain for value, gain in gains.clamps.items()},
        {names[value]: weights for value, weights in fitted.items()},
    )


def realize(network: Network, calibration: Calibration) -> Quantized:
    values = {name: value for value, name in network.names.items()}
    gains = Gains(
        {values[name]: gain for name, gain in calibration.gains.items()},
        {values[name]: offsets for name, offsets in calibration.offsets.items()},
        {values[name]: gain for name, gain in calibration.clamps.items()},
    )
    rescaled = rescale(network, gains)
    spans = {values[name]: span for name, span in calibration.ranges.items()}
    formats = _formats(network, rescaled, spans, calibration.numerics)
    fitted = {
        new: calibration.weights[name]
        for old, new in rescaled.layers.items()
        if (name := network.names[old.output]) in calibration.weights
    }
    module = assemble(rescaled.network, formats, fitted, calibration.numerics)
    equalized, _ = rescaled.network.rewrite(
        lambda node, inputs: inputs[0] if node.op == "convert" and node.output.type == inputs[0].type else None
    )
    labelled = {
        label.name: (range_of(quant).low, range_of(quant).high)
        for value, quant in formats.items()
        if (label := rescaled.network.label_of(value))
    }
    return Quantized(module, equalized, labelled, calibration.widened, calibration)


def _formats(
    network: Network, rescaled: Rescaled, spans: Mapping[Value, Range], numerics: Numerics
) -> dict[Value, Quant]:
    return {
        rescaled.values[value]: source.quant or activation_format(spans[source], numerics)
        for value, source in find_sources(network).items()
    }


def _require_match(calibration: Calibration, network: Network, soc: Soc, bits: int) -> None:
    def require(holds: bool, problem: str) -> None:
        if not holds:
            raise OfframpError(f"the saved calibration {problem}; calibrate again from samples")

    require(calibration.numerics == soc.numerics, f"is for a SoC with other arithmetic than the {soc.name}'s")
    require(calibration.bits == bits, f"was made with bits={calibration.bits}, not bits={bits}")
    require(calibration.fingerprint == network.fingerprint, "is for another model, input shape or partition")
    needed = {network.names[value]: value for value, source in find_sources(network).items() if not source.quant}
    own = {network.names[value] for value, source in find_sources(network).items() if value is source}
    for name in sorted(own ^ set(calibration.ranges)):
        require(False, f"has no range for {name!r}" if name in own else f"has a range for the unknown tensor {name!r}")
    for name, array in [*calibration.gains.items(), *calibration.offsets.items()]:
        require(name in needed and np.size(array) == channels(needed[name]), f"has gains that do not fit {name!r}")
    for name in calibration.clamps:
        require(name in needed, f"has a clamp for the unknown tensor {name!r}")
    shapes = {network.names[node.output]: (node.inputs[1].shape, node.inputs[2].shape) for node in network.layers}
    for name, weights in calibration.weights.items():
        require(shapes.get(name) == (weights.values.shape, weights.bias.shape), f"has weights that do not fit {name!r}")
