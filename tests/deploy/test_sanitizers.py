"""The runtime, the C API and the runner under AddressSanitizer and UBSan, which need the system's gcc."""

import shutil
import subprocess
from pathlib import Path

import numpy as np

from offramp.deploy.kit.build import KIT_FOLDER
from offramp.deploy.runtime import RUNTIME_FOLDER
from offramp.targets.toolchain import INCLUDE_FOLDERS, LANGUAGE_FLAGS
from support.programs import split_feed
from support.tools import require


def build_sanitized(sources, folder):
    require(shutil.which("gcc"), "gcc")
    includes = [f"-I{path}" for path in (RUNTIME_FOLDER, *INCLUDE_FOLDERS)]
    checks = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-Wall", "-Werror"]
    command = ["gcc", "-g", *LANGUAGE_FLAGS, *checks, *includes, *sources, "-lpthread", "-ldl", "-o", "sanitized"]
    subprocess.run(command, cwd=folder, check=True)
    return folder / "sanitized"


def test_the_c_api(bundle, other_bundle, tmp_path):
    sources = [*(bundle / "tempDir" / "src").glob("*.c"), RUNTIME_FOLDER / "runtime.c"]
    program = build_sanitized([Path(__file__).with_name("api_checks.c"), *sources], tmp_path)
    done = subprocess.run([program, bundle, other_bundle], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_runner_on_mutated_files(bundle_copy, tmp_path):
    runner, rng = build_sanitized([KIT_FOLDER / "runner" / "offramp_run.c"], tmp_path), np.random.default_rng(0)
    array_file, graph_file = tmp_path / "x.npy", bundle_copy / "deploy_graph.json"
    np.save(array_file, split_feed()["x"])
    command = [runner, bundle_copy, array_file, array_file, "-p", "-r2", "-o", tmp_path, "-d", tmp_path / "dump"]
    assert subprocess.run(command, capture_output=True).returncode == 0
    for path, positions in ((array_file, range(70)), (graph_file, range(-200, 0))):
        whole = path.read_bytes()
        for at in rng.choice(positions, 25, replace=False):
            mutated = bytearray(whole)
            mutated[at] ^= 1 << int(rng.integers(8))
            path.write_bytes(mutated[:at] if at % 3 == 0 else mutated)
            done = subprocess.run(command, capture_output=True, env={"ASAN_OPTIONS": "detect_leaks=0"})
            harmless = path == array_file and done.returncode == 0
            assert harmless or (done.returncode == 1 and done.stderr.startswith(b"offramp-run: error: ")), done.stderr
        path.write_bytes(whole)


def test_a_slow_thread_comes_to_do_less(tmp_path):
    program = build_sanitized([Path(__file__).with_name("pool_checks.c")], tmp_path)
    items = list(map(int, subprocess.check_output([program], timeout=120).split()))
    assert items[0] == 42 and max(items[-5:]) <= 21
