"""The TFLite operators that the exporter writes, what LiteRT's kernel for each one takes, and which one a node is."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from offramp.ir import RELU, RELU6, Array, Node, Quant, Value, Window

_FLOAT = ("float32",)
_WITH_INT32 = (*_FLOAT, "int32")
_NUMBERS = (*_WITH_INT32, "int64")
_BOOL = ("bool",)
_ANY = (*_NUMBERS, "bool", "int8", "uint8")
_LARGEST_PADDED_STRIDE = 3  # NPUs take a longer stride only with no implicit padding


@dataclass(frozen=True)
class Builtin:
    """`int8` and `int16` give the operator's version for such codes, or 0 if no kernel takes them.

    `uint8` says whether LiteRT and Vela both take unsigned codes too. `result` is the format that the kernel needs for
    its result: any, its operands', or one of `fixed_format`'s.
    """

    name: str
    options_table: str | None = None
    dtypes: tuple[str, ...] = _FLOAT  # of operands that are not quantized
    int8: int = 0
    int16: int = 0
    uint8: bool = True
    result: Literal["any", "same", "unit", "signed_unit"] = "any"
    max_rank: int = 6
    oldest: int = 1  # the version for operands that are not quantized

    def version_for(self, quant: Quant | None) -> int:
        return {8: self.int8, 16: self.int16}.get(quant.bits, 0) if quant else self.oldest


BUILTINS = {
    builtin.name: builtin
    for builtin in (
        Builtin("CONV_2D", "Conv2DOptions", int8=3, int16=4),
        Builtin("DEPTHWISE_CONV_2D", "DepthwiseConv2DOptions", int8=3, int16=5),
        Builtin("FULLY_CONNECTED", "FullyConnectedOptions", int8=5, int16=7),
        Builtin("BATCH_MATMUL", "BatchMatMulOptions", int8=2, int16=3, uint8=False, max_rank=5),
        Builtin("AVERAGE_POOL_2D", "Pool2DOptions", int8=2, int16=3, result="same"),
        Builtin("MAX_POOL_2D", "Pool2DOptions", int8=2, int16=3, result="same"),
        Builtin("RESIZE_BILINEAR", "ResizeBilinearOptions", int8=3, int16=4, result="same"),
        Builtin("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighborOptions", int8=3, int16=4, result="same"),
        Builtin("ADD", "AddOptions", _NUMBERS, int8=2, int16=3),
        Builtin("SUB", "SubOptions", _NUMBERS, int8=2, int16=3),
        Builtin("MUL", "MulOptions", _NUMBERS, int8=3, int16=4),
        Builtin("DIV", "DivOptions", _WITH_INT32, max_rank=5),  # in codes, LiteRT gets a numerator of -1 wrong
        Builtin("MINIMUM", dtypes=_NUMBERS, int8=2, int16=4, result="same", max_rank=5),
        Builtin("MAXIMUM", dtypes=_NUMBERS, int8=2, int16=4, result="same", max_rank=5),
        Builtin("PRELU", int8=1, uint8=False, max_rank=4),
        Builtin("POW", dtypes=_WITH_INT32, max_rank=4),
        Builtin("FLOOR_MOD", dtypes=_NUMBERS, max_rank=4),
        Builtin("ATAN2"),
        Builtin("RELU", int8=2, int16=3),
        Builtin("RELU6"),  # in codes, TFLite Micro ignores the result's scale
        Builtin("LEAKY_RELU", "LeakyReluOptions", int8=1, int16=2),
        Builtin("HARD_SWISH", int8=1),
        Builtin("ELU", int8=1, uint8=False),
        Builtin("GELU", "GeluOptions", int8=2),
        Builtin("LOGISTIC", int8=2, int16=3, result="unit"),
        Builtin("TANH", int8=2, int16=3, result="signed_unit"),
        Builtin("SOFTMAX", "SoftmaxOptions", int8=2, int16=3, result="unit"),
        Builtin("ABS", dtypes=_WITH_INT32, int8=2, int16=3, uint8=False),
        Builtin("EXP", int8=2, int16=2, uint8=False),
        Builtin("LOG", int8=2, int16=2, uint8=False),
        Builtin("NEG", dtypes=_NUMBERS),
        *(Builtin(name) for name in ("SQRT", "FLOOR", "CEIL", "ROUND", "SIN", "COS")),
        Builtin("EQUAL", dtypes=(*_NUMBERS, "bool"), max_rank=4),
        Builtin("NOT_EQUAL", dtypes=_BOOL, max_rank=4),
        Builtin("LESS", dtypes=_NUMBERS, max_rank=4),
        Builtin("LESS_EQUAL", dtypes=_NUMBERS, max_rank=4),
        *(Builtin(name, dtypes=_BOOL, max_rank=4) for name in ("LOGICAL_AND", "LOGICAL_OR", "LOGICAL_NOT")),
        Builtin("SELECT_V2", dtypes=_ANY, max_rank=5),
        Builtin("CAST", dtypes=(*_ANY, "int16", "uint16", "uint32", "float16", "float64")),
        Builtin("QUANTIZE", int8=1, int16=1),
        Builtin("DEQUANTIZE", int8=2, int16=3),
        Builtin("RESHAPE", dtypes=(*_ANY, "int16"), int8=1, int16=1, result="same", max_rank=8),
        Builtin("SQUEEZE", "SqueezeOptions", int8=1, int16=1),
        Builtin("TRANSPOSE", dtypes=_ANY, int8=2, int16=5, result="same", max_rank=5),
        Builtin("TILE", dtypes=_ANY, int8=3, int16=3, result="same"),
        Builtin("BROADCAST_TO", dtypes=_ANY, int8=3, int16=3, result="same", max_rank=8, oldest=2),
        Builtin("SLICE", dtypes=_ANY, int8=2, int16=4, result="same", max_rank=5),
        Builtin("STRIDED_SLICE", "StridedSliceOptions", _ANY, int8=2, int16=2, result="same", max_rank=5),
        Builtin("CONCATENATION", "ConcatenationOptions", _ANY, int8=2, int16=3, result="same"),
        Builtin("PAD", dtypes=_ANY, int8=2, int16=3, result="same", max_rank=5),
        Builtin("PADV2", dtypes=_ANY, int8=2, int16=3, result="same", max_rank=5),
        Builtin("GATHER", "GatherOptions", _ANY, int8=2, int16=4, result="same"),
        Builtin("MEAN", "ReducerOptions", int8=2, int16=3),
        Builtin("SUM", "ReducerOptions", _NUMBERS, int8=2, int16=2),
        Builtin("REDUCE_PROD", "ReducerOptions", _NUMBERS),
        Builtin("REDUCE_MIN", "ReducerOptions", _NUMBERS, int8=2, int16=3, result="same"),
        Builtin("REDUCE_MAX", "ReducerOptions", _NUMBERS, int8=2, int16=3, result="same"),
        Builtin("REDUCE_ALL", "ReducerOptions", _BOOL),
        Builtin("REDUCE_ANY", "ReducerOptions", _BOOL),
        Builtin("ARG_MIN", "ArgMinOptions", (*_WITH_INT32, "bool"), int8=2),
        Builtin("ARG_MAX", "ArgMaxOptions", (*_WITH_INT32, "bool"), int8=2),
        Builtin("CUMSUM", "CumsumOptions", _NUMBERS),
        Builtin("TOPK_V2", dtypes=_NUMBERS, int8=2),
        Builtin("IF", "IfOptions"),
        Builtin("WHILE", "WhileOptions"),
    )
}

_SAME_NAME = "add sub mul div minimum maximum prelu pow atan2 abs exp log neg sqrt floor ceil round sin cos"
_BY_OPERATOR = {
    **{op: op.upper() for op in f"{_SAME_NAME} equal less less_equal softmax reshape transpose gather".split()},
    "dense": "FULLY_CONNECTED",
    "matmul": "BATCH_MATMUL",
    "avg_pool2d": "AVERAGE_POOL_2D",
    "max_pool2d": "MAX_POOL_2D",
    "mod": "FLOOR_MOD",
    "where": "SELECT_V2",
    "cast": "CAST",
    "concat": "CONCATENATION",
    "argsort": "TOPK_V2",
}
_ON_BOOLEANS = {
    **dict.fromkeys(("and", "minimum"), "LOGICAL_AND"),
    **dict.fromkeys(("or", "maximum"), "LOGICAL_OR"),
    "not": "LOGICAL_NOT",
    "xor": "NOT_EQUAL",
}
_BY_ACTIVATION = {
    **{kind: kind.upper() for kind in ("leaky_relu", "hard_swish", "elu", "gelu", "tanh")},
    "gelu_tanh": "GELU",
    "sigmoid": "LOGISTIC",
}
_BY_REDUCTION = {"mean": "MEAN", "sum": "SUM", "prod": "REDUCE_PROD", "min": "REDUCE_MIN", "max": "REDUCE_MAX"}
FUSED_ACTIVATIONS = {RELU: "RELU", RELU6: "RELU6"}


def builtin_of(node: Node) -> Builtin | None:
    return BUILTINS.get(_builtin_name(node) or "")


def _builtin_name(node: Node) -> str | None:
    attrs = node.attrs
    match node.op:
        case "conv2d":
            x, weights, _ = node.inputs
            return "DEPTHWISE_CONV_2D" if 1 < attrs["groups"] == x.shape[3] and weights.is_constant else "CONV_2D"
        case "resize2d":
            return "RESIZE_NEAREST_NEIGHBOR" if picks_pixels(node) else "RESIZE_BILINEAR"
        case "activation":
            return FUSED_ACTIVATIONS.get(attrs["activation"]) or _BY_ACTIVATION.get(attrs["activation"].kind)
        case "slice":
            return "SLICE" if set(attrs["steps"]) == {1} else "STRIDED_SLICE"
        case "broadcast":  # NPUs take only the first, and TFLite Micro only the second
            return "TILE" if node.output.quant else "BROADCAST_TO"
        case "pad":
            return "PADV2" if attrs["value"] else "PAD"
        case "reduce" if node.output.dtype == "bool":
            return "REDUCE_ALL" if attrs["kind"] in ("min", "prod") else "REDUCE_ANY"
        case "reduce":
            return _BY_REDUCTION[attrs["kind"]]
        case "arg_reduce":
            return f"ARG_{attrs['kind'].upper()}"
        case "cumulate":
            return "CUMSUM" if attrs["kind"] == "sum" else None
        case op if op in _ON_BOOLEANS and node.output.dtype == "bool":
            return _ON_BOOLEANS[op]
    return _BY_OPERATOR.get(node.op)


def fixed_format(result: str, bits: int) -> Quant:
    """The only format in which a kernel gives results from 0 to 1 ("unit") or from -1 to 1."""
    if bits == 16:
        return Quant.of("int16", 2.0**-15)
    return Quant.of("int8", 1 / 256, -128) if result == "unit" else Quant.of("int8", 1 / 128)


def with_code_type(quant: Quant, byte: str) -> Quant:
    """The same reals in `byte`, which is int8 or uint8: only the zero point moves. Wider codes keep their type."""
    if quant.bits != 8:
        return Quant(quant.dtype, quant.scales, quant.zero_points, quant.axis)
    shift = int(np.iinfo(byte).min) - quant.limits[0]
    return Quant(byte, quant.scales, tuple(point + shift for point in quant.zero_points), quant.axis)


def is_symmetric(quant: Quant) -> bool:
    return not any(with_code_type(quant, "int8").zero_points)


def padding_of(window: Window, x: Value) -> str | None:
    """TFLite's name for the window's padding, if it has one. Padding that no window reaches does not matter."""
    extents = np.array(x.shape[1:3])
    before, size = [pads[0] for pads in window.pads], np.array(window.output_size(*x.shape[1:3]))
    overhang = (size - 1) * window.strides + (window.span(0), window.span(1)) - extents
    if not any(before) and (overhang <= 0).all():
        return "VALID"
    same = (size == np.ceil(extents / window.strides)).all() and (before == np.maximum(overhang, 0) // 2).all()
    return "SAME" if same and max(window.strides) <= _LARGEST_PADDED_STRIDE else None


def picks_pixels(resize: Node) -> bool:
    return all(at.is_integer() for at in (*resize.attrs["rows"], *resize.attrs["columns"]))


def resize_options(resize: Node) -> dict[str, bool] | None:
    """The options with which TFLite samples where the node does, if there are any."""
    wanted, nearest = (resize.attrs["rows"], resize.attrs["columns"]), picks_pixels(resize)
    for corners, half_pixel in ((False, False), (False, True), (True, False)):
        found = [
            _coordinates(extent, len(at), nearest, corners, half_pixel)
            for extent, at in zip(resize.inputs[0].shape[1:3], wanted, strict=True)
        ]
        if np.allclose(np.concatenate(found), np.concatenate(wanted), rtol=1e-6, atol=1e-5):
            return {"align_corners": corners, "half_pixel_centers": half_pixel}
    return None


def _coordinates(extent: int, size: int, nearest: bool, corners: bool, half_pixel: bool) -> Array:
    """In float32, as LiteRT computes them: that decides which pixel is the nearest at a tie."""
    step = np.float32(extent - 1) / np.float32(size - 1) if corners and size > 1 else np.float32(extent) / size
    at: Array = (np.arange(size, dtype=np.float32) + np.float32(0.5 if half_pixel else 0)) * step
    if nearest:
        at = np.floor(at.astype(np.float64) + 0.5 if corners else at)
    elif half_pixel:
        at = at - 0.5
    return np.asarray(at.clip(0, extent - 1))
