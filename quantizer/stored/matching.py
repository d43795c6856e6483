"""Matches a saved calibration to a network, entry by entry, and refuses one that does not belong to it.

The passes and the partitioner may have changed since the file was saved. Equal fingerprints show that they have not.
Otherwise each entry is checked against its layer, and a layer that no entries fit has to stay on the CPU.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from offramp.errors import OfframpError
from offramp.ir import Array, Node, Value
from offramp.ir.traits import WEIGHTED
from offramp.quantizer.graph.assembly import Weights
from offramp.quantizer.graph.channels import commutes_with_gain
from offramp.quantizer.graph.groups import find_sources
from offramp.quantizer.graph.network import Network, channels, compute
from offramp.quantizer.graph.rescale import Gains, Rescaled, rescale
from offramp.quantizer.stored.calibration import Calibration
from offramp.targets.soc import Soc

_SKETCH_TOLERANCE = 1e-4  # folding constants on another CPU changes their last bits
_FURTHEST_FIT = 0.1  # of their norm; fitting moves the weights of a model's median layer by about a hundredth
_RELATED = 0.8  # the same, if the graph has changed too: a ruined model's fit reaches 0.6, and another model 1.4
_TABLES = ("ranges", "clamps", "weights", "offsets", "gains")
_OTHER_MODEL = "is for another model, input shape or partition"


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
    """The offloaded source layers that read a tensor without a range, or cannot pass on the saved gains."""
    calibration = _entries_that_fit(calibration, network)
    sources, names = find_sources(network, calibration.numerics), network.names

    def lacks_range(value: Value) -> bool:
        if value not in sources or sources[value].quant:
            return False
        return names[value] not in calibration.ranges and names[sources[value]] not in calibration.ranges

    if not (readers := [node for node in network.offloaded if any(map(lacks_range, node.inputs))]):
        rescaled = rescale(network, gains := gains_of(calibration, network))
        return {node.name for node in network.offloaded if not _passes_gains(node, rescaled, gains)}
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
    usable, is_same = _entries_that_fit(calibration, network), calibration.fingerprint == network.fingerprint
    unused = {name: key for key in _TABLES for name in getattr(calibration, key) if name not in getattr(usable, key)}
    other = "" if is_same else f"{_OTHER_MODEL}: it "
    for name in _ranged_names(calibration, network):
        _require(name in calibration.ranges, f"{other}has no range for {name!r}")
    for name, key in unused.items():
        _require(not is_same, f"has {key} that do not fit {name!r}, or the model has no such tensor")
    if is_same:
        return calibration, []
    misfits = uncalibrated_layers(calibration, network)
    _require(not misfits, f"{other}has gains that do not fit the layer {min(misfits, default='')!r}")
    saved, layers = usable.weights, {network.names[node.output]: node for node in network.layers}
    rescaled = rescale(network, gains_of(usable, network)).layers
    own = {name: rescaled[node] for name, node in layers.items()}
    if is_identified := bool(calibration.source and network.module.digests):
        kept, notices = [name for name in saved if _is_sketch_of(calibration.sketches.get(name), layers[name])], []
    else:
        # The saved weights show whose they are. Without any, most of the names must be this model's.
        distances = [_distance(weights.values.array, own[name].inputs[1]) for name, weights in saved.items()]
        is_near = bool(saved) and float(np.median(distances)) <= (_RELATED if unused else _FURTHEST_FIT)
        _require(is_near if saved else 2 * len(usable.ranges) > len(calibration.ranges), _OTHER_MODEL)
        kept = list(saved)
        notices = ["the saved calibration's entries fit this model, but it cannot be shown to have been made for it"]
    if unused or not is_identified:
        # Weights far from the model's own were fitted to gains or roundings that may be gone, or to another model.
        kept = [name for name in kept if _is_rounding_of(saved[name], own[name])]
    if changed := [name for name in saved if name not in kept]:
        notices.append(
            f"{len(changed)} of the model's layers are not as the saved calibration has them (the first makes "
            f"{changed[0]}), so their own weights are rounded to the nearest code; calibrate again to fit them"
        )
    weights = {name: saved[name] for name in kept}
    return replace(usable, weights=weights, fingerprint=network.fingerprint), notices


def _ranged_names(calibration: Calibration, network: Network) -> list[str]:
    sources = find_sources(network, calibration.numerics)
    return [network.names[value] for value, source in sources.items() if value is source]


def _entries_that_fit(calibration: Calibration, network: Network) -> Calibration:
    """Without the entries for which the network has no tensor of that name and shape."""
    widths = {network.names[value]: channels(value) for value in find_sources(network, calibration.numerics)}
    # A range is of a tensor times its gains, so it is no use without them.
    gains = {name: gains for name, gains in calibration.gains.items() if widths.get(name) == len(gains)}
    ranged = set(_ranged_names(calibration, network)) - (calibration.gains.keys() - gains.keys())
    shapes = {network.names[node.output]: (node.inputs[1].shape, node.inputs[2].shape) for node in network.layers}
    return replace(
        calibration,
        ranges={name: span for name, span in calibration.ranges.items() if name in ranged},
        clamps={name: gain for name, gain in calibration.clamps.items() if name in ranged},
        gains=gains,
        offsets={name: offsets for name, offsets in calibration.offsets.items() if widths.get(name) == len(offsets)},
        weights={n: w for n, w in calibration.weights.items() if shapes.get(n) == (w.values.shape, w.bias.shape)},
    )


def _passes_gains(node: Node, rescaled: Rescaled, gains: Gains) -> bool:
    """Whether the rescaled node, given operands with their gains, gives the node's result with its gains."""
    live = [value for value in node.inputs if not value.is_constant]
    if node.op in WEIGHTED or all((gains.of(value) == 1).all() for value in (*live, node.output)):
        return True  # weights can take any gains
    if node.op == "convert" and not node.output.quant:
        return True  # and so can a conversion to or from floats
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


def _distance(array: Array, own: Value) -> float:
    return float(np.linalg.norm(array - own.array) / (np.linalg.norm(own.array) + 1e-30))


def _is_rounding_of(weights: Weights, layer: Node) -> bool:
    assert weights.values.quant
    steps = (weights.values.array - layer.inputs[1].array) / weights.values.quant.spread(weights.values.rank)[0]
    return bool(np.mean(steps**2) <= 1) and _distance(weights.bias, layer.inputs[2]) <= _FURTHEST_FIT
