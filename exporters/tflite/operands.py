"""What an operator takes besides its node's operands: constant tensors such as axes and sizes, and its options."""

from typing import Any

import numpy as np
import tflite

from offramp.exporters.tflite.flatbuffer import Tensor
from offramp.exporters.tflite.operators import FUSED_ACTIVATIONS, padding_of, resize_options
from offramp.exporters.tflite.writer import Writer
from offramp.ir import Node, Quant
from offramp.ir import builder as b

Options = dict[str, Any]
# The versions of operators that brought these features.
_GROUPED_CONV, _DILATED_DEPTHWISE, _KEPT_AXES, _HALF_PIXEL = 6, 2, 5, 3


def operands_and_options(w: Writer, node: Node, name: str, byte: str) -> tuple[list[Tensor], Options]:
    """`name` is the node's operator."""
    if name in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"):
        return _weighted(w, node, name, byte)
    operands = [w.read(value, byte) for value in node.inputs]
    return [*operands, *_constants(w, node, name, operands[0])], _options(node, name)


def _constants(w: Writer, node: Node, name: str, x: Tensor) -> list[Tensor]:
    attrs, shape = node.attrs, node.output.shape
    match name:
        case "TILE":
            return [w.literal(np.floor_divide(shape, x.shape))]
        case "BROADCAST_TO":
            return [w.literal(shape)]
        case "RESIZE_BILINEAR" | "RESIZE_NEAREST_NEIGHBOR":
            return [w.literal(shape[1:3])]
        case "SLICE":
            return [w.literal(attrs["starts"]), w.literal(shape)]
        case "STRIDED_SLICE":
            return [w.literal(attrs["starts"]), w.literal(_stops(node)), w.literal(attrs["steps"])]
        case "PAD":
            return [w.literal(attrs["pads"])]
        case "PADV2":
            value = x.quant.encode(np.array(attrs["value"], np.float32)) if x.quant else attrs["value"]
            return [w.literal(attrs["pads"]), w.literal(value, x.dtype, x.quant)]
        case "TOPK_V2":
            return [w.literal(shape[-1])]
        case "ARG_MIN" | "ARG_MAX" | "CUMSUM":
            return [w.literal(attrs["axis"])]
    return [w.literal(attrs["axes"])] if node.op in ("transpose", "reduce") else []


def _stops(node: Node) -> list[int]:
    """One past the last element. Before the first there is only an index that counts from the end."""
    starts, steps, counts = (np.array(node.attrs[name]) for name in ("starts", "steps", "shape"))
    stops = starts + steps * (counts - 1) + np.sign(steps)
    return list(np.where(stops < 0, stops - node.inputs[0].shape, stops))


def _options(node: Node, name: str) -> Options:
    attrs = node.attrs
    match name:
        case "ADD" | "SUB":
            return {**_fused(node), "pot_scale_int16": False}  # else 16-bit scales must be powers of two
        case "MUL" | "DIV":
            return _fused(node)
        case "AVERAGE_POOL_2D" | "MAX_POOL_2D":
            return {
                **_sliding(node),
                "filter_height": attrs["window"].kernel[0],
                "filter_width": attrs["window"].kernel[1],
            }
        case "RESIZE_BILINEAR" | "RESIZE_NEAREST_NEIGHBOR":
            return {**(resize_options(node) or {}), "version": _HALF_PIXEL}
        case "CONCATENATION" | "GATHER":
            return {"axis": attrs["axis"]}
        case "LEAKY_RELU":
            return {"alpha": attrs["activation"].alpha}
        case "GELU":
            return {"approximate": attrs["activation"].kind == "gelu_tanh"}
        case "SOFTMAX":
            return {"beta": 1.0}
        case "ARG_MIN" | "ARG_MAX":
            return {"output_type": tflite.TensorType.INT32}  # TFLite Micro has no other
    return {"keep_dims": True} if node.op == "reduce" else {}


def _fused(node: Node) -> Options:
    name = FUSED_ACTIVATIONS[node.attrs["activation"]] if "activation" in node.attrs else "NONE"
    return {"fused_activation_function": getattr(tflite.ActivationFunctionType, name)}


def _sliding(node: Node) -> Options:
    window = node.attrs["window"]
    padding = getattr(tflite.Padding, str(padding_of(window, node.inputs[0])))
    return {"padding": padding, "stride_h": window.strides[0], "stride_w": window.strides[1]}


def _weighted(w: Writer, node: Node, name: str, byte: str) -> tuple[list[Tensor], Options]:
    (x, weights, bias), options = node.inputs, _fused(node)
    if name == "FULLY_CONNECTED":
        options |= {"keep_num_dims": x.rank != 2, "version": _KEPT_AXES}
    else:
        down, across = node.attrs["window"].dilations
        options |= {**_sliding(node), "dilation_h_factor": down, "dilation_w_factor": across}
    if name == "DEPTHWISE_CONV_2D":
        options |= {"depth_multiplier": weights.shape[0] // x.shape[3], "version": _DILATED_DEPTHWISE}
        weights = b.transpose(weights, (3, 1, 2, 0))
    elif node.attrs.get("groups", 1) > 1:
        options["version"] = _GROUPED_CONV
    source, filters = w.read(x, byte), w.read(weights, byte)
    if not (source.quant and filters.quant):
        return [source, filters, w.read(bias, byte)], options
    dtype = "int32" if source.quant.bits == 8 else "int64"
    steps = source.quant.scale * np.array(filters.quant.scales)  # of the accumulator
    return [source, filters, w.literal(np.rint(bias.array / steps), dtype, Quant.of(dtype, steps, 0, 0))], options
