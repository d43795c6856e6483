"""Each layer's tensor, as the bundle computes it, against the source model's tensor of the same name.

The source model is evaluated twice. Run on its own, it gives what each tensor should be. Run with every tensor replaced
by the bundle's as soon as it is computed, it gives what each layer would make of the inputs that it really got. The
bundle's distance from the second is the error that the layer adds; the distance between the two is what it inherits.

Where the model selects rows, as a TopK does, both runs take the rows that the bundle took, so that like meets like.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import EllipsisType

import numpy as np

from offramp.analysis.compare.metrics import Difference
from offramp.analysis.compare.replay import (
    in_source_layout,
    named_values,
    part_masks,
    run_source,
    tapped_real,
    to_real,
    to_stored,
)
from offramp.deploy.loader.layers import LayerTensor
from offramp.errors import GraphError
from offramp.ir import Array, Module, Value, interpret
from offramp.ir.cost import tail
from offramp.ir.probes import find_probes, reordered, split_into_parts
from offramp.ir.types import FLOATS
from offramp.quantizer.graph.network import real

Tensors = dict[Value, Array]
NOTABLE_SATURATION = 0.01  # least-error ranges cut off far fewer values than this, outside flat tails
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
    outputs_if_clipped: list[Difference] = field(default_factory=list)
    emulated: Difference | None = None  # of the maker's emulator from this layer, on the same operands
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

    @property
    def clipping_db(self) -> float | None:
        """The same for only the values that it cut off. In the flat tail of a sigmoid, those do no harm."""
        return min((output.sqnr_db for output in self.outputs_if_clipped), default=None)


@dataclass(frozen=True)
class Pair:
    """One layer on one sample: real values, in the source model's layout."""

    layer: ComparedLayer
    expected: Array
    actual: Array


