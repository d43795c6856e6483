"""A library as users meet it: its commands, its header and files, other toolchains, state, budgets and refusals."""

import json
import re
import shutil
import subprocess
import zlib
from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

import offramp
from offramp import ir
from offramp.demo import files
from offramp.deploy.firmware import emulation
from offramp.deploy.firmware.emulation import EmulatedFirmware
from offramp.deploy.firmware.writer import write_firmware
from offramp.deploy.loader.bundle import read_bundle
from offramp.ir.ops.elementwise import FLOAT_FUNCTIONS
from offramp.targets.cpu.cortex_m.targets import MICROCONTROLLERS
from offramp.targets.layers.lowering import simulate
from offramp.tasks.data.samples import bundle_samples
from support.firmware import CORES, Bytes, assert_gives_the_definitions_bytes, emulated, require_qemu
from support.small_models import command
from support.tools import require

GCC = "arm-none-eabi-gcc"
DEMOS = {
    files.MODEL: (files.SAMPLE, {"calibration": files.CALIBRATION}, {}),
    files.DETECTOR: (files.SCENE, {"calibration": files.SCENES, "task": "detect"}, {"fit": "letterbox"}),
}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """Each demo model for the host, and in a folder of the core's name beside that."""
    require_qemu()
    folder = tmp_path_factory.mktemp("demo")
    files.write_files(folder)
    for model, (_, keywords, recipe) in DEMOS.items():
        options = keywords | {"effort": "minmax", "preprocess": offramp.Preprocess(std=255, **recipe)}
        options["calibration"] = folder / options["calibration"]
        offramp.compile(folder / model, folder / f"{model}-host", soc="cpu", **options)
        for core in CORES:
            offramp.compile(folder / model, folder / f"{model}-{core}", target=core, **options)
    return folder


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("model", DEMOS)
def test_a_demo_model_gives_the_hosts_bytes(demo, model, core):
    bundle = read_bundle(demo / f"{model}-{core}")
    (feed,) = bundle_samples(bundle, demo / DEMOS[model][0], None, print)
    with offramp.load(demo / f"{model}-host") as host, EmulatedFirmware(bundle) as library:
        for actual, wanted in zip(library.run(feed), host.run(feed), strict=True):
            assert wanted.size and actual.tobytes() == wanted.tobytes()
        assert library.count(feed)["stack_bytes"] < 2048


def test_the_commands_run_a_library(demo, tmp_path):
    library, host = (demo / f"{files.MODEL}-{target}" for target in ("cortex-m55", "host"))
    ran = [command("run", folder, demo / files.SAMPLE, "--json").stdout for folder in (library, host)]
    assert ran[0] == ran[1]
    assert "top-1" in command("eval", library, demo / files.VALIDATION, "--limit", 2).stdout
    assert "conv2" in command("compare", library).stdout
    assert "libmodel.a" in command("inspect", library).stdout
    counted = json.loads(command("bench", library, "--json").stdout)
    macs = json.loads((library / "tempDir" / "report.json").read_text())["total_macs"]
    assert macs / 16 < counted["instructions"] == sum(layer["instructions"] for layer in counted["layers"]) < macs
    assert "no threads" in command("run", library, demo / files.SAMPLE, "--threads", 2, status=1).stderr
    assert "needs a bundle for Linux" in command("package", library, "-o", tmp_path / "kit", status=1).stderr


def test_an_export_for_an_ethos_u_gets_libraries_for_its_frames_and_boxes(demo, tmp_path):
    keywords = {"soc": "ethos-u55", "task": "detect", "frame": "rgb:320x240", "effort": "minmax"}
    keywords |= {"calibration": demo / files.SCENES, "preprocess": offramp.Preprocess(std=255, fit="letterbox")}
    for target in ("host", "cortex-m55"):
        offramp.export(demo / files.DETECTOR, tmp_path / target, target=target, **keywords)

    def through(end, feed):
        with (
            offramp.load(tmp_path / "host" / end) as host,
            EmulatedFirmware(read_bundle(tmp_path / "cortex-m55" / end)) as library,
        ):
            outputs = library.run(feed)
            assert [each.tobytes() for each in outputs] == [each.tobytes() for each in host.run(feed)]
        return outputs

    (codes,) = through("frame-to-tflite", {"image": np.asarray(Image.open(demo / files.SCENE))})
    network = Interpreter(str(tmp_path / "cortex-m55" / "int8.tflite")).get_signature_runner()
    boxes, _, _ = through("tflite-to-results", network(image=codes))
    assert len(boxes) >= 5


def test_without_qemu_a_command_says_what_to_install(demo, monkeypatch):
    monkeypatch.setattr(emulation.shutil, "which", lambda name: None)
    said = command("run", demo / f"{files.MODEL}-cortex-m4", demo / files.SAMPLE, status=1).stderr
    assert "apt install qemu-system-arm" in " ".join(said.split())


def output_of(*words, cwd=None):
    done = subprocess.run(list(map(str, words)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("core", CORES)
def test_a_library_needs_only_the_compilers_routines_and_has_no_variables(demo, core):
    require(shutil.which(GCC), GCC)
    folder = demo / f"{files.DETECTOR}-{core}"
    symbols = re.findall(r" ([A-Z]) (\w+)", output_of("arm-none-eabi-nm", folder / "libmodel.a"))
    assert [name for kind, name in symbols if kind == "U" and not name.startswith(("__aeabi_", "mem"))] == []
    assert all(name.startswith("model_") for kind, name in symbols if kind != "U")
    sections = re.findall(
        r"^\.(text|rodata|data|bss)\S*\s+(\d+)", output_of("arm-none-eabi-size", "-A", folder / "libmodel.a"), re.M
    )
    assert sum(int(size) for kind, size in sections if kind in ("data", "bss")) == 0
    report = json.loads((folder / "tempDir" / "report.json").read_text())
    assert sum(int(size) for _, size in sections) == report["memory"]["flash_bytes"]
    assert f"MODEL_ARENA_BYTES {report['memory']['ram_bytes']}\n" in (folder / "model.h").read_text()


def altered(folder, name, change):
    """The library in `folder`, as if Offramp had written that file otherwise."""
    require_qemu()
    bundle = read_bundle(folder)
    content = change(bundle.read(name))
    (folder / name).write_bytes(content)
    bundle.metadata["checksums"][name] = len(content), zlib.crc32(content)
    return bundle


TWO_MODELS = """
#include "first.h"
#include "second.h"
static _Alignas(16) char arena[FIRST_ARENA_BYTES + SECOND_ARENA_BYTES];
int main(void) { return first_run(arena) + second_run(arena + FIRST_ARENA_BYTES); }
"""
PROJECT = """
cmake_minimum_required(VERSION 3.15)
set(CMAKE_SYSTEM_NAME Generic)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
project(firmware C)
add_subdirectory(first)
add_subdirectory(second)
add_executable(firmware main.c)
target_link_libraries(firmware first second_source)
"""


@pytest.mark.parametrize("core", CORES)
def test_gcc_links_two_libraries_and_its_build_of_the_source_gives_the_same_bytes(core, tmp_path):
    require(shutil.which(GCC) and shutil.which("cmake"), f"{GCC} and CMake")
    draw = Bytes(CORES.index(core))
    last = draw.network(size=16, layers=4)
    module = draw.module([last.node.inputs[0], *(getattr(draw, kind)() for kind in Bytes.KINDS)])
    write_firmware(module, MICROCONTROLLERS[core], tmp_path / "first", {"library_name": "first"})
    shutil.copytree(tmp_path / "first", tmp_path / "second")
    write_firmware(module, MICROCONTROLLERS[core], tmp_path / "second", {"library_name": "second"})
    assert not (tmp_path / "second" / "libfirst.a").exists()
    (tmp_path / "main.c").write_text(TWO_MODELS)
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    flags = f"-DCMAKE_C_FLAGS=-mcpu={core} -mfloat-abi=hard -mthumb --specs=nosys.specs"
    output_of("cmake", "-B", "build", f"-DCMAKE_C_COMPILER={GCC}", flags, cwd=tmp_path)
    output_of("cmake", "--build", "build", cwd=tmp_path)

    built = (tmp_path / "build" / "second" / "libsecond_source.a").read_bytes()
    with EmulatedFirmware(altered(tmp_path / "second", "libsecond.a", lambda _: built)) as model:
        assert_gives_the_definitions_bytes(model, module, draw.feed(module))


def test_state_lasts_until_a_reset_and_outlives_a_failed_run(tmp_path):
    draw = Bytes(0)
    frame, index = draw.live((1, 16), draw.codes()), ir.parameter(ir.TensorType((1,), "int32"))
    state = ir.parameter(ir.TensorType((1, 16), quant=frame.quant))
    following = draw.node("add", frame, state, quant=state.quant)
    picked = ir.apply("gather", following, index, axis=1)
    main = ir.Function("main", [frame, index, state], [picked, following])
    module = ir.Module(main, ("frame", "index"), ("picked",), (draw.data(state.type),))
    with emulated(module, "cortex-m4", tmp_path, metadata={"library_name": "ofr"}) as model:  # a prefix of our own
        for _ in range(2):
            kept = module.state[0]
            for step in range(3):
                feed = {"frame": draw.data(frame.type), "index": np.int32([step])}
                with pytest.raises(offramp.OfframpError, match="index out of range"):
                    model.run(feed | {"index": np.int32([99])})
                wanted, kept = simulate(main, [*feed.values(), kept])
                assert model.run(feed) == [wanted]
            model.reset()


def test_a_write_beside_the_arena_is_caught(tmp_path):
    draw = Bytes(0)
    module = draw.module([draw.table(draw.live((64,), draw.codes()))])
    emulated(module, "cortex-m4", tmp_path).close()

    too_small = altered(tmp_path, "model.h", lambda header: header.replace(b"ARENA_BYTES 64", b"ARENA_BYTES 48"))
    with EmulatedFirmware(too_small) as model, pytest.raises(offramp.OfframpError, match="outside its arena"):
        model.run(draw.feed(module))


def test_the_functions_of_floats_need_no_c_library(tmp_path):
    special = [0, -0.0, 1, -1, 0.5, -2.5, 3, np.inf, -np.inf, np.nan, 1e-20, 100, -100, 1e7, 3e18]
    values = np.float32([*special, *np.random.default_rng(0).normal(size=30) * np.repeat([0.3, 2, 30], 10)])
    x, y = (ir.parameter(ir.TensorType(shape)) for shape in ((len(values), 1), (len(values),)))
    results = [ir.apply(name, x) for name in (*FLOAT_FUNCTIONS, "round")]
    results += [ir.apply(name, x, y) for name in ("pow", "atan2", "fmod")]
    module = ir.Module(ir.Function("main", [x, y], results), ("x", "y"), tuple(value.node.op for value in results))
    feed = {"x": values[:, None], "y": values}
    with emulated(module, "cortex-m4", tmp_path) as model:
        for name, actual, wanted in zip(
            module.output_names, model.run(feed), ir.evaluate_module(module, feed), strict=True
        ):
            np.testing.assert_allclose(actual, wanted, rtol=4e-7, atol=2e-38, err_msg=name)


def test_budgets_are_met_or_refused_by_the_layer_at_the_peak(tmp_path):
    draw = Bytes(0)
    with ir.originating_from(ir.Origin("stem", "Conv")):
        x = draw.layer(draw.layer(draw.live((1, 96, 32, 1), draw.codes()), 16), 16)
    with ir.originating_from(ir.Origin("head", "Conv")):
        module = draw.module([draw.layer(x, 1)])

    def build(**budgets):
        write_firmware(module, MICROCONTROLLERS["cortex-m4"], tmp_path, **budgets)
        return read_bundle(tmp_path).metadata["memory"]

    free = build()
    assert free["ram_bytes"] < x.type.nbytes / 2
    tight = build(ram=free["ram_bytes"] - 1)
    assert tight["ram_bytes"] < free["ram_bytes"]
    with pytest.raises(offramp.OfframpError, match=r"allows 3,000\. The peak is at the layers from 'stem' to 'head'"):
        build(ram=3000)
    with pytest.raises(offramp.OfframpError, match=f"needs {free['flash_bytes']:,} bytes of flash"):
        build(flash=free["flash_bytes"] - 1)
    require_qemu()
    with EmulatedFirmware(read_bundle(tmp_path)) as model:  # what was there before the refusals
        assert_gives_the_definitions_bytes(model, module, draw.feed(module))


def test_what_cannot_work_is_refused_by_name(tmp_path):
    draw = Bytes(0)
    module = draw.module([draw.table()])
    for keywords, message in (
        ({"target": "cortex-m4", "tuning": "tiles.json"}, "--tuning"),
        ({"ram": 1000}, "--ram and --flash are budgets for a microcontroller"),
    ):
        with pytest.raises(offramp.OfframpError, match=message):
            offramp.compile(module, tmp_path, **keywords)
    with pytest.raises(offramp.OfframpError, match="one shape"):
        write_firmware(replace(module, others=(module.main,)), MICROCONTROLLERS["cortex-m4"], tmp_path)
    (tmp_path / "CMakeLists.txt").write_text("mine")
    with pytest.raises(offramp.OfframpError, match=r"CMakeLists\.txt is not from Offramp"):
        offramp.compile(module, tmp_path, target="cortex-m4")
    assert (tmp_path / "CMakeLists.txt").read_text() == "mine"
