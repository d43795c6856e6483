"""Resizing and sampling."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from offramp.frontends.onnx.ops.layers import channels_first, channels_last
from offramp.frontends.onnx.registry import NodeInfo, choice, converts, integers
from offramp.ir import Array, Value, constant
from offramp.ir import builder as b
from offramp.ir.compose import indexing, resample, sampling
from offramp.ir.compose.arithmetic import clamp
from offramp.ir.refusals import known
from offramp.ir.types import FLOATS


def _given(operand: Value | None) -> Value | None:
    """Opset 11 cannot omit an input, and passes an empty tensor instead."""
    return operand if operand is not None and operand.size else None


def _sizes_and_scales(
    extents: Array, scales: Value | None, sizes: Value | None, policy: str
) -> tuple[Sequence[int], Sequence[float]]:
    extents = extents.astype(np.float32)
    if (scales is None) == (sizes is None):
        raise ValueError("it needs either scales or sizes")
    if sizes is None:
        assert scales is not None
        zooms: Array = known(scales, "scales").astype(np.float32)
        if zooms.shape != extents.shape or not (zooms > 0).all():
            raise ValueError(f"the scales {zooms.tolist()} are not {len(extents)} positive numbers")
        return [int(size) for size in zooms * extents], zooms.tolist()
    wanted = integers(sizes, "sizes")
    if len(wanted) != len(extents) or min(wanted) < 0:
        raise ValueError(f"the sizes {wanted} do not fit {len(extents)} axes")
    zooms = np.array(wanted, np.float32) / extents
    if choice("keep_aspect_ratio_policy", policy, "stretch", "not_larger", "not_smaller") == "stretch":
        return wanted, zooms.tolist()
    zoom = zooms.min() if policy == "not_larger" else zooms.max()
    return [int(size + 0.5) for size in zoom * extents], [float(zoom)] * len(extents)


@converts("Upsample", note="constant scales")
def upsample(x: Value, scales: Value | list[float], *, mode: str = "nearest") -> Value:
    """Also Resize in opset 10, where nearest rounds up on the axes that shrink."""
    given = scales if isinstance(scales, Value) else constant(scales)
    sizes, zooms = _sizes_and_scales(np.array(x.shape), given, None, "stretch")
    coordinates = {}
    for axis, (size, zoom) in enumerate(zip(sizes, zooms, strict=True)):
        at = resample.source_coordinates("asymmetric", x.shape[axis], size, zoom)
        coordinates[axis] = (np.ceil(at) if zoom < 1 else np.floor(at)) if mode == "nearest" else at
    if choice("mode", mode, "nearest", "linear", "bilinear") == "nearest":
        return resample.sample(x, coordinates)
    return _linear(x, coordinates)


def _linear(x: Value, coordinates: Mapping[int, Array]) -> Value:
    """Integers are truncated, as ONNX Runtime does here and nowhere else."""
    return b.cast(resample.sample(_real(x), coordinates), x.dtype)


def _real(x: Value) -> Value:
    return x if x.dtype in FLOATS else b.cast(x, "float32" if x.dtype.endswith("int8") else "float64")


def _rounded_like(y: Value, x: Value) -> Value:
    if x.dtype in FLOATS:
        return y
    limits = np.iinfo(x.dtype)
    return b.cast(clamp(b.elementwise("round", y), float(limits.min), float(limits.max)), x.dtype)


@converts("Resize", note="constant scales, sizes and region")
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    node: NodeInfo,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: list[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Value:
    if node.opset < 11 and roi is not None:
        return upsample(x, roi, mode=mode)
    listed = [b.axis_of(x, axis) for axis in axes or range(x.rank)]
    counts, zooms = _sizes_and_scales(np.take(x.shape, listed), _given(scales), _given(sizes), keep_aspect_ratio_policy)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    bounds = known(roi, "roi") if crops and roi is not None and roi.size else np.repeat([0, 1], len(listed))
    region = bounds.reshape(2, -1).T.tolist()
    coordinates, stretches = {}, {}
    for axis, size, zoom, (start, end) in zip(listed, counts, zooms, region, strict=True):
        if (size, zoom, start, end) != (x.shape[axis], 1, 0, 1):
            at = resample.source_coordinates(coordinate_transformation_mode, x.shape[axis], size, zoom, (start, end))
            coordinates[axis], stretches[axis] = at, 1 / zoom if antialias and 0 < zoom < 1 else 1.0

    if choice("mode", mode, "nearest", "linear", "cubic") == "nearest":
        rounding = resample.ROUNDINGS[choice("nearest_mode", nearest_mode, *resample.ROUNDINGS)]
        y = resample.sample(x, {axis: rounding(at) for axis, at in coordinates.items()})
    elif mode == "linear" and set(stretches.values()) <= {1.0} and (x.dtype in FLOATS or not antialias):
        y = _linear(x, coordinates)
    else:
        kernel, radius = (resample.triangle, 1) if mode == "linear" else (partial(resample.cubic, a=cubic_coeff_a), 2)
        y = _real(x)
        for axis, at in coordinates.items():
            y = resample.filter_axis(y, axis, at, kernel, radius, stretches[axis], bool(exclude_outside))
        y = _rounded_like(y, x)
    for axis, at in coordinates.items() if crops else ():
        y = resample.fill_outside(y, axis, at, x.shape[axis], extrapolation_value)
    return y


@converts("GridSample")
def grid_sample(
    x: Value, grid: Value, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Value:
    real = channels_last(_real(x))
    grid, mode = b.cast(grid, real.dtype), mode.removeprefix("bi")
    if (mode, padding_mode, x.rank) == ("linear", "zeros", 4):
        y = b.grid_sample(real, grid, bool(align_corners))
    else:
        y = sampling.grid_sample(real, grid, mode, padding_mode, bool(align_corners))
    return b.cast(channels_first(y), x.dtype)


@converts("RoiAlign")
def roi_align(
    x: Value,
    rois: Value,
    batch: Value,
    *,
    node: NodeInfo,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    coordinate_transformation_mode: str = "half_pixel",
) -> Value:
    convention = choice("its coordinate mode", coordinate_transformation_mode, "half_pixel", "output_half_pixel")
    centred = convention == "half_pixel" and node.opset >= 16
    left, top, right, bottom = indexing.unstack(rois * spatial_scale - 0.5 * centred, 1)
    lengths = [length if centred else b.maximum(length, 1) for length in (bottom - top, right - left)]
    size, samples, pool = (output_height, output_width), max(sampling_ratio, 0), choice("mode", mode, "avg", "max")
    return channels_first(sampling.roi_align(channels_last(x), batch, (top, left), lengths, size, samples, pool))
