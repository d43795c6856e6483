"""The way in. A calibration, fresh or saved, holds every decision, and the quantized module is built from it alone."""

from dataclasses import dataclass, replace

from offramp.ir import Module, Node, Value
from offramp.ir.passes import expand_transposed_convolutions
from offramp.quantizer.adapters import as_convolutions, with_adapters
from offramp.quantizer.assembly import assemble
from offramp.quantizer.boundaries import open_boundaries
from offramp.quantizer.calibration import Calibration, Widened
from offramp.quantizer.decoding import refuse_coarse_decoding
from offramp.quantizer.gates import with_gates
from offramp.quantizer.gating import choose_gates, gating_notices
from offramp.quantizer.matching import gains_of, match, require_same_settings, sketch
from offramp.quantizer.network import Network, Samples
from offramp.quantizer.options import Progress, QuantizeOptions
from offramp.quantizer.precision import Harm, widen_by_name
from offramp.quantizer.rescale import rescale
from offramp.quantizer.selection import calibrate
from offramp.quantizer.storage import conform_ranges, find_sources
from offramp.targets.soc import Numerics, Soc


@dataclass(frozen=True)
class Quantized:
    """`equalized` is the float module that `module` rounds: the same nodes in the same order, `convert` aside."""

    module: Module
    equalized: Module
    widened: tuple[Widened, ...] = ()
    calibration: Calibration | None = None
    notices: tuple[str, ...] = ()
    harms: tuple[Harm, ...] = ()  # worst first; empty for a saved calibration, and at effort minmax without a budget


def quantize(
    module: Module,
    soc: Soc,
    samples: Samples | None,
    options: QuantizeOptions | None = None,
    progress: Progress | None = None,
) -> Quantized:
    """Gives integer types and constants to the accelerator's subgraphs. Their boundaries keep their types."""
    options = options or QuantizeOptions()
    saved = options.calibration
    network = network_for(module, saved) if saved else open_boundaries(module, soc.numerics)
    if options.bits != 32 and _has_floats(network, (saved or soc).numerics):
        if saved:
            return _reuse(network, saved, soc, options.bits)
        if samples:
            return _calibrate(network, soc, samples, options, progress or (lambda *_: None))
    widen_by_name(network, [], options.widen, soc)  # refuses each name, since there is nothing to widen
    module = expand_transposed_convolutions(module)
    return Quantized(module, module)


def network_for(module: Module, calibration: Calibration) -> Network:
    """The float network whose tensors the calibration's entries name."""
    network = open_boundaries(module, calibration.numerics, decode_weights=calibration.version > 1)
    return with_adapters(with_gates(network, calibration.gated), calibration.adapters)


def _has_floats(network: Network, numerics: Numerics) -> bool:
    return bool(find_sources(network, numerics)) or not all(node.inputs[1].quant for node in network.layers)


def _calibrate(network: Network, soc: Soc, samples: Samples, options: QuantizeOptions, progress: Progress) -> Quantized:
    if options.bits == 8 and options.latency_budget is None and soc.numerics.results == "parts":
        refuse_coarse_decoding(network, samples, progress)  # a budget would give it 16 bits
    gated = choose_gates(network, soc, samples, progress) if options.bits == 8 and options.recipe.equalize else ()
    network = with_gates(network, gated)
    chosen = calibrate(network, soc, samples, options, progress, lambda *candidate: _realize(*candidate).module)
    network, calibration = chosen.network, chosen.calibration
    layers = {network.names[node.output]: node for node in network.layers}
    sketches = {name: sketch(layers[name]) for name in calibration.weights}
    calibration = replace(calibration, source=network.module.digests, gated=gated, sketches=sketches)
    quantized = _realize(network, calibration)
    return replace(quantized, notices=(*quantized.notices, *chosen.notices), harms=chosen.harms)


def _reuse(network: Network, saved: Calibration, soc: Soc, bits: int) -> Quantized:
    require_same_settings(saved, soc, bits)
    calibration, notices = match(saved, network)
    if saved.numerics != soc.numerics:
        notices.append(
            f"the saved calibration keeps the arithmetic that it was made with, which is not the {soc.name}'s, so the "
            f"bundle does not predict that SoC's accuracy; calibrate again from samples for one that does"
        )
    quantized = _realize(network, calibration)
    return replace(quantized, notices=(*notices, *quantized.notices))


def _realize(network: Network, calibration: Calibration) -> Quantized:
    numerics, rescaled = calibration.numerics, rescale(network, gains_of(calibration, network))
    spans = {value: calibration.ranges[name] for value, name in network.names.items() if name in calibration.ranges}
    ranges = conform_ranges(network, numerics, spans)
    formats = rescaled.formats(find_sources(network, numerics), ranges, calibration.format_of)
    names = {new: network.names[old.output] for old, new in rescaled.layers.items()}
    fitted = {layer: calibration.weights[name] for layer, name in names.items() if name in calibration.weights}
    module = assemble(rescaled.network, formats, fitted, numerics)
    return Quantized(
        *as_convolutions(module, rescaled.network.rewrite(_skip_idle_convert)[0], numerics),
        calibration.widened,
        calibration,
        tuple(gating_notices(calibration.gated)),
    )


def _skip_idle_convert(node: Node, inputs: tuple[Value, ...]) -> Value | None:
    return inputs[0] if node.op == "convert" and node.output.type == inputs[0].type else None
