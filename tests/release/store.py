"""Has a release write the files that test_release.py opens, into a folder here that is named after it.

    PYTHONPATH=tests python tests/release/store.py NAME

Run it once for each release, with that release installed. What it wrote is never changed afterwards.
"""

import json
import os
import platform
import shutil
import sys
import tempfile
import zipfile
from importlib.resources import files
from pathlib import Path

import numpy as np
from PIL import Image

import offramp
from offramp import te
from support.small_models import SHAPE, as_inputs, command, pictures, save_classifier
from support.surface import surface

TARGETS = {"x86_64": "x86-64-avx2", "aarch64": "aarch64"}
FLAGS = ("--mean", 128, "--std", 64, "--policy", "coverage", "--labels", "labels.txt")


def store_inputs(kept):
    save_classifier(kept / "model.onnx")
    (kept / "mine.toml").write_text((files("offramp.targets.soc") / "am68a.toml").read_text().replace("am68a", "mine"))
    (kept / "labels.txt").write_text("\n".join("abcdef"))
    (kept / "images").mkdir()
    for index, pixels in enumerate(pictures(8)):
        Image.fromarray(pixels).save(kept / "images" / f"{index}.png")
    np.save(kept / "input.npy", as_inputs(pictures(1, seed=1))[0])


def store_ir_text(scratch):
    """The model's scores, doubled three times by a loop, and then their cubes from a tensor expression."""
    g = offramp.Builder()
    (scores,) = g.call("model.onnx", {"image": g.parameter("image", SHAPE, "float32")})
    scaled, _ = g.while_loop(lambda state: state[1] < 3, lambda state: (state[0] * 2, state[1] + 1), (scores, 0))
    cubes = g.compute(lambda x: te.compute(x.shape, lambda i, j: x[i, j] * x[i, j] * x[i, j]), scaled)
    offramp.compile(g.build({"cubes": cubes}), scratch / "built", offload=False)
    shutil.copy(scratch / "built" / "tempDir" / "source.ir", "model.ir")


def store_builds(scratch):
    """Of each bundle only the kit's copy is kept, since tempDir names the machine's own folders."""
    x = te.placeholder((8,), name="x")
    squares = te.compute(8, lambda i: x[i] * x[i])
    for machine, target in TARGETS.items():
        bundle = scratch / machine
        command("compile", "model.onnx", "-o", bundle, "--calibration", "images", "--target", target, *FLAGS)
        command("package", bundle, "-o", machine)
        square = te.build([x, squares], target=target, name="square")
        square.export_library(f"{machine}/square.so")
    native = scratch / platform.machine()
    shutil.copy(native / "tempDir" / "calibration.json", ".")
    np.save("output.npy", offramp.load(native).run({"image": np.load("input.npy")})[0])
    return native


def store_camera_build(scratch):
    """A bundle that takes frames and decodes a task, and the tuning file that its compile measured."""
    flags = ("--task", "classify", "--frame", "nv12:48x32", "--tuning", "tuning.json", "--tune", *FLAGS)
    command("compile", "model.onnx", "-o", scratch / "camera", "--calibration", "images", *flags)
    shutil.copytree(scratch / "camera", "camera", ignore=shutil.ignore_patterns("tempDir"))
    Path("frame.nv12").write_bytes(np.random.default_rng(0).bytes(48 * 48))
    command("run", "camera", "frame.nv12", "-o", "camera.npz")


def main():
    folder = Path(__file__).resolve().parent / sys.argv[1]
    folder.mkdir()
    with tempfile.TemporaryDirectory() as name:
        kept = Path(name, "kept")
        kept.mkdir()
        os.chdir(kept)
        store_inputs(kept)
        store_ir_text(Path(name))
        bundle = store_builds(Path(name))
        store_camera_build(Path(name))
        (folder / "surface.json").write_text(json.dumps(surface("model.onnx", bundle, "images"), indent=0) + "\n")
        local_paths = [os.fsencode(path) for path in (name, Path.home(), Path(offramp.__file__).parent, folder)]
        with zipfile.ZipFile(folder / "files.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(filter(Path.is_file, Path().rglob("*"))):
                assert not any(local in path.read_bytes() for local in local_paths), path
                archive.write(path)


if __name__ == "__main__":
    main()
