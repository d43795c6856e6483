"""Each family's head is known by its graph, and gives back the boxes that were planted in its layers' results."""

from pathlib import Path

import cv2
import numpy as np
import pytest

import offramp
from offramp import OfframpError, ir
from offramp.deploy.loader.bundle import BoundReached, Bundle
from offramp.deploy.vision.results import Embedding
from offramp.deploy.vision.view import View
from offramp.frontends.metadata import Metadata
from offramp.ir import builder as b
from offramp.tasks.data.ports import output_ports
from offramp.tasks.heads.plugin import PLUGINS
from offramp.tasks.oriented import true_overlap
from offramp.tasks.planning import plan_task, task_of
from offramp.tasks.scoring import module_runner
from support.heads import (
    ANGLES,
    AT,
    BOXES,
    CELLS,
    CHANCES,
    CLASSES,
    CORNERS,
    HEIGHT,
    KEPT,
    KINDS,
    POINTS,
    QUERIES,
    SCORES,
    SIDES,
    STEPS,
    WHOLE,
    WIDTH,
    WITH_BACKGROUND,
    WITH_NO_OBJECT,
    bins,
    centred,
    columns,
    cut,
    logit,
    model,
    postprocessed_detr,
    predict,
    queries,
    raw_points,
    rockchip,
    sigmoid,
    ssd,
    swapped,
    yolov5,
    yolov7,
    yolov8,
    yolox,
)

pytestmark = pytest.mark.filterwarnings("ignore::offramp.deploy.loader.bundle.BoundReached")


def quantized(x):
    return b.convert(x if isinstance(x, ir.Value) else ir.constant(x, "float32"), ir.Quant.of("int16", 1 / 30000, -7))


MODELS = [
    ("yolov8", model(yolov8)),
    ("yolov8", model(lambda net: swapped(yolov8(net)))),
    ("yolov8", model(lambda net: quantized(yolov8(net, unit=SIDES)))),
    ("yolov8", model(lambda net: swapped(b.concat([net.corners(), net.scores()], 2)))),
    ("yolov8", model(lambda net: [swapped(net.scores()), swapped(net.centred())])),
    ("yolov8", model(lambda net: yolov8(net, net.points(SIDES[:2]), unit=SIDES))),
    ("yolov8-raw", model(lambda net: cut(net, bins(), logit(CHANCES)))),
    ("yolov8-raw", model(lambda net: cut(net, logit(CHANCES), bins(), layout=range(4))[::-1])),
    ("yolov8-raw", model(rockchip)),
    ("yolov8-raw", model(lambda net: [swapped(net.joined(bins())), swapped(net.joined(logit(CHANCES)))])),
    ("yolov8-raw", model(lambda net: [swapped(net.distances()), swapped(net.scores())])),
    ("yolov5", model(yolov5)),
    ("yolov5", model(lambda net: yolox(net, decoded=True))),
    ("yolox", model(yolox)),
    ("yolov7", model(yolov7)),
    ("rows", model(lambda net: net.best(net.corners()))),
    ("rows", model(lambda net: net.best(net.corners() / SIDES))),
    ("ssd", ssd([0, 1, 2, 3])),
    ("ssd", ssd([2, 0, 3, 1])),
    ("detr", model(postprocessed_detr)),
    ("detr", model(lambda net: net.layer(logit(CHANCES[None, QUERIES])), queries)),
    ("detr", model(lambda net: net.layer(WITH_NO_OBJECT[None, QUERIES]), queries)),
    ("corners", model(lambda net: [b.softmax(net.joined(WITH_BACKGROUND)), net.corners() / SIDES])),
]
FIXED = np.hstack([centred(CORNERS), CHANCES])  # a table that no sigmoid made
ORIENTED = model(lambda net: yolov8(net, net.angles()))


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
    with pytest.warns(BoundReached):
        assert_found(predict(module, max_length=1)[1], [0])


@pytest.mark.filterwarnings("error")
def test_a_bound_that_is_just_filled_is_not_flagged_and_thresholds_are_stored():
    assert_found(predict(model(yolov8), max_length=3)[1])
    assert_found(predict(model(yolov8), stored={"min_score": 0.65, "max_overlap": 1})[1], [0, 1, 2])


