"""Several bundles in one program, with no dlopen."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import offramp
from support.small_models import command
from support.tools import require

APPLICATION = """
#include <cstdio>
#include <cstring>
#include "offramp.h"

OFFRAMP_DECLARE_BUNDLE(halves);
OFFRAMP_DECLARE_BUNDLE(squares);

int main() {
    if (offramp_open_bundle(offramp_bundle_squares(), "halves", 1)) return 1;
    if (!std::strstr(offramp_last_error(), "different compiles")) return 2;
    offramp_model *halves = offramp_open_bundle(offramp_bundle_halves(), "halves", 1);
    offramp_model *squares = offramp_open_bundle(offramp_bundle_squares(), "squares", 2);
    if (!offramp_run(squares, nullptr, 0, nullptr, 0)) return 3;
    std::printf("%s %s: %s", offramp_output(halves, 0)->name, offramp_output(squares, 0)->name, offramp_last_error());
}
"""
CMAKE = """
cmake_minimum_required(VERSION 3.13)
project(app CXX)
add_subdirectory({kit} kit)
add_executable(app app.cpp)
target_link_libraries(app PRIVATE offramp::halves offramp::squares)
"""


def compile_named(folder, name, formula, size, **keywords):
    g = offramp.Builder()
    model = g.build({f"{name}_out": formula(g.parameter(f"{name}_in", (size,), "float32"))})
    offramp.compile(model, folder / name, offload=False, **{"library_name": name} | keywords)
    np.full(size, 6, np.float32).tofile(folder / f"{name}.raw")
    return folder / name


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("linked")
    bundles = compile_named(folder, "halves", lambda x: x / 2, 3), compile_named(folder, "squares", lambda x: x * x, 99)
    command("package", *bundles, "-o", folder / "kit")
    return (folder / "kit").rename(folder / "moved kit")


def cmake(source, build):
    require(shutil.which("cmake") and shutil.which("c++"), "CMake and a C++ compiler")
    subprocess.run(["cmake", "-S", source, "-B", build, "-DCMAKE_C_FLAGS=-Wall -Wextra -Werror"], check=True)
    subprocess.run(["cmake", "--build", build], check=True)
    return build


@pytest.mark.parametrize("rebuilt", [False, True])
def test_the_two_model_example(kit, rebuilt, tmp_path):
    program = (cmake(kit, tmp_path) if rebuilt else kit) / "two_models"
    shown = subprocess.check_output([program, "halves", "../halves.raw", "squares", "../squares.raw"], cwd=kit)
    assert shown.decode().splitlines() == ["halves_out[0] = 3", "squares_out[0] = 36"]


def test_a_cpp_application_hears_of_each_models_errors(kit, tmp_path):
    (tmp_path / "app.cpp").write_text(APPLICATION)
    (tmp_path / "CMakeLists.txt").write_text(CMAKE.format(kit=f'"{kit}"'))
    shown = subprocess.check_output([cmake(tmp_path, tmp_path / "build") / "app"], cwd=kit, text=True)
    assert shown == "halves_out squares_out: input 'squares_in' is missing"


def test_a_named_bundle_is_still_a_bundle(kit):
    assert offramp.load(kit / "halves").run({"halves_in": np.float32([2, 4, 6])})[0].tolist() == [1, 2, 3]
    assert (kit / "libhalves.so").readlink() == Path("halves/deploy_lib.so")


def test_bundles_that_cannot_share_a_kit_are_refused(kit, bundle, tmp_path):
    for other, cause in ((bundle, "it has no library name"), (kit / "halves", "its library name, halves, is taken")):
        assert cause in command("package", kit / "halves", other, "-o", tmp_path / "kit", status=1).stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["", "2x", "a-b", "é", "m", "a\n", 3])
def test_a_name_that_c_cannot_take_is_refused(name, tmp_path):
    with pytest.raises(offramp.OfframpError, match="library_name must be a C identifier"):
        offramp.compile("model.onnx", tmp_path, library_name=name)
