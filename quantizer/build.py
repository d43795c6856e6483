"""Builds the quantized module from a float network and a calibration, fresh or saved."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from offramp.ir import Array, Module, Node
from offramp.ir.builder import convert
from offramp.quantizer.graph.adapters import as_convolutions, insert_adapters
from offramp.quantizer.graph.assembly import assemble
from offramp.quantizer.graph.boundaries import open_boundaries
from offramp.quantizer.graph.gated_form import with_gates
from offramp.quantizer.graph.groups import conform_ranges, find_sources
from offramp.quantizer.graph.network import Network
from offramp.quantizer.graph.rescale import Gains, rescale
from offramp.quantizer.steps.gating import gating_notices
from offramp.quantizer.stored.calibration import Calibration, Widened
from offramp.quantizer.stored.matching import gains_of, match, require_same_settings
from offramp.targets.soc import Soc


@dataclass(frozen=True)
class Quantized:
    """`equalized` is the float module that `module` rounds: the same nodes in the same order, `convert` aside.

    A clip has one upper bound, so its channels' gains move it. `ceilings` has, for each such node of `equalized`, the
    bound that each channel needs to compute what the source does.
    """

    module: Module
    equalized: Module
    widened: tuple[Widened, ...] = ()
    calibration: Calibration | None = None
    notices: tuple[str, ...] = ()
    harms: Mapping[str, float] = field(default_factory=dict)  # each layer's predicted error, worst first, if known
    ceilings: Mapping[Node, Array] = field(default_factory=dict)


def network_for(module: Module, calibration: Calibration) -> Network:
    """The float network whose tensors the calibration's entries name."""
    network = with_gates(open_boundaries(module, calibration.numerics), calibration.gated)
    adapted = {value for value, name in network.names.items() if name in calibration.adapters}
    return insert_adapters(network, adapted)[0] if adapted else network


def build(network: Network, calibration: Calibration) -> Quantized:
    numerics, gains = calibration.numerics, gains_of(calibration, network)
    rescaled = rescale(network, gains)
    spans = {value: calibration.ranges[name] for value, name in network.names.items() if name in calibration.ranges}
    formats = rescaled.formats(find_sources(network, numerics), conform_ranges(network, numerics, spans), numerics)
    names = {new: network.names[old.output] for old, new in rescaled.layers.items()}
    fitted = {layer: calibration.weights[name] for layer, name in names.items() if name in calibration.weights}
    module = assemble(rescaled.network, formats, fitted, numerics)
    equalized, _ = rescaled.network.rewrite(lambda n, x: convert(x[0], n.output.quant) if n.op == "convert" else None)
    module, equalized = as_convolutions(module, equalized, numerics)
    notices, ceilings = gating_notices(calibration.gated), _ceilings(network, Network(equalized), gains)
    return Quantized(module, equalized, calibration.widened, calibration, notices, ceilings=ceilings)


def _ceilings(source: Network, equalized: Network, gains: Gains) -> dict[Node, Array]:
    def clips(network: Network) -> list[Node]:
        return [node for node in network.offloaded if (one := node.attrs.get("activation")) and one.kind == "clip"]

    return {
        new: old.attrs["activation"].beta * gains.of(old.output)
        for old, new in zip(clips(source), clips(equalized), strict=True)
        if old.attrs["activation"].beta < math.inf and (gains.of(old.output) != gains.clamp_of(old.output)).any()
    }


def rebuild(network: Network, saved: Calibration, soc: Soc, bits: int) -> Quantized:
    """`build`, once a saved calibration has been checked against the network."""
    require_same_settings(saved, soc, bits)
    calibration, notices = match(saved, network)
    if saved.numerics != soc.numerics:
        notices.append(
            f"the saved calibration keeps the arithmetic that it was made with, which is not the {soc.name}'s, so the "
            f"bundle does not predict that SoC's accuracy; calibrate again from samples for one that does"
        )
    quantized = build(network, calibration)
    return replace(quantized, notices=(*notices, *quantized.notices))
