"""What the accelerator takes, as a table of small named constraints over a SoC's description.

A constraint returns nothing if the node meets it, and else the reason, with the offending value. Its docstring states
the rule for the manual; `{...}` in it names a key of the description's limits.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from offramp.ir import Node
from offramp.ir.ops.elementwise import ARITHMETIC
from offramp.targets.mma.timing import is_depthwise
from offramp.targets.soc import Limits, Soc

Check = Callable[[Node, Limits], str | None]


@dataclass(frozen=True)
class Fallback:
    """Why a node runs on the CPU."""

    rule: str
    reason: str
    remedy: str = ""


@dataclass(frozen=True)
class Constraint:
    name: str
    ops: tuple[str, ...]  # empty for every operator
    check: Check
    remedy: str

    def statement(self, soc: Soc) -> str:
        """The rule in words, with this SoC's figures."""
        return (self.check.__doc__ or "").format_map({key: _words(value) for key, value in vars(soc.limits).items()})


CONSTRAINTS: list[Constraint] = []


def describe(soc: Soc) -> dict[str, list[str]]:
    """Each operator that the accelerator has, with the limits in words that are its own."""
    operators = (*soc.limits.operators, "convert")
    return {op: [constraint.statement(soc) for constraint in CONSTRAINTS if op in constraint.ops] for op in operators}


def violation(node: Node, soc: Soc) -> Fallback | None:
    """The first constraint that the node, as it stands, does not meet."""
    for constraint in CONSTRAINTS:
        if (not constraint.ops or node.op in constraint.ops) and (reason := constraint.check(node, soc.limits)):
            return Fallback(constraint.name, reason, constraint.remedy)
    return None


def _constraint(*ops: str, remedy: str) -> Callable[[Check], Check]:
    def register(check: Check) -> Check:
        CONSTRAINTS.append(Constraint(check.__name__.strip("_").replace("_", "-"), ops, check, remedy))
        return check

    return register


def _by(extents: Iterable[int]) -> str:
    return "x".join(map(str, extents))


def _words(limit: object) -> str:
    if isinstance(limit, tuple):
        return ", ".join(_by(item) if isinstance(item, tuple) else str(item) for item in limit)
    if isinstance(limit, int):
        return str(limit)
    assert hasattr(limit, "items")
    return "; ".join(f"{_words(kernels)} at stride {stride}" for stride, kernels in limit.items())


@_constraint(remedy="replace it with an operator that the accelerator has, or cut it off the end with --outputs")
def _operator(node: Node, limits: Limits) -> str | None:
    """The accelerator has the operator."""
    if node.op == "call":
        return "a user-defined operator runs on the CPU"
    if node.op == "bitcast":
        return "it reads the same bytes as another type, which takes no time on the CPU"
    if node.bodies:
        return f"control flow ({node.op}) and all that is inside it runs on the CPU"
    if node.op in limits.operators or node.op == "convert":
        return None
    kind = f" ({node.attrs['kind']})" if "kind" in node.attrs else ""
    return f"the accelerator has no {node.op}{kind} layer"


@_constraint(remedy="export this part of the model in float32")
def _data_type(node: Node, limits: Limits) -> str | None:
    """Operands are float32, or quantized to 8 or 16 bits."""
    for value in (*node.inputs, *(() if node.op == "arg_reduce" else node.outputs)):
        if value.dtype != "float32":
            return f"it works on {value.dtype}, and only float32 and quantized tensors are offloaded"
        if value.quant and value.quant.bits > 16:
            return f"it holds {value.quant.bits}-bit codes, as dynamic quantization does; the limit is 16 bits"
    return None if all(value.size for value in node.inputs) else "one of its operands is empty"


@_constraint(remedy="remove the infinite or NaN values from the model")
def _finite_constants(node: Node, limits: Limits) -> str | None:
    """Constants are finite."""
    for data in (node.attrs.get("value", 0), *(value.data for value in node.inputs if not value.quant)):
        if data is not None and not (finite := np.isfinite(data)).all():
            return f"a constant holds {np.asarray(data)[~finite].flat[0]}, which no scale can represent"
    return None


@_constraint("activation", "conv2d", "conv2d_transpose", "dense", *ARITHMETIC, remedy="use ReLU instead")
def _activation(node: Node, limits: Limits) -> str | None:
    """An activation is one of {activations}."""
    activation = node.attrs.get("activation")
    return (
        f"the accelerator has no {activation.kind}"
        if activation and activation.kind not in limits.activations
        else None
    )


