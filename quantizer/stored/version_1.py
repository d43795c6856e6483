"""Converts a calibration file of version 1 to version 2."""

from typing import Any


def to_version_2(table: dict[str, Any]) -> dict[str, Any]:
    """Its tensors have their source names already, and the numerics that it leaves out default to what they were then.

    It had no gated forms, adapters or float layers. Nor did it record its source model or that model's weights, so
    `matching.py` has to tell by the saved weights whether it belongs to a model.
    """
    return {**table, "version": 2, "source": [], "gated": [], "adapters": [], "float_layers": {}, "sketches": {}}
