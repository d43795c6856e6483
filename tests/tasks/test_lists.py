"""List and label files as editors and spreadsheets save them."""

import pytest

from offramp import OfframpError
from offramp.tasks.classify import true_classes
from offramp.tasks.data.labels import read_labels
from offramp.tasks.data.listing import read_list
from offramp.tasks.data.samples import Sample

FILES = ["a cat.jpg", "sub/é, 2.PNG"]
NAMES = ["tabby cat", "tench, Tinca tinca", "crème"]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252"]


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
        ("\0\1", "not a text file"),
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
        ("tabs.tsv", "0\ttabby cat\n1\ttench, Tinca tinca\n2\tcrème"),
        ("keras.json", '{"0": ["n1", "tabby cat"], "1": ["n2", "tench, Tinca tinca"], "2": ["n3", "crème"]}'),
    ],
)
def test_labels_in_any_dress(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_labels(tmp_path / name, 3, print) == NAMES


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
        ['"', " ", ";"],
    ],
)
def test_names_that_look_like_indices_or_a_header_are_kept(tmp_path, names):
    (tmp_path / "labels.txt").write_text("\n".join(names))
    assert read_labels(tmp_path / "labels.txt", 3, print) == names


@pytest.mark.parametrize(
    ("names", "encoding"),
    [
        (["りんごの木", "みかんの箱", "ぶどうの房"], "shift_jis"),
        (["красное яблоко", "спелая груша", "слива"], "cp1251"),
    ],
)
def test_a_file_that_is_not_unicode_is_read_with_a_notice(tmp_path, names, encoding):
    for saved_as, expected_notices in (("utf-8", 0), ("utf-16", 0), (encoding, 1)):
        (tmp_path / "labels.txt").write_bytes("\n".join(names).encode(saved_as))
        notices = []
        assert read_labels(tmp_path / "labels.txt", 3, notices.append) == names
        assert ["save it as UTF-8" in notice for notice in notices] == [True] * expected_notices


@pytest.mark.parametrize("text", ['{"0": null, "1": "dog"}', '[null, "dog"]'])
def test_a_null_is_no_name(tmp_path, text):
    (tmp_path / "labels.json").write_text(text)
    with pytest.raises(OfframpError, match="entry 0 is null"):
        read_labels(tmp_path / "labels.json", 2, print)


def test_labels_must_match_the_scores_but_for_a_background_class():
    with pytest.raises(OfframpError, match="scores 4 classes, but labels names 3"):
        read_labels(NAMES, 4, print)
    notices = []
    assert read_labels(map(str, range(1000)), 1001, notices.append)[:2] == ["background", "0"] and notices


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