class LayerComparison:
    def __init__(self, source: Module) -> None:
        self._source = source
        self._values = named_values(source)
        main = source.main
        self._selections = {value for value in reordered(main) if value.dtype not in FLOATS}
        whole = dict.fromkeys([*find_probes(main), *split_into_parts(main, source.outputs)])
        # The concat that joins an output's parts may be what erases one, so each is also judged where it lands.
        self._ends: list[tuple[Value, Array | EllipsisType]] = [(value, ...) for value in whole]
        self._ends += [(output, mask) for slot, output in enumerate(source.outputs) for mask in part_masks(main, slot)]
        self._joined = {node.output for node in tail(main.nodes) if node.op == "concat"}
        self._layers: dict[str, ComparedLayer] = {}

    @property
    def layers(self) -> list[ComparedLayer]:
        return list(self._layers.values())

    def add(self, feed: Mapping[str, Array], taps: Iterable[LayerTensor], trace: bool = False) -> list[Pair]:
        """Takes in one sample. `trace` also follows the likeliest culprits' own errors through to the outputs."""
        tapped = dict(self._match(taps))
        actual = {value: tapped_real(value, tap) for value, (_, tap) in tapped.items()}
        local: Tensors = {}  # what each layer makes of the inputs that the bundle gave it
        chosen: Tensors = {}
        clean: Tensors = {}

        def substitute(value: Value, computed: Array) -> Array:
            if value in tapped:
                local[value], computed = to_real(value, computed), to_stored(value, actual[value])
            if value in self._selections:
                chosen[value] = computed
            return computed

        def keep(value: Value, computed: Array) -> Array:
            computed = chosen.get(value, computed)
            if trace or value in tapped:
                clean[value] = computed
            return computed

        run_source(self._source, feed, substitute)
        run_source(self._source, feed, keep)
        added: Tensors = {}
        cut_off: Tensors = {}
        tapped = {value: found for value, found in tapped.items() if value not in chosen}  # indices have no distance
        for value, (layer, tap) in tapped.items():
            own = local.pop(value)
            layer.added.add(own, actual[value])
            layer.inherited.add(to_real(value, clean[value]), own)
            clipped = _clipped(tap, own, actual[value]) if value.dtype == "float32" else np.False_
            layer.clipped += int(np.count_nonzero(clipped))
            layer.elements += own.size
            if trace and own.dtype.kind == "f":
                added[value] = np.subtract(actual[value], own, out=np.zeros_like(own), where=np.isfinite(own))
                if layer.saturation > NOTABLE_SATURATION:
                    cut_off[value] = added[value] * clipped
        pairs = [Pair(layer, to_real(value, clean[value]), actual[value]) for value, (layer, _) in tapped.items()]
        for pair in pairs:
            pair.layer.total.add(pair.expected, pair.actual)
        for value in _suspects({value: tapped[value][0] for value in added}, self._joined):
            layer, exact = tapped[value][0], to_real(value, clean[value])
            self._trace(layer.outputs, value, exact + added[value], clean)
            if value in cut_off:
                self._trace(layer.outputs_if_clipped, value, exact + cut_off[value], clean)
        return pairs

    def _match(self, taps: Iterable[LayerTensor]) -> Iterator[tuple[Value, tuple[ComparedLayer, LayerTensor]]]:
        """A tensor that is converted on its way is charged, as the coarsest of its forms, to the layer that made it."""
        forms: dict[str, list[LayerTensor]] = {}
        for tap in taps:
            value = self._values.get(tap.label.name) if tap.label else None
            if tap.label and value and value.size == tap.data.size:
                forms.setdefault(tap.label.name, []).append(tap)
        for name, found in forms.items():
            value, tap = self._values[name], min(found, key=lambda tap: tap.data.itemsize)
            origin = found[0].origins[0] if found[0].origins and value.node else (name, "input")
            layer = ComparedLayer(*origin, name, tap.node, tap.layer, tap.device, tap.data.dtype.name)
            yield value, (self._layers.setdefault(name, layer), tap)

    def _trace(self, differences: list[Difference], value: Value, disturbed: Array, clean: Tensors) -> None:
        changed = {value: to_stored(value, disturbed)}
        reached, nodes, ends = {value}, [], {end for end, _ in self._ends}
        for node in self._source.main.nodes:
            if self._selections.isdisjoint(node.outputs) and not reached.isdisjoint(node.inputs):
                reached.update(node.outputs)
                nodes.append(node)
        try:
            changed |= {made: stored for made, stored in interpret(nodes, clean | changed) if made in ends}
        except GraphError:  # the error drove an index out of range; the layer is still ranked by what it adds
            return
        outputs = [(output, elements) for output, elements in self._ends if output in changed]
        differences[:] = differences or [Difference() for _ in outputs]
        for difference, (output, elements) in zip(differences, outputs, strict=True):
            difference.add(real(output, clean[output])[elements], real(output, changed[output])[elements])


def _suspects(layers: Mapping[Value, ComparedLayer], joined: Collection[Value]) -> list[Value]:
    """Tracing costs a run of the model, so it is kept for the worst layers, and the first, whose errors go furthest.

    The `joined` tensors are traced too: their large parts hide the error of their small ones.
    """
    if traced := [value for value, layer in layers.items() if layer.outputs]:
        return traced
    erring = [value for value, layer in layers.items() if layer.added.noise]
    worst = sorted(erring, key=lambda value: layers[value].added.sqnr_db)
    return list(dict.fromkeys([*erring[:_TRACED_FIRST], *worst[:_TRACED_WORST], *filter(joined.__contains__, erring)]))


def rank_culprits(layers: Sequence[ComparedLayer]) -> list[ComparedLayer]:
    """Worst first: by what a layer's own error does to the outputs where that is known, and then by its size."""
    erring = [layer for layer in layers if layer.added.noise]
    return sorted(erring, key=lambda layer: (layer.output_db is None, layer.output_db, layer.added.sqnr_db))


def _clipped(tap: LayerTensor, wanted: Array, actual: Array) -> Array | np.bool_:
    """Which codes stand at an end of their range while the value that they stand for lies over a step beyond."""
    if tap.scale is None or tap.label is None:
        return np.False_
    steps = np.broadcast_to(tap.scale / np.array(tap.label.gains or 1, np.float32), tap.data.shape)
    codes, step = (in_source_layout(tap, array).reshape(wanted.shape) for array in (tap.data, steps))
    bounds = np.iinfo(codes.dtype)
    above, below = (codes == bounds.max) & (wanted > actual + step), (codes == bounds.min) & (wanted < actual - step)
    return np.asarray(above | below)
