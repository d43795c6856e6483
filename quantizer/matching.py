"""Matches a saved calibration to a network, entry by entry, and refuses one that does not belong to it.

The passes and the partitioner may have changed since the file was saved. Equal fingerprints show that they have not.
Otherwise each entry is checked against its layer.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from offramp.errors import OfframpError
from offramp.ir import Array, Node, Value
from offramp.ir.traits import WEIGHTED
from offramp.quantizer.assembly import Weights
from offramp.quantizer.calibration import Calibration
from offramp.quantizer.channels import commutes_with_gain
from offramp.quantizer.equalization import Gains
from offramp.quantizer.network import Network, channels, compute
from offramp.quantizer.rescale import Rescaled, rescale
from offramp.quantizer.storage import find_sources
from offramp.targets.soc import Soc

_SKETCH_TOLERANCE = 1e-4  # folding constants on another CPU changes their last bits
_FURTHEST_FIT = 0.1  # of their norm; fitting moves the weights of a model's median layer by about a hundredth


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise OfframpError(f"the saved calibration {problem}; calibrate again from samples")


def require_same_model(calibration: Calibration, digests: Iterable[str]) -> None:
    """Passes if either side does not say what its source model was."""
    ours, theirs = set(digests), set(calibration.source)
    _require(not (ours and theirs and ours.isdisjoint(theirs)), "is for another model, input shape or set of outputs")


def require_same_settings(calibration: Calibration, soc: Soc, bits: int) -> None:
    same_scales = calibration.numerics.has_scales_of(soc.numerics)
    _require(same_scales, f"is for a SoC with other arithmetic than the {soc.name}'s")
    _require(calibration.bits == bits, f"was made with bits={calibration.bits}, not bits={bits}")


def gains_of(calibration: Calibration, network: Network) -> Gains:
    values = {name: value for value, name in network.names.items()}
    return Gains(
        {values[name]: gain for name, gain in calibration.gains.items()},
        {values[name]: offsets for name, offsets in calibration.offsets.items()},
        {values[name]: gain for name, gain in calibration.clamps.items()},
    )


def uncalibrated_layers(calibration: Calibration, network: Network) -> set[str]:
    """The offloaded source layers that read a tensor for which the calibration has no range."""
    sources, names = find_sources(network, calibration.numerics), network.names

    def lacks_range(value: Value) -> bool:
        if value not in sources or sources[value].quant:
            return False
        return names[value] not in calibration.ranges and names[sources[value]] not in calibration.ranges

    readers = [node for node in network.offloaded if any(map(lacks_range, node.inputs))]
    # A conversion to floats has its producer's name, and the producer may need no range once other readers are gone.
    return {node.name for node in readers if node.op != "convert"} or {node.name for node in readers}


def sketch(layer: Node) -> Array:
    """Four numbers that change with a layer's float weights and bias: the norm of each, and one projection."""
    numbers: list[float] = []
    for constant in layer.inputs[1:]:
        flat = constant.array.ravel().astype(np.float64)
        numbers += [float(np.linalg.norm(flat)), float(flat @ np.cos(np.arange(flat.size)))]
    return np.array(numbers)


def match(calibration: Calibration, network: Network) -> tuple[Calibration, list[str]]:
    """The calibration as it holds for `network`, and what to tell the user about it."""
    require_same_model(calibration, network.module.digests)
    _require_entries(calibration, network)
    if calibration.fingerprint == network.fingerprint:
        return calibration, []
    gains = gains_of(calibration, network)
    rescaled = rescale(network, gains)
    for node in network.offloaded:
        _require(_passes_gains(node, rescaled, gains), f"has gains that do not fit the layer {node.name!r}")
    layers = {network.names[node.output]: node for node in network.layers}
    if calibration.source and network.module.digests:
        kept = [name for name in calibration.weights if _is_sketch_of(calibration.sketches.get(name), layers[name])]
        notices = []
    else:
        kept = _like_the_models(calibration.weights, {name: rescaled.layers[node] for name, node in layers.items()})
        notices = ["the saved calibration's entries fit this model, but it cannot be shown to have been made for it"]
    if changed := [name for name in calibration.weights if name not in kept]:
        notices.append(
            f"{len(changed)} of the model's layers are not as the saved calibration has them (the first makes "
            f"{changed[0]}), so their own weights are rounded to the nearest code; calibrate again to fit them"
        )
    return replace(calibration, weights={name: calibration.weights[name] for name in kept}), notices


