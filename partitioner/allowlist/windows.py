"""Constraints on the windows of convolutions and pools."""

from offramp.ir import Node
from offramp.partitioner.allowlist.constraint import LISTED, by, constraint, words
from offramp.targets.soc import Limits
from offramp.targets.soc.limits import Kernels
from offramp.targets.soc.operators import is_depthwise

_POOLS = ("max_pool2d", "avg_pool2d")


@constraint("conv2d", key="equal_strides", remedy="use the same stride on both axes")
def equal_strides(node: Node, limits: Limits) -> str | None:
    """Both strides are equal."""
    strides = node.attrs["window"].strides
    return None if strides[0] == strides[1] else f"its strides are {by(strides)}, and they must be equal"


@constraint("conv2d", key="conv_kernels", remedy="use a smaller kernel, or stride 1")
def strided_kernel(node: Node, limits: Limits) -> str | None:
    """At these strides, the kernel's extents are: {conv_kernels}."""
    window = node.attrs["window"]
    extents = (limits.conv_kernels or {}).get(window.strides[0])
    if is_depthwise(node) or extents is None or all(extent in extents for extent in window.kernel):
        return None
    return f"its kernel is {by(window.kernel)}, and stride {window.strides[0]} takes extents of {words(extents)}"


@constraint("conv2d", key="refused_conv_kernels", remedy="use another kernel or stride")
def refused_kernel(node: Node, limits: Limits) -> str | None:
    """The kernel is not {refused_conv_kernels}."""
    return _among(node, limits.refused_conv_kernels)


@constraint("conv2d", key="pads_within_map", remedy="pad by less, or use a larger map")
def wide_padding(node: Node, limits: Limits) -> str | None:
    """The padding on each side is no wider than the map."""
    padding, width = max(node.attrs["window"].pads[1]), node.inputs[0].shape[2]
    return f"it pads by {padding} a map that is {width} wide" if padding > width else None


@constraint("conv2d", key="depthwise_kernels", remedy="use a 3x3 depthwise kernel at stride 1 or 2")
def depthwise(node: Node, limits: Limits) -> str | None:
    """A depthwise layer has one filter per channel, and is a batch norm (1x1) or one of: {depthwise_kernels}."""
    window = node.attrs["window"]
    if not is_depthwise(node):
        return None
    if (multiplier := node.output.shape[3] // node.attrs["groups"]) > 1:
        return f"its depth multiplier is {multiplier}, and must be 1"
    is_batch_norm = window.kernel == window.strides == (1, 1)
    if is_batch_norm or window.kernel in (limits.depthwise_kernels or {}).get(window.strides[0], ()):
        return None
    return f"it is {by(window.kernel)} at stride {window.strides[0]}; allowed: {words(limits.depthwise_kernels)}"


@constraint("conv2d", key="conv_stride", remedy="use a smaller stride")
def long_stride(node: Node, limits: Limits) -> str | None:
    """With groups, padding or dilation, the strides are at most {conv_stride}."""
    window = node.attrs["window"]
    is_plain = node.attrs["groups"] == 1 and not window.padded and window.dilations == (1, 1)
    if is_plain or not _exceeds(max(window.strides), limits.conv_stride):
        return None
    return f"its strides are {by(window.strides)}; with groups, padding or dilation the limit is {limits.conv_stride}"


@constraint("conv2d_transpose", key="transposed_kernels", remedy="use a 2x2 or 4x4 kernel at stride 2")
def transposed_kernel(node: Node, limits: Limits) -> str | None:
    """The strides are equal, and the kernel's extents are {transposed_kernels}."""
    window = node.attrs["window"]
    extents = (limits.transposed_kernels or {}).get(window.strides[0], ())
    if window.strides[0] == window.strides[1] and all(extent in extents for extent in window.kernel):
        return None
    return f"it is {by(window.kernel)} at strides {by(window.strides)}; allowed: {words(limits.transposed_kernels)}"


@constraint(LISTED, key="undilated", remedy="remove the dilation")
def no_dilation(node: Node, limits: Limits) -> str | None:
    """There is no dilation."""
    dilations = node.attrs["window"].dilations if "window" in node.attrs else (1, 1)
    return None if dilations == (1, 1) else f"its dilation is {by(dilations)}, and must be 1"


@constraint(*_POOLS, key="pool_kernel", remedy="use a smaller window")
def pool_window(node: Node, limits: Limits) -> str | None:
    """The kernel is at most {pool_kernel}, except in a global average."""
    kernel = node.attrs["window"].kernel
    if _exceeds(max(kernel), limits.pool_kernel) and not _is_global_average(node):
        return f"its window is {by(kernel)}; the limit is {limits.pool_kernel}"
    return None


@constraint(*_POOLS, key="pool_stride", remedy="use a smaller stride")
def pool_stride(node: Node, limits: Limits) -> str | None:
    """The stride is at most {pool_stride}, except in a global average."""
    strides = node.attrs["window"].strides
    if _exceeds(max(strides), limits.pool_stride) and not _is_global_average(node):
        return f"its strides are {by(strides)}; the limit is {limits.pool_stride}"
    return None


@constraint(*_POOLS, key="refused_pool_kernels", remedy="use another window or stride")
def refused_pool(node: Node, limits: Limits) -> str | None:
    """The window is not {refused_pool_kernels}, except in a global average."""
    return None if _is_global_average(node) else _among(node, limits.refused_pool_kernels)


@constraint("avg_pool2d", key="padded_average_kernel", remedy="use a smaller window, or no padding")
def padded_average(node: Node, limits: Limits) -> str | None:
    """With padding, the kernel is at most {padded_average_kernel}."""
    window = node.attrs["window"]
    if window.padded and _exceeds(max(window.kernel), limits.padded_average_kernel):
        return f"its window is {by(window.kernel)}; with padding, the limit is {limits.padded_average_kernel}"
    return None


@constraint("max_pool2d", remedy="pad by less than the kernel")
def pool_padding(node: Node, limits: Limits) -> str | None:
    """Every window holds a cell of the map."""
    window = node.attrs["window"]
    if all(window.counts(axis, node.inputs[0].shape[1 + axis]).all() for axis in (0, 1)):
        return None
    return f"its pads {window.pads} leave a {by(window.kernel)} window with nothing but padding"


@constraint("avg_pool2d", key="global_pool_cells", remedy="pool a smaller map")
def global_pool_size(node: Node, limits: Limits) -> str | None:
    """A global average covers at most {global_pool_cells} cells."""
    window = node.attrs["window"]
    if _is_global_average(node) and _exceeds(window.taps, limits.global_pool_cells):
        return f"it averages {by(window.kernel)} = {window.taps} cells; the limit is {limits.global_pool_cells}"
    return None


def _exceeds(count: int, limit: int | None) -> bool:
    return limit is not None and count > limit


def _among(node: Node, refused: Kernels | None) -> str | None:
    window = node.attrs["window"]
    if window.strides[0] == window.strides[1] and window.kernel in (refused or {}).get(window.strides[0], ()):
        return f"the accelerator takes no {by(window.kernel)} window at stride {window.strides[0]}"
    return None


def _is_global_average(node: Node) -> bool:
    return node.op == "avg_pool2d" and bool(node.attrs["window"].covers(*node.inputs[0].shape[1:3]))
