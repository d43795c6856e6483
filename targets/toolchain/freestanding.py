"""Static libraries for a CPU with no operating system, which the user's firmware links."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from offramp.targets.toolchain.objects import Source, compile_objects
from offramp.targets.toolchain.zig import run_zig


def build_archive(sources: Sequence[Source], triple: str, cpu: str, output: Path) -> None:
    """`triple` and `cpu` are zig's, such as thumb-freestanding-eabihf and cortex_m4+vfp4d16sp.

    The sources see only the compiler's own headers, such as stdint.h, and none of a C library.
    """
    flags = ["-target", triple, f"-mcpu={cpu}", "-ffreestanding", "-fno-unwind-tables"]
    with tempfile.TemporaryDirectory(prefix="offramp-") as name:
        folder = Path(name)
        objects = compile_objects(sources, lambda source: flags, folder)
        run_zig(["ar", "rcsD", "archive.a", *objects], folder, folder, f"archive {output.name}")
        shutil.copy(folder / "archive.a", output)
