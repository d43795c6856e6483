"""The two promises of docs/compatibility.md, held against what store.py had each release write."""

import json
import os
import platform
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest

import offramp
from offramp import te
from offramp.deploy.emulation import load_anywhere
from offramp.deploy.loader import bundle as bundle_format
from offramp.deploy.loader import library
from offramp.deploy.runtime import RUNTIME_FOLDER
from offramp.deploy.writer import write_bundle
from support.programs import split_program
from support.small_models import command
from support.surface import surface
from support.tools import require

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/files.zip"))
FLAGS = ("--mean", 128, "--std", 64, "--policy", "coverage", "--labels")
NATIVE, FOREIGN = ("x86_64", "aarch64") if platform.machine() == "x86_64" else ("aarch64", "x86_64")


@pytest.fixture(scope="module", params=RELEASES, ids=lambda folder: folder.name)
def stored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    with zipfile.ZipFile(request.param / "files.zip") as archive:
        for member in archive.infolist():
            os.chmod(archive.extract(member, folder), member.external_attr >> 16)
    shutil.copy(request.param / "surface.json", folder)
    return folder


@pytest.fixture(scope="module")
def recompiled(stored):
    """The release's model, as today's Offramp compiles it. Its Abs stays on the CPU, so that no list is empty."""
    flags = (*FLAGS, stored / "labels.txt", "--calibration", stored / "images", "--deny", "Abs")
    command("compile", stored / "model.onnx", "-o", stored / "recompiled", *flags)
    return stored / "recompiled"


def scores(bundle, stored):
    with load_anywhere(bundle) as model:
        return model.run({"image": np.load(stored / "input.npy")})[0]


def test_no_public_name_flag_or_key_is_gone_unannounced(stored, recompiled):
    today = surface(stored / "model.onnx", recompiled, stored / "images")
    gone = set(json.loads((stored / "surface.json").read_text())) - set(today)
    grown = {old for old in gone for new in today if "typedef enum" in old and new.startswith(old.split(" }")[0] + ",")}
    changelog = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()
    assert [name for name in gone - grown if "`{}`".format(re.findall(r"[\w-]+", name)[-1]) not in changelog] == []


@pytest.mark.parametrize("machine", [NATIVE, FOREIGN])
def test_a_stored_bundle_gives_its_stored_outputs(stored, machine):
    require(machine == NATIVE or shutil.which(f"qemu-{machine}"), "qemu-user")
    np.testing.assert_allclose(scores(stored / machine / "bundle", stored), np.load(stored / "output.npy"), rtol=1e-5)


def test_every_command_takes_a_stored_bundle(stored, tmp_path):
    bundle, model, image = stored / NATIVE / "bundle", stored / "model.onnx", stored / "images" / "0.png"
    assert "6: a, b, c" in command("inspect", bundle).stdout
    assert "(class " in command("run", bundle, image).stdout
    assert json.loads(command("bench", bundle, "--runs", 2, "--json").stdout)["runs"] == 2
    assert json.loads(command("compare", bundle, image, "--model", model, "--json").stdout)["layers"]
    assert json.loads(command("eval", bundle, image.parent, "--agreement", "--model", model, "--json").stdout)
    command("package", bundle, "-o", tmp_path)
    subprocess.run(["./offramp-run", "bundle", stored / "input.npy", "-o", ".", "-p"], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "output_0.npy"), scores(bundle, stored))
    subprocess.run(["./example", "bundle"], cwd=tmp_path, check=True)


def test_a_stored_calibration_and_soc_rebuild_the_model(stored, tmp_path):
    flags = ("--saved-calibration", stored / "calibration.json", "--soc", stored / "mine.toml")
    command("compile", stored / "model.onnx", "-o", tmp_path, *flags, *FLAGS, stored / "labels.txt")
    assert offramp.load(tmp_path).metadata["soc"] == "mine"
    np.testing.assert_allclose(scores(tmp_path, stored), np.load(stored / "output.npy"), rtol=1e-5)


