"""How much the outputs suffer from noise in each channel of each tensor.

This is Hutchinson's estimator of the diagonal of the Gauss-Newton matrix, as in HAWQ-V2 (Dong et al., 2020).
Random signs are back-propagated from the outputs. The mean square of an element's gradient is the output error that
unit noise there would cause, as a share of the outputs' power. One backward pass serves every tensor at once.
"""

import itertools
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from offramp import ir
from offramp.ir import Array, Node, Value
from offramp.ir.probes import find_probes
from offramp.ir.traits import SOFTMAXES, WEIGHTED
from offramp.messages import Progress
from offramp.quantizer.graph.network import Network, Samples, channels, compute, real
from offramp.quantizer.statistics.balance import balance, emphasis
from offramp.quantizer.statistics.gradients import gradient_rule, slope
from offramp.quantizer.statistics.observer import Statistics
from offramp.quantizer.statistics.tape import Tape

_MOST_PASSES, _FEWEST_PASSES = 12, 8
_MOST_BALANCED_PASSES = 40
_SILENT_POWER = 1e-10
_PROBABILITY_CODES = 255
_FLOOR = 0.05  # of its tensor's average, added to each channel: a few passes can miss one that matters


@dataclass(frozen=True)
class Sensitivity:
    """Per channel, summed over the other axes. `sums` is for a layer's result before its activation."""

    tensors: dict[Value, Array]
    sums: dict[Node, Array]
    # The error from rounding a tensor, over that from uniform noise on each element. Zeros round exactly, which
    # lowers it. A softmax's small probabilities all round down together, which can raise it.
    inexact: dict[Value, float]


def probes_of(network: Network) -> list[Value]:
    """Where error is judged: each part of each output, before any last softmax, and wherever gradients stop."""
    stops = [value for node in network.nodes if not gradient_rule(node) for value in node.outputs]
    return find_probes(network, stops, network.resolve)


def weigh_probes(network: Network, statistics: Statistics) -> dict[Value, float]:
    """For each probe, what turns its squared error into a share of its power.

    A probe that holds nothing but float noise, beside others that hold a signal, counts for nothing.
    """
    powers = {value: float(statistics[value].power.mean()) for value in probes_of(network)}
    silence = _SILENT_POWER * min(max(powers.values(), default=0), 1)
    return {value: 1 / (power * value.size) if power > silence else 0.0 for value, power in powers.items()}


def measure_sensitivity(
    network: Network, samples: Samples, statistics: Statistics, progress: Progress, balanced: bool = False
) -> Sensitivity:
    """Sharing out a budget needs a `balanced` estimate, which also takes more samples."""
    random = np.random.default_rng(0)
    most = _MOST_BALANCED_PASSES if balanced else _MOST_PASSES
    passes = min(network.affordable(most, _FEWEST_PASSES), max(len(samples), _FEWEST_PASSES))
    weights = weigh_probes(network, statistics)
    if balanced:
        weights = balance(network, samples, statistics, weights)

    def seed(probe: Value, reals: Array) -> Array:
        size = np.sqrt(weights[probe] * (emphasis(network, probe, reals) if balanced else 1)).astype(np.float32)
        return np.where(random.integers(0, 2, probe.shape, bool), size, -size)

    tensors: dict[Value | Node, Array] = defaultdict(lambda: np.zeros(1))
    rounding: dict[Value, float] = defaultdict(float)
    runs = itertools.islice(itertools.cycle(network.arguments(samples, passes)), passes)
    for done, arguments in enumerate(runs, 1):
        for node, reals, gradient, before_activation in _backpropagate(network, arguments, weights, seed):
            if (value := node.output) in statistics:
                tensors[value] = tensors[value] + (energy := _energy(gradient, value))
                rounding[value] += _rounding_energy(node, gradient, reals, energy)
            if node.op in WEIGHTED:
                tensors[node] = tensors[node] + _energy(before_activation, value)
        progress("measuring sensitivity", done, passes)

    def floored(key: Value | Node, value: Value) -> Array:
        spread = statistics[value].expected_extremes().sum(0) ** 2 if value in statistics else np.ones(channels(value))
        return np.asarray((tensors[key] + (_FLOOR * np.mean(tensors[key] * spread) + 1e-12) / spread) / passes)

    return Sensitivity(
        {value: floored(value, value) for value in statistics},
        {node: floored(node, node.output) for node in network.layers},
        {value: float(max(rounding[value] / (tensors[value].sum() + 1e-300), 0.1)) for value in statistics},
    )


def _backpropagate(
    network: Network, arguments: list[Array], probes: Iterable[Value], seed: Callable[[Value, Array], Array]
) -> Iterator[tuple[Node, Array, Array, Array]]:
    """From last to first: each node, its result, and the gradient after and before its fused activation.

    `seed` makes a probe's gradient from its reals. Each tensor is freed as soon as the pass is behind it.
    """
    with tempfile.TemporaryFile() as file:
        tape = _record(network, arguments, Tape(file))
        gradients = {probe: seed(probe, tape[probe]) for probe in probes}
        for node in reversed(network.nodes):
            if (rule := gradient_rule(node)) and (after := gradients.pop(node.output, None)) is not None:
                result, operands = tape[node.output], network.operands(node)
                before = after * tape[node] if node in tape.entries else after
                yield node, result, after, before
                del after
                arrays = [operand.array if operand.is_constant else tape[operand] for operand in operands]
                for slot, operand in enumerate(operands):
                    if operand.node and operand.dtype == "float32":
                        with np.errstate(all="ignore"):
                            sent = rule(node, arrays, result, before, slot)
                            sent = sent if np.isfinite(sent.sum()) else np.nan_to_num(sent, posinf=0, neginf=0)
                            gradients[operand] = gradients[operand] + sent if operand in gradients else sent
            for key in (node, *node.outputs):
                tape.entries.pop(key, None)


@np.errstate(all="ignore")
def _energy(gradient: Array, value: Value) -> Array:
    rows = gradient.reshape(-1, channels(value))
    return np.asarray(np.nan_to_num(np.einsum("rc,rc->c", rows, rows)), np.float64)


@np.errstate(all="ignore")
def _rounding_energy(node: Node, gradient: Array, reals: Array, energy: Array) -> float:
    """The `energy` that uniform noise would need, to do the harm that rounding `reals` does."""
    if node.op in SOFTMAXES:
        steps = reals * _PROBABILITY_CODES
        effects = (gradient * (np.rint(steps) - steps)).sum(node.attrs["axis"])
        return 12 * float(np.nan_to_num(np.square(effects, dtype=np.float64).sum()))
    return float((energy if reals.all() else _energy(gradient * (reals != 0), node.output)).sum())


def _record(network: Network, arguments: list[Array], tape: Tape) -> Tape:
    """Runs the model once. The tape gets each tensor's reals, and under its node each fused activation's slope."""

    def step(node: Node, operands: Sequence[Array]) -> list[Array]:
        if "activation" not in node.attrs or node.op == "activation":
            return ir.evaluate_node(node, operands)
        sums = compute(node, list(map(real, node.inputs, operands)), activate=False)
        tape[node] = slope(node.attrs["activation"], sums)
        sums = node.attrs["activation"](sums)
        return [node.output.quant.encode(sums) if node.output.quant else sums]

    for value, stored in network.trace(arguments, step):
        tape[value] = real(value, stored)
    return tape
