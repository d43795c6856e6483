"""The native runner, and the checks that it and the Python loader both make."""

import json
import platform
import re
import shutil
import subprocess

import numpy as np
import pytest

import offramp
from offramp.deploy.kit.build import build_runner
from offramp.deploy.loader.bundle import GRAPH_FILE, LIBRARY_FILE, PARAMS_FILE, read_bundle
from offramp.deploy.loader.layers import read_dump
from offramp.deploy.writer import write_bundle
from offramp.messages import printable
from offramp.targets import toolchain
from offramp.targets.cpu.target import TARGETS, runs_here
from support.programs import Assembler, assert_same, split_feed, split_program, split_result
from support.tools import require


@pytest.fixture(scope="module")
def runner(bundle, tmp_path_factory):
    path = tmp_path_factory.mktemp("runner") / "offramp-run"
    build_runner(read_bundle(bundle), path)
    return path


@pytest.fixture
def run(runner, tmp_path):
    for name, array in split_feed().items():
        np.save(tmp_path / f"{name}.npy", array)
    return lambda *arguments: subprocess.run([runner, *arguments], cwd=tmp_path, capture_output=True, text=True)


def test_it_runs_times_profiles_and_dumps(run, bundle, tmp_path):
    done = run(bundle, "y=y.npy", "x=x.npy", "-o", "results", "-t", "2", "--repeat", "3", "--profile", "--dump", "dump")
    assert done.returncode == 0, done.stderr
    assert_same([np.load(tmp_path / "results" / f"output_{i}.npy") for i in (0, 1)], split_result(split_feed()))
    assert "3 runs: median" in done.stdout and "tidl_1 (accelerator)" in done.stdout and "simulated" in done.stdout
    tapped = offramp.load(bundle).tap(split_feed())
    assert_same([tensor.data for tensor in read_dump(tmp_path / "dump")], [tensor.data for tensor in tapped])
    assert "input  y: float32 (1001,)" in run(bundle).stdout


def test_it_reads_transposed_scalar_and_empty_arrays(run, tmp_path):
    arrays = [np.arange(24, dtype=np.int16).reshape(2, 3, 4).T, np.array(True), np.zeros((0, 2))]
    assembler, outputs = Assembler(), {}
    for index, array in enumerate(arrays):
        np.save(tmp_path / f"{index}.npy", array)
        outputs[f"y{index}"] = assembler.copy(assembler.input(f"x{index}", array.shape, array.dtype.name))
    write_bundle(assembler.program(outputs), tmp_path / "copies")
    assert run("copies", "0.npy", "1.npy", "2.npy", "-o", ".").returncode == 0
    assert_same([np.load(tmp_path / f"output_{index}.npy") for index in range(3)], arrays)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("x.npy", "input 'y' is missing"),
        ("x.npy y.npy y.npy", "3 inputs are given, and the model has 2"),
        ("x.npy z=y.npy", "no input 'z'"),
        ("x.npy x=y.npy", "'x' is given twice"),
        ("x.npy absent.npy", "cannot read absent.npy"),
        ("x.npy double.npy", "dtype float64, and input 'y' needs float32"),
        ("x.npy short.npy", "input 'y' has shape (2,), and the model needs (1001,)"),
        ("x.npy long.npy", "shape (1002,), which is more than input 'y' takes"),
        ("x.npy cut.npy", "cut.npy is truncated"),
        ("x.npy text.npy", "text.npy is not an .npy file"),
        ("x.npy y.npy -t 0", "--threads takes a positive whole number"),
        ("x.npy y.npy -o x.npy", "cannot write x.npy/output_0.npy"),
    ],
)
def test_wrong_arguments_are_named(run, bundle, tmp_path, arguments, message):
    np.save(tmp_path / "double.npy", np.zeros(1001))
    np.save(tmp_path / "short.npy", np.zeros(2, np.float32))
    np.save(tmp_path / "long.npy", np.zeros(1002, np.float32))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "y.npy").read_bytes()[:-1])
    (tmp_path / "text.npy").write_text("1, 2, 3")
    done = run(bundle, *arguments.split())
    assert done.returncode == 1 and message in done.stderr


def _flip_a_bit(content, _):
    at = content.index(b"total") if content.startswith(b"{") else len(content) // 2
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