def test_a_stored_camera_bundle_and_tuning_file_work(stored, tmp_path):
    if not (stored / "camera").exists():
        pytest.skip("this release had neither")
    require(NATIVE == "x86_64" or shutil.which("qemu-x86_64"), "qemu-user")
    command("run", stored / "camera", stored / "frame.nv12", "-o", tmp_path / "out.npz")
    np.testing.assert_equal(dict(np.load(tmp_path / "out.npz")), dict(np.load(stored / "camera.npz")))
    flags = ("--saved-calibration", stored / "calibration.json", "--tuning", stored / "tuning.json")
    command("compile", stored / "model.onnx", "-o", tmp_path / "tuned", *flags, "--target", "x86-64-avx2")


def test_stored_ir_text_compiles(stored, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    offramp.compile(stored / "model.ir", tmp_path, offload=False)
    (plain,) = onnxruntime.InferenceSession(stored / "model.onnx").run(None, {"image": np.load(stored / "input.npy")})
    np.testing.assert_allclose(np.cbrt(scores(tmp_path, stored)), 8 * plain, atol=1e-4)


def test_a_stored_function_loads(stored):
    values, squares = np.arange(8, dtype=np.float32), np.empty(8, np.float32)
    te.load(stored / NATIVE / "square.so")(values, squares)
    assert np.array_equal(squares, values**2)


def test_a_kit_that_is_on_a_board_refuses_a_new_bundle_which_its_example_runs(stored, recompiled, tmp_path):
    kit = shutil.copytree(stored / NATIVE, tmp_path / "kit")
    shutil.copytree(recompiled, kit / "bundle", dirs_exist_ok=True)
    refused = subprocess.run(["./offramp-run", "bundle", stored / "input.npy"], cwd=kit, capture_output=True)
    assert refused.returncode == 1 and re.search(b"ABI version|undefined symbol", refused.stderr)
    shown = subprocess.check_output(["./example", "bundle"], cwd=kit)

    require(shutil.which("cc"), "a C compiler")
    shutil.copy(RUNTIME_FOLDER / "offramp.h", kit)
    build = "cc -Wall -Werror example.c bundle/deploy_lib.so -Wl,-rpath,$ORIGIN/bundle -lpthread -o example"
    subprocess.run(build.split(), cwd=kit, check=True)
    assert subprocess.check_output([kit / "example", kit / "bundle"]) == shown


def test_a_stored_library_is_not_linked_ahead_of_a_named_one(stored, tmp_path):
    """The program's calls would all go to the old library, which cannot run another's table."""
    require(shutil.which("cc"), "a C compiler")
    write_bundle(split_program(), tmp_path, {"library_name": "new"})
    (tmp_path / "libnew.so").symlink_to("deploy_lib.so")
    (tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#include "offramp.h"\nOFFRAMP_DECLARE_BUNDLE(new);\n'
        'int main(void) { return offramp_abi_version() + !offramp_open_bundle(offramp_bundle_new(), ".", 1); }'
    )
    old = stored / NATIVE / "bundle"
    for order, status in (([old / "deploy_lib.so", "libnew.so"], 2), (["libnew.so", old / "deploy_lib.so"], 1)):
        flags = [f"-I{RUNTIME_FOLDER}", f"-Wl,-rpath,{old}:{tmp_path}"]
        subprocess.run(["cc", "main.c", *order, *flags], cwd=tmp_path, check=True)
        assert subprocess.run(["./a.out"], cwd=tmp_path).returncode == status


def test_a_newer_library_is_refused(stored, monkeypatch, tmp_path):
    write_bundle(split_program(), tmp_path, {"model": "that no other test has loaded"})
    monkeypatch.setattr(library, "ABI_VERSION", library.ABI_VERSION - 1)
    with pytest.raises(offramp.OfframpError, match=r"ABI version \d.*newer Offramp"):
        offramp.load(tmp_path)


def test_the_python_loader_has_the_runtimes_constants():
    text = "".join((RUNTIME_FOLDER / header).read_text() for header in ("posix/files.h", "posix/library.h"))
    in_c = {name: json.loads(value) for name, value in re.findall(r'#define OFR_(\w+) (\d+|".*")', text)}
    names = ("FORMAT_VERSION", "GRAPH_FILE", "LIBRARY_FILE", "PARAMS_FILE", "OTHER_PARAMS_FILE", "STAMP_PREFIX")
    in_python = {name: getattr(bundle_format, name) for name in names} | {"ABI_VERSION": library.ABI_VERSION}
    assert in_python.items() <= in_c.items()
