"""Annotations as people have them, and the figures that come of them."""

import contextlib
import copy
import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from offramp import OfframpError
from offramp.deploy.vision.results import ClassMap, Detections
from offramp.deploy.vision.view import View
from offramp.tasks.data.ports import Port
from offramp.tasks.detect import Detect
from offramp.tasks.oriented import Oriented
from offramp.tasks.pose import Pose
from offramp.tasks.scoring import open_dataset
from offramp.tasks.segment import Instances, Segment

SIZE, NAMES, IDS = (40, 20), ["cat", "dog", "bird"], [1, 5, 9]
VIEW = View.of({}, SIZE, SIZE)
PORTS = [Port("image", (1, 20, 40, 3), np.dtype("uint8"))]
PHOTOS = 6


def random_boxes(rng, count):
    corner = rng.uniform(0, 10, (count, 2))
    return np.hstack([corner, corner + rng.uniform(4, 10, (count, 2))])


@pytest.fixture
def coco(tmp_path):
    """Photos in `images`, their objects in YOLO's `labels`, and the same as COCO's JSON. The first photo has none."""
    rng, data = np.random.default_rng(0), {"images": [], "annotations": [], "info": {}}
    data["categories"] = [{"id": number, "name": name} for number, name in zip(IDS, NAMES, strict=True)][::-1]
    for folder in ("images", "labels"):
        (tmp_path / folder).mkdir()
    for index in range(PHOTOS):
        Image.new("RGB", SIZE).save(tmp_path / "images" / f"{index}.png")
        data["images"].append({"id": index + 7, "file_name": f"val\\{index}.png", "width": 40, "height": 20})
        for (x0, y0, x1, y1), kind in zip(random_boxes(rng, index), rng.integers(3, size=index), strict=True):
            note = {"id": len(data["annotations"]) + 1, "image_id": index + 7, "category_id": IDS[kind], "iscrowd": 0}
            data["annotations"].append(note | {"bbox": [x0, y0, x1 - x0, y1 - y0], "area": (x1 - x0) * (y1 - y0)})
            with (tmp_path / "labels" / f"{index}.txt").open("a") as file:
                print(kind, (x0 + x1) / 80, (y0 + y1) / 40, (x1 - x0) / 40, (y1 - y0) / 20, file=file)
    (tmp_path / "coco.json").write_text(json.dumps(data))
    return data


def dataset(data, labels=None, names=(), task=Detect, classes=3, head=None, **keywords):
    return open_dataset(
        task({"classes": classes, "size": SIZE, "head": head}, [], names), data, PORTS, labels=labels, **keywords
    )


def noisy_detections(coco):
    rng, found = np.random.default_rng(1), []
    for image in coco["images"]:
        notes = [note for note in coco["annotations"] if note["image_id"] == image["id"]]
        boxes = np.reshape([note["bbox"] for note in notes], (-1, 4)) + rng.normal(0, 0.4, (len(notes), 4))
        boxes = np.vstack([boxes + np.pad(boxes[:, :2], [(0, 0), (2, 0)]), random_boxes(rng, 2)])
        kinds = [IDS.index(note["category_id"]) for note in notes] + [0, 2]
        found.append(Detections(boxes, rng.random(len(boxes)), np.array(kinds), VIEW))
    return found


