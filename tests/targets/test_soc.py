"""SoC descriptions, and how mistakes in one are reported."""

from dataclasses import replace
from pathlib import Path

import pytest

from offramp.errors import OfframpError
from offramp.targets import soc
from offramp.targets.soc import built_in_socs, load_soc

AM68A = Path(soc.__file__).with_name("am68a.toml").read_text()


def edited(tmp_path, *edits):
    text = AM68A
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    (tmp_path / "mine.toml").write_text(text)
    return tmp_path / "mine.toml"


def test_the_built_in_socs():
    names = ["am62a", "am67a", "am68a", "am69a", "cpu", "ethos-u55", "ethos-u65", "ethos-u85"]
    names += ["hexagon-v68", "hexagon-v73", "tda4vm"]
    assert built_in_socs() == names == [load_soc(name).name for name in names]
    assert [name for name in names if not load_soc(name).has_accelerator] == ["cpu"]
    assert [name for name in names if not load_soc(name).can_estimate] == ["cpu", "hexagon-v68", "hexagon-v73"]
    assert load_soc("TDA4VM").numerics.power_of_two and not load_soc("am68a").numerics.power_of_two
    assert load_soc("am62a").numerics == load_soc("am68a").numerics
    assert load_soc("am62a").accelerator.matrix_size == 32


def test_a_copy_describes_another_accelerator(tmp_path):
    path = edited(tmp_path, ('"am68a"', '"mine"'), ("dispatch_ms = 0.54", "dispatch_ms = 0"), ('"softmax", ', ""))
    mine = load_soc(path)
    assert (mine.name, mine.accelerator.dispatch_ms, "softmax" in mine.limits.operators) == ("mine", 0, False)
    assert load_soc(str(path)) == mine


def test_a_description_may_be_based_on_a_built_in_one(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text(
        'format_version = 2\nname = "mine"\nbased_on = "am62a"\n'
        "[limits]\npool_kernel = 5\nsubgraphs = false\nequal_strides = false\n"
    )
    base = load_soc("am62a")
    limits = replace(base.limits, pool_kernel=5, subgraphs=None, equal_strides=False)
    assert load_soc(path) == replace(base, name="mine", limits=limits)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("matrix_size = 64", "matrix_size = 0", "accelerator.matrix_size: expected integer >= 1"),
        ("matrix_size = 64", "matrix_size = 6.5", "accelerator.matrix_size: expected integer, got float"),
        ("cores = 2", "cores = true", "arm.cores: expected integer, got boolean"),
        ("gmacs_per_s = 7.5", "gmacs_per_s = nan", "arm.gmacs_per_s: expected float >="),
        ("matrix_efficiency = 0.", "matrix_efficiency = 1.", "matrix_efficiency: expected float <= 1.0"),
        ("power_of_two = false", 'power_of_two = "no"', "numerics.power_of_two: expected boolean, got string"),
        ("l2_kb", "l2_kib", "memory.l2_kib: unknown key; did you mean l2_kb?"),
        ("cores = 2", "", "arm.cores: is missing"),
        ("[memory]", "[memories]", "memory: is missing"),
        ("softmax = [", "lstm = [", "limits.axes: expected one of conv2d,"),
        ('["H", "W"]', '["X"]', "limits.axes[...][0]: expected one of C, H, W"),
        ("exports", 'based_on = "j8"\nexports', "based_on must be one of am62a,"),
        ('"softmax"', '"lstm"', "limits.operators[15]: expected one of conv2d,"),
        ("[[1, 3], [3, 3]", "[[1], [3, 3]", "limits.depthwise_kernels[...][0]: expected list of length 2"),
        ("4 = [11]", "four = [11]", "limits.conv_kernels: expected integer, got string as a key"),
        ("[arm]", "[[arm]]", "arm: expected table, got list"),
        ("format_version = 2", "", "format_version: must be from 1 to 2"),
        ("format_version = 2", "format_version = 3", "upgrade Offramp"),
        ("[arm]", "[arm", "is not valid TOML"),
    ],
)
def test_a_mistake_is_reported_by_its_key(tmp_path, old, new, message):
    with pytest.raises(OfframpError) as raised:
        load_soc(edited(tmp_path, (old, new)))
    assert message in str(raised.value)
    assert "mine.toml" in str(raised.value)


def test_all_mistakes_are_reported_at_once(tmp_path):
    with pytest.raises(OfframpError, match=r"(?s)limits\.subgraphs.*arm\.cores"):
        load_soc(edited(tmp_path, ("subgraphs = 16", "subgraphs = -1"), ("cores = 2", "cores = 0")))


def test_what_is_no_description(tmp_path):
    for name in ("j8", "", None, tmp_path / "missing.toml"):
        with pytest.raises(OfframpError, match=r"use am62a, .*, tda4vm or the path"):
            load_soc(name)
    with pytest.raises(OfframpError, match="cannot read"):
        load_soc(tmp_path)


def test_a_version_1_description_keeps_the_rules_that_it_implied():
    old, current = load_soc(Path(__file__).with_name("am68a_version_1.toml")), load_soc("am68a")
    assert old.limits.conv_kernels == current.limits.conv_kernels and old.limits.axes is None
    assert "argmax" in old.limits.operators and old.limits.innermost_axis == ("argmax",)
    assert old.limits.equal_strides and "asymmetric_linear" in old.limits.resize_modes
    assert (old.exports, old.memory, old.arm) == (current.exports, current.memory, current.arm)
