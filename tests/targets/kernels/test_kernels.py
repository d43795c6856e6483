"""Every kernel, on every instruction set, equals the NumPy definition exactly and stays inside its buffers."""

import os
import platform
import random
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from offramp import ir
from offramp.targets import toolchain
from offramp.targets.cpu.target import TARGETS, find_target, runs_here
from offramp.targets.cpu.tuned import KernelOptions, shape, tuned_kernels
from offramp.targets.layers.lowering import simulate
from support.random_convolutions import (
    convolution_near_overflow,
    convolution_of_pieces,
    random_convolution,
    random_wide_convolution,
)
from support.random_layers import KINDS, random_layer, softmax_of_short_rows
from support.random_small_weights import random_small_layer
from support.tools import require

HERE = Path(__file__).parent
ROUNDS = int(os.environ.get("OFFRAMP_KERNEL_ROUNDS", 4))


@pytest.fixture(autouse=True)
def share_every_layer(monkeypatch):
    monkeypatch.setattr(shape, "CYCLES_WORTH_SHARING", 0)


def seeds(block, rounds=ROUNDS):
    """Each configuration takes its own block, so that together they cover more."""
    return range(block * 10_000 * len(KINDS), (block * 10_000 + rounds) * len(KINDS))


def write_cases(folder, target, cases, options=None):
    sources, rows, stream = [], [], b""
    for index, (function, arguments) in enumerate(cases):
        (kernel,) = tuned_kernels(function, target, options)
        assert set(kernel.nodes) == set(function.nodes), function.name
        given = dict(zip(function.params, arguments, strict=True))
        sizes = ", ".join(str(value.type.nbytes) for value in (*kernel.inputs, *kernel.outputs))
        sources.append(f"#define KERNEL(name) case{index}_##name\n{kernel.source}#undef KERNEL\n")
        counts = f"{len(kernel.weights)}, {kernel.workspace_bytes}, {len(kernel.inputs)}"
        rows.append(f"{{case{index}_run, {counts}, {{{sizes}}}}},\n")
        stream += kernel.weights + b"".join(given[value].tobytes() for value in kernel.inputs)
    (folder / "cases.inc").write_text(
        f"{''.join(sources)}static const struct test_case CASES[] = {{\n{''.join(rows)}{{0}}}};\n"
    )
    shutil.copy(HERE / "harness.c", folder)
    return stream


def sums_floats(function):
    summing = ("conv2d", "dense", "matmul", "avg_pool2d", "softmax", "masked_softmax", "normalize")
    return any(n.op in summing and not n.inputs[0].quant for n in function.nodes)


