"""Each primitive of the IR in ONNX's operators. A rule gives the real result, before a fused activation or rounding."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from offramp.exporters.onnx.weights import integer_operands
from offramp.exporters.onnx.writer import CHANNELS_FIRST, DILATED_POOL_OPSET, Held, Rule, Writer, element_type
from offramp.ir import RELU, Activation, Node, Shape, Value, Window
from offramp.ir.compose.resample import ROUNDINGS, source_coordinates
from offramp.ir.ops.layers import neighbours
from offramp.ir.refusals import Unsupported
from offramp.ir.types import FLOATS
from offramp.ir.window import NO_PADS, Pads

RULES: dict[str, Rule] = {}

_SAME_NAME = "add sub mul div pow neg abs sign floor ceil round sqrt exp log erf equal less where"
_TRIGONOMETRY = "sin cos tan asin acos atan sinh cosh asinh acosh atanh"
ELEMENTWISE = {name: name.capitalize() for name in f"{_SAME_NAME} {_TRIGONOMETRY}".split()}
ELEMENTWISE |= {"minimum": "Min", "maximum": "Max", "less_equal": "LessOrEqual", "prelu": "PRelu"}
_LOGIC = {"and": "And", "or": "Or", "xor": "Xor", "not": "Not"}


def rule(*ops: str) -> Callable[[Rule], Rule]:
    def register(emit: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, emit))
        return emit

    return register


def in_order(tensor: str, value: Value) -> Held:
    return Held(tensor, tuple(range(value.rank)))


def _operand(w: Writer, node: Node, working: Sequence[int]) -> Held:
    """The first operand of a layer that works along these axes."""
    axes = w.axes_for(node, working)
    return Held(w.read(node.inputs[0], axes), axes)


def activate(w: Writer, x: str, activation: Activation, dtype: str) -> str:
    def number(value: float) -> str:
        return w.literal(value, dtype) if math.isfinite(value) else ""

    def gated(gate: str) -> str:
        """In the order of PyTorch's exporter, which is the pattern that other tools look for."""
        return w.add("Mul", w.add("Mul", x, w.add("Add", gate, number(1))), number(0.5))

    alpha, beta = activation.alpha, activation.beta
    match activation.kind:
        case "clip":
            return w.add("Relu", x) if activation == RELU else w.add("Clip", x, number(alpha), number(beta))
        case "hard_sigmoid":
            return w.add("HardSigmoid", x, alpha=alpha, beta=beta)
        case "leaky_relu" | "elu" as kind:
            return w.add(kind.title().replace("_", ""), x, alpha=alpha)
        case "silu":
            return w.add("Mul", x, w.add("Sigmoid", x))
        case "gelu":
            return gated(w.add("Erf", w.add("Div", x, number(math.sqrt(2)))))
        case "gelu_tanh":
            cubic = w.add("Add", x, w.add("Mul", w.add("Pow", x, number(3)), number(0.044715)))
            return gated(w.add("Tanh", w.add("Mul", cubic, number(math.sqrt(2 / math.pi)))))
    return w.add(activation.kind.title().replace("_", ""), x)


@rule(*ELEMENTWISE, *_LOGIC, "mod", "fmod", "expm1", "log1p", "cast", "convert", "activation")
def _elementwise(w: Writer, node: Node) -> Held:
    axes, dtype = w.axes_of(*node.inputs), node.inputs[-1].dtype
    operands = [w.read(value, axes) for value in node.inputs]
    match node.op:
        case "convert":
            (result,) = operands
        case "activation":
            result = activate(w, operands[0], node.attrs["activation"], dtype)
        case "prelu" if node.inputs[0].shape != node.output.shape:  # ONNX broadcasts only the slope
            spread = w.add("Expand", operands[0], w.literal(np.take(node.output.shape, axes)))
            result = w.add("PRelu", w.round(spread, node.inputs[0].quant), operands[1])
        case "cast":
            result = w.add("Cast", *operands, to=element_type(node.output.dtype))
        case "expm1":
            result = w.add("Sub", w.add("Exp", *operands), w.literal(1, dtype))
        case "log1p":
            result = w.add("Log", w.add("Add", *operands, w.literal(1, dtype)))
        case "mod" if dtype in FLOATS:
            result = w.add("Sub", operands[0], w.add("Mul", w.add("Floor", w.add("Div", *operands)), operands[1]))
        case "mod" | "fmod":
            result = w.add("Mod", *operands, fmod=int(node.op == "fmod"))
        case "minimum" | "maximum" if dtype == "bool":
            result = w.add("And" if node.op == "minimum" else "Or", *operands)
        case op if op in _LOGIC:
            result = w.add(_LOGIC[op] if dtype == "bool" else f"Bitwise{_LOGIC[op]}", *operands)
        case op:
            result = w.add(ELEMENTWISE[op], *operands)
    return Held(result, axes)


