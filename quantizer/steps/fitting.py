"""Fits the layers in order, each to the inputs that the quantized layers before it really give.

The float and the quantized network advance side by side, one node at a time over all samples, so the work is linear
in depth. Only as many samples take part as fit a fixed amount of memory. The quantized network takes each TopK or
argmax result from the float one, so that the rows of the two stay paired.
"""

from dataclasses import replace

import numpy as np

from offramp import ir
from offramp.ir import Activation, Array, Node, Quant, Value
from offramp.quantizer.formats import LARGEST_WEIGHT, nearest_weights, weight_format
from offramp.quantizer.graph.assembly import Weights, typed_constants
from offramp.quantizer.graph.groups import find_sources
from offramp.quantizer.graph.network import Network, compute, real
from offramp.quantizer.graph.rescale import rescale
from offramp.quantizer.job import Job
from offramp.quantizer.options import Recipe
from offramp.quantizer.statistics.gradients import slope
from offramp.quantizer.steps.regression import Regression
from offramp.targets.soc import Numerics

_CACHE_BYTES = 600 * 2**20
_SAMPLES, _SAMPLES_FOR_BIAS = (64, 16), (12, 4)  # the most and the fewest; a mean needs fewer rows than a regression
_GATHERED_ELEMENTS = 2**22
_IDLE_EMPHASIS = 0.05  # the least weight of a sum where its activation is flat: on other inputs it may not be


