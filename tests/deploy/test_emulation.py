import platform
import subprocess

import numpy as np
import pytest

import offramp
from offramp.deploy.emulation import EmulatedModel, emulator_command, load_anywhere, runs_natively
from offramp.deploy.kit import write_device_kit
from offramp.deploy.kit.build import build_runner
from offramp.deploy.loader.bundle import read_bundle
from offramp.deploy.writer import write_bundle
from support.programs import FACTORS, SIZE, assert_same, split_feed, split_program, split_result, summing_program
from support.tools import require

FOREIGN = "aarch64" if platform.machine() == "x86_64" else "x86-64-avx2"


def emulator_for(folder):
    try:
        return emulator_command(read_bundle(folder).metadata["target"])
    except offramp.OfframpError:
        return require(False, "qemu-user with a C library for the target")


@pytest.fixture(scope="module", params=["aarch64", "armv7", "riscv64"])
def board_bundle(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("board")
    write_bundle(split_program(target=request.param), folder)
    return folder


def test_a_boards_bundle_runs_under_qemu(board_bundle, bundle):
    assert "max" not in emulator_for(board_bundle)  # the emulated CPU has no more than the target promises
    feed, tiny = split_feed(), np.full(SIZE, 1e-40, np.float32)
    with EmulatedModel(read_bundle(board_bundle), threads=2) as model:
        assert_same(model.run(feed), split_result(feed))
        assert model.run({"x": tiny, "y": tiny})[1].any() == (model.metadata["target"]["name"] == "riscv64")
        with pytest.raises(offramp.OfframpError, match=r'^layer "3".*not a number$'):
            model.run(feed | {"x": feed["x"] * np.nan})
        assert_same(model.run(feed), split_result(feed))
        assert_same([t.data for t in model.tap(feed)], [t.data for t in offramp.load(bundle).tap(feed)])


def test_a_foreign_bundle_is_emulated_with_a_notice_or_refused_with_a_remedy(tmp_path, monkeypatch):
    write_bundle(summing_program(FOREIGN), tmp_path)
    assert not runs_natively(tmp_path)
    with pytest.raises(offramp.OfframpError, match=f"target {FOREIGN}.*`offramp run`"):
        offramp.load(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(offramp.OfframpError, match="apt install qemu-user"):
        patch.setenv("PATH", "")
        load_anywhere(tmp_path)
    emulator_for(tmp_path)
    notices, feed = [], {"x": np.ones(SIZE, np.float32)}
    with load_anywhere(tmp_path, notify=notices.append) as model:
        assert_same(model.run(feed) + model.run(feed), [FACTORS, FACTORS + 1])
    assert len(notices) == 1 and "QEMU" in notices[0]


def test_the_packaged_runner_and_example_pass_under_qemu(board_bundle, tmp_path):
    emulator = emulator_for(board_bundle)
    write_device_kit([board_bundle], tmp_path)
    for name, array in split_feed().items():
        np.save(tmp_path / f"{name}.npy", array)
    subprocess.run([*emulator, "./offramp-run", "bundle", "x.npy", "y.npy", "-o", ".", "-p"], cwd=tmp_path, check=True)
    assert_same([np.load(tmp_path / f"output_{index}.npy") for index in (0, 1)], split_result(split_feed()))

    shown = subprocess.check_output([*emulator, "./example", "bundle"], cwd=tmp_path, text=True).splitlines()
    frames = [dict.fromkeys("xy", np.full(SIZE, frame / 8, np.float32)) for frame in range(8)]
    assert [np.float32(line.split()[-1]) for line in shown] == [split_result(feed)[0][0] for feed in frames]


def test_a_cpu_without_the_vector_unit_gets_an_error(board_bundle, tmp_path):
    lacking = {"armv7": ("cortex-a9", "vfpv4"), "riscv64": ("rv64,v=false", "v"), "aarch64": ("cortex-a72", "i8mm")}
    bundle = read_bundle(board_bundle)
    cpu, feature = lacking[bundle.metadata["target"]["name"]]
    if feature == "i8mm":
        write_bundle(summing_program("aarch64-i8mm"), board_bundle := tmp_path / "newer")
    build_runner(bundle, tmp_path / "run")
    done = subprocess.run([*emulator_for(board_bundle)[:-1], cpu, tmp_path / "run", board_bundle], capture_output=True)
    assert done.returncode == 1 and f"{feature}; compile it again".encode() in done.stderr


@pytest.mark.parametrize("target", ["armv7", "riscv64"])
def test_a_compiled_model_gives_the_hosts_integers(target, tmp_path):
    """A softmax is among its layers, since that rounds numbers far larger than any code."""
    random, g = np.random.default_rng(0), offramp.Builder()
    maps = g.conv(g.parameter("x", (1, 6, 6, 4), "float32"), random.normal(size=(12, 3, 3, 4)).astype("f4") / 4)
    model, samples = g.build(g.softmax(maps, -1)), random.normal(size=(4, 6, 6, 4)).astype("f4")
    codes = []
    for name in ("host", target):
        offramp.compile(model, tmp_path / name, calibration=samples, soc="cpu", effort="minmax", target=name)
        if not runs_natively(tmp_path / name):
            emulator_for(tmp_path / name)
        with load_anywhere(tmp_path / name) as loaded:
            codes.append([t.data for t in loaded.tap({"x": samples[:1]}) if t.device == "accelerator"])
    assert len(codes[0]) >= 2
    assert_same(*codes)
