"""Brings a description of an older format version up to the current one, with the meaning that it had."""

from typing import Any

FORMAT_VERSION = 2

# Version 1 had no keys for these rules: they held for every description.
_IMPLIED_BY_VERSION_1 = {
    "equal_strides": True,
    "undilated": ["conv2d_transpose", "max_pool2d", "avg_pool2d"],
    "innermost_axis": ["argmax"],
    "final_indices": True,
    "whole_batch": True,
    "unit_steps": True,
    "zero_padding": True,
    "power_of_two_resize": True,
    "resize_modes": ["nearest", "shifted_nearest", "half_pixel_linear", "asymmetric_linear"],
}


def upgraded(table: dict[str, Any], version: int) -> dict[str, Any]:
    """Malformed parts are left as they are, for the schema to report."""
    if version == FORMAT_VERSION or not isinstance(table.get("limits"), dict):
        return table
    limits = _IMPLIED_BY_VERSION_1 | table["limits"]
    if isinstance(limits.get("operators"), list):  # its arg_reduce could only find the largest
        limits["operators"] = ["argmax" if name == "arg_reduce" else name for name in limits["operators"]]
    return table | {"limits": limits}