@rule("transpose")
def _transpose(w: Writer, node: Node) -> Held:
    held = w.held[node.inputs[0]]
    return Held(held.tensor, tuple(map(node.attrs["axes"].index, held.axes)))


@rule("reshape")
def _reshape(w: Writer, node: Node) -> Held:
    (x,) = node.inputs
    long_axes = [axis for axis in w.axes_of(x) if x.shape[axis] > 1]
    tensor = w.held[x].tensor if long_axes == sorted(long_axes) else w.read(x)
    return in_order(w.add("Reshape", tensor, w.literal(node.output.shape)), node.output)


@rule("broadcast")
def _broadcast(w: Writer, node: Node) -> Held:
    (x,), shape = node.inputs, node.output.shape
    axes = w.axes_of(x) if x.rank == len(shape) else tuple(range(len(shape)))
    return Held(w.add("Expand", w.read(x, axes), w.literal(np.take(shape, axes))), axes)


@rule("slice")
def _slice(w: Writer, node: Node) -> Held:
    if (ranking := node.inputs[0].producer("argsort")) and _takes_the_first(node, ranking.attrs["axis"]):
        return _top_k(w, ranking, node.output)
    cut = np.flatnonzero(np.not_equal(node.inputs[0].shape, node.output.shape)).tolist()
    held = _operand(w, node, cut)
    starts, steps, counts = (np.take(node.attrs[name], held.axes) for name in ("starts", "steps", "shape"))
    stops = starts + steps * counts
    stops = np.where(stops < 0, np.iinfo(np.int64).min, stops)  # a negative one would count from the end
    bounds = map(w.literal, (starts, stops, range(len(starts)), steps))
    return Held(w.add("Slice", held.tensor, *bounds), held.axes)


def _takes_the_first(node: Node, axis: int) -> bool:
    """Whether a slice only cuts the end off one axis."""
    same_elsewhere = np.array_equal(np.delete(node.output.shape, axis), np.delete(node.inputs[0].shape, axis))
    return same_elsewhere and not any(node.attrs["starts"]) and set(node.attrs["steps"]) == {1}


def _top_k(w: Writer, ranking: Node, indices: Value) -> Held:
    """The IR spells TopK as an argsort, a slice and a gather. Accelerators take only the whole."""
    (x,), axis, largest = ranking.inputs, ranking.attrs["axis"], int(ranking.attrs["descending"])
    held, count = _operand(w, ranking, [axis]), w.literal([indices.shape[axis]])
    values, places = w.add_many("TopK", [held.tensor, count], 2, axis=held.axes.index(axis), largest=largest)
    w.gathered[x, indices, axis] = Held(values, held.axes)
    return Held(places, held.axes)


@rule("argsort")
def _argsort(w: Writer, node: Node) -> Held:
    return _top_k(w, node, node.output)


@rule("concat")
def _concat(w: Writer, node: Node) -> Held:
    axes = w.axes_for(node, [node.attrs["axis"]])
    return Held(
        w.add("Concat", *(w.read(part, axes) for part in node.inputs), axis=axes.index(node.attrs["axis"])), axes
    )


@rule("pad")
def _pad(w: Writer, node: Node) -> Held:
    held = _operand(w, node, np.flatnonzero(np.any(node.attrs["pads"], 1)).tolist())
    pads = w.literal(np.take(node.attrs["pads"], held.axes, 0).T.ravel())
    return Held(w.add("Pad", held.tensor, pads, w.literal(node.attrs["value"], node.output.dtype)), held.axes)


def _indices(w: Writer, indices: Value, axes: Shape | None = None) -> str:
    tensor = w.read(indices, axes)
    return tensor if indices.dtype == "int64" else w.add("Cast", tensor, to=element_type("int64"))


@rule("gather")
def _gather(w: Writer, node: Node) -> Held:
    x, indices = node.inputs
    return in_order(w.add("Gather", w.read(x), _indices(w, indices), axis=node.attrs["axis"]), node.output)


