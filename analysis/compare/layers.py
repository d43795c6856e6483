"""Each layer's tensor, as the bundle computes it, against the source model's tensor of the same name.

The source model is evaluated twice. Run on its own, it gives what each tensor should be. Run with every tensor replaced
by the bundle's as soon as it is computed, it gives what each layer would make of the inputs that it really got. The
bundle's distance from the second is the error that the layer adds; the distance between the two is what it inherits.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from offramp.analysis.compare.metrics import Difference
from offramp.deploy.layers import LayerTensor
from offramp.errors import GraphError
from offramp.ir import Array, Label, Module, Value, evaluate_node

Tensors = dict[Value, Array]
_TRACED_WORST, _TRACED_FIRST = 16, 4


@dataclass
class ComparedLayer:
    """`node` and `index` say where the bundle computes the source model's `tensor`; `name` is the source's node."""

    name: str
    op_type: str
    tensor: str
    node: str
    index: int
    device: str
    storage: str
    total: Difference = field(default_factory=Difference)
    added: Difference = field(default_factory=Difference)
    inherited: Difference = field(default_factory=Difference)
    outputs: list[Difference] = field(default_factory=list)  # with only this layer's added error, where it was traced
    clipped: int = 0
    elements: int = 0

    @property
    def place(self) -> str:
        return f"{self.node}:{self.index}"

    @property
    def saturation(self) -> float:
        """The share of its values that the layer's range cut off."""
        return self.clipped / max(self.elements, 1)

    @property
    def output_db(self) -> float | None:
        """How close the worst output would be if no other layer made any error."""
        return min((output.sqnr_db for output in self.outputs), default=None)


@dataclass(frozen=True)
class Pair:
    """One layer on one sample: real values, in the source model's layout."""

    layer: ComparedLayer
    expected: Array
    actual: Array


class LayerComparison:
    def __init__(self, source: Module) -> None:
        self._source = source
        # Of the values that only rearrange or convert one another under one name, the last is the source's tensor.
        values = [*source.main.params, *(value for node in source.main.nodes for value in node.outputs)]
        self._values = {value.label.name: value for value in values if value.label}
        self._layers: dict[str, ComparedLayer] = {}

    @property
    def layers(self) -> list[ComparedLayer]:
        return list(self._layers.values())

    def add(self, feed: Mapping[str, Array], taps: Iterable[LayerTensor], trace: bool = False) -> list[Pair]:
        """Takes in one sample. `trace` also follows the likeliest culprits' own errors through to the outputs."""
        tapped = dict(self._match(taps))
        actual = {value: _real_like(value, tap) for value, (_, tap) in tapped.items()}
        arguments = [*(feed[name] for name in self._source.input_names), *self._source.state]
        given = dict(zip(self._source.main.params, arguments, strict=True))
        clean: Tensors = {}
        added: Tensors = {}

        def keep(value: Value, computed: Array) -> Array:
            if trace or value in tapped:
                clean[value] = computed
            return computed

        def substitute(value: Value, computed: Array) -> Array:
            if value not in tapped:
                return computed
            (layer, tap), local = tapped[value], _real(value, computed)
            layer.added.add(local, actual[value])
            layer.inherited.add(_real(value, clean[value]), local)
            layer.clipped += _clipped(tap, local, actual[value]) if value.dtype == "float32" else 0
            layer.elements += local.size
            if trace and local.dtype.kind == "f":
                added[value] = np.subtract(actual[value], local, out=np.zeros_like(local), where=np.isfinite(local))
            return _stored(value, actual[value])

        self._evaluate(given, keep)
        self._evaluate(given, substitute)
        pairs = [Pair(layer, _real(value, clean[value]), actual[value]) for value, (layer, _) in tapped.items()]
        for pair in pairs:
            pair.layer.total.add(pair.expected, pair.actual)
        for value in _suspects({value: tapped[value][0] for value in added}):
            self._trace(tapped[value][0], value, _real(value, clean[value]) + added[value], clean)
        return pairs

    def _match(self, taps: Iterable[LayerTensor]) -> Iterator[tuple[Value, tuple[ComparedLayer, LayerTensor]]]:
        """A tensor that is converted on its way is charged, as the coarsest of its forms, to the layer that made it."""
        forms: dict[str, list[LayerTensor]] = {}
        for tap in taps:
            if tap.label and (value := self._values.get(tap.label.name)) and value.size == tap.data.size:
                forms.setdefault(tap.label.name, []).append(tap)
        for name, found in forms.items():
            value, tap = self._values[name], min(found, key=lambda tap: tap.data.itemsize)
            origin = found[0].origins[0] if found[0].origins and value.node else (name, "input")
            layer = ComparedLayer(*origin, name, tap.node, tap.layer, tap.device, tap.data.dtype.name)
            yield value, (self._layers.setdefault(name, layer), tap)

    def _evaluate(self, given: Tensors, replace: Callable[[Value, Array], Array]) -> None:
        """Runs the source model, with `replace` deciding what later layers see of each tensor."""
        main = self._source.main
        known = {value: replace(value, array) for value, array in given.items()}
        for node in main.nodes:
            results = evaluate_node(node, [known[v] if v.data is None else v.data for v in node.inputs])
            known |= {value: replace(value, array) for value, array in zip(node.outputs, results, strict=True)}
            for value in node.inputs:
                if main.users[value][-1] is node:
                    known.pop(value, None)

    def _trace(self, layer: ComparedLayer, value: Value, disturbed: Array, clean: Tensors) -> None:
        changed = {value: _stored(value, disturbed)}
        try:
            for node in self._source.main.nodes:
                if any(operand in changed for operand in node.inputs):
                    operands = [changed.get(v, clean[v]) if v.data is None else v.data for v in node.inputs]
                    changed.update(zip(node.outputs, evaluate_node(node, operands), strict=True))
        except GraphError:  # the error drove an index out of range; the layer is still ranked by what it adds
            return
        outputs = [output for output in self._source.outputs if output in changed]
        layer.outputs = layer.outputs or [Difference() for _ in outputs]
        for difference, output in zip(layer.outputs, outputs, strict=True):
            difference.add(_real(output, clean[output]), _real(output, changed[output]))