def test_a_class_is_chosen_on_every_bit_of_its_score():
    table = np.float32(FIXED)
    table[AT[0], 4:] = np.nextafter(np.float32(0.9), 0), 0.001, 0.9
    assert_found(predict(model(table.T[None]), head="yolov8")[1])


def test_the_spec_of_an_earlier_release_still_decodes_the_source_model():
    task = plan_task(module := model(yolov8), "detect")
    kept = ("name", "size", "layout", "head", "classes", "filled", "max_detections")
    task.spec = {key: task.spec[key] for key in kept} | {"variant": "columns", "reads": [0], "coefficients": 0}
    assert_found(task.read(module_runner(task.attach(module))({"image": np.zeros((1, 3, HEIGHT, WIDTH), "f4")}), WHOLE))


@pytest.mark.parametrize(
    "output",
    [
        lambda net: yolov8(net, net.points()),
        lambda net: yolov8(net, net.points(), unit=SIDES),
        lambda net: yolov8(net, net.points(SIDES[:2]), unit=SIDES),
        lambda net: [swapped(part) for part in (net.points(), net.centred(), net.scores())],
        lambda net: net.best(net.corners(), net.points()),
        lambda net: cut(net, bins(), logit(CHANCES), raw_points()),
    ],
)
def test_key_points_are_in_the_photos_pixels(output):
    _, found = predict(model(output), "pose", View.of({}, (2 * WIDTH, HEIGHT), (WIDTH, HEIGHT)))
    np.testing.assert_allclose(found.extras["keypoints"], POINTS[AT][KEPT] * [2, 1, 1], atol=0.01)


def test_movenet_gives_y_first_for_one_person_or_several():
    points = np.random.default_rng(0).uniform(0.3, 0.9, (17, 3))
    wanted = points[:, [1, 0, 2]] * [WIDTH, HEIGHT, 1]
    _, one = predict(model(lambda net: sigmoid(net.layer(logit(points)[None, None]))), "pose")
    np.testing.assert_allclose(one.boxes, [[*wanted[:, :2].min(0), *wanted[:, :2].max(0)]], atol=1e-3)
    rows = np.array([[*points.ravel(), 0.25, 0.5, 0.75, 0.875, score] for score in (0.1, 0.8, 0.01)])
    _, several = predict(model(lambda net: sigmoid(net.layer(logit(rows)[None]))), "pose")
    np.testing.assert_allclose(several.boxes, [[48, 16, 84, 48]], atol=1e-3)
    np.testing.assert_allclose([one.extras["keypoints"], several.extras["keypoints"]], [[wanted]] * 2, atol=1e-3)


def test_blazeface_boxes_and_key_points_are_offsets_from_anchors():
    offsets, logits = np.zeros((1, 896, 16)), np.full((1, 896, 1), -9.0)
    at = 512 + 6 * 9 + 5  # row 1, column 1, at stride 16
    offsets[0, at, :6], logits[0, at] = (2, -4, 20, 10, -3, 7), 0
    module = model(lambda net: [net.layer(offsets), net.layer(logits)], size=(128, 128))
    _, found = predict(module, "pose", View.of({}, (128, 128), (128, 128)))
    assert (found.boxes.tolist(), found.scores.tolist()) == ([[16, 15, 36, 25]], [0.5])
    assert found.extras["keypoints"][0, :2].tolist() == [[21, 31, 1], [24, 24, 1]]


def rotated(box, angle):
    return tuple(box[:2]), tuple(box[2:]), np.degrees(angle)


@pytest.mark.parametrize("module", [ORIENTED, model(lambda net: net.best(net.centred(), net.angles()))])
def test_turned_boxes_have_opencvs_corners(module):
    wanted = [np.roll(cv2.boxPoints(rotated(centred(CORNERS)[at], ANGLES[at, 0])), -1, 0) for at in np.take(AT, KEPT)]
    np.testing.assert_allclose(predict(module, "oriented")[1].extras["corners"], wanted, atol=0.01)


