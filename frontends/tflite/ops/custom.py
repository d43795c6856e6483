"""Custom operators that are common enough to be built in."""

import struct

import numpy as np
from tflite import Padding

from offramp.errors import GraphError
from offramp.frontends.tflite.graph import Context
from offramp.frontends.tflite.ops.layers import spread_to
from offramp.frontends.tflite.table import converts
from offramp.ir import Value
from offramp.ir import builder as b
from offramp.ir.compose import indexing
from offramp.ir.compose.arithmetic import along, iota
from offramp.ir.compose.detection import suppress
from offramp.ir.compose.windows import Sliding

_C_PADDINGS = {1: Padding.SAME, 2: Padding.VALID}  # the C API numbers them differently from the schema


@converts("Convolution2DTransposeBias", note="MediaPipe's custom operator")
def transpose_conv_bias(x: Value, weights: Value, bias: Value, *, op: Context) -> Value:
    operator = op.operator
    if len(operator.custom_options) < 12 or operator.custom_options[0] not in _C_PADDINGS:
        raise GraphError("its options must hold a padding and two strides")
    code, across, down = struct.unpack_from("<3i", operator.custom_options)
    padding, sliding = _C_PADDINGS[code], Sliding.of(weights.shape[1:3], (down, across))
    overhang = [0, 0] if padding == Padding.SAME else np.subtract(sliding.kernel, sliding.strides)
    size = np.multiply(x.shape[1:3], sliding.strides) + overhang
    if operator.inputs[0] and operator.inputs[0].shape == x.shape and len(operator.outputs[0].shape) == 4:
        size = operator.outputs[0].shape[1:3]  # several sizes are possible, and only the file says which
    return spread_to(list(size), x, weights, bias, sliding, padding)


def _decode_boxes(encodings: Value, anchors: Value, scales: list[float]) -> Value:
    """From offsets (y, x, log height, log width) against each anchor to (top, left, bottom, right)."""
    offsets, log_sizes = indexing.split(b.slice_axis(encodings, 1, 0, 4) / np.array(scales), (2, 2), 1)
    origins, extents = indexing.split(b.convert(anchors, None), (2, 2), 1)
    centres, halves = offsets * extents + origins, b.elementwise("exp", log_sizes) * (extents * 0.5)
    return b.concat([centres - halves, centres + halves], 1)


@converts("TFLite_Detection_PostProcess", note="fast and regular suppression; unused rows are zero")
def detection_post_process(encodings: Value, predictions: Value, anchors: Value, *, op: Context) -> list[Value]:
    options = {"detections_per_class": 100, "use_regular_nms": False} | op.flexible_options()

    def option(name: str) -> float:
        if name not in options:
            raise GraphError(f"it lacks the option {name}")
        return float(options[name])

    most, labels, classes = (
        int(option(name)) for name in ("max_detections", "max_classes_per_detection", "num_classes")
    )
    if encodings.rank != 3 or encodings.shape[:2] != predictions.shape[:2] or encodings.shape[0] != 1:
        raise GraphError(f"it takes one image's boxes and scores, not {encodings.shape} and {predictions.shape}")
    if predictions.shape[2] - classes not in (0, 1) or min(most, labels, option("detections_per_class")) < 1:
        raise GraphError(f"its counts of classes and detections do not fit scores {predictions.shape}")
    boxes = _decode_boxes(b.squeeze(encodings, 0), anchors, [option(f"{axis}_scale") for axis in "yxhw"])
    scores = b.slice_axis(b.squeeze(predictions, 0), 1, -classes, None)  # without the background
    thresholds = option("nms_score_threshold"), option("nms_iou_threshold")

    if options["use_regular_nms"]:
        per_class = int(option("detections_per_class"))
        kinds, picks, found = suppress(boxes, b.transpose(scores, (1, 0)), most, per_class, *thresholds)
        kinds = b.expand_dims(kinds, 1)
        confidences, width = b.gather_elements(b.gather(scores, picks), kinds, 1), 1
    else:  # each box competes with its best class alone
        _, picks, found = suppress(boxes, b.expand_dims(b.reduce("max", scores, 1), 0), most, most, *thresholds)
        (confidences, kinds), width = indexing.top_k(b.gather(scores, picks), min(labels, classes), 1), labels

    def rows(x: Value) -> Value:
        """From [pick, label, ...] to the output's one long axis."""
        x = b.where(along(iota(most) < found, 0, x.rank), b.cast(x, "float32"), 0)
        x = b.reshape(
            indexing.pad(x, [(0, 0), (0, width - x.shape[1]), *[(0, 0)] * (x.rank - 2)]), (1, -1, *x.shape[2:])
        )
        return b.pad(x, [(0, 0), (0, most * (labels - width)), *[(0, 0)] * (x.rank - 2)])

    picked = b.broadcast(b.expand_dims(b.gather(boxes, picks), 1), (*kinds.shape, 4))
    return [rows(picked), rows(kinds), rows(confidences), b.reshape(b.cast(found, "float32"), (1,))]