def _require_entries(calibration: Calibration, network: Network) -> None:
    """Each tensor that needs a range has one, and each entry has its tensor."""
    sources = find_sources(network, calibration.numerics)
    widths = {network.names[value]: channels(value) for value in sources}
    ranged = {network.names[value] for value, source in sources.items() if value is source}
    other = (
        "" if calibration.fingerprint == network.fingerprint else "is for another model, input shape or partition: it "
    )
    for name in sorted(ranged):
        _require(name in calibration.ranges, f"{other}has no range for {name!r}")
    for name in [*calibration.ranges, *calibration.clamps]:
        _require(name in ranged, f"{other}has an entry for the unknown tensor {name!r}")
    for name, array in [*calibration.gains.items(), *calibration.offsets.items()]:
        _require(widths.get(name) == len(array), f"{other}has gains that do not fit {name!r}")
    shapes = {network.names[node.output]: (node.inputs[1].shape, node.inputs[2].shape) for node in network.layers}
    for name, weights in calibration.weights.items():
        fits = shapes.get(name) == (weights.values.shape, weights.bias.shape)
        _require(fits, f"{other}has weights that do not fit {name!r}")


def _passes_gains(node: Node, rescaled: Rescaled, gains: Gains) -> bool:
    """Whether the rescaled node, given operands with their gains, gives the node's result with its gains."""
    live = [value for value in node.inputs if not value.is_constant]
    if node.op in WEIGHTED or all((gains.of(value) == 1).all() for value in (*live, node.output)):
        return True  # weights can take any gains
    if node.op == "convert" and (gains.of(live[0]) == 1).all():
        return True  # and so can the conversion of an input
    if not commutes_with_gain(node.attrs.get("activation")):
        return False
    if node.op in ("convert", "activation"):
        return bool(np.allclose(gains.of(live[0]), gains.of(node.output)))
    new, random = rescaled.values[node.output].node, np.random.default_rng(0)
    if new is None or any(value.dtype != "float32" for value in (*live, node.output)):
        return False
    reals = {value: random.uniform(0.5, 1, value.shape) for value in live}
    before = [old.array if old.is_constant else reals[old] for old in node.inputs]
    after = [
        reals[old] * gains.of(old) if old in reals else now.array
        for old, now in zip(node.inputs, new.inputs, strict=True)
    ]
    expected, actual = compute(node, before, activate=False), compute(new, after, activate=False)
    return bool(np.allclose(actual / gains.of(node.output), expected, rtol=1e-3, atol=1e-5))


def _is_sketch_of(saved: Array | None, layer: Node) -> bool:
    if saved is None or saved.shape != (current := sketch(layer)).shape:
        return False
    return bool((np.abs(current - saved) <= _SKETCH_TOLERANCE * np.repeat(current[::2], 2)).all())


def _like_the_models(saved: Mapping[str, Weights], layers: Mapping[str, Node]) -> list[str]:
    """The layers whose saved weights are the model's but for rounding. If most are far from that, it is another model.

    Without a digest of the source, saved weights that were refitted cannot be told from those of a retrained model.
    """

    def distance(array: Array, own: Value) -> float:
        return float(np.linalg.norm(array - own.array) / (np.linalg.norm(own.array) + 1e-30))

    def is_rounded(weights: Weights, layer: Node) -> bool:
        assert weights.values.quant
        steps = (weights.values.array - layer.inputs[1].array) / weights.values.quant.spread(weights.values.rank)[0]
        return bool(np.mean(steps**2) <= 1) and distance(weights.bias, layer.inputs[2]) <= _FURTHEST_FIT

    distances = [distance(weights.values.array, layers[name].inputs[1]) for name, weights in saved.items()]
    _require(
        bool(saved) and float(np.median(distances)) <= _FURTHEST_FIT, "is for another model, input shape or partition"
    )
    return [name for name, weights in saved.items() if is_rounded(weights, layers[name])]