def test_the_true_overlap_is_opencvs():
    rng = np.random.default_rng(0)
    boxes = [rotated(rng.uniform(1, 40, 4), rng.choice([0, np.pi / 2, rng.uniform(-3, 3)])) for _ in range(40)]
    corners = np.array([cv2.boxPoints(box) for box in boxes] + [np.ones((4, 2), "f4")])
    got = true_overlap(ir.constant(corners[:, None]), ir.constant(corners)).array
    areas = np.array([np.prod(box[1]) for box in boxes])
    shared = np.array([[cv2.intersectConvexConvex(p, q)[0] for q in corners[:-1]] for p in corners[:-1]])
    np.fill_diagonal(shared, areas)
    np.testing.assert_allclose(got, np.pad(shared / (areas + areas[:, None] - shared), (0, 1)), atol=1e-3)


def test_crossed_boxes_with_the_same_extent_both_stay():
    table = np.array(
        [[48, 32, 60, 6, 0.9, 0.78], [48, 32, 60, 6, 0.8, -0.78], [48, 32, 59, 6, 0.7, 0.79], *np.zeros((6, 6))]
    )
    _, found = predict(model(table.T[None]), "oriented", head="yolov8")
    np.testing.assert_allclose(found.scores, [0.9, 0.8])


def test_outputs_that_two_heads_share_need_a_head_or_the_count_of_names():
    one_layer = np.hstack([0.95 + 0 * STEPS, CHANCES / 0.95, STEPS])
    module = model(
        lambda net: b.concat([net.centred(), columns(sigmoid(net.joined(logit(one_layer.clip(0, 0.99)))), 0, 4)], 2)
    )
    with pytest.raises(OfframpError, match=r"cannot be told.*--head yolov8 or --head yolov5"):
        predict(module)
    assert_found(predict(module, head="yolov5")[1])
    assert_found(predict(module, labels=list("abc"))[1])


def test_rows_of_padding_do_not_decide_the_unit():
    rows = np.pad(np.column_stack([BOXES, SCORES, KINDS])[KEPT], ((0, 20), (0, 0)), constant_values=1e-20)
    assert_found(predict(model(rows[None]), head="rows")[1])


def test_rows_that_the_metadata_calls_a_detrs_are_centres_and_sizes():
    rows = np.column_stack([centred(BOXES / SIDES), SCORES, KINDS])[None, KEPT]
    assert_found(predict(model(rows), own=Metadata(head="RTDETRDecoder", task="detect"))[1])


