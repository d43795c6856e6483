import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import offramp
import offramp.deploy.loader.model
from offramp.deploy.formats.destination import replacing_bundle
from offramp.deploy.writer import write_bundle
from support.programs import FACTORS, assert_same, split_feed, split_program, split_result

FILES = ["deploy_graph.json", "deploy_lib.so", "deploy_param.params", "tempDir"]


def replace_with(source, folder):
    with replacing_bundle(folder) as staged:
        shutil.copytree(source, staged, dirs_exist_ok=True)


def assert_computes(model, factors):
    assert_same(model.run(split_feed()), split_result(split_feed(), factors))


def test_recompiling_gives_the_new_model_and_the_old_one_lives_on(bundle_copy, other_bundle):
    old = offramp.load(bundle_copy)
    (bundle_copy / "tempDir" / "stale.txt").touch()
    write_bundle(split_program(FACTORS + 2), bundle_copy)
    assert_computes(offramp.load(bundle_copy), FACTORS + 2)
    assert_computes(old, FACTORS)
    assert sorted(os.listdir(bundle_copy)) == FILES and os.listdir(bundle_copy.parent) == ["out"]
    assert not (bundle_copy / "tempDir" / "stale.txt").exists()


def test_loading_while_the_bundle_is_replaced_gives_one_or_the_other(bundle, bundle_copy, other_bundle):
    whole = [split_result(split_feed(), factors)[0].tobytes() for factors in (FACTORS, FACTORS + 1)]
    with ThreadPoolExecutor(1) as pool:
        replacements = [pool.submit(replace_with, source, bundle_copy) for source in [other_bundle, bundle] * 15]
        while not replacements[-1].done():
            assert offramp.load(bundle_copy).run(split_feed())[0].tobytes() in whole
    assert not any(replacement.exception() for replacement in replacements)


def test_a_bundle_that_is_replaced_and_put_back_during_a_load_is_loaded(bundle, bundle_copy, other_bundle, monkeypatch):
    make_model = offramp.deploy.loader.model.Model

    def between_two_replacements(*arguments):
        monkeypatch.undo()
        replace_with(other_bundle, bundle_copy)
        try:
            return make_model(*arguments)
        finally:
            write_bundle(split_program(), bundle_copy, {"labels": arguments[0].metadata["labels"]})

    monkeypatch.setattr(offramp.deploy.loader.model, "Model", between_two_replacements)
    assert_computes(offramp.load(bundle_copy), FACTORS)
    assert (bundle_copy / FILES[0]).read_bytes() == (bundle / FILES[0]).read_bytes()


def test_the_same_program_gives_the_same_files(bundle, tmp_path):
    write_bundle(split_program(), tmp_path / "again", {"labels": offramp.load(bundle).metadata["labels"]})
    for name in FILES[:3]:
        assert (tmp_path / "again" / name).read_bytes() == (bundle / name).read_bytes()


def test_other_files_are_kept(bundle_copy, other_bundle):
    (bundle_copy / "notes.txt").write_text("mine")
    replace_with(other_bundle, bundle_copy)
    assert sorted(os.listdir(bundle_copy)) == sorted([*FILES, "notes.txt"])
    assert_computes(offramp.load(bundle_copy), FACTORS + 1)


def test_the_current_folder_stays_current(bundle_copy, other_bundle, monkeypatch):
    monkeypatch.chdir(bundle_copy)
    replace_with(other_bundle, ".")
    assert_computes(offramp.load("."), FACTORS + 1)


def test_a_link_stays_a_link(bundle_copy, other_bundle, tmp_path):
    bundle_copy.chmod(0o750)
    (tmp_path / "link").symlink_to(bundle_copy)
    replace_with(other_bundle, tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and bundle_copy.stat().st_mode & 0o777 == 0o750
    assert_computes(offramp.load(bundle_copy), FACTORS + 1)


def test_parents_are_made_only_on_success(bundle, tmp_path):
    with pytest.raises(KeyboardInterrupt), replacing_bundle(tmp_path / "a" / "b"):
        raise KeyboardInterrupt
    assert os.listdir(tmp_path) == []
    replace_with(bundle, tmp_path / "a" / "b")
    assert_computes(offramp.load(tmp_path / "a" / "b"), FACTORS)


def test_what_is_not_ours_is_never_replaced(bundle, tmp_path):
    (tmp_path / "tempDir").mkdir()
    (tmp_path / "tempDir" / "thesis.tex").touch()
    with pytest.raises(offramp.OfframpError, match="tempDir is not from Offramp"):
        replace_with(bundle, tmp_path)
    with pytest.raises(offramp.OfframpError, match="is not a folder"):
        replace_with(bundle, tmp_path / "tempDir" / "thesis.tex")
    assert os.listdir(tmp_path / "tempDir") == ["thesis.tex"]


@pytest.mark.parametrize("failing_rename", range(8))
def test_an_interrupt_between_renames_is_undone(bundle_copy, other_bundle, monkeypatch, failing_rename):
    (bundle_copy / "notes.txt").touch()
    rename, calls = os.rename, []

    def interrupted_once(source, destination):
        rename(source, destination)
        calls.append(source)
        if len(calls) == failing_rename + 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "rename", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        replace_with(other_bundle, bundle_copy)
    assert sorted(os.listdir(bundle_copy)) == sorted([*FILES, "notes.txt"])
    assert_computes(offramp.load(bundle_copy), FACTORS)


def test_a_killed_compile_leaves_the_bundle_and_the_next_one_tidies_up(bundle_copy, other_bundle):
    script = f"""
import os
from offramp.deploy.formats.destination import replacing_bundle
with replacing_bundle({str(bundle_copy)!r}) as staged:
    (staged / "deploy_lib.so").write_text("half")
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    assert_computes(offramp.load(bundle_copy), FACTORS)
    assert len(os.listdir(bundle_copy.parent)) == 2
    with replacing_bundle(bundle_copy) as running:
        replace_with(other_bundle, bundle_copy)
        shutil.copytree(other_bundle, running, dirs_exist_ok=True)
        assert len(os.listdir(bundle_copy.parent)) == 2
    assert os.listdir(bundle_copy.parent) == ["out"]