@_constraint("conv2d", "conv2d_transpose", "dense", "prelu", remedy="export the weights as constants")
def _constant_weights(node: Node, limits: Limits) -> str | None:
    """Weights and biases are constant."""
    live = [value for value in node.inputs[1:] if not value.is_constant]
    return f"its weights or bias ({_by(live[0].shape)}) are computed at run time" if live else None


@_constraint("conv2d", "conv2d_transpose", "dense", remedy="quantize the weights per output channel")
def _weight_scales(node: Node, limits: Limits) -> str | None:
    """Pre-quantized weights have one scale, or one per output channel."""
    weights = node.inputs[1].quant
    fits = not node.inputs[0].quant or not weights or not weights.axis
    return None if fits or not weights else f"its weights have {len(weights.scales)} scales along axis {weights.axis}"


@_constraint("conv2d", remedy="use the same stride on both axes")
def _equal_strides(node: Node, limits: Limits) -> str | None:
    """Both strides are equal."""
    strides = node.attrs["window"].strides
    return None if strides[0] == strides[1] else f"its strides are {_by(strides)}, and they must be equal"


@_constraint("conv2d", remedy="use a smaller kernel, or stride 1")
def _strided_kernel(node: Node, limits: Limits) -> str | None:
    """At these strides, the kernel's extents are: {conv_kernels}."""
    window = node.attrs["window"]
    extents = limits.conv_kernels.get(window.strides[0])
    if is_depthwise(node) or extents is None or all(extent in extents for extent in window.kernel):
        return None
    return f"its kernel is {_by(window.kernel)}, and stride {window.strides[0]} takes extents of {_words(extents)}"


