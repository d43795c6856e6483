"""A second compile builds only the kernels that changed."""

import numpy as np
import pytest

import offramp
from offramp import ir
from offramp.targets.cpu.codegen.sources import Sources
from offramp.targets.cpu.target import find_target
from offramp.targets.toolchain import objects, reuse


def test_objects_are_reused_unless_they_are_damaged_or_old(tmp_path, monkeypatch):
    compiled, run_zig = [], objects.run_zig
    monkeypatch.setattr(objects, "run_zig", lambda *given: (compiled.append(given[3]), run_zig(*given))[1])
    monkeypatch.setattr(reuse, "lasting_cache", lambda: tmp_path)
    monkeypatch.setattr(reuse, "MOST_OBJECTS", 1)

    def compiles_kernels(length):
        compiled.clear()
        x = ir.parameter(ir.TensorType((length,)))
        offramp.compile(ir.Module(ir.Function("main", [x], [x * x]), ("x",), ("y",)), tmp_path / "b", offload=False)
        assert offramp.load(tmp_path / "b").run({"x": np.full(length, 3, "f")})[0] == pytest.approx([9] * length)
        return "compile kernels_0.c" in compiled

    assert [compiles_kernels(length) for length in (5, 5, 6)] == [True, False, True]
    (kept,) = (tmp_path / "offramp-objects").iterdir()
    kept.write_bytes(kept.read_bytes()[:-100])
    assert compiles_kernels(6)


def test_one_more_kernel_changes_one_unit():
    sources = Sources(find_target("portable"))
    for number in range(60):
        sources.symbol(f"/* kernel {number} */")
    before = sources.files()
    sources.symbol("/* another */")
    assert len(before) > 4 and len(sources.files().items() - before.items()) == 1