def _suspects(layers: Mapping[Value, ComparedLayer]) -> list[Value]:
    """Tracing costs a run of the model, so it is kept for the worst layers, and the first, whose errors go furthest."""
    if traced := [value for value, layer in layers.items() if layer.outputs]:
        return traced
    erring = [value for value, layer in layers.items() if layer.added.noise]
    worst = sorted(erring, key=lambda value: layers[value].added.sqnr_db)
    return list(dict.fromkeys([*erring[:_TRACED_FIRST], *worst[:_TRACED_WORST]]))


def rank_culprits(layers: Sequence[ComparedLayer]) -> list[ComparedLayer]:
    """Worst first: by what a layer's own error does to the outputs where that is known, and then by its size."""
    erring = [layer for layer in layers if layer.added.noise]
    return sorted(erring, key=lambda layer: (layer.output_db is None, layer.output_db, layer.added.sqnr_db))


def _label(value: Value) -> Label:
    assert value.label is not None
    return value.label


def _real(value: Value, stored: Array) -> Array:
    reals = value.quant.decode(stored) if value.quant else stored
    return value.label.restore(reals) if value.label else reals


def _stored(value: Value, reals: Array) -> Array:
    """The inverse of `_real`."""
    axes = _label(value).axes
    laid_out = reals.reshape([value.shape[axis] for axis in axes]).transpose(np.argsort(axes).tolist())
    return value.quant.encode(laid_out) if value.quant else laid_out.astype(value.dtype)


def _real_like(value: Value, tap: LayerTensor) -> Array:
    """A source tensor of integers is the codes themselves, whatever scale the bundle gives them."""
    restored = tap.restored() if np.dtype(value.dtype).kind == "f" else _rearranged(tap, tap.data)
    return restored.reshape(_label(value).shape)


def _rearranged(tap: LayerTensor, array: Array) -> Array:
    assert tap.label is not None
    return array.transpose(tap.label.axes).reshape(tap.label.shape)


def _clipped(tap: LayerTensor, wanted: Array, actual: Array) -> int:
    """How many codes stand at an end of their range while the value that they stand for lies over a step beyond."""
    if tap.scale is None or tap.label is None:
        return 0
    steps = np.broadcast_to(tap.scale / np.array(tap.label.gains or 1, np.float32), tap.data.shape)
    codes, step = (_rearranged(tap, array).reshape(wanted.shape) for array in (tap.data, steps))
    bounds = np.iinfo(codes.dtype)
    above, below = (codes == bounds.max) & (wanted > actual + step), (codes == bounds.min) & (wanted < actual - step)
    return int(np.count_nonzero(above | below))
