"""The Cortex-A72's inner loops keep their sums in registers. With `-s`, prints llvm-mca's estimate for each."""

import importlib.util
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from offramp import ir
from offramp.targets import toolchain
from offramp.targets.cpu.target import TARGETS
from offramp.targets.cpu.tuned import tuned_kernels
from support.tools import require

MULTIPLY = re.compile(r"\b(?:smull2?|smlal2?|fmla|mla)\s+v\d+\.(\d)")  # and its lanes
# Kernel, stride, map size, input channels, filters, groups: the layers of MobileNets and ResNets.
LAYERS = {
    "1x1": (1, 1, 14, 384, 96, 1),
    "3x3, stride 2": (3, 2, 56, 64, 128, 1),
    "3x3, Winograd": (3, 1, 28, 128, 128, 1),
    "3x3 depthwise": (3, 1, 56, 144, 144, 144),
    "5x5 depthwise": (5, 1, 14, 240, 240, 240),
}


def convolution(kernel, stride, size, channels, filters, groups, dtype):
    quant = None if dtype == "float32" else ir.Quant.of(dtype, 0.1)
    shape = (filters, kernel, kernel, channels // groups)
    codes = np.random.default_rng(0).integers(-50, 50, shape)
    weights = ir.constant(codes, quant=ir.Quant.of("int8", 0.01)) if quant else ir.constant(codes, "float32")
    x = ir.parameter(ir.TensorType((1, size, size, channels), quant=quant))
    window = ir.Window((kernel, kernel), (stride, stride), pads=((kernel // 2,) * 2,) * 2)
    operands = [x, weights, ir.constant(np.zeros(filters, "float32"))]
    return ir.Function("layer", [x], ir.apply_all("conv2d", operands, {"window": window, "groups": groups}, quant))


def busiest_loop(folder, function):
    """The single-block loop with the most multiplications by a loaded operand."""
    target = TARGETS["cortex-a72"]
    (kernel,) = tuned_kernels(function, target)
    (folder / "layer.c").write_text("#define KERNEL(name) layer_##name\n" + kernel.source)
    zig = Path(importlib.util.find_spec("ziglang").origin).with_name("zig")
    flags = ["-target", target.triple, f"-mcpu={target.cpu}", "-O2", "-g0", "-fno-sanitize=undefined", "-S"]
    includes = [f"-I{include}" for include in toolchain.INCLUDE_FOLDERS]
    subprocess.run(
        [zig, "cc", *flags, *toolchain.LANGUAGE_FLAGS, *includes, *target.defines, "layer.c"], cwd=folder, check=True
    )
    text = re.sub(r"//.*", "", (folder / "layer.s").read_text())
    loops = re.findall(r"^(\.LBB\w+):((?:(?!^\.LBB).)*?)^\s*(?:b\.\w+|[ct]bn?z).{0,20}?\1\b", text, re.M | re.S)
    pattern = r"\.[hs]\[\d\]|sadalp" if '"depthwise.h"' not in kernel.source else MULTIPLY
    return max((body for _, body in loops), key=lambda body: len(re.findall(pattern, body)))


@pytest.mark.parametrize("dtype", ["int8", "float32"])
@pytest.mark.parametrize("layer", LAYERS)
def test_the_inner_loop_does_not_spill(tmp_path, layer, dtype):
    loop = busiest_loop(tmp_path, convolution(*LAYERS[layer], dtype))
    macs = sum(map(int, MULTIPLY.findall(loop)))
    assert macs >= 64
    assert not re.search(r"\[sp", loop), loop
    mca = shutil.which("llvm-mca")
    require(mca, "llvm-mca")
    command = [mca, "-mtriple=aarch64", "-mcpu=cortex-a72", "-iterations=200"]
    report = subprocess.run(command, input=loop, capture_output=True, text=True, check=True).stdout
    cycles = int(re.search(r"Total Cycles:\s+(\d+)", report)[1]) / 200 / macs
    print(f"\n{layer}, {dtype}: an estimated {cycles:.2f} cycles per MAC")
    assert cycles < 1
