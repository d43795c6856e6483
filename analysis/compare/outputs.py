"""A bundle's outputs against the source model's, each judged in the way that suits it."""

from collections.abc import Mapping, Sequence

import numpy as np

from offramp.analysis.compare.metrics import Difference
from offramp.analysis.compare.replay import named_values, part_masks, run_source, to_real, to_stored
from offramp.deploy.loader.layers import LayerTensor
from offramp.deploy.vision.ports import class_count
from offramp.ir import Array, Function, Module, Value
from offramp.ir.probes import find_probes, reordered
from offramp.ir.traits import WEIGHTED
from offramp.tasks.data.ports import output_ports, padded, real_values
from offramp.tasks.planning import AnyTask


class OutputComparison:
    """Gathers differences over samples. `worst` gives the figure to judge an output by."""

    def __init__(self, source: Module, task: AnyTask | None = None) -> None:
        self.ports, self._source = output_ports(source), source
        self._wholes = [Difference() for _ in self.ports]
        main, unordered = source.main, reordered(source.main)
        slots = range(len(self.ports))
        self._probes = {
            slot: find_probes(Function(main.name, main.params, [main.results[slot]]))
            for slot in slots
            if main.results[slot] in unordered
        }
        self._before_sorts = {probe: Difference() for probes in self._probes.values() for probe in probes}
        ordered = (slot for slot in slots if slot not in self._probes)
        self._parts = {slot: [(mask, Difference()) for mask in part_masks(main, slot)] for slot in ordered}
        is_list = 0 in self._probes or self.ports[0].length  # of results, and not of scores
        count = None if is_list else class_count(self.ports)
        is_named = task is not None and bool(task.spec or task.labels)
        has_classes = task.name == "classify" if task and is_named else _scores_classes(main.results[0], count)
        self._classes = count if has_classes else None
        self._agreed: list[bool] = []
        self._saw_layers = False

    def add(self, expected: Sequence[Array], actual: Sequence[Array]) -> None:
        """One sample's outputs, trimmed or not. Any that follow the source's own are left out."""
        for slot, port in enumerate(self.ports):
            wanted, got = (real_values(padded(side[slot], port), port) for side in (expected, actual))
            self._wholes[slot].add(wanted, got)
            for elements, difference in self._parts.get(slot, ()):
                difference.add(wanted[elements], got[elements])
        if self._classes:
            wanted, got = (outputs[0].reshape(-1, self._classes).argmax(1) for outputs in (expected, actual))
            self._agreed += (wanted == got).tolist()

    @property
    def needs_layers(self) -> bool:
        return bool(self._before_sorts)

    def add_taps(self, feed: Mapping[str, Array], taps: Sequence[LayerTensor]) -> None:
        self.add_layers(feed, {tap.label.name: tap.restored() for tap in taps if tap.label})

    def add_layers(self, feed: Mapping[str, Array], built: Mapping[str, Array]) -> None:
        """`built` holds the bundle's tensors by their source names. Those that it fused are computed from the rest."""
        values, clean = named_values(self._source), {}
        replaced = {
            value: to_stored(value, array)
            for name, array in built.items()
            if (value := values.get(name)) and value.size == array.size and value.dtype == "float32"
        }

        def keep(value: Value, computed: Array) -> Array:
            if value in self._before_sorts:
                clean[value] = to_real(value, computed)
            return computed

        def substitute(value: Value, computed: Array) -> Array:
            computed = replaced.get(value, computed)
            if value in clean:
                self._before_sorts[value].add(clean[value], to_real(value, computed))
            return computed

        run_source(self._source, feed, keep)
        run_source(self._source, feed, substitute)
        self._saw_layers = True

    def worst(self, slot: int) -> tuple[Difference, str]:
        """The worst of the tensors that stand for an output, and a few words on which they are, if not the output."""
        if (probes := self._probes.get(slot)) and self._saw_layers:
            candidates, basis = [self._before_sorts[probe] for probe in probes], "before its rows are selected"
        elif parts := self._parts.get(slot):
            candidates, basis = [difference for _, difference in parts], f"the worst of its {len(parts)} parts"
        else:
            candidates, basis = [self._wholes[slot]], ""
        return min(candidates, key=lambda difference: difference.sqnr_db), basis

    @property
    def agreement(self) -> float | None:
        """The share of samples with the same top class, for a model that gives one vector of class scores."""
        return float(np.mean(self._agreed)) if self._agreed else None


def _scores_classes(value: Value, count: int | None) -> bool:
    """Whether a vector's elements are the channels of the last layer with weights, unlike the samples of a waveform.

    After a layer norm, or a division by its length, it is an embedding.
    """
    while (node := value.node) and node.op not in (*WEIGHTED, "matmul", "softmax") and node.inputs:
        live = [operand for operand in node.inputs if not operand.is_constant]
        if node.op == "normalize" or (node.op == "div" and len(live) == 2 and not live[0].producer("exp")):
            return False
        value = max(live, key=lambda operand: operand.size)
    return node is None or node.op not in WEIGHTED or value.shape[-1] >= (count or 0)