def by_pycocotools(coco, found):
    rows = [
        {"image_id": image["id"], "category_id": IDS[kind], "score": score, "bbox": [*box[:2], *box[2:] - box[:2]]}
        for image, one in zip(coco["images"], found, strict=True)
        for box, score, kind in zip(*one[:3], strict=True)
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = copy.deepcopy(coco)
        truth.createIndex()
        judge = COCOeval(truth, truth.loadRes(rows), "bbox")
        judge.evaluate(), judge.accumulate(), judge.summarize()
    return {"map": judge.stats[0], "map50": judge.stats[1]}


@pytest.mark.parametrize(
    ("data", "labels"),
    [("images", "coco.json"), ("coco.json", None), ("images", "labels"), ("images", None), (".", None)],
)
def test_map_is_cocos_from_any_layout(coco, tmp_path, data, labels):
    found, opened = noisy_detections(coco), dataset(tmp_path / data, labels and tmp_path / labels)
    wanted = by_pycocotools(coco, found)
    assert 0.1 < wanted["map"] < 0.9
    assert opened.figures(found) == pytest.approx(wanted)
    assert (opened.metric, opened.points(found, found)) == ("mAP", pytest.approx(100 * wanted["map"]))


def test_crowds_are_not_counted_and_unlisted_photos_are_skipped(coco, tmp_path):
    coco["annotations"][3]["iscrowd"] = 1
    del coco["images"][0]
    (tmp_path / "coco.json").write_text(json.dumps(coco))
    found = noisy_detections(coco)
    assert dataset(tmp_path / "coco.json").figures(found) == pytest.approx(by_pycocotools(coco, found))


def test_categories_are_matched_by_name_where_the_model_has_them_all(coco, tmp_path):
    by_order, by_name = (
        np.concatenate([truth.classes for truth in dataset(tmp_path / "coco.json", names=names, classes=4).truths])
        for names in ((), ["Bird", "???", "cat", "dog"])
    )
    assert by_name.tolist() == np.array([2, 3, 0])[by_order].tolist()


def test_without_labels_the_sources_detections_are_the_labels(coco, tmp_path):
    found = noisy_detections(coco)
    opened = dataset([Image.new("RGB", SIZE)] * PHOTOS)
    nothing = [Detections(np.zeros((0, 4)), np.zeros(0), np.zeros(0, int), VIEW)] * PHOTOS
    moved = [one._replace(boxes=one.boxes + 0.5) for one in found]
    assert opened.truths is None
    assert [opened.points(*pair) for pair in ((found, found), (nothing, nothing), (nothing, found))] == [100, 100, 0]
    assert 20 < opened.points(moved, found) < 80


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data["annotations"][0].update(category_id=4), "unknown category 4"),
        (lambda data: data["categories"].append({"id": 0, "name": "all"}), "class 3 is unknown to the model"),
        (lambda data: data["images"][2].update(file_name="gone.png"), "1 missing photo, such as 'gone.png'"),
        (lambda data: data["images"][2].update(width=20, height=40), "is 40 x 20, but was labelled as 20 x 40"),
        (lambda data: data["images"].pop(), "does not list"),
        (lambda data: data["annotations"][0].pop("bbox"), "missing required field `bbox`"),
        (lambda data: data["annotations"][0].update(bbox=[1, 2, 3]), r"length 4.*annotations\[0\].bbox"),
        (lambda data: data.pop("categories"), "missing required field `categories`"),
        (lambda data: data.pop("images"), "not COCO's JSON"),
    ],
)
def test_bad_coco_files_are_refused(coco, tmp_path, change, message):
    found = noisy_detections(coco)
    change(coco)
    (tmp_path / "coco.json").write_text(json.dumps(coco))
    with pytest.raises(OfframpError, match=message):
        dataset(tmp_path / "coco.json").figures(found)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("1.txt", "3 0.5 0.5 0.1 0.1", r"1\.txt, line 1: class 3 is unknown"),
        ("1.txt", "\n0 20 10 4 4", "line 2: YOLO's coordinates are fractions"),
        ("1.txt", "cat 0.5 0.5 0.1 0.1", "is not `class x y width height`"),
        ("1.txt", "0 0.5 0.5 0.1", "is not `class x y width height`"),
        ("gone.txt", "0 0.5 0.5 0.1 0.1", "1 missing photo, such as 'gone'"),
    ],
)
def test_bad_yolo_files_are_refused(coco, tmp_path, name, text, message):
    (tmp_path / "labels" / name).write_text(text)
    with pytest.raises(OfframpError, match=message):
        dataset(tmp_path)


def test_polygons_give_the_map_of_masks_too(coco, tmp_path):
    from pycocotools import mask

    for file in (tmp_path / "labels").iterdir():
        file.write_text("1 0.25 0 0.75 0 0.75 1 0.25 1")
    filled, half = (np.zeros((20, 40), np.uint8, order="F") for _ in range(2))
    filled[:, 10:30], half[:, 10:18] = 1, 1
    opened = dataset(tmp_path, task=Instances)
    for pixels, wanted in ((filled, 1), (half, 0)):
        found = [
            Detections(
                np.array([[10.0, 0, 30, 20]]), np.array([at / 9]), np.array([1]), VIEW, {"mask": [mask.encode(pixels)]}
            )
            for at in range(PHOTOS)
        ]
        assert opened.figures(found) == pytest.approx({"mask_map": wanted, "map": 1, "map50": 1})