@rule("scatter")
def _scatter(w: Writer, node: Node) -> Held:
    x, indices, updates = node.inputs
    rows, reduction = w.add("Unsqueeze", _indices(w, indices), w.literal([1])), node.attrs["reduction"]
    return in_order(
        w.add("ScatterND", w.read(x), rows, w.read(updates), reduction=reduction.replace("replace", "none")), x
    )


@rule("gather_elements", "scatter_elements")
def _elements(w: Writer, node: Node) -> Held:
    x, indices, *updates = node.inputs
    if not updates and (by_top_k := w.gathered.get((x, indices, node.attrs["axis"]))):
        return by_top_k
    axes = w.axes_for(node, [node.attrs["axis"]])
    operands = [w.read(x, axes), _indices(w, indices, axes), *(w.read(value, axes) for value in updates)]
    attrs = {name: "none" if attr == "replace" else attr for name, attr in node.attrs.items()}
    attrs["axis"] = axes.index(attrs["axis"])
    return Held(w.add(node.op.title().replace("_", ""), *operands, **attrs), axes)


@rule("grid_sample")
def _grid_sample(w: Writer, node: Node) -> Held:
    operands = w.read(node.inputs[0], CHANNELS_FIRST), w.read(node.inputs[1])
    return Held(w.add("GridSample", *operands, align_corners=int(node.attrs["align_corners"])), CHANNELS_FIRST)


@rule("reduce")
def _reduce(w: Writer, node: Node) -> Held:
    held = _operand(w, node, node.attrs["axes"])
    op_type = f"Reduce{node.attrs['kind'].capitalize()}"
    axes = w.literal(sorted(map(held.axes.index, node.attrs["axes"])))
    if node.output.dtype != "bool":
        return Held(w.add(op_type, held.tensor, axes), held.axes)
    numbers = w.add("Cast", held.tensor, to=element_type("int32"))  # reducing booleans needs opset 20
    return Held(w.add("Cast", w.add(op_type, numbers, axes), to=element_type("bool")), held.axes)


@rule("softmax", "arg_reduce", "cumulate")
def _along_one_axis(w: Writer, node: Node) -> Held:
    held = _operand(w, node, [node.attrs["axis"]])
    axis = held.axes.index(node.attrs["axis"])
    if node.op == "cumulate":
        if node.attrs["kind"] != "sum":
            raise Unsupported(f"ONNX has no running {node.attrs['kind']}")
        result = w.add("CumSum", held.tensor, w.literal(axis))
    else:
        op_type = "Softmax" if node.op == "softmax" else f"Arg{node.attrs['kind'].capitalize()}"
        result = w.add(op_type, held.tensor, axis=axis)
    return Held(result, held.axes)


@rule("masked_softmax")
def _masked_softmax(w: Writer, node: Node) -> Held:
    axes = w.axes_of(node.inputs[0])
    scores = w.add("Add", *(w.read(value, axes) for value in node.inputs))
    result = w.add("Softmax", scores, axis=axes.index(node.attrs["axis"]))
    if node.attrs["zeroes_empty_rows"]:
        result = w.add("Where", w.add("IsNaN", result), w.literal(0, node.output.dtype), result)
    return Held(result, axes)


@rule("rms_normalize")
def _rms_normalize(w: Writer, node: Node) -> Held:
    (x,), held = node.inputs, w.held[node.inputs[0]]
    axes = w.literal([held.axes.index(axis) for axis in node.attrs["axes"]])
    power = w.add("ReduceMean", w.add("Mul", held.tensor, held.tensor), axes)
    root = w.add("Sqrt", w.add("Add", power, w.literal(node.attrs["epsilon"], x.dtype)))
    return Held(w.add("Div", held.tensor, root), held.axes)


@rule("normalize")
def _normalize(w: Writer, node: Node) -> Held:
    (x,), over, epsilon = node.inputs, node.attrs["axes"], node.attrs["epsilon"]
    if x.rank == 4 and over == (1, 2):
        identity = (w.literal(np.full(x.shape[3], fill), x.dtype) for fill in (1, 0))
        return Held(
            w.add("InstanceNormalization", w.read(x, CHANNELS_FIRST), *identity, epsilon=epsilon), CHANNELS_FIRST
        )
    axes = (*(axis for axis in w.axes_of(x) if axis not in over), *over)
    ones = w.literal(np.ones([x.shape[axis] for axis in over]), x.dtype)
    return Held(w.add("LayerNormalization", w.read(x, axes), ones, axis=-len(over), epsilon=epsilon), axes)


