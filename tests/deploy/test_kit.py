import ast
import errno
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import offramp
from offramp.cli import main
from offramp.deploy.writer import write_bundle
from support.programs import Assembler, assert_same, split_feed, split_program, split_result

# Runs a script as a device would: Offramp itself cannot be imported, nor what Debian 11's NumPy 1.19 lacks.
ON_A_DEVICE = """
import runpy, sys, numpy, PIL.Image
sys.modules["offramp"] = sys.modules["numpy.typing"] = None
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def package(bundle, folder):
    return CliRunner().invoke(main, ["package", str(bundle), "-o", str(folder)])


def on_a_device(kit, *arguments):
    return subprocess.run([sys.executable, "-c", ON_A_DEVICE, *arguments], cwd=kit, capture_output=True, text=True)


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    write_bundle(split_program(), folder / "out")
    result = package(folder / "out", folder / "kit")
    listed = {line.split()[0] for line in result.stdout.splitlines()[3:-1]}
    assert result.exit_code == 0 and {path.name for path in (folder / "kit").iterdir()} == listed
    return folder / "kit"


def test_the_python_runner_stands_alone(kit):
    np.savez(kit / "in.npz", **split_feed())
    done = on_a_device(kit, "offramp_run.py", "bundle", "in.npz", "-o", "out.npz", "-r", "2", "-p", "--trace", "t.json")
    assert done.returncode == 0, done.stderr
    assert_same(np.load(kit / "out.npz").values(), split_result(split_feed()))
    failed = on_a_device(kit, "offramp_run.py", "bundle", "t.json")
    assert (failed.returncode, failed.stderr.count("\n")) == (1, 1) and "not a whole .npy" in failed.stderr


def test_the_packed_modules_suit_an_older_python(kit):
    with zipfile.ZipFile(kit / "offramp_kit.pyz") as archive:
        assert "offramp_kit/deploy/loader/model.py" in archive.namelist()
        for name in archive.namelist():
            tree = ast.parse(source := archive.read(name), feature_version=(3, 8))
            annotations = [getattr(node, part, None) for node in ast.walk(tree) for part in ("annotation", "returns")]
            is_newer = any(isinstance(annotation, ast.Subscript | ast.BinOp) for annotation in annotations)
            assert not is_newer or b"from __future__ import annotations" in source, name


def test_the_runner_is_a_module_too_beside_offramp_itself(kit):
    script = "import offramp_run, offramp; print(offramp_run.load('bundle').inputs[0].name, offramp.load.__module__)"
    shown = subprocess.check_output([sys.executable, "-c", script], cwd=kit, text=True)
    assert shown.split() == ["x", "offramp.deploy.loader.model"]


def test_classifying_images_carries_on_past_a_bad_one(kit):
    assembler = Assembler()
    program = assembler.program({"scores": assembler.copy(assembler.input("pixel", (1, 1, 1, 3)))})
    recipe = {"mean": [0], "std": [255], "channels": "BGR", "layout": "NHWC"}
    write_bundle(program, kit / "colours", {"preprocess": recipe, "labels": ["blue", "green", "red"]})
    (kit / "images").mkdir()
    Image.new("RGB", (5, 4), (255, 0, 51)).save(kit / "images" / "a red.PNG")
    (kit / "list.txt").write_bytes(b"\xef\xbb\xbfofframp.h\r\n\r\nimages/a red.PNG\r\n")
    done = on_a_device(kit, "run_images.py", "colours", "list.txt", "images", "--top", "2")
    assert (
        done.stdout.splitlines()
        == ["images/a red.PNG", "  red      1.0000  (class 2)", "  blue     0.2000  (class 0)"] * 2
    )
    assert done.returncode == 1 and "cannot read offramp.h" in done.stderr


def test_packaging_again_keeps_an_edited_example(kit, tmp_path):
    (kit / "example.c").write_text("mine")
    assert "example.c differs from Offramp's and was kept" in package(kit / "bundle", kit).stderr
    assert (kit / "example.c").read_text() == "mine"
    (tmp_path / "example.c").write_text("mine")
    result = package(kit / "bundle", tmp_path)
    assert result.exit_code == 1 and "example.c would be overwritten" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["example.c"]
    assert_same(offramp.load(kit / "bundle").run(split_feed()), split_result(split_feed()))


def test_a_package_that_fails_leaves_the_kit_as_it_was(kit, other_bundle, tmp_path, monkeypatch):
    def fill_the_disk(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in kit.rglob("*")}

    before = contents()
    monkeypatch.setattr("offramp.deploy.kit.build_example", fill_the_disk)
    for folder in (kit, tmp_path / "new"):
        result = package(other_bundle, folder)
        assert result.exit_code == 1 and str(folder) in result.stderr and "No space left" in result.stderr
    assert contents() == before and list(tmp_path.iterdir()) == []


def test_the_pipeline_benchmark_runs(kit):
    script = Path(__file__).parents[2] / "scripts" / "benchmark_pipeline.py"
    shown = subprocess.check_output([sys.executable, script, kit / "bundle", "--frames=20", "--rounds=1"], text=True)
    assert [line.split()[0] for line in shown.splitlines()] == ["cpu", "accelerator", "sequential", "pipelined", "gain"]