@_constraint("conv2d", remedy="use a 3x3 depthwise kernel at stride 1 or 2")
def _depthwise(node: Node, limits: Limits) -> str | None:
    """A depthwise layer has one filter per channel, and is a batch norm (1x1) or one of: {depthwise_kernels}."""
    window = node.attrs["window"]
    if not is_depthwise(node):
        return None
    if (multiplier := node.output.shape[3] // node.attrs["groups"]) > 1:
        return f"its depth multiplier is {multiplier}, and must be 1"
    if window.kernel == window.strides == (1, 1) or window.kernel in limits.depthwise_kernels.get(
        window.strides[0], ()
    ):
        return None
    return f"it is {_by(window.kernel)} at stride {window.strides[0]}; allowed: {_words(limits.depthwise_kernels)}"


@_constraint("conv2d_transpose", remedy="use a 2x2 or 4x4 kernel at stride 2")
def _transposed_kernel(node: Node, limits: Limits) -> str | None:
    """The strides are equal, and the kernel's extents are {transposed_kernels}."""
    window = node.attrs["window"]
    extents = limits.transposed_kernels.get(window.strides[0], ())
    if window.strides[0] == window.strides[1] and all(extent in extents for extent in window.kernel):
        return None
    return f"it is {_by(window.kernel)} at strides {_by(window.strides)}; allowed: {_words(limits.transposed_kernels)}"


@_constraint("conv2d_transpose", "max_pool2d", "avg_pool2d", remedy="remove the dilation")
def _no_dilation(node: Node, limits: Limits) -> str | None:
    """There is no dilation."""
    dilations = node.attrs["window"].dilations
    return None if dilations == (1, 1) else f"its dilation is {_by(dilations)}, and must be 1"


@_constraint("max_pool2d", "avg_pool2d", remedy="use a smaller window")
def _pool_window(node: Node, limits: Limits) -> str | None:
    """The kernel is at most {pool_kernel} and the stride at most {pool_stride}, except in a global average."""
    window = node.attrs["window"]
    if _is_global_average(node) or (
        max(window.kernel) <= limits.pool_kernel and max(window.strides) <= limits.pool_stride
    ):
        return None
    return (
        f"its window is {_by(window.kernel)} at strides {_by(window.strides)}; "
        f"the limits are {limits.pool_kernel} and {limits.pool_stride}"
    )


@_constraint("max_pool2d", remedy="pad by less than the kernel")
def _pool_padding(node: Node, limits: Limits) -> str | None:
    """Every window holds a cell of the map."""
    window = node.attrs["window"]
    if all(window.counts(axis, node.inputs[0].shape[1 + axis]).all() for axis in (0, 1)):
        return None
    return f"its pads {window.pads} leave a {_by(window.kernel)} window with nothing but padding"


@_constraint("avg_pool2d", remedy="pool a smaller map")
def _global_pool_size(node: Node, limits: Limits) -> str | None:
    """A global average covers at most {global_pool_cells} cells."""
    window = node.attrs["window"]
    if not _is_global_average(node) or window.taps <= limits.global_pool_cells:
        return None
    return f"it averages {_by(window.kernel)} = {window.taps} cells; the limit is {limits.global_pool_cells}"


def _is_global_average(node: Node) -> bool:
    return node.op == "avg_pool2d" and bool(node.attrs["window"].covers(*node.inputs[0].shape[1:3]))


@_constraint("dense", "matmul", remedy="merge the leading axes")
def _matmul_rank(node: Node, limits: Limits) -> str | None:
    """Operands have at most {matmul_rank} axes."""
    rank = node.output.rank
    return None if rank <= limits.matmul_rank else f"it has {rank} axes; the limit is {limits.matmul_rank}"


@_constraint(remedy="merge axes that move together")
def _rank(node: Node, limits: Limits) -> str | None:
    """Tensors have at most {movement_rank} axes."""
    rank = max(value.rank for value in (*node.inputs, node.output))
    return None if rank <= limits.movement_rank else f"it has {rank} axes; the limit is {limits.movement_rank}"


@_constraint("softmax", "normalize", remedy="move that axis to the end")
def _innermost_axis(node: Node, limits: Limits) -> str | None:
    """It runs along the innermost axes. An instance norm may run over H and W."""
    rank, axes = node.output.rank, node.attrs.get("axes") or (node.attrs["axis"],)
    if axes == tuple(range(rank - len(axes), rank)) or (axes, rank) == ((1, 2), 4):
        return None
    return f"it runs along axis {_words(axes)} of {_by(node.output.shape)}, which is not the innermost"


@_constraint("arg_reduce", remedy="take the largest over the channels")
def _argmax_over_channels(node: Node, limits: Limits) -> str | None:
    """It finds the largest along the channels: the last axis, or axis 1 of four."""
    (x,), kind, axis = node.inputs, node.attrs["kind"], node.attrs["axis"]
    if kind == "max" and (axis == x.rank - 1 or (axis, x.rank) == (1, 4)):
        return None
    return f"it is an arg{kind} along axis {axis} of {_by(x.shape)}, not an argmax over channels"


@_constraint("concat", "slice", "pad", remedy="work along the channels instead")
def _batch_axis(node: Node, limits: Limits) -> str | None:
    """The first axis, the batch, is left whole."""
    before, after = node.inputs[0].shape[0], node.output.shape[0]
    return None if before == after else f"it takes the batch axis from {before} to {after}"


@_constraint("slice", remedy="slice with step 1")
def _slice_step(node: Node, limits: Limits) -> str | None:
    """Every step is 1."""
    steps = [step for step in node.attrs["steps"] if step != 1]
    return f"it has a step of {steps[0]}, and must have 1" if steps else None


@_constraint("pad", remedy="pad only H and W, with zeros")
def _zero_padding(node: Node, limits: Limits) -> str | None:
    """It pads a map's H and W, with zeros."""
    pads, value = node.attrs["pads"], node.attrs["value"]
    if value != 0:
        return f"it pads with {value:g}, not with zeros"
    return None if len(pads) == 4 and not any(pads[3]) else f"its pads are {pads}, not only on H and W"


@_constraint("resize2d", remedy="upscale both axes by the same power of two")
def _resize_scale(node: Node, limits: Limits) -> str | None:
    """Both axes grow by the same power of two."""
    before, after = node.inputs[0].shape[1:3], node.output.shape[1:3]
    factor = after[0] // before[0]
    if factor.bit_count() == 1 and after == (before[0] * factor, before[1] * factor):
        return None
    return f"it scales {_by(before)} to {_by(after)}, which is not an equal power-of-two upscale"


@_constraint("resize2d", remedy="export it with half-pixel coordinates (align_corners=False)")
def _resize_coordinates(node: Node, limits: Limits) -> str | None:
    """It is nearest or linear, with half-pixel or asymmetric coordinates."""
    for coordinates, extent in zip((node.attrs["rows"], node.attrs["columns"]), node.inputs[0].shape[1:3], strict=True):
        step, indices = extent / len(coordinates), np.arange(len(coordinates))
        linear = [np.clip(at, 0, extent - 1) for at in (indices * step, (indices + 0.5) * step - 0.5)]
        nearest = [
            whole for at in linear for whole in (np.floor(at), np.ceil(at), np.floor(at + 0.5), np.ceil(at - 0.5))
        ]
        if not any(np.allclose(coordinates, at, rtol=0, atol=1e-4) for at in (*linear, *nearest)):
            start = ", ".join(f"{at:.3g}" for at in coordinates[:4])
            return f"it samples at {start}, ..., which is neither half-pixel nor asymmetric"
    return None
