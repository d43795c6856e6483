"""Drops filters whose output is the same for every input, and the columns of weights that read them.

Training with weight decay leaves many such filters in small networks. This runs last, on what code is generated from,
so calibrations and exports keep the model's own shapes. Codes stay exactly the same.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import networkx as nx
import numpy as np

from offramp.ir.graph import Function, Node, Value
from offramp.ir.make import constant
from offramp.ir.ops import OPS
from offramp.ir.rewrite import clone, map_bodies, rewrite
from offramp.ir.types import Array

Run = Callable[[Node, Sequence[Array]], list[Array]]  # a node's stored results, exactly as the target computes them
Constants = dict[Value, Array]  # for each channel of a value: its stored number, or NaN if that varies

_WORD = 4  # channels
_MARGIN = 1e-5  # of an output step and of a sum: far more than float32 loses


def drop_dead_filters(function: Function, run: Run, lanes: int = _WORD) -> Function:
    """A few dead channels may stay, so that the rest fill whole words, or vectors of `lanes` if they need several."""
    function = map_bodies(function, lambda body: drop_dead_filters(body, run, lanes))
    groups, constants = _channel_groups(function), Constants()
    grouped = {value for group in groups for value in group}
    for node in function.nodes:
        if node.outputs and node.outputs[0] in grouped and (fixed := _fixed_channels(node, constants)).any():
            probes = [_probe(value, constants) for value in node.inputs]
            constants[node.output] = np.where(fixed, run(node, probes)[0].reshape(-1, len(fixed))[0], np.nan)
    kept: dict[Value, Array] = {}
    for group in groups:
        readers = [node for value in group for node in function.users[value] if _mixes_channels(node)]
        needed = _needed_channels(readers, constants, lanes)
        if not needed.all() and all(_absorbing_bias(node, ~needed, constants) is not None for node in readers):
            kept |= dict.fromkeys(group, needed)

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        touched = any(value in kept for value in (*node.inputs, *node.outputs))
        return _narrowed(node, inputs, kept, constants) if touched else None

    return rewrite(function, rule) if kept else function


def _is_weighted(node: Node) -> bool:
    """Weights that are codes while the input is not may be quantized in blocks of columns, so they stay."""
    if node.op not in ("conv2d", "dense") or not all(value.is_constant for value in node.inputs[1:]):
        return False
    x, weights, _ = node.inputs
    return bool(x.quant) == bool(weights.quant) and not (weights.quant and weights.quant.axis)


def _mixes_channels(node: Node) -> bool:
    return _is_weighted(node) and node.attrs.get("groups", 1) == 1


def _keeps_channels(node: Node) -> bool:
    """Whether each channel of the result depends on that channel of the operands alone."""
    live = [value for value in node.inputs if not value.is_constant]
    if node.bodies or not node.output.rank or any(value.shape[-1:] != node.output.shape[-1:] for value in live):
        return False
    if _is_weighted(node):
        return bool(node.attrs.get("groups", 1) == node.output.shape[-1] > 1)
    return OPS[node.op].kind == "elementwise" or node.op in ("max_pool2d", "avg_pool2d", "reshape")


def _channel_groups(function: Function) -> list[set[Value]]:
    """Values that must lose the same channels, where only layers with weights make them and read them in the end."""
    graph: nx.Graph[Value] = nx.Graph()
    pinned = {*function.params, *function.results}
    for node in function.nodes:
        live = [value for value in node.inputs if not value.is_constant]
        graph.add_nodes_from([*live, *node.outputs])
        if _mixes_channels(node):
            continue
        if len(node.outputs) == 1 and _keeps_channels(node):
            graph.add_edges_from((value, node.output) for value in live)
        else:
            pinned.update(live, node.outputs)
    return [group for group in nx.connected_components(graph) if pinned.isdisjoint(group)]


def _stored(value: Value, constants: Constants) -> Array:
    return constants.get(value, np.full(value.shape[-1], np.nan))


def _reals(value: Value, constants: Constants) -> Array:
    stored = _stored(value, constants)
    return (stored - value.quant.zero_point) * value.quant.scale if value.quant else stored


def _probe(value: Value, constants: Constants) -> Array:
    """Any data that agrees with what is known of the value."""
    if value.data is not None:
        return value.data
    channels = np.nan_to_num(_stored(value, constants), nan=value.quant.zero_point if value.quant else 0)
    return np.broadcast_to(channels.astype(value.type.storage), value.shape)


def _is_padded(node: Node) -> bool:
    return "window" in node.attrs and bool(node.attrs["window"].padded)


def _fixed_channels(node: Node, constants: Constants) -> Array:
    """Which channels of the result are the same everywhere, whatever the model's inputs."""
    if _is_weighted(node):
        middle, reach = _range_of_sums(node, constants)
        return np.asarray((reach == 0) | _gives_one_code(node, middle, reach))
    by_channel = all(value.size == (1, *value.shape)[-1] for value in node.inputs if value.is_constant)
    reals = np.array([_reals(value, constants) for value in node.inputs if not value.is_constant])
    is_even = (reals == 0) | (node.op != "avg_pool2d" or not _is_padded(node))
    return np.asarray((np.isfinite(reals) & is_even).all(0) & by_channel & (node.output.dtype == "float32"))