def save_masks(folder, pixels, mode="L"):
    (folder / "masks").mkdir(exist_ok=True)
    for index in range(1, PHOTOS):
        Image.fromarray(pixels.astype(np.uint8)).convert(mode).save(folder / "masks" / f"{index}.png")


@pytest.mark.parametrize("mode", ["L", "P", "RGB"])
def test_mean_iou_leaves_out_void_pixels_and_absent_classes(coco, tmp_path, mode):
    save_masks(tmp_path, np.tile(np.repeat([0, 0, 2, 255], 10), (20, 1)), mode)
    opened = dataset(tmp_path, task=Segment)
    found = [ClassMap(np.array([[0, 2, 2, 1]] * 2), VIEW)] * len(opened.samples)
    assert len(found) == PHOTOS - 1
    assert opened.figures(found) == pytest.approx({"miou": 0.5, "pixel_accuracy": 2 / 3})


def test_a_black_and_white_mask_is_two_classes(coco, tmp_path):
    save_masks(tmp_path, np.tile(np.repeat([0, 255], 20), (20, 1)))
    found = [ClassMap(np.array([[0, 1]] * 2), VIEW)] * (PHOTOS - 1)
    assert dataset(tmp_path, task=Segment, classes=2).figures(found)["miou"] == 1


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        (np.full((20, 40), 7), "class 7 is unknown"),
        (np.zeros((40, 20)), "is 20 x 40, but its photo is 40 x 20"),
        (np.full((20, 40, 3), (128, 0, 0)), "is in colour"),
    ],
)
def test_bad_masks_are_refused(coco, tmp_path, pixels, message):
    save_masks(tmp_path, pixels, "RGB")
    with pytest.raises(OfframpError, match=message):
        dataset(tmp_path, task=Segment).figures([ClassMap(np.zeros((2, 4), int), VIEW)] * (PHOTOS - 1))


def all_classes(opened):
    return np.concatenate([truth.classes for truth in opened.truths])


def test_an_ssds_class_is_the_id_less_one(coco, tmp_path):
    ids = np.array([note["category_id"] for note in coco["annotations"]])
    assert all_classes(dataset(tmp_path / "coco.json", classes=None, head="ssd")).tolist() == (ids - 1).tolist()


@pytest.fixture
def splits(coco, tmp_path):
    """The same photos in images/train and images/val, of which only the second have labels."""
    for folder in ("images/train", "images/val", "labels/val"):
        shutil.copytree(tmp_path / folder.split("/")[0], tmp_path / "set" / folder)
    (tmp_path / "set/data.yaml").write_text(
        "path: /nowhere\ntrain: images/train\nval: ../images/val\nnames: [cat, dog, bird]"
    )
    return tmp_path / "set"


@pytest.mark.parametrize(
    ("data", "labels"),
    [
        ("data.yaml", None),
        (".", None),
        ("images", None),
        (".", "labels/val"),
        (".", "labels"),
        ("images/val", "data.yaml"),
    ],
)
def test_only_the_labelled_split_is_scored_and_by_its_names(splits, data, labels):
    opened = dataset(splits / data, labels and splits / labels, NAMES[::-1])
    assert [item.photo.path.parent.name for item in opened.samples.items] == ["val"] * PHOTOS
    assert all_classes(opened).tolist() == (2 - all_classes(dataset(splits.parent / "images"))).tolist()


def test_labels_that_fit_two_splits_are_refused(splits):
    with pytest.raises(OfframpError, match="could label"):
        dataset(splits / "images", splits.parent / "labels")


def one_object(folder, line, **keywords):
    for file in (folder / "labels").iterdir():
        file.write_text(line)
    return dataset(folder / "images", **keywords)


