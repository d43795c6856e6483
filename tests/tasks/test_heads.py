"""Each family's head is recognised, and gives back the boxes that were written in its layout."""

from pathlib import Path

import cv2
import numpy as np
import pytest

from offramp import OfframpError, ir
from offramp.deploy.loader.bundle import Bundle
from offramp.deploy.vision.results import Embedding
from offramp.deploy.vision.view import View
from offramp.ir import builder as b
from offramp.tasks.data.ports import output_ports
from offramp.tasks.planning import plan_task, task_of
from offramp.tasks.scoring import module_runner

WIDTH, HEIGHT, CLASSES = 96, 64, 3
SIDES = np.array([WIDTH, HEIGHT] * 2)
WHOLE = View.of({}, (WIDTH, HEIGHT), (WIDTH, HEIGHT))
CELLS = np.array([(x, y, s) for s in (8, 16, 32) for y, x in np.ndindex(HEIGHT // s, WIDTH // s)])

# The third repeats the first. The second lies on it too, but is of another class.
BOXES = np.array([[10, 8, 50, 40], [11, 8, 50, 41], [10, 9, 51, 40], [60, 30, 90, 60]], float)
SCORES, KINDS, KEPT = np.array([0.9, 0.8, 0.7, 0.6]), np.array([2, 1, 2, 1]), [0, 1, 3]


def model(*outputs, size=(WIDTH, HEIGHT), extra=None):
    """A model that gives these outputs for any image. `extra` makes a second input, and more outputs from it."""
    inputs = {"image": ir.parameter(ir.TensorType((1, 3, size[1], size[0])))}
    values = [
        x if isinstance(x, ir.Value) else ir.constant(x, "float32" if x.dtype.kind == "f" else None) for x in outputs
    ]
    if extra:
        inputs["size"] = ir.parameter(ir.TensorType((1, 2), "int64"))
        values.append(extra(inputs["size"]))
    names = tuple(f"out{slot}" for slot in range(len(values)))
    return ir.Module(ir.Function("main", list(inputs.values()), values), tuple(inputs), names)


def predict(module, name="detect", view=WHOLE, settings=None, **keywords):
    task = plan_task(module, name, **keywords)
    feed = {"image": np.zeros(module.main.params[0].shape, np.float32)} | task.settings(settings or {})
    return task, task.read(module_runner(task.attach(module))(feed), view)


def centred(corners):
    return np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]])


def dense(anchors=1):
    """A box around each cell that scores nothing, with the four real ones among them."""
    cells = CELLS.repeat(anchors, 0)
    corners = np.hstack([cells[:, :2], cells[:, :2] + 1]) * cells[:, 2:].astype(float)
    scores, at = np.full((len(cells), CLASSES), 0.001), [40, 7, 100, 77]
    corners[at], scores[at, KINDS] = BOXES, SCORES
    return corners, scores


def yolov8(unit=1):
    corners, scores = dense()
    return np.hstack([centred(corners) / unit, scores]).T[None]


def yolov5(anchors=3):
    corners, scores = dense(anchors)
    return np.hstack([centred(corners), np.full((len(scores), 1), 0.9), scores / 0.9])[None]


def yolox():
    table = yolov5(anchors=1)
    table[0, :, :2] = table[0, :, :2] / CELLS[:, 2:] - CELLS[:, :2]
    table[0, :, 2:4] = np.log(table[0, :, 2:4] / CELLS[:, 2:])
    return table


def listed(unit=1):
    """Those that suppression keeps, in ten rows."""
    return [np.pad(x[KEPT], [(0, 7), (0, 0)][: x.ndim])[None] for x in (BOXES / unit, SCORES, KINDS)]


def ssd(order):
    boxes, scores, kinds = listed(SIDES)
    scores[0, 5] = 0.99  # past the count
    outputs = boxes[..., [1, 0, 3, 2]], kinds.astype(float), scores, np.array([3.0])
    return model(*(outputs[at] for at in order))


def postprocessed_detr():
    boxes, scores, kinds = listed(SIDES)
    fractions = ir.constant(boxes, "float32")
    return model(kinds, scores, extra=lambda size: fractions * b.cast(b.concat([size, size], 1), "float32"))


def raw_detr(softmax):
    boxes, scores, kinds = (x[0] for x in listed(SIDES))
    chances = np.full((10, CLASSES + softmax), 1e-6)
    chances[np.arange(10), kinds] += scores
    if softmax:
        chances[:, -1] = 1 - scores
    return model(np.log(chances * 50 if softmax else chances / (1 - chances))[None], centred(boxes)[None])


