"""Detectors' heads: how each family lays out its outputs, and how those become boxes, scores and classes."""

from offramp.tasks.heads import blazeface, corners, detr, rows, ssd, yolov5, yolov8, yolox

# Of heads that fit equally well, the first is taken.
HEADS = {
    "rows": rows.HEAD,
    "yolov8": yolov8.HEAD,
    "yolov5": yolov5.HEAD,
    "yolox": yolox.HEAD,
    "ssd": ssd.HEAD,
    "detr": detr.HEAD,
    "corners": corners.HEAD,
    "blazeface": blazeface.HEAD,
}
ALIASES = {"yolo11": "yolov8", "yolo26": "rows", "yolov10": "rows"}
