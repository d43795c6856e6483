"""Each example asserts its own results, so running it is the test."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

from support.tools import require

NEED_A_MODEL = ("generate_text", "transcribe")  # too large to fetch in a test
FOLDER = Path(__file__).parents[2] / "scripts" / "examples"
EXAMPLES = sorted(script for script in FOLDER.glob("*.py") if script.stem not in NEED_A_MODEL)


@pytest.mark.parametrize("script", EXAMPLES, ids=lambda script: script.stem)
def test_example(script, tmp_path):
    if "tensorflow" in script.stem:
        require(importlib.util.find_spec("tensorflow"), "TensorFlow")
    if "gpu" in script.stem:
        require(all(map(importlib.util.find_spec, ("pyopencl", "cuda"))), "the opencl and cuda extras")
    run = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr
