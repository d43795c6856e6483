"""Constraints on layers that move data, and on resizing."""

import math

import numpy as np

from offramp.ir import Array, Node
from offramp.ir.compose.resample import ROUNDINGS, source_coordinates
from offramp.partitioner.allowlist.constraint import by, constraint, words
from offramp.targets.soc import Limits
from offramp.targets.soc.limits import ResizeMode


@constraint("reshape", "transpose", "slice", key="final_indices", remedy="rearrange the indices in the application")
def moved_indices(node: Node, limits: Limits) -> str | None:
    """It does not move the indices that an argmax or a sort has found."""
    return None if node.output.dtype == "float32" else f"it moves indices of {node.output.dtype}"


@constraint("gather", "gather_elements", remedy="look the table up before the model")
def constant_table(node: Node, limits: Limits) -> str | None:
    """What is gathered from is not a constant."""
    table = node.inputs[0]
    return f"it looks up a constant table of {by(table.shape)}" if table.is_constant else None


@constraint("gather", key="simple_gathers", remedy="gather along the first axis, with a list of indices")
def gather_rows(node: Node, limits: Limits) -> str | None:
    """The indices have one axis, and the data has several, of which those before the gathered one have length 1."""
    (x, indices), axis = node.inputs, node.attrs["axis"]
    if indices.rank == 1 and x.rank > 1 and math.prod(x.shape[:axis]) == 1:
        return None
    return f"it gathers along axis {axis} of {by(x.shape)}, with indices of {indices.rank} axes"


@constraint("scatter", "scatter_elements", key="simple_scatters", remedy="scatter into zeros, with no reduction")
def plain_scatter(node: Node, limits: Limits) -> str | None:
    """Updates replace elements, and constant data is all zeros."""
    if (reduction := node.attrs["reduction"]) != "replace":
        return f"it combines its updates by {reduction}"
    return "its constant data is not all zeros" if node.inputs[0].is_constant and node.inputs[0].array.any() else None


@constraint("concat", "slice", "pad", key="whole_batch", remedy="work along the channels instead")
def batch_axis(node: Node, limits: Limits) -> str | None:
    """The first axis, the batch, is left whole."""
    before, after = node.inputs[0].shape[0], node.output.shape[0]
    return None if before == after else f"it takes the batch axis from {before} to {after}"


@constraint("slice", key="unit_steps", remedy="slice with step 1")
def slice_step(node: Node, limits: Limits) -> str | None:
    """Every step is 1."""
    steps = [step for step in node.attrs["steps"] if step != 1]
    return f"it has a step of {steps[0]}, and must have 1" if steps else None


@constraint("slice", key="slices_are_4d", remedy="reshape it to four axes first")
def slice_rank(node: Node, limits: Limits) -> str | None:
    """It has four axes. A TopK's own slice may have any number."""
    if node.output.rank == 4 or node.inputs[0].producer("argsort"):
        return None
    return f"it has {node.output.rank} axes, and must have 4"


@constraint("concat", key="concat_axes", remedy="merge the axes that come after the joined one")
def concat_axis(node: Node, limits: Limits) -> str | None:
    """It joins along one of the last {concat_axes} axes."""
    rank, axis = node.output.rank, node.attrs["axis"]
    return f"it joins along axis {axis} of {rank}" if rank - axis > (limits.concat_axes or rank) else None


@constraint("transpose", key="free_transpose_rank", remedy="transpose in two steps")
def transpose_order(node: Node, limits: Limits) -> str | None:
    """With more than {free_transpose_rank} axes, the last does not become the first or second."""
    rank, axes = node.output.rank, node.attrs["axes"]
    if rank > (limits.free_transpose_rank or rank) and rank - 1 in axes[:2]:
        return f"its order is {words(axes)}, which takes the last axis to the front"
    return None


