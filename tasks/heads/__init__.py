"""Detectors' heads: how each family lays out its outputs, and how those become boxes, scores and classes."""

from offramp.errors import OfframpError
from offramp.tasks.heads import blazeface, corners, detr, movenet, rows, ssd, yolov5, yolov7, yolov8, yolov8_raw, yolox
from offramp.tasks.heads.head import Head
from offramp.tasks.heads.plugin import PLUGINS

HEADS = {
    "rows": rows.HEAD,
    "yolov8": yolov8.HEAD,
    "yolov8-raw": yolov8_raw.HEAD,
    "yolov5": yolov5.HEAD,
    "yolov7": yolov7.HEAD,
    "yolox": yolox.HEAD,
    "ssd": ssd.HEAD,
    "detr": detr.HEAD,
    "corners": corners.HEAD,
    "blazeface": blazeface.HEAD,
    "movenet": movenet.HEAD,
}
ALIASES = {"yolo11": "yolov8", "yolo26": "rows", "yolov10": "rows"}


def head_names() -> list[str]:
    return [*HEADS, *ALIASES, *PLUGINS]


def find_head(name: str) -> Head:
    if name not in PLUGINS and name not in HEADS:
        raise OfframpError(f"the head {name!r} is not built in; load the file that defines it with --plugin")
    return PLUGINS.get(name) or HEADS[name]
