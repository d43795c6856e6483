"""macOS and Windows, simulated by taking from Python what it lacks there."""

import json
import subprocess
import sys

import numpy as np
import pytest

from support.small_models import as_inputs, pictures, save_classifier

# Other packages have Linux's binaries here, so they are imported before the pretence starts.
SIMULATION = """
import ctypes, json, os, pathlib, platform, shutil, subprocess, sys, tempfile, concurrent.futures.thread, zipfile
import click.testing, networkx, numpy, onnx, PIL.Image, rich.console, rich.progress, rich.table

system, machine, lacking = json.loads(sys.argv[1])
sys.platform, platform.system, platform.machine = system, lambda: system, lambda: machine
for name in lacking:
    delattr(os, name)
if system == "win32":
    sys.modules["fcntl"] = sys.modules["resource"] = sys.modules["pwd"] = None
ctypes.CDLL = None

from offramp.cli import main

results = {}
for line in json.loads(sys.argv[2]):
    result = click.testing.CliRunner().invoke(main, line.split())
    results[line] = result.exit_code, result.stderr
print(json.dumps(results))
"""
SYSTEMS = {
    "macOS": ("darwin", "arm64", ["sched_getaffinity", "memfd_create"]),
    "Windows": ("win32", "AMD64", ["sched_getaffinity", "memfd_create", "uname", "getuid", "fork", "O_DIRECTORY"]),
}
EXPORT = "export model.onnx -o exported --calibration samples.npy --effort minmax --policy coverage"
WORKING = ["check model.onnx", "inspect out", EXPORT, EXPORT + " --soc ethos-u65", "--help"]
NEEDING_LINUX = [
    "compile model.onnx -o new --no-offload",
    "run out x.npz",
    "bench out",
    "package out -o kit",
    "demo",
]


@pytest.mark.parametrize("name", SYSTEMS)
def test_check_and_export_work_and_the_rest_says_what_it_needs(name, bundle_copy, tmp_path):
    save_classifier(tmp_path / "model.onnx")
    np.save(tmp_path / "samples.npy", as_inputs(pictures(2))[:, 0])
    np.savez(tmp_path / "x.npz", x=np.zeros(1001, "f4"), y=np.zeros(1001, "f4"))
    arguments = json.dumps(SYSTEMS[name]), json.dumps(WORKING + NEEDING_LINUX)
    results = json.loads(subprocess.check_output([sys.executable, "-c", SIMULATION, *arguments], cwd=tmp_path))
    assert {line: results[line] for line in WORKING if results[line][0]} == {}
    assert (tmp_path / "exported" / "int8.tflite").exists()
    for line in NEEDING_LINUX:
        assert results[line][0] == 1 and f"needs Linux, and this is {name}; use" in results[line][1], results[line]
    assert not (tmp_path / "new").exists() and not (tmp_path / "kit").exists()