def _range_of_sums(node: Node, constants: Constants) -> tuple[Array, Array]:
    """For each filter: the middle of its real sums, and how far they reach to either side."""
    (x, weights, bias), largest = node.inputs, np.finfo(np.float32).max
    limits = x.quant.decode(np.array(x.quant.limits)) if x.quant else (-largest, largest)
    low, high = (np.nan_to_num(_reals(x, constants).astype(float), nan=float(limit)) for limit in limits)
    if _is_padded(node):
        low, high = np.minimum(low, 0), np.maximum(high, 0)
    taps = weights.array.reshape(weights.shape[0], -1, weights.shape[-1])
    rows = (-1, weights.shape[-1])  # one for all the filters, or for a depthwise layer one each
    middle = (taps.sum(1, float) * ((low + high) / 2).reshape(rows)).sum(1) + bias.array
    return middle, (np.abs(taps).sum(1, float) * ((high - low) / 2).reshape(rows)).sum(1)


def _gives_one_code(node: Node, middle: Array, reach: Array) -> Array:
    """With room to spare for the rounding of the bias, to a whole unit and to float32."""
    (x, weights, _), quant, activation = node.inputs, node.output.quant, node.attrs.get("activation")
    if not quant or not x.quant or not weights.quant or (activation and activation.kind != "clip"):
        return np.zeros(len(middle), bool)
    slack = _MARGIN * (quant.scale + reach + np.abs(middle)) + x.quant.scale * np.array(weights.quant.scales)
    ends = np.array([middle - reach - slack, middle + reach + slack])
    lowest, highest = quant.encode(activation(ends) if activation else ends)
    return np.asarray(lowest == highest)


def _absorbing_bias(node: Node, dropped: Array, constants: Constants) -> Array | None:
    """The bias that stands for those constant channels too. None if float32 cannot hold it exactly enough."""
    x, weights, bias = node.inputs
    taps = weights.array.reshape(weights.shape[0], -1, weights.shape[-1])[..., dropped].astype(float)
    reals = _reals(x, constants)[dropped]
    if not x.quant or not weights.quant:
        return np.asarray(bias.array + taps.sum(1) @ reals, bias.dtype)
    scales = np.array(weights.quant.scales)
    added = np.rint(taps / scales[:, None, None]).sum(1) @ np.rint(reals / x.quant.scale)
    unit = x.quant.scale * scales
    sums = np.rint(bias.array / unit) + added
    absorbing = np.where(added == 0, bias.array, sums * unit).astype(np.float32)
    is_exact = (np.rint(absorbing / unit) == sums) | _gives_one_code(node, *_range_of_sums(node, constants))
    return absorbing if is_exact.all() else None


def _needed_channels(readers: Sequence[Node], constants: Constants, lanes: int) -> Array:
    """Those that a bias cannot stand for. Beside padding, only a channel of zeros is the same in every window."""
    reals = {node: _reals(node.inputs[0], constants) for node in readers}
    needed = np.any([each != 0 if _is_padded(node) else ~np.isfinite(each) for node, each in reals.items()], axis=0)
    spare = -needed.sum() % (lanes if needed.sum() > lanes else _WORD) if needed.any() else _WORD
    needed[np.flatnonzero(~needed)[:spare]] = True
    return np.asarray(needed)


def _taken(value: Value, kept: Array, axis: int) -> Value:
    assert value.data is not None
    quant = value.quant
    if quant and quant.axis == axis:
        scales, points = (tuple(np.array(each)[kept].tolist()) for each in (quant.scales, quant.zero_points))
        quant = replace(quant, scales=scales, zero_points=points)
    return constant(value.data.compress(kept, axis), quant=quant)


def _narrowed(node: Node, inputs: Sequence[Value], kept: dict[Value, Array], constants: Constants) -> Sequence[Value]:
    rows = kept.get(node.output)
    if not _is_weighted(node):
        assert rows is not None
        inputs = [_taken(v, rows, v.rank - 1) if v.is_constant and v.shape[-1:] == rows.shape else v for v in inputs]
        shape = {"shape": (*node.output.shape[:-1], int(rows.sum()))} if node.op == "reshape" else {}
        return clone(node, inputs, **shape)
    x, weights, bias = inputs
    if _mixes_channels(node) and (columns := kept.get(node.inputs[0])) is not None:
        absorbing = _absorbing_bias(node, ~columns, constants)
        assert absorbing is not None
        weights, bias = _taken(weights, columns, weights.rank - 1), constant(absorbing)
    if rows is not None:
        weights, bias = _taken(weights, rows, 0), _taken(bias, rows, 0)
    return clone(node, [x, weights, bias], **({} if _mixes_channels(node) else {"groups": x.shape[-1]}))
