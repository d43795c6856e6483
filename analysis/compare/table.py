"""A compared layer as a row of text and as a JSON record."""

import math
from typing import Any

from offramp.analysis.compare.layers import Layer
from offramp.analysis.compare.metrics import format_db

NAME_HEADINGS = ("Place", "Layer", "Operator", "Tensor", "Stored")
TOTAL_HEADINGS = ("SQNR dB", "Cosine", "Max error")
SHARE_HEADINGS = ("Added dB", "Inherited dB", "Saturated")


def as_row(layer: Layer) -> dict[str, str]:
    names = layer.place, layer.name, layer.op_type, layer.tensor, layer.storage
    total = format_db(layer.total.sqnr_db), f"{layer.total.cosine:.5f}", f"{layer.total.largest:.3g}"
    shares = format_db(layer.added.sqnr_db), format_db(layer.inherited.sqnr_db), f"{layer.saturation:.1%}"
    return dict(zip(NAME_HEADINGS + TOTAL_HEADINGS + SHARE_HEADINGS, names + total + shares, strict=True))


def as_record(layer: Layer, whole_only: bool = False) -> dict[str, Any]:
    """`whole_only` leaves out what only a run of the source model can tell."""
    record = {name: getattr(layer, name) for name in ("place", "name", "op_type", "tensor", "device", "storage")}
    largest = layer.total.largest if math.isfinite(layer.total.largest) else None
    record |= {"sqnr_db": layer.total.sqnr_db, "cosine": layer.total.cosine, "largest_error": largest}
    if not whole_only:
        record |= {"added_db": layer.added.sqnr_db, "inherited_db": layer.inherited.sqnr_db}
        record |= {"saturation": layer.saturation, "output_db": layer.output_db}
    return record