@pytest.mark.parametrize(
    ("module", "name", "keywords", "message"),
    [
        (model(yolov8), "detect", {"head": "ssd"}, r"ssd does not fit.*out0 float32\[1, 7, 126\]. Try --head yolov8$"),
        (model(yolov8), "detect", {"head": "rcnn"}, "its heads are rows, yolov8"),
        (model(yolox), "detect", {"head": "yolov5"}, "Try --head yolox$"),
        (model(yolov5), "detect", {"head": "yolov8"}, "Try --head yolov5$"),
        (model(FIXED.T[None]), "detect", {}, "cannot be told.*with --head yolov8$"),
        # Its logits happen to lie from 0 to 1.
        (model(lambda net: swapped(b.concat([net.centred(), net.joined(CHANCES)], 2))), "detect", {}, "no known head"),
        (model(lambda net: cut(net, np.zeros((len(CELLS), 24)))), "detect", {}, "no known head"),
        (model(np.ones((1, 10))), "detect", {}, "no known head fits"),
        (model(yolov8), "detect", {"own": Metadata(task="oriented")}, "no known head"),
        (model(yolov8), "detect", {"own": Metadata(task="pose", labels=("person",))}, "no known head"),
        # The last map of each level is a turned box's angle, not the sum of its scores.
        (
            model(lambda net: [*cut(net, bins(), logit(CHANCES)), *map(sigmoid, cut(net, ANGLES))]),
            "detect",
            {},
            "no known",
        ),
        (ORIENTED, "detect", {}, "Use --task oriented"),
        (ORIENTED, "pose", {}, "Use --task oriented"),
        (model(yolov8), "oriented", {}, "needs an angle.*Use --task detect"),
        (model(yolov8), "detect", {"own": Metadata(task="classify")}, "metadata says that it classifies"),
        (model(yolov8), "detect", {"labels": ["a"]}, "scores 3 classes, but labels names 1"),
        (model(yolov8), "segment", {"head": "yolov8"}, "second output of prototypes"),
        (model(yolov8), "classify", {}, "one vector of scores"),
        (model(yolov8), "embed", {}, "--head first-token"),
        (model(np.ones((1, 10))), "segment", {}, "not a map"),
        (model(np.ones((1, 10))), None, {"settings": {"min_score": 0.5}}, "give it with a --task"),
        (model(yolov8), "track", {}, "task must be one of"),
        (model(yolov8), None, {"head": "yolov8"}, "--task"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(module, name, keywords, message):
    with pytest.raises(OfframpError, match=message):
        plan_task(module, name, **keywords)


def test_boxes_that_make_no_sense_are_refused():
    task, found = predict(model(yolov8))
    assert task.makes_sense(found, "a.png") and not task.makes_sense(found._replace(boxes=found.boxes[:0]), "a.png")
    with pytest.raises(OfframpError, match=r"3 of the 3 boxes in a\.png are empty"):
        task.makes_sense(found._replace(boxes=found.boxes / 96), "a.png")


def test_a_plugin_adds_a_head(request):
    request.addfinalizer(PLUGINS.clear)
    module = model(np.hstack([CHANCES, CORNERS / SIDES, POINTS[:, 0]]))

    @offramp.register_head("mine")
    def _(g, outputs, size):
        (table,) = outputs
        return {"boxes": table[:, 3:7] * (size * 2), "scores": table[:, :3], "keypoints": table[:, None, 7:]}

    assert_found(found := predict(module, "pose", head="mine")[1])
    np.testing.assert_allclose(found.extras["keypoints"], POINTS[AT][KEPT][:, :1], atol=1e-4)
    for define, message in (
        (lambda g, outputs, size: {"boxes": outputs[0], "scores": outputs[0]}, r"gives boxes the shape \[126, 10\]"),
        (lambda g, outputs, size: outputs, "must return a dict"),
        (lambda g, outputs, size: outputs[1], "failed on this model: IndexError"),
    ):
        offramp.register_head("bad")(define)
        with pytest.raises(OfframpError, match=message):
            predict(module, head="bad")


@pytest.mark.parametrize("min_score", [0.3, 0.9, 1])  # past the shortlist, within it, and none
def test_suppression_keeps_what_opencv_keeps(min_score):
    rng, side = np.random.default_rng(0), 256
    boxes, scores = rng.uniform(60, 130, (1344, 4)), rng.random((1344, CLASSES), np.float32)
    module = model(np.hstack([boxes, scores]).T[None], size=(side, side))
    view, settings = View.of({}, (side, side), (side, side)), {"min_score": min_score, "max_overlap": 0.5}
    _, found = predict(module, view=view, settings=settings, head="yolov8")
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
    module, photo = model(yolov8), (192, 96)
    task, found = predict(module, view=View.of(recipe, photo, (WIDTH, HEIGHT)))
    framed = module_runner(task.attach(module, recipe, photo))({"image": np.zeros((1, 3, HEIGHT, WIDTH), np.float32)})
    np.testing.assert_allclose([found.boxes[0], framed["task_boxes"][0]], [box, box], atol=0.01)


@pytest.mark.parametrize(("channels_last", "raw"), [(False, False), (True, False), (False, True)])
def test_instance_masks_are_mixed_from_prototypes_and_cut_to_their_boxes(channels_last, raw):
    from pycocotools import mask

    rows, columns = np.indices((HEIGHT // 4, WIDTH // 4)) * 4 + 2
    prototypes = np.stack([columns - 30, 48 - rows]) / 4  # right of x = 30, and above y = 48
    mixes = np.zeros((len(CELLS), 2))
    mixes[AT[0], 0], mixes[AT[1], 0], mixes[AT[3], 1] = 1, -1, 1
    maps = (prototypes.transpose(1, 2, 0) if channels_last else prototypes)[None]
    head = (lambda net: cut(net, bins(), logit(CHANCES), mixes)) if raw else lambda net: yolov8(net, net.joined(mixes))
    _, found = predict(model(head, maps), "segment")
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
        lambda net: net.layer(CLASS_MAP[None, ..., None] * 0.4),  # logits, though they lie from 0 to 1
    ],
)
def test_class_maps_in_every_form(output):
    np.testing.assert_array_equal(predict(model(output), "segment")[1].classes, CLASS_MAP)


def test_scores_beside_their_argmax_are_not_taken_for_prototypes():
    np.testing.assert_array_equal(predict(model(ONE_HOT, CLASS_MAP[None]), "segment")[1].classes, CLASS_MAP)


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
