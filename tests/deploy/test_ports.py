"""Optional inputs and padded outputs, through every way of running a bundle."""

import platform
import shutil
import subprocess
import warnings

import numpy as np
import pytest

import offramp
from offramp.deploy.emulation import load_anywhere
from offramp.deploy.kit.build import build_runner
from offramp.deploy.loader.bundle import BoundReached, read_bundle
from offramp.deploy.runtime import RUNTIME_FOLDER
from offramp.deploy.writer import write_bundle
from offramp.ir.graph import ValidLength
from support.dlr import dlr_runs
from support.programs import Assembler, assert_same
from support.tools import require

ROWS = np.arange(10, dtype=np.float32).reshape(2, 5)
CHECKS = """
#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include "offramp.h"

int main(void) {
    offramp_model *model = offramp_open(".", 1);
    offramp_tensor inputs[] = {*offramp_input(model, 0), *offramp_input(model, 1), *offramp_input(model, 2)};
    offramp_tensor *outputs = offramp_new_outputs(model);
    float rows[10] = {0};
    int32_t count = 5, full = 1;
    inputs[0].data = rows;
    assert(!offramp_default(model, 0) && *(int32_t *)offramp_default(model, 1) == 3);
    assert(!offramp_run(model, inputs, 2, outputs, 3));
    assert(offramp_padded_axis(model, 0) == 1 && offramp_valid_length(model, outputs, 0) == 3);
    assert(offramp_padded_axis(model, 1) == -1 && offramp_valid_length(model, outputs, 1) == 1);
    assert(offramp_bound_reached(model, outputs) == 0 && offramp_valid_length(model, outputs, 3) == -1);
    inputs[1].data = &count, inputs[2].data = &full;
    offramp_job *job = offramp_submit(model, inputs, 3, outputs, 3);
    while (!offramp_done(job)) continue;
    assert(!offramp_wait(job) && offramp_valid_length(model, outputs, 0) == 5);
    assert(offramp_bound_reached(model, outputs) == 1);
    assert(offramp_label_count(model) == 2 && !strcmp(offramp_label(model, 1), "caf\\xc3\\xa9 \\"*/"));
    free(outputs);
    offramp_close(model);
}
"""


def write_padded(folder, target="host"):
    """Returns its rows, and takes their valid length and the overflow flag as optional inputs."""
    assembler = Assembler()
    inputs = [assembler.input("x", ROWS.shape), *(assembler.input(name, (1,), "int32") for name in ("count", "full"))]
    outputs = dict(zip(("rows", "length", "overflow"), map(assembler.copy, inputs), strict=True))
    program = assembler.program(
        outputs,
        target=target,
        defaults={"count": np.int32([3]), "full": np.int32([0])},
        lengths={"rows": ValidLength(1, "length")},
        overflow="overflow",
        aliases={"n": "count"},
    )
    write_bundle(program, folder, {"labels": ["tea", 'café "*/']})
    return folder


@pytest.fixture(scope="module")
def padded(tmp_path_factory):
    return write_padded(tmp_path_factory.mktemp("padded"))


@pytest.mark.parametrize("emulated", [False, True])
def test_python_fills_in_defaults_and_trims(padded, tmp_path, emulated):
    machine, target = ("aarch64", "aarch64") if platform.machine() == "x86_64" else ("x86_64", "x86-64-avx2")
    require(not emulated or shutil.which(f"qemu-{machine}"), "qemu-user")
    with load_anywhere(write_padded(tmp_path, target) if emulated else padded) as model:
        assert [port.name for port in model.outputs] == ["rows"]
        assert_same(model.run({"x": ROWS}), [ROWS[:, :3]])
        assert_same(model.run({"x": ROWS, "count": np.int32([0])}), [ROWS[:, :0]])
        assert_same(model.run({"x": ROWS, "n": np.int32([4])}), [ROWS[:, :4]])
        with pytest.raises(offramp.OfframpError, match="'count' is given twice"):
            model.run({"x": ROWS, "n": np.int32([4]), "count": np.int32([4])})
        with pytest.warns(BoundReached, match="--max-length"):
            model.run({"x": ROWS, "full": np.int32([1])})
        with pytest.raises(offramp.OfframpError, match="'x' is missing"):
            model.run({"count": np.int32([1])})


def test_a_future_is_trimmed_and_carries_a_warning_that_is_an_error(padded):
    with offramp.load(padded) as model, warnings.catch_warnings(action="error"):
        assert_same(model.submit({"x": ROWS}).result(), [ROWS[:, :3]])
        assert isinstance(model.submit({"x": ROWS, "full": np.int32([1])}).exception(timeout=60), BoundReached)


def test_dlr_starts_from_the_defaults_and_sees_the_padding(padded):
    first, second = dlr_runs(padded, [{"x": ROWS}, {"count": np.int32([4])}], read_bundle(padded).outputs)
    assert_same(first + second, [ROWS, np.int32([3]), np.int32([0]), ROWS, np.int32([4]), np.int32([0])])


def test_the_c_api(padded, tmp_path):
    require(shutil.which("cc"), "a C compiler")
    (tmp_path / "checks.c").write_text(CHECKS)
    link = [padded / "deploy_lib.so", f"-Wl,-rpath,{padded}"]
    subprocess.run(["cc", "-Wall", "-Werror", f"-I{RUNTIME_FOLDER}", "checks.c", *link], cwd=tmp_path, check=True)
    subprocess.run([tmp_path / "a.out"], cwd=padded, check=True)


def test_the_runner_fills_in_defaults_and_tells_of_a_bound(padded, tmp_path):
    build_runner(read_bundle(padded), tmp_path / "run")
    np.save(tmp_path / "x.npy", ROWS)
    np.save(tmp_path / "one.npy", np.int32([1]))
    done = subprocess.run(["./run", padded, "x.npy", "full=one.npy", "-o", "."], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0 and b"cut at its bound" in done.stderr
    assert np.load(tmp_path / "output_1.npy") == [3]