def check(folder, target, build, seeds, launcher=(), draw=random_layer, options=None):
    cases = [draw(seed) for seed in seeds]
    stream = write_cases(folder, target, cases, options)
    build(folder / "harness.c", folder / "harness")
    done = subprocess.run([*launcher, folder / "harness"], input=stream, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()[:3000]
    offset, wrong = 0, []
    for function, arguments in cases:
        (wanted,) = simulate(function, arguments)
        alone, shared = np.frombuffer(done.stdout, wanted.dtype, 2 * wanted.size, offset).reshape(2, *wanted.shape)
        offset += 2 * wanted.nbytes
        if not sums_floats(function):
            right = np.array_equal(alone, wanted, equal_nan=True)
        elif function.results[0].quant:
            right = np.abs(alone.astype(int) - wanted).max() <= 1
        else:
            right = np.allclose(alone, wanted, 2e-4, 2e-4)
        if not right or alone.tobytes() != shared.tobytes():
            wrong.append(function.name)
    assert not wrong


def with_zig(target):
    return lambda source, output: toolchain.build_executable([toolchain.Source(source)], target, output)


def with_gcc(*flags):
    """Kernels are left unspecialised: sanitizers and emulated intrinsics make inlining them take minutes."""
    gcc = shutil.which("gcc")
    require(gcc, "gcc")
    includes = [f"-I{folder}" for folder in toolchain.INCLUDE_FOLDERS]
    options = [gcc, *toolchain.LANGUAGE_FLAGS, "-w", "-O1", "-DINLINE=static __attribute__((noipa))", *includes, *flags]
    return lambda source, output: subprocess.run([*options, source, "-o", output, "-lm"], check=True)


def with_sanitizers(target):
    sanitizers = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    return with_gcc(*sanitizers, "-march=native", "-include", HERE / "emulated_amx.h", *target.defines)


def launcher_for(target):
    if runs_here(target):
        return ()
    qemu, native = f"qemu-{target.architecture.qemu}", target.machine == platform.machine()
    libraries = Path("/" if native else f"/usr/{target.architecture.gnu_triple}")
    require(shutil.which(qemu) and libraries.exists(), f"{qemu} with its C library")
    return (qemu, "-cpu", target.qemu_cpu, "-L", libraries)


@pytest.mark.parametrize(("block", "name"), list(enumerate(["portable", "x86-64-avx2", "aarch64", "aarch64-dotprod"])))
def test_kernels_equal_the_definition(tmp_path, block, name):
    target = find_target(name)
    check(tmp_path, target, with_zig(target), seeds(block), launcher_for(target))


@pytest.mark.parametrize(("block", "name"), list(enumerate(["armv7", "riscv64"], 7)))
def test_the_other_architectures_give_the_same_integers(tmp_path, block, name):
    target = find_target(name)
    check(tmp_path, target, with_zig(target), seeds(block, ROUNDS // 4), launcher_for(target))


@pytest.mark.parametrize(("block", "name"), list(enumerate(["x86-64-avx512", "x86-64-vnni"], 4)))
def test_avx512_kernels_equal_the_definition(tmp_path, block, name):
    """QEMU has no AVX-512, so elsewhere the intrinsics are emulated, and the real ones are only compiled."""
    target = TARGETS[name]
    if runs_here(target):
        return check(tmp_path, target, with_zig(target), seeds(block))
    write_cases(tmp_path, target, [random_layer(seed) for seed in seeds(block, 1)])
    with_zig(target)(tmp_path / "harness.c", tmp_path / "native")
    require(Path("/usr/include/simde/x86/avx512.h").exists(), "SIMDe")
    flags = ["-include", HERE / "emulated_avx512.h", *target.defines]
    check(tmp_path, target, with_gcc(*flags), seeds(block, 3 * ROUNDS))


def any_candidate(seed):
    """Tuning may choose any tile, so these tests do: a method at random, and then one of its tiles."""
    rng = random.Random(seed)

    def choose(layer, tail, candidates):
        method = rng.choice(sorted({tiling.name.rpartition(" ")[0] for tiling in candidates}))
        return rng.choice([tiling for tiling in candidates if tiling.name.rpartition(" ")[0] == method])

    return KernelOptions(choose=choose)


ANY_TILE_TARGETS = ["host", "x86-64-avx2", "cortex-a53", "cortex-a72", "cortex-a55", "aarch64-i8mm", "armv7", "riscv64"]


@pytest.mark.parametrize(("block", "name"), list(enumerate(ANY_TILE_TARGETS)))
def test_any_tile_with_any_fused_layers_equals_the_definition(tmp_path, block, name):
    target, cases = find_target(name), range(1000 * block, 1000 * block + 3 * ROUNDS)
    check(tmp_path, target, with_zig(target), cases, launcher_for(target), random_convolution, any_candidate(block))


@pytest.mark.parametrize("name", ["portable", "cortex-a53", "aarch64-i8mm"])
def test_a_pointwise_layer_multiplies_pieces_where_they_lie(tmp_path, name):
    target = find_target(name)
    check(tmp_path, target, with_zig(target), range(2 * ROUNDS), launcher_for(target), convolution_of_pieces)


@pytest.mark.parametrize("name", ["host", "cortex-a53"])
def test_a_softmax_of_short_rows_equals_the_definition(tmp_path, name):
    target = find_target(name)
    check(tmp_path, target, with_zig(target), range(2 * ROUNDS), launcher_for(target), softmax_of_short_rows)


@pytest.mark.parametrize(("block", "name"), list(enumerate(["x86-64-avx2", "cortex-a53", "cortex-a76", "portable"])))
def test_small_weights_equal_the_definition(tmp_path, block, name):
    target, cases = find_target(name), range(1204 * block, 1204 * block + 2 * ROUNDS)
    check(tmp_path, target, with_zig(target), cases, launcher_for(target), random_small_layer)


@pytest.mark.parametrize("name", ["host", "x86-64-avx512", "x86-64-vnni"])
def test_small_weights_equal_the_definition_on_any_tile(tmp_path, name):
    """Under the sanitizers, or else on emulated intrinsics."""
    target = find_target(name)
    build = with_sanitizers(target)
    if not runs_here(target):
        require(Path("/usr/include/simde/x86/avx512.h").exists(), "SIMDe")
        build = with_gcc("-include", HERE / "emulated_avx512.h", *target.defines)
    check(tmp_path, target, build, range(6 * ROUNDS), (), random_small_layer, any_candidate(0))


def in_halves(seed):
    rng = random.Random(seed)
    return KernelOptions(choose=lambda _, __, tilings: rng.choice([t for t in tilings if "conv DOT4_I8" in t.name]))


@pytest.mark.parametrize("name", ["x86-64-avx2", "x86-64-avx512"])
def test_sums_in_halves_never_overflow(tmp_path, name):
    target = TARGETS[name]
    if name == "x86-64-avx512" and not runs_here(target):
        require(Path("/usr/include/simde/x86/avx512.h").exists(), "SIMDe")
        build, launcher = with_gcc("-include", HERE / "emulated_avx512.h", *target.defines), ()
    else:
        build, launcher = with_zig(target), launcher_for(target)
    check(tmp_path, target, build, range(7 * ROUNDS), launcher, convolution_near_overflow, in_halves(0))


def on_the_matrix_unit(layer, tail, candidates):
    (tiling,) = [tiling for tiling in candidates if tiling.name.startswith("matrix")]
    return tiling


@pytest.mark.parametrize("emulated", [False, True])
def test_the_matrix_unit_equals_the_definition(tmp_path, emulated):
    """The real instructions are only compiled where this CPU lacks them."""
    target, cases = TARGETS["x86-64-amx"], range(5000 * emulated, 5000 * emulated + 6 * ROUNDS)
    options, build = KernelOptions(choose=on_the_matrix_unit), with_zig(target)
    if emulated and runs_here(TARGETS["x86-64-vnni"]):
        build = with_sanitizers(target)
    elif emulated:
        require(Path("/usr/include/simde/x86/avx512.h").exists(), "SIMDe")
        build = with_gcc("-include", HERE / "emulated_avx512.h", "-include", HERE / "emulated_amx.h", *target.defines)
    elif not runs_here(target):
        write_cases(tmp_path, target, map(random_wide_convolution, cases[:ROUNDS]), options)
        return build(tmp_path / "harness.c", tmp_path / "harness")
    check(tmp_path, target, build, cases, (), random_wide_convolution, options)


def test_fused_convolutions_are_clean_under_the_sanitizers(tmp_path):
    target = find_target("host")
    check(tmp_path, target, with_sanitizers(target), range(16 * ROUNDS), (), random_convolution, any_candidate(0))


def test_a_long_float_sum_does_not_drift(tmp_path):
    def constant_row(seed):
        x = ir.parameter(ir.TensorType((1, 1 << 21)))
        weights, bias = ir.constant(np.full(x.shape, 2.0**-21, "float32")), ir.constant(np.zeros(1, "float32"))
        function = ir.Function("mean", [x], [ir.apply("dense", x, weights, bias)])
        return function, [np.full(x.shape, 200.3, "float32")]

    target = find_target("portable")
    check(tmp_path, target, with_zig(target), [0], draw=constant_row)


def test_kernels_are_clean_under_the_sanitizers(tmp_path):
    target = find_target("host")
    check(tmp_path, target, with_sanitizers(target), seeds(6, 3 * ROUNDS))