@constraint("transpose", key="transpose_extent", remedy="transpose a smaller tensor")
def transpose_size(node: Node, limits: Limits) -> str | None:
    """No axis is longer than {transpose_extent}. With n > 3 axes, nor is the product of any n - 2."""
    if (extent := transposed_extent(node)) <= (limits.transpose_extent or extent):
        return None
    return f"it transposes {by(node.inputs[0].shape)}, which spans {extent}; the limit is {limits.transpose_extent}"


def transposed_extent(node: Node) -> int:
    """Leading axes of length 1 that stay in place do not count."""
    shape, axes = node.inputs[0].shape, node.attrs["axes"]
    idle = next((axis for axis, extent in enumerate(shape) if extent > 1 or axes[axis] != axis), 0)
    return math.prod(sorted(shape)[-max(len(shape) - idle - 2, 1) :])


@constraint("pad", key="zero_padding", remedy="pad only H and W, with zeros")
def zero_padding(node: Node, limits: Limits) -> str | None:
    """It pads a map's H and W, with zeros."""
    pads, value = node.attrs["pads"], node.attrs["value"]
    if value != 0:
        return f"it pads with {value:g}, not with zeros"
    return None if len(pads) == 4 and not any(pads[3]) else f"its pads are {pads}, not only on H and W"


@constraint("resize2d", key="power_of_two_resize", remedy="upscale both axes by the same power of two")
def resize_scale(node: Node, limits: Limits) -> str | None:
    """Both axes grow by the same power of two."""
    before, after = node.inputs[0].shape[1:3], node.output.shape[1:3]
    factor = after[0] // before[0]
    if factor.bit_count() == 1 and after == (before[0] * factor, before[1] * factor):
        return None
    return f"it scales {by(before)} to {by(after)}, which is not an equal power-of-two upscale"


@constraint("resize2d", key="resize_modes", remedy="export it with half-pixel coordinates (align_corners=False)")
def resize_coordinates(node: Node, limits: Limits) -> str | None:
    """Its mode is one of {resize_modes}."""
    if any(mode in (limits.resize_modes or ()) for mode in _modes_of(node)):
        return None
    start = ", ".join(f"{at:.3g}" for at in node.attrs["rows"][:4])
    return f"it samples rows at {start}, ..., which is none of {words(limits.resize_modes)}"


@constraint("resize2d", key="resize_factors", remedy="upscale in several smaller steps")
def resize_factor(node: Node, limits: Limits) -> str | None:
    """It upscales by at most {resize_factors}."""
    factor = max(node.output.shape[axis] / node.inputs[0].shape[axis] for axis in (1, 2))
    largest = {mode: most for mode, most in (limits.resize_factors or {}).items() if mode in _modes_of(node)}
    if largest and factor > max(largest.values()):
        return f"it upscales by {factor:g}; the limit is {words(largest)}"
    return None


def _modes_of(node: Node) -> set[ResizeMode]:
    """The IR keeps a resize's coordinates, not its mode, and on a small map several modes give the same ones."""
    rows, columns = (
        {mode for mode, at in _coordinates_by_mode(extent, len(found)) if np.allclose(found, at, rtol=0, atol=1e-4)}
        for found, extent in zip((node.attrs["rows"], node.attrs["columns"]), node.inputs[0].shape[1:3], strict=True)
    )
    return rows & columns


def _coordinates_by_mode(extent: int, count: int) -> list[tuple[ResizeMode, Array]]:
    """Where each mode samples an axis of `extent` elements, to make `count` of them."""
    asymmetric, half_pixel, corners = (
        source_coordinates(mode, extent, count, count / extent).clip(0, extent - 1)
        for mode in ("asymmetric", "half_pixel", "align_corners")
    )
    return [
        ("nearest", ROUNDINGS["floor"](asymmetric)),
        ("nearest", ROUNDINGS["round_prefer_ceil"](half_pixel)),
        *(("shifted_nearest", whole(at)) for at in (asymmetric, half_pixel) for whole in ROUNDINGS.values()),
        ("half_pixel_linear", half_pixel),
        ("asymmetric_linear", asymmetric),
        ("align_corners_linear", corners),
    ]
