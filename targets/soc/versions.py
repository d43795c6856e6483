"""Brings a description of an older format version up to the current one, with the meaning that it had."""

from dataclasses import replace
from typing import Any

from offramp.targets.soc import schema
from offramp.targets.soc.limits import Limits

FORMAT_VERSION = 2

_KEYS_OF_VERSION_1 = (
    *("activations", "conv_kernels", "depthwise_kernels", "transposed_kernels", "pool_kernel", "pool_stride"),
    *("global_pool_cells", "matmul_rank", "movement_rank", "subgraph_ports", "subgraphs"),
)
_OPERATORS_OF_VERSION_1 = (
    *("conv2d", "conv2d_transpose", "dense", "matmul", "max_pool2d", "avg_pool2d", "resize2d"),
    *("add", "sub", "mul", "div", "minimum", "maximum", "prelu", "activation", "softmax", "normalize", "argmax"),
    *("concat", "slice", "pad", "reshape", "transpose", "broadcast"),
)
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


def as_version_1(limits: Limits) -> Limits:
    """What version 1 could say of these limits. A calibration of that time was made for a partition under those."""
    implied: Limits = schema.read(Limits, _IMPLIED_BY_VERSION_1, "limits", [])
    kept = {key: getattr(limits, key) for key in _KEYS_OF_VERSION_1}
    return replace(implied, **kept, operators=tuple(op for op in limits.operators if op in _OPERATORS_OF_VERSION_1))