def test_key_points_are_not_a_polygon(coco, tmp_path):
    box, flat = [[0.25, 0.25, 0.75, 0.75]], "0 0.5 0.5 0.5 0.5 0.4 0.4 0.7 0.7"
    assert one_object(tmp_path, "0 0.5 0.5 0.5 0.5 0.4 0.4 2 0 0 0").truths[1].boxes.tolist() == box
    assert one_object(tmp_path, flat, task=Pose).truths[1].boxes.tolist() == box
    with pytest.raises(OfframpError, match="could be a polygon, or a box with key points"):
        one_object(tmp_path, flat)
    for entry, wanted in (("kpt_shape: [2, 2]", box), ("", [[0.4, 0.4, 0.7, 0.7]])):
        (tmp_path / "data.yaml").write_text(f"val: images\n{entry}")
        assert one_object(tmp_path, flat).truths[1].boxes.tolist() == wanted


def test_key_point_map_is_pycocotools(coco, tmp_path):
    rng, found, rows = np.random.default_rng(0), [], []
    for image in coco["images"]:
        notes = [note for note in coco["annotations"] if note["image_id"] == image["id"]]
        points, scores = rng.uniform(0, 20, (len(notes), 17, 3)), rng.random(len(notes))
        points[..., 2] = rng.integers(3, size=points.shape[:2])
        guesses = points + rng.normal(0, 0.5, points.shape)
        for note, true, guess, score in zip(notes, points, guesses, scores, strict=True):
            note |= {"keypoints": true.ravel().tolist(), "num_keypoints": int(np.count_nonzero(true[:, 2]))}
            rows.append({key: note[key] for key in ("image_id", "category_id")})
            rows[-1] |= {"keypoints": guess.ravel().tolist(), "score": score}
        kinds = np.array([IDS.index(note["category_id"]) for note in notes], int)
        found.append(Detections(random_boxes(rng, len(notes)), scores, kinds, VIEW, {"keypoints": guesses}))
    (tmp_path / "coco.json").write_text(json.dumps(coco))
    truth = COCO(str(tmp_path / "coco.json"))
    judge = COCOeval(truth, truth.loadRes(rows), "keypoints")
    judge.evaluate(), judge.accumulate(), judge.summarize()
    opened = dataset(tmp_path / "coco.json", task=Pose)
    assert 0.1 < judge.stats[0] < 0.9 and opened.figures(found)["keypoint_map"] == pytest.approx(judge.stats[0])
    assert opened.task.agreement(found, found) == 1


def test_turned_boxes_are_scored_by_their_true_overlap(coco, tmp_path):
    strip = np.array([[10, 2], [12, 0], [30, 18], [28, 20]])
    opened = one_object(tmp_path, "1 " + " ".join(map(str, (strip / SIZE).ravel())), task=Oriented)
    for corners, wanted in ((strip, 1), (np.abs(strip - [40, 0]), 0), (strip + [0.25, -0.25], 0.6)):
        box, extras = np.array([[10.0, 0, 30, 20]]), {"corners": corners[None]}
        found = [Detections(box, np.array([at / 9]), np.array([1]), VIEW, extras) for at in range(PHOTOS)]
        assert opened.figures(found)["map"] == pytest.approx(wanted)
    with pytest.raises(OfframpError, match="its four corners"):
        one_object(tmp_path, "1 0.5 0.5 0.2 0.2", task=Oriented).figures(found)


def test_white_is_void_if_any_mask_of_the_set_has_class_numbers(coco, tmp_path):
    save_masks(tmp_path, np.tile(np.repeat([0, 255], 20), (20, 1)))
    Image.new("L", SIZE, 1).save(tmp_path / "masks" / "0.png")
    assert np.unique(dataset(tmp_path, task=Segment, classes=2).truths[1].read(SIZE)).tolist() == [-1, 0]


@pytest.mark.parametrize(
    ("tag", "turns", "mask_turns", "tagged"), [(3, 2, 2, False), (6, 1, 1, False), (6, 1, 1, True), (6, 1, 0, False)]
)
def test_a_mask_turns_with_its_photo(coco, tmp_path, tag, turns, mask_turns, tagged):
    upright, exif = np.random.default_rng(0).integers(0, 3, SIZE[::-1], np.uint8), Image.Exif()
    exif[0x0112] = tag
    save_masks(tmp_path, upright)
    Image.fromarray(np.rot90(upright, turns)).save(tmp_path / "images" / "1.png", exif=exif)
    Image.fromarray(np.rot90(upright, mask_turns)).save(tmp_path / "masks" / "1.png", exif=exif if tagged else b"")
    np.testing.assert_array_equal(dataset(tmp_path, task=Segment).truths[0].read(SIZE), upright)