def _flat(pads: Pads) -> list[int]:
    return [pads[0][0], pads[1][0], pads[0][1], pads[1][1]]


def _window(window: Window) -> dict[str, Shape | list[int] | None]:
    dilations = window.dilations if window.dilations != (1, 1) else None
    return {
        "kernel_shape": window.kernel,
        "strides": window.strides,
        "pads": _flat(window.pads),
        "dilations": dilations,
    }


@rule("conv2d")
def _conv2d(w: Writer, node: Node) -> Held:
    weights, bias = integer_operands(node)
    operands = [w.read(node.inputs[0], CHANNELS_FIRST), w.weights(weights, CHANNELS_FIRST), w.read(bias)]
    return Held(w.add("Conv", *operands, group=node.attrs["groups"], **_window(node.attrs["window"])), CHANNELS_FIRST)


@rule("dense")
def _dense(w: Writer, node: Node) -> Held:
    x, (weights, bias) = node.inputs[0], integer_operands(node)
    if x.rank == 2:
        return in_order(w.add("Gemm", w.read(x), w.weights(weights), w.read(bias), transB=1), x)
    product = w.add("MatMul", w.read(x), w.weights(weights, (1, 0)))
    return in_order(product if bias.is_constant and not bias.array.any() else w.add("Add", product, w.read(bias)), x)


@rule("matmul")
def _matmul(w: Writer, node: Node) -> Held:
    return in_order(w.add("MatMul", *map(w.read, node.inputs)), node.output)


@rule("max_pool2d")
def _max_pool2d(w: Writer, node: Node) -> Held:
    return Held(
        w.add("MaxPool", w.read(node.inputs[0], CHANNELS_FIRST), **_window(node.attrs["window"])), CHANNELS_FIRST
    )


@rule("avg_pool2d")
def _avg_pool2d(w: Writer, node: Node) -> Held:
    x, window, counted = w.read(node.inputs[0], CHANNELS_FIRST), node.attrs["window"], node.attrs["counted_pads"]
    if window.covers(*node.inputs[0].shape[1:3]):
        return Held(w.add("GlobalAveragePool", x), CHANNELS_FIRST)
    if window.dilations != (1, 1):
        w.require_opset(DILATED_POOL_OPSET)
    attributes = _window(window)
    if counted not in (NO_PADS, window.pads):  # the part that counts becomes part of the map
        (top, bottom), (left, right) = counted
        x = w.round(w.add("Pad", x, w.literal([0, 0, top, left, 0, 0, bottom, right])), node.inputs[0].quant)
        attributes["pads"] = np.subtract(_flat(window.pads), _flat(counted)).tolist()
    counts_pads = window.padded and counted == window.pads
    return Held(w.add("AveragePool", x, count_include_pad=int(counts_pads), **attributes), CHANNELS_FIRST)


@rule("resize2d")
def _resize2d(w: Writer, node: Node) -> Held:
    """Resize where one of its modes gives the same coordinates, and otherwise interpolation spelled out."""
    (source,), wanted = node.inputs, (node.attrs["rows"], node.attrs["columns"])
    x = w.read(source, CHANNELS_FIRST)
    for mode, rounding in itertools.product(("asymmetric", "half_pixel", "align_corners"), (None, *ROUNDINGS)):
        sources = [
            source_coordinates(mode, n, len(at), len(at) / n) for n, at in zip(source.shape[1:3], wanted, strict=True)
        ]
        found = [
            np.clip(ROUNDINGS[rounding](at) if rounding else at, 0, n - 1)
            for n, at in zip(source.shape[1:3], sources, strict=True)
        ]
        if np.allclose(np.concatenate(found), np.concatenate(wanted), rtol=1e-6, atol=1e-6):
            size = w.literal(np.take(node.output.shape, CHANNELS_FIRST))
            how = {"mode": "nearest" if rounding else "linear", "nearest_mode": rounding}
            return Held(w.add("Resize", x, "", "", size, coordinate_transformation_mode=mode, **how), CHANNELS_FIRST)
    for axis, at in enumerate(wanted, 2):
        first, second, weight = neighbours(at)
        near = w.add("Gather", x, w.literal(first), axis=axis)
        if weight.any():
            gap = w.add("Sub", w.add("Gather", x, w.literal(second), axis=axis), near)
            near = w.add("Add", near, w.add("Mul", gap, w.literal(weight.reshape(-1, *[1] * (3 - axis)), source.dtype)))
        x = near
    return Held(x, CHANNELS_FIRST)
