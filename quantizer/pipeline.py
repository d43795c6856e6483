"""The way in. A calibration, fresh or saved, holds every decision, and the quantized module is built from it alone."""

from dataclasses import dataclass

from offramp.errors import OfframpError
from offramp.ir import Module, Node, Value
from offramp.ir.passes import expand_transposed_convolutions
from offramp.quantizer.assembly import assemble
from offramp.quantizer.boundaries import open_boundaries
from offramp.quantizer.calibration import Calibration, Widened
from offramp.quantizer.calibrator import Calibrator
from offramp.quantizer.equalization import Gains
from offramp.quantizer.network import Network, Samples, channels
from offramp.quantizer.options import Progress, QuantizeOptions
from offramp.quantizer.precision import widen_by_name
from offramp.quantizer.rescale import rescale
from offramp.quantizer.storage import conform_ranges, find_sources
from offramp.targets.soc import Numerics, Soc


@dataclass(frozen=True)
class Quantized:
    """`equalized` is the float module that `module` rounds: the same nodes in the same order, `convert` aside."""

    module: Module
    equalized: Module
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
    numerics = options.calibration.numerics if options.calibration else soc.numerics
    network = open_boundaries(module, numerics)
    if options.bits != 32 and _has_floats(network, numerics):
        if options.calibration:
            _require_match(options.calibration, network, soc, options.bits)
            return _realize(network, options.calibration)
        if samples:
            return _realize(network, Calibrator(network, soc, samples, options, progress or (lambda *_: None)).run())
    widen_by_name(network, [], options.widen)  # refuses each name, since there is nothing to widen
    module = expand_transposed_convolutions(module)
    return Quantized(module, module)


def _has_floats(network: Network, numerics: Numerics) -> bool:
    return bool(find_sources(network, numerics)) or not all(node.inputs[1].quant for node in network.layers)


def _realize(network: Network, calibration: Calibration) -> Quantized:
    values = {name: value for value, name in network.names.items()}
    gains = Gains(
        {values[name]: gain for name, gain in calibration.gains.items()},
        {values[name]: offsets for name, offsets in calibration.offsets.items()},
        {values[name]: gain for name, gain in calibration.clamps.items()},
    )
    rescaled = rescale(network, gains)
    spans = {values[name]: span for name, span in calibration.ranges.items()}
    numerics = calibration.numerics
    formats = rescaled.formats(find_sources(network, numerics), conform_ranges(network, numerics, spans), numerics)
    names = {new: network.names[old.output] for old, new in rescaled.layers.items()}
    fitted = {layer: calibration.weights[name] for layer, name in names.items() if name in calibration.weights}
    return Quantized(
        assemble(rescaled.network, formats, fitted, numerics),
        rescaled.network.rewrite(_skip_idle_convert)[0],
        calibration.widened,
        calibration,
    )


def _skip_idle_convert(node: Node, inputs: tuple[Value, ...]) -> Value | None:
    return inputs[0] if node.op == "convert" and node.output.type == inputs[0].type else None


def _require_match(calibration: Calibration, network: Network, soc: Soc, bits: int) -> None:
    def require(holds: bool, problem: str) -> None:
        if not holds:
            raise OfframpError(f"the saved calibration {problem}; calibrate again from samples")

    require(
        calibration.numerics.has_scales_of(soc.numerics), f"is for a SoC with other arithmetic than the {soc.name}'s"
    )
    require(calibration.bits == bits, f"was made with bits={calibration.bits}, not bits={bits}")
    require(calibration.fingerprint == network.fingerprint, "is for another model, input shape or partition")
    sources = find_sources(network, calibration.numerics)
    widths = {network.names[value]: channels(value) for value in sources}
    ranged = {network.names[value] for value, source in sources.items() if value is source}
    for name in sorted(ranged):
        require(name in calibration.ranges, f"has no range for {name!r}")
    for name in [*calibration.ranges, *calibration.clamps]:
        require(name in ranged, f"has an entry for the unknown tensor {name!r}")
    for name, array in [*calibration.gains.items(), *calibration.offsets.items()]:
        require(widths.get(name) == len(array), f"has gains that do not fit {name!r}")
    shapes = {network.names[node.output]: (node.inputs[1].shape, node.inputs[2].shape) for node in network.layers}
    for name, weights in calibration.weights.items():
        require(shapes.get(name) == (weights.values.shape, weights.bias.shape), f"has weights that do not fit {name!r}")
