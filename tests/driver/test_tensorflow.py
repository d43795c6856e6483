import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from support.tools import require

RESTORE = """
import os, offramp.tensorflow, tensorflow as tf
from support.programs import assert_same, split_feed, split_result
feed = split_feed()
outputs = tf.saved_model.load(os.environ["SAVED_MODEL"]).call(feed["x"], feed["y"])
assert_same([tensor.numpy() for tensor in outputs], split_result(feed))
"""


def test_the_operator_and_its_saved_model_in_another_process(tmp_path):
    require(importlib.util.find_spec("tensorflow"), "TensorFlow")
    here = Path(__file__).parent
    environment = os.environ | {"SAVED_MODEL": str(tmp_path / "saved"), "PYTHONPATH": str(here.parent)}

    def python(*arguments):
        done = subprocess.run(
            [sys.executable, *arguments], env=environment, cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]

    python("-m", "pytest", here / "tensorflow_checks.py", "--tb=short", f"--basetemp={tmp_path / 'bundles'}")
    shutil.rmtree(tmp_path / "bundles")
    python("-c", RESTORE)