def with_background():
    corners, scores = dense()
    scores[:, 0] = 1 - scores[:, 1:].sum(1)
    return model(scores[None], corners[None] / SIDES)


def quantized(table):
    quant = ir.Quant.of("int16", 1 / 30000, -7)
    return ir.constant(quant.encode(table), quant=quant)


MODELS = [
    ("yolov8", model(yolov8())),
    ("yolov8", model(yolov8(SIDES))),
    ("yolov8", model(quantized(yolov8(SIDES)))),
    ("yolov5", model(yolov5())),
    ("yolox", model(yolox())),
    ("rows", model(np.dstack(listed()))),
    ("rows", model(np.dstack(listed(SIDES)))),
    ("ssd", ssd([0, 1, 2, 3])),
    ("ssd", ssd([2, 0, 3, 1])),
    ("detr", postprocessed_detr()),
    ("detr", raw_detr(softmax=False)),
    ("detr", raw_detr(softmax=True)),
    ("corners", with_background()),
]


def assert_found(found, kept=KEPT):
    np.testing.assert_allclose(found.boxes, BOXES[kept], atol=0.01)
    np.testing.assert_allclose(found.scores, SCORES[kept], atol=1e-4)
    assert found.classes.tolist() == KINDS[kept].tolist()


@pytest.mark.parametrize(("head", "module"), MODELS)
def test_a_head_is_recognised_and_decoded(head, module):
    task, found = predict(module)
    assert task.spec["head"] == head
    assert_found(found)
    assert_found(predict(module, settings={"min_score": 0.75})[1], [0, 1])
    assert_found(predict(module, max_length=1)[1], [0])


def test_blazeface_boxes_are_offsets_from_anchors():
    offsets, logits = np.zeros((1, 896, 16)), np.full((1, 896, 1), -9.0)
    offsets[0, 512 + 6 * 9 + 5, :4], logits[0, 512 + 6 * 9 + 5] = (2, -4, 20, 10), 0  # row 1, column 1, at stride 16
    _, found = predict(model(offsets, logits, size=(128, 128)), view=View.of({}, (128, 128), (128, 128)))
    assert (found.boxes.tolist(), found.scores.tolist()) == ([[16, 15, 36, 25]], [0.5])


def test_outputs_that_two_heads_share_need_a_head_or_the_count_of_names():
    module = model(yolov5(anchors=1))
    with pytest.raises(OfframpError, match=r"cannot be told.*--head yolov8 or --head yolov5"):
        predict(module)
    assert_found(predict(module, head="yolov5")[1])
    assert_found(predict(module, labels=list("abc"))[1])
    assert_found(predict(model(yolov8().swapaxes(1, 2)), head="yolo11")[1])


@pytest.mark.parametrize(
    ("module", "name", "keywords", "message"),
    [
        (model(yolov8()), "detect", {"head": "ssd"}, r"ssd does not fit.*out0 float32\[1, 7, 126\].*--head yolov8"),
        (model(yolov8()), "detect", {"head": "rcnn"}, "its heads are rows, yolov8"),
        (model(yolov8() * 9), "detect", {}, "no known head fits"),
        (model(np.ones((1, 10))), "detect", {}, "no known head fits"),
        (model(yolov8()), "detect", {"labels": ["a"]}, "scores 3 classes, but labels names 1"),
        (model(yolov8()), "segment", {"head": "yolov8"}, "second output of prototypes"),
        (model(yolov8()), "classify", {}, "one vector of scores"),
        (model(yolov8()), "embed", {}, "--head first-token"),
        (model(np.ones((1, 10))), "segment", {}, "not a map"),
        (model(yolov8()), "track", {}, "task must be one of"),
        (model(yolov8()), None, {"head": "yolov8"}, "--task"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(module, name, keywords, message):
    with pytest.raises(OfframpError, match=message):
        plan_task(module, name, **keywords)


@pytest.mark.parametrize("min_score", [0.3, 0.9, 1])  # past the shortlist, within it, and none
def test_suppression_keeps_what_opencv_keeps(min_score):
    rng, side = np.random.default_rng(0), 256
    boxes, scores = rng.uniform(60, 130, (1344, 4)), rng.random((1344, CLASSES), np.float32)
    module = model(np.hstack([boxes, scores]).T[None], size=(side, side))
    view, settings = View.of({}, (side, side), (side, side)), {"min_score": min_score, "max_overlap": 0.5}
    _, found = predict(module, view=view, settings=settings)
    from_corner = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, 2:]])
    kept = list(cv2.dnn.NMSBoxesBatched(from_corner, scores.max(1), scores.argmax(1), min_score, 0.5))
    assert found.scores.tolist() == scores.max(1)[kept].tolist()
    assert found.classes.tolist() == scores.argmax(1)[kept].tolist()


@pytest.mark.parametrize(
    ("recipe", "box"),
    [
        ({}, [20, 12, 100, 60]),
        ({"fit": "letterbox"}, [20, 16, 100, 80]),
        ({"fit": "letterbox-centred"}, [20, 0, 100, 64]),
        ({"resize": 64}, [39, 12, 99, 60]),
    ],
)
def test_boxes_come_back_to_the_photo_in_python_and_in_a_framed_bundle(recipe, box):
    module, photo = model(yolov8()), (192, 96)
    task, found = predict(module, view=View.of(recipe, photo, (WIDTH, HEIGHT)))
    framed = module_runner(task.attach(module, recipe, photo))({"image": np.zeros((1, 3, HEIGHT, WIDTH), np.float32)})
    np.testing.assert_allclose([found.boxes[0], framed["task_boxes"][0]], [box, box], atol=0.01)


@pytest.mark.parametrize("channels_last", [False, True])
def test_instance_masks_are_mixed_from_prototypes_and_cut_to_their_boxes(channels_last):
    from pycocotools import mask

    rows, columns = np.indices((HEIGHT // 4, WIDTH // 4)) * 4 + 2
    prototypes = np.stack([columns - 30, 48 - rows]) / 4  # right of x = 30, and above y = 48
    mixes = np.zeros((1, 2, len(CELLS)))
    mixes[0, 0, 40], mixes[0, 0, 7], mixes[0, 1, 77] = 1, -1, 1
    maps = (prototypes.transpose(1, 2, 0) if channels_last else prototypes)[None]
    _, found = predict(model(np.concatenate([yolov8(), mixes], 1), maps), "segment")
    assert_found(found)
    assert mask.toBbox(found.extras["mask"]).tolist() == [[30, 8, 20, 32], [11, 8, 19, 33], [60, 30, 30, 18]]


CLASS_MAP = np.add.outer(np.arange(HEIGHT // 2) >= 8, np.arange(WIDTH // 2) >= 36).astype(np.int64)
ONE_HOT = np.eye(5)[CLASS_MAP][None]


@pytest.mark.parametrize(
    "output",
    [
        ONE_HOT,
        ONE_HOT.transpose(0, 3, 1, 2),
        quantized(ONE_HOT),
        CLASS_MAP[None],
        CLASS_MAP[None, ..., None] * 0.2 + 0.4,
        CLASS_MAP[None, None] * 0.4 - 0.2,
    ],
)
def test_class_maps_in_every_form(output):
    np.testing.assert_array_equal(predict(model(output), "segment")[1].classes, CLASS_MAP)


def test_scores_beside_their_argmax_are_not_taken_for_prototypes():
    np.testing.assert_array_equal(predict(model(ONE_HOT, CLASS_MAP[None]), "segment")[1].classes, CLASS_MAP)


def test_a_stray_box_does_not_change_the_unit():
    table = yolov8(SIDES)
    table[0, 0, 3] = 5
    assert_found(predict(model(table))[1])


def test_the_names_given_later_make_a_classifier_of_a_model_with_several_outputs():
    ports = tuple(output_ports(model(np.ones((1, 3)), np.ones((1, 8)))))
    bundle = Bundle(Path(), b"", {}, (), ports)
    assert [task_of(bundle, names).name for names in (None, list("abc"))] == ["tensors", "classify"]


def test_tokens_are_pooled_as_asked_and_without_those_that_are_masked():
    tokens = ir.constant([[[3.0, 4.0], [-3.0, 1.0], [50.0, 50.0]]])
    inputs = {"attention_mask": ir.parameter(ir.TensorType((1, 3), "int64"))}
    module = ir.Module(ir.Function("main", list(inputs.values()), [tokens]), tuple(inputs), ("tokens",))
    for head, vector in (("first-token", [0.6, 0.8]), ("mean", [0, 1])):
        task = plan_task(module, "embed", head)
        outputs = module_runner(task.attach(module))({"attention_mask": np.array([[1, 1, 0]])})
        np.testing.assert_allclose(task.read(outputs, None).vector, vector, atol=1e-6)
    assert task.figures("aabb", list(map(Embedding, np.array([[1, 0], [0.8, 0.6], [0.6, 0.8], [0, 1]])))) == {
        "top1": 0.5
    }