DAMAGE = {
    "truncated": (lambda content, _: content[: len(content) // 2], "is truncated"),
    "emptied": (lambda content, _: b"", "is truncated"),
    "altered": (_flip_a_bit, "was altered"),
    "extended": (lambda content, _: content + b"\n", "was altered"),
    "swapped": (lambda _, other: other, "come from different compiles"),
    "missing": (lambda *_: None, "is missing|No such file"),
}


@pytest.mark.parametrize("name", [GRAPH_FILE, LIBRARY_FILE, PARAMS_FILE])
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("loaded_before", [False, True])
def test_damaged_files_are_named(run, bundle, bundle_copy, other_bundle, name, damage, loaded_before):
    earlier = offramp.load(bundle) if loaded_before else None
    change, cause = DAMAGE[damage]
    path = bundle_copy / name
    content = change(path.read_bytes(), (other_bundle / name).read_bytes())
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(offramp.OfframpError) as caught:
        offramp.load(bundle_copy)
    done = run(bundle_copy, "x.npy", "y.npy")
    assert done.returncode == 1
    for message in (str(caught.value), done.stderr):
        assert name in message and re.search(cause, message)
    if earlier:
        assert_same(earlier.run(split_feed()), split_result(split_feed()))


def test_the_params_file_may_have_tis_other_name_until_the_next_compile(run, bundle_copy):
    (bundle_copy / PARAMS_FILE).rename(bundle_copy / "deploy_params.params")
    read_bundle(bundle_copy).verify()
    assert run(bundle_copy, "x.npy", "y.npy").returncode == 0
    write_bundle(split_program(), bundle_copy)
    assert [path.name for path in bundle_copy.glob("*.params")] == [PARAMS_FILE]


def test_outputs_that_do_not_fit_leave_the_earlier_ones(run, runner, bundle, tmp_path):
    """A limit on the size of files stands in for a full disk."""
    (tmp_path / "results").mkdir()
    (tmp_path / "results" / "output_0.npy").write_text("earlier")
    for folder in ("results", "new"):
        limited = ["sh", "-c", 'ulimit -f 2 && exec "$@"', "sh", runner, bundle, "x.npy", "y.npy", "-o", folder]
        done = subprocess.run(limited, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 1 and f"cannot write {folder}/output_0.npy: File too large; free" in done.stderr
    assert [path.read_text() for path in (tmp_path / "results").iterdir()] == ["earlier"]
    assert not (tmp_path / "new").exists()


def test_names_stay_text(run, tmp_path):
    assembler, name = Assembler(), "é\x1b[31m\x9b\u202e"
    write_bundle(assembler.program({name: assembler.copy(assembler.input(name))}), tmp_path / "odd")
    assert run("odd").stdout.count(printable(name)) == 2
    assert f"input '{printable(name)}' is given twice" in run("odd", "x.npy", f"{name}=x.npy").stderr


def test_a_newer_format_is_refused(run, bundle_copy):
    graph = json.loads((bundle_copy / GRAPH_FILE).read_text())
    graph["metadata"]["format_version"] += 1
    (bundle_copy / GRAPH_FILE).write_text(json.dumps(graph))
    with pytest.raises(offramp.OfframpError, match=r"format version 2.*newer Offramp"):
        offramp.load(bundle_copy)
    assert re.search("format version 2.*newer Offramp", run(bundle_copy).stderr)


def test_a_path_that_is_no_bundle(bundle, tmp_path):
    for path, cause in (
        (tmp_path / "absent", "does not exist"),
        (bundle / LIBRARY_FILE, "is a file"),
        (tmp_path, "missing"),
    ):
        with pytest.raises(offramp.OfframpError, match=cause):
            offramp.load(path)


def test_a_cpu_without_the_instructions_gets_an_error(runner, tmp_path):
    machine = platform.machine()
    target, cpu, lacking = (
        ("x86-64-vnni", "Nehalem", "avx2") if machine == "x86_64" else ("aarch64-dotprod", "cortex-a72", "asimddp")
    )
    require(shutil.which(f"qemu-{machine}"), "qemu-user")
    write_bundle(split_program(target=target), tmp_path)
    done = subprocess.run([f"qemu-{machine}", "-cpu", cpu, runner, tmp_path], capture_output=True, text=True)
    assert done.returncode == 1 and re.search(f"target {target}, and this CPU lacks .*{lacking}", done.stderr)


@pytest.mark.skipif(not runs_here(TARGETS["x86-64-amx"]), reason="this CPU has no AMX")
def test_a_process_that_may_not_use_amx_gets_an_error(runner, tmp_path):
    small_signal_stack = """#include <signal.h>
    static char stack[8192];
    __attribute__((constructor)) static void start(void) { sigaltstack(&(stack_t){stack, 0, sizeof stack}, 0); }"""
    sources = toolchain.write_sources({"stack.c": small_signal_stack}, tmp_path)
    toolchain.build_library(sources, TARGETS["x86-64-avx2"], tmp_path / "stack.so")
    write_bundle(split_program(target="x86-64-amx"), tmp_path / "bundle")
    preloaded = {"LD_PRELOAD": str(tmp_path / "stack.so")}
    done = subprocess.run([runner, tmp_path / "bundle"], capture_output=True, text=True, env=preloaded)
    assert done.returncode == 1 and re.search("Linux refuses this process .* x86-64-vnni", done.stderr)
