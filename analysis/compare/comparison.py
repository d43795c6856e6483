"""A whole comparison: of a bundle with its source model, or of two dumps of a bundle's layers."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from offramp.analysis.compare.advice import remedies
from offramp.analysis.compare.dump import pair_dumps
from offramp.analysis.compare.layers import ComparedLayer, LayerComparison, Pair, rank_culprits
from offramp.analysis.compare.metrics import Difference, format_db
from offramp.analysis.compare.provenance import CALIBRATION, find_source
from offramp.analysis.compare.table import as_record
from offramp.deploy.emulation import load_anywhere
from offramp.deploy.loader.bundle import read_bundle
from offramp.deploy.loader.layers import read_dump
from offramp.errors import OfframpError
from offramp.messages import Notify, Progress
from offramp.tasks.data.preprocess import Preprocess
from offramp.tasks.data.samples import KEPT_SAMPLE, Feed, SampleSource, bundle_samples


@dataclass(frozen=True)
class Comparison:
    """`pairs` hold the first sample's tensors, with figures pooled over all samples. `culprits` come worst first."""

    pairs: Sequence[Pair]
    culprits: Sequence[ComparedLayer]
    advice: Sequence[str]
    dumps: tuple[str, str] | None = None  # their folders; dumps cannot tell a layer's own error from what it inherits

    @property
    def worst(self) -> Pair:
        return next(pair for pair in self.pairs if not self.culprits or pair.layer is self.culprits[0])

    def only(self, name: str) -> "Comparison":
        """`name` is a layer's, a tensor's, or a place such as tidl_0:3. It may be cut short, as the table shows it."""
        known = {getattr(pair.layer, field): pair for field in ("name", "tensor", "place") for pair in self.pairs}
        if name.startswith("...") and name not in known:
            endings = {pair.layer.tensor: key for key, pair in known.items() if key.endswith(name[3:])}
            name = endings.popitem()[1] if len(endings) == 1 else name
        if name not in known:
            nearest = ", ".join(map(repr, difflib.get_close_matches(name, list(known), cutoff=0.3)))
            raise OfframpError(
                f"{name!r} is not a compared layer; it may be fused into another. The nearest are: {nearest or 'none'}"
            )
        return replace(self, pairs=[known[name]], culprits=[], advice=[])

    def to_dict(self) -> dict[str, Any]:
        return {
            "layers": [as_record(pair.layer, whole_only=bool(self.dumps)) for pair in self.pairs],
            "culprits": [culprit.name for culprit in self.culprits],
            "advice": list(self.advice),
        }


def compare_with_source(
    folder: Path,
    data: SampleSource | None,
    *,
    count: int,
    model: str | None,
    preprocess: Preprocess | None,
    trace: bool,
    notify: Notify,
    progress: Progress,
    departures: Callable[[Sequence[str], Sequence[Feed]], Mapping[str, Difference]] | None = None,
) -> Comparison:
    """On `count` samples of `data`. `trace` follows the likeliest culprits' errors through to the outputs.

    `departures` says, for the named tensors, how far a maker's emulator is from the bundle's arithmetic.
    """
    bundle = read_bundle(folder)
    source = find_source(bundle, model)
    if data is None:
        data = folder / KEPT_SAMPLE
        if not data.exists():
            raise OfframpError(f"{folder} was compiled without calibration data, so name an input to compare on")
    samples = bundle_samples(bundle, data, preprocess, notify).spread(count)
    comparison, first = LayerComparison(source), None
    with load_anywhere(folder, notify=notify) as loaded:
        for done, feed in enumerate(samples):
            progress("comparing", done, len(samples))
            pairs = comparison.add(feed, loaded.tap(feed), trace)
            first = first or pairs
            loaded.reset()
    if not first:
        raise OfframpError(f"no layer of {folder} computes a named tensor of the source model")
    culprits = rank_culprits([pair.layer for pair in first])
    prequantized = source.is_quantized and not (folder / CALIBRATION).exists()
    advice = list(remedies(culprits, prequantized))
    if departures and (apart := departures([pair.layer.tensor for pair in first], list(samples))):
        for pair in first:
            pair.layer.emulated = apart.get(pair.layer.tensor)
        db, name = min((pair.layer.emulated.sqnr_db, pair.layer.name) for pair in first if pair.layer.emulated)
        advice.append(f"The maker's emulator is furthest from our arithmetic at {name}: {format_db(db)} dB.")
    return Comparison(first, culprits, advice)


def compare_dumps(expected: Path, actual: Path) -> Comparison:
    pairs = pair_dumps(read_dump(expected), read_dump(actual))
    differing = [pair.layer for pair in pairs if pair.layer.total.noise]
    verdict = f"All {len(pairs)} tensors are identical."
    if differing:
        first = differing[0]
        verdict = f"{len(differing)} of {len(pairs)} tensors differ, starting at {first.name} ({first.place})."
    return Comparison(pairs, differing[:1], [verdict], (str(expected), str(actual)))