def fit_layers(job: Job) -> None:
    numerics, gains, recipe, samples = job.numerics, job.gains, job.recipe, job.fitting_samples
    network = (rescaled := rescale(job.network, gains)).network
    formats = rescaled.formats(find_sources(job.network, numerics), job.tensor_ranges, numerics)
    layers = {new: old for old, new in rescaled.layers.items() if not old.inputs[1].quant}
    narrow = {node for group in job.groups if group.weight_bits == 8 for node in group.readers}
    most = network.affordable(*(_SAMPLES if recipe.refit or recipe.compensate_rounding else _SAMPLES_FOR_BIAS))
    runs = list(network.arguments(samples, int(np.clip(_CACHE_BYTES // _peak_bytes(network), 1, most))))
    floats = {value: [run[slot] for run in runs] for slot, value in enumerate(network.module.main.params)}
    codes = {value: list(arrays) for value, arrays in floats.items()}
    offloaded, chosen, job.weights = set(network.offloaded), set(network.selections), {}

    def decoded(value: Value, run: int) -> Array:
        quant = formats.get(value, value.quant)
        return quant.decode(codes[value][run]) if quant else codes[value][run]

    for node in network.nodes:
        if len(job.weights) == len(layers):
            break
        operands, spent = network.operands(node), network.spent_by(node)
        if old := layers.get(node):
            source = formats.get(operands[0], operands[0].quant)
            assert source
            rows = _Rows(node, _activation_of(node, network), len(runs))
            floats[node.output] = [rows.run(floats[operands[0]][i], decoded(operands[0], i)) for i in range(len(runs))]
            gain_is_folded = rescaled.values[old.output] is node.output
            importance = job.sensitivity.sums[old] / (gains.of(old.output) ** 2 if gain_is_folded else 1)
            rules = (replace(numerics, weight_bits=8) if old in narrow else numerics).for_weights_of(node)
            fitted = _fit_layer(node, rows.regression(importance), source, importance, recipe, rules)
            job.weights[old.output], constants = fitted, {1: fitted.values.array, 2: fitted.bias}
            del rows
            job.progress("fitting layers", len(job.weights), len(layers))
        else:
            _advance(node, operands, floats, len(runs))
            typed = typed_constants(node, formats, numerics) if node in offloaded else node.inputs
            constants = {slot: value.array for slot, value in enumerate(typed) if value.is_constant}
        exact = {value: floats[value] for value in node.outputs}
        for value in spent:
            del floats[value]
        if not chosen.isdisjoint(node.outputs):
            codes.update(exact)
        elif node in offloaded:
            quant = formats.get(node.output, node.output.quant)
            reals = (
                [constants[s] if s in constants else decoded(v, i) for s, v in enumerate(operands)]
                for i in range(len(runs))
            )
            codes[node.output] = [_store(compute(node, arrays), quant) for arrays in reals]
        else:
            _advance(node, operands, codes, len(runs))
        for value in spent:
            del codes[value]


def _activation_of(layer: Node, network: Network) -> Activation | None:
    """The activation that a layer's sums go through, be it fused or a layer of its own."""
    users = network.users[layer.output]
    following = users[0].attrs["activation"] if len(users) == 1 and users[0].op == "activation" else None
    activation: Activation | None = layer.attrs.get("activation", following)
    return activation


def _advance(node: Node, operands: list[Value], cache: dict[Value, list[Array]], count: int) -> None:
    results = [
        ir.evaluate_node(node, [cache[value][run] if value.data is None else value.data for value in operands])
        for run in range(count)
    ]
    cache.update(zip(node.outputs, map(list, zip(*results, strict=True)), strict=True))


def _store(reals: Array, quant: Quant | None) -> Array:
    """`Quant.encode` in place and in single precision, which is several times faster and differs only at ties."""
    if quant is None or quant.bits > 16 or reals.ndim == 0:
        return quant.encode(reals) if quant else reals
    with np.errstate(all="ignore"):
        steps = reals * np.float32(1 / quant.scale)
        if quant.rounding == "half_up":
            steps += np.float32(2.0**-12)
        np.rint(steps, out=steps)
        steps += quant.zero_point
        return np.asarray(np.clip(steps, *quant.limits, out=steps), quant.dtype)


def _peak_bytes(network: Network) -> int:
    """What one sample needs at most: a float and a quantized copy of every live tensor."""
    live = peak = sum(value.size for value in network.module.main.params)
    for node in network.nodes:
        live += sum(value.size for value in node.outputs)
        peak = max(peak, live)
        live -= sum(value.size for value in network.spent_by(node))
    return 5 * peak + 1


class _Rows:
    """Runs a float layer, and gathers some of its sums together with the quantized inputs at the same places."""

    def __init__(self, node: Node, activation: Activation | None, runs: int) -> None:
        self._node, self._activation, self._groups = node, activation, node.attrs.get("groups", 1)
        self._weights = node.inputs[1].array
        length = self._weights[0].size
        wanted = max(_GATHERED_ELEMENTS // (length * self._groups + len(self._weights)), min(6 * length, 8192), 1024)
        self._places = node.output.size // len(self._weights)
        self._count = min(-(-min(wanted, 2**15) // runs), self._places)
        self._random = np.random.default_rng(0)
        self._inputs: list[Array] = []
        self._sums: list[Array] = []

    def run(self, exact: Array, quantized: Array) -> Array:
        node = self._node
        sums = compute(node, [real(node.inputs[0], exact), self._weights, node.inputs[2].array], activate=False)
        places = np.sort(self._random.choice(self._places, self._count, replace=False))
        if node.op == "conv2d":
            rows = node.attrs["window"].patches(quantized)[np.unravel_index(places, sums.shape[:3])]
        else:
            rows = quantized.reshape(self._places, -1)[places]
        self._inputs.append(rows.reshape(self._count, -1, self._groups, self._weights.shape[-1]).transpose(2, 0, 1, 3))
        self._sums.append(sums.reshape(self._places, self._groups, -1)[places].swapaxes(0, 1))
        result = node.attrs["activation"](sums) if "activation" in node.attrs else sums
        return _store(result, node.output.quant)

    def regression(self, importance: Array) -> Regression:
        inputs, sums = (np.ascontiguousarray(np.concatenate(parts, 1)) for parts in (self._inputs, self._sums))
        emphasis = np.ones_like(sums)
        if self._activation:
            emphasis = np.square(slope(self._activation, sums), dtype=np.float32)
            emphasis += _IDLE_EMPHASIS * emphasis.mean() + 1e-6
        shares = np.maximum(importance / importance.max(), 1e-9).astype(np.float32)
        emphasis *= shares.reshape(self._groups, 1, -1) / emphasis.mean(1, keepdims=True)
        return Regression(inputs.reshape(*sums.shape[:2], -1), sums, emphasis)


def _fit_layer(
    node: Node, regression: Regression, source: Quant, importance: Array, recipe: Recipe, numerics: Numerics
) -> Weights:
    shape, groups, bias = node.inputs[1].shape, node.attrs.get("groups", 1), node.inputs[2].array
    original = node.inputs[1].array.reshape(groups, shape[0] // groups, -1)
    weights = regression.refit(original) if recipe.refit else original

    def error(quant: Quant) -> float:
        misses = quant.decode(nearest_weights(weights.reshape(shape), quant)).reshape(weights.shape) - weights
        return float((np.square(misses, dtype=np.float64) @ regression.input_power()[:, :, None]).ravel() @ importance)

    shrinks = (1.0,) if numerics.per_channel_weights or not recipe.trim_ranges else (1.0, 0.7, 0.5, 0.25)
    candidates = list(dict.fromkeys(weight_format(weights.reshape(shape), bias, source, numerics, s) for s in shrinks))
    quant = min(candidates, key=error) if candidates[1:] else candidates[0]
    if recipe.compensate_rounding:
        steps = (weights.reshape(shape) / quant.spread(len(shape))[0]).reshape(weights.shape)
        codes = regression.round(steps, LARGEST_WEIGHT[quant.bits]).reshape(shape)
    else:
        codes = nearest_weights(weights.reshape(shape), quant)
    values = ir.constant(np.ascontiguousarray(codes, quant.dtype), quant=quant)
    rounded = values.array.reshape(weights.shape)
    # The weights were fitted to centred inputs, so changing them shifts the mean sum. The bias undoes that shift.
    prior = bias.reshape(groups, -1) + ((original - rounded) * regression.centre_of_inputs()).sum(2)
    fitted = regression.bias(rounded, prior) if recipe.correct_bias else prior
    return Weights(values, fitted.ravel().astype(np.float32))
