"""A compared layer as a row of text and as a JSON record."""

import math
from collections.abc import Sequence
from typing import Any

from offramp.analysis.compare.layers import ComparedLayer
from offramp.analysis.compare.metrics import format_db
from offramp.analysis.names import shortened

TOTAL_HEADINGS = ("SQNR dB", "Cosine")
SHARE_HEADINGS = ("Added dB", "Inherited", "Saturated")
CULPRIT_HEADINGS = ("Layer", "Operator", "Output dB", "Added dB", "Max error", "Saturated")
_PLACE_COLUMNS, _NAME_COLUMNS = 14, 25  # with which a row fits 100 columns; JSON and the advice give names whole


def as_row(layer: ComparedLayer, headings: Sequence[str]) -> list[str]:
    cells = {
        "Place": shortened(layer.place, _PLACE_COLUMNS),
        "Layer": shortened(layer.name, _NAME_COLUMNS),
        "Operator": layer.op_type,
        "Stored": layer.storage,
        "SQNR dB": format_db(layer.total.sqnr_db),
        "Cosine": f"{layer.total.cosine:.5f}",
        "Max error": f"{layer.total.largest:.3g}",
        "Added dB": format_db(layer.added.sqnr_db),
        "Inherited": format_db(layer.inherited.sqnr_db),
        "Saturated": f"{layer.saturation:.1%}",
        "Emulator": format_db(layer.emulated.sqnr_db) if layer.emulated else "",
        "Output dB": "" if layer.output_db is None else format_db(layer.output_db),
    }
    return [cells[heading] for heading in headings]


def as_record(layer: ComparedLayer, whole_only: bool = False) -> dict[str, Any]:
    """`whole_only` leaves out what only a run of the source model can tell."""
    record = {name: getattr(layer, name) for name in ("place", "name", "op_type", "tensor", "device", "storage")}
    largest = layer.total.largest if math.isfinite(layer.total.largest) else None
    record |= {"sqnr_db": layer.total.sqnr_db, "cosine": layer.total.cosine, "largest_error": largest}
    if not whole_only:
        record |= {"added_db": layer.added.sqnr_db, "inherited_db": layer.inherited.sqnr_db}
        record |= {"saturation": layer.saturation, "output_db": layer.output_db}
    return record | ({"emulator_db": layer.emulated.sqnr_db} if layer.emulated else {})
