"""List and label files as editors and spreadsheets save them."""

import json

import pytest

from offramp import OfframpError
from offramp.tasks.classify import true_classes
from offramp.tasks.data.labels import Classes, read_labels
from offramp.tasks.data.listing import read_list
from offramp.tasks.data.samples import Sample

FILES = ["a cat.jpg", "sub/é, 2.PNG"]
NAMES = ["tabby cat", "tench, Tinca tinca", "crème"]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]


@pytest.fixture
def listing(tmp_path):
    (tmp_path / "sub").mkdir()
    for name in FILES:
        (tmp_path / name).touch()
    return tmp_path / "list.txt"


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    "text",
    [
        "a cat.jpg 3\nsub/é, 2.PNG 0",
        "a cat.jpg 3 tabby\r\n\r\n  sub\\é, 2.PNG   0 tench  \r\n",
        'file,label\na cat.jpg,3\n"sub/é, 2.PNG",0\n,\n',
        "sep=;\nValidation set;\nfile;size;class\na cat.jpg;99;3\nsub/é, 2.PNG;98;0",
        "# class and file\r3\ta cat.jpg\r0\tsub/é, 2.PNG\r",
        ',path,note,label\n0,a cat.jpg,,3\n1,"sub/é, 2.PNG",x,0',
    ],
)
def test_lists_in_any_dress(listing, text, encoding):
    listing.write_bytes(text.encode(encoding))
    found = [(entry.path.relative_to(listing.parent).as_posix(), entry.label) for entry in read_list(listing)]
    assert found == list(zip(FILES, "30", strict=True))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a cat.jpg\n\ngone.jpg 1", r"list\.txt, line 3: no file .* matches 'gone\.jpg 1'"),
        ("a cat.jpg\nnotes", "line 2: 'notes' names no image"),
        ("\n", "is empty"),
        ("a dog,3\na cat.jpg,1", "line 1: 'a dog,3' names no image"),
        ("file,label\na dog,dog\na cat.jpg,cat", "line 2: 'a dog,dog' names no image"),
        ("abc\0\1", "not a text file"),
    ],
)
def test_a_bad_list_is_refused_by_line(listing, text, message):
    listing.write_text(text)
    with pytest.raises(OfframpError, match=message):
        read_list(listing)


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("plain.txt", "tabby cat\r\n\r\ntench, Tinca tinca \r\ncrème"),
        ("header.csv", 'Class name\ntabby cat\n"tench, Tinca tinca"\ncrème\n'),
        ("indexed.txt", "0 tabby cat\n1  tench, Tinca tinca\n2 crème"),
        ("shuffled.csv", 'id,name\n2,crème\n0,tabby cat\n1,"tench, Tinca tinca"'),
        ("from-one.csv", "tabby cat;1\ntench, Tinca tinca;2\ncrème;3"),
        ("wide.csv", 'index,mid,display_name\n0.0,/m/1,tabby\xa0cat\n1E+00,/m/2,"tench, Tinca tinca"\n2,/m/3,crème'),
        ("data.yaml", "# a data set\nval: images\nnc: 3\nnames: ['tabby cat', 'tench, Tinca tinca', crème]"),
        ("coco.YML", "names:\n  2: crème\n  0: tabby\xa0cat\n  1: tench, Tinca tinca\ndownload: |\n  import os"),
        ("tabs.tsv", "0\ttabby cat\n1\ttench, Tinca tinca\n2\tcrème"),
        ("keras.json", '{"0": ["n1", "tabby cat"], "1": ["n2", "tench, Tinca tinca"], "2": ["n3", "crème"]}'),
    ],
)
def test_labels_in_any_dress(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_labels(tmp_path / name, Classes(count=3), print) == NAMES


@pytest.mark.parametrize(
    "names",
    [
        ["0", "1", "2"],
        ["1 euro", "2 euros", "5 euros"],
        ["0 km", "30 km", "50 km"],
        ["0 stars", "1 stars", "2 stars"],
        ["4:3", "16:9", "21:9"],
        ["label", "box", "tape"],
        ["a", ",", "#"],
        ["chó", "mèo", "ô_tô"],
        ["5°C", "20µm", "Ø10"],
        ['"', " ", ";"],
    ],
)
def test_names_that_look_like_indices_or_a_header_are_kept(tmp_path, names):
    (tmp_path / "labels.txt").write_text("\n".join(names), "utf-8")
    assert read_labels(tmp_path / "labels.txt", Classes(count=3), print) == names


@pytest.mark.parametrize(
    ("names", "encoding"),
    [
        (["りんごの木", "みかんの箱", "ぶどうの房"], "shift_jis"),
        (["красное яблоко", "спелая груша", "слива"], "cp1251"),
        (NAMES, "cp1252"),
    ],
)
def test_a_legacy_code_page_is_not_guessed_at(tmp_path, names, encoding):
    (tmp_path / "labels.txt").write_bytes("\n".join(names).encode(encoding))
    with pytest.raises(OfframpError, match="save it as UTF-8"):
        read_labels(tmp_path / "labels.txt", Classes(count=3), print)


@pytest.mark.parametrize("text", ["id,name", "id\n0\n1", "id,name\n0,\n1,", 'id,name\n0,"a\nb"\n1,c'])
def test_a_broken_table_is_not_read_as_names(tmp_path, text):
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(OfframpError, match="begins as a table"):
        read_labels(tmp_path / "labels.csv", Classes(), print)


def test_names_in_yaml_stay_text(tmp_path):
    (path := tmp_path / "data.yaml").write_text("names: [no, null, 007, 1.10]")
    assert read_labels(path, Classes(), print) == ["no", "null", "007", "1.10"]
    for text, message in (("names: [a", "not valid YAML"), ("- a", "not a data.yaml"), ("nc: 2", "no class names")):
        path.write_text(text)
        with pytest.raises(OfframpError, match=message):
            read_labels(path, Classes(), print)


@pytest.mark.parametrize(
    ("model", "wanted"),
    [
        (Classes(count=3), [0, 1, 2]),
        (Classes(highest=2), [0, 1, 2]),
        (Classes(count=8), [1, 3, 7]),
        (Classes(highest=6), [1, 3, 7]),
        (Classes(count=7), [0, 2, 6]),
        (Classes(from_one=True), [0, 2, 6]),
    ],
)
def test_cocos_ids_keep_their_gaps_for_a_model_that_is_numbered_by_them(tmp_path, model, wanted):
    categories = [{"id": number, "name": name} for number, name in zip((1, 3, 7), NAMES, strict=True)]
    (tmp_path / "coco.json").write_text(json.dumps({"categories": categories}))
    assert list(map(read_labels(tmp_path / "coco.json", model, print).index, NAMES)) == wanted


@pytest.mark.parametrize("text", ['{"0": null, "1": "dog"}', '[null, "dog"]'])
def test_a_null_is_no_name(tmp_path, text):
    (tmp_path / "labels.json").write_text(text)
    with pytest.raises(OfframpError, match="entry 0 is null"):
        read_labels(tmp_path / "labels.json", Classes(count=2), print)


def test_labels_must_match_the_scores_but_for_a_background_class():
    with pytest.raises(OfframpError, match="scores 4 classes, but labels names 3"):
        read_labels(NAMES, Classes(count=4), print)
    notices = []
    assert (
        read_labels(map(str, range(1000)), Classes(count=1001), notices.append)[:2] == ["background", "0"] and notices
    )


def classes_of(labels, names, folders):
    return true_classes([Sample("a.png", dict, label, folders) for label in labels], names, 3, 0, print)


def test_classes_are_found_by_name_part_number_or_folder_order():
    assert classes_of(["Tabby_Cat", "Tinca tinca", "2.0"], NAMES, folders=False) == [0, 1, 2]
    assert classes_of(["n00000002"], ["n00000001 a", "n00000002 b", "n00000003 c"], folders=True) == [1]
    assert classes_of(["z", "a", "m"], [], folders=True) == [2, 0, 1]
    assert classes_of(["monday", "tuesday"], NAMES, folders=True) is None
    for labels, message in (
        (["crème", "dog"], "'dog' is not one of"),
        (["3"], "outside"),
        (["1", None], "has no class"),
    ):
        with pytest.raises(OfframpError, match=message):
            classes_of(labels, NAMES, folders=False)
