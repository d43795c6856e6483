"""Shared libraries and executables for Linux with glibc."""

import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from offramp.targets.cpu.target import Target
from offramp.targets.toolchain.objects import Source, compile_objects
from offramp.targets.toolchain.zig import lasting_cache, run_zig


def build_library(sources: Sequence[Source], target: Target, output: Path, link_flags: Sequence[str] = ()) -> None:
    """A stripped shared library that exports only what its sources mark as visible."""
    build_executable(sources, target, output, ["-shared", "-Wl,-z,defs", *link_flags])


def build_executable(sources: Sequence[Source], target: Target, output: Path, link_flags: Sequence[str] = ()) -> None:
    baseline = ["-target", target.triple, f"-mcpu={target.architecture.baseline}"]
    tuned = ["-target", target.triple, f"-mcpu={target.cpu}", *target.defines]
    with tempfile.TemporaryDirectory(prefix="offramp-") as name:
        folder = Path(name)
        objects = compile_objects(sources, lambda source: [*(baseline if source.baseline else tuned), "-fPIC"], folder)
        linked, purpose = folder / output.name, f"link {output.name}"
        # Linking for the baseline keeps newer instructions out of the support routines that zig adds.
        arguments = [*baseline, "-O2", "-s", "-Wl,--gc-sections", *objects]
        arguments += [*link_flags, "-lm", "-lpthread", "-ldl", "-o", str(linked)]
        said = run_zig(["cc", *arguments], folder, folder, purpose, shows_link=bool(target.linker_flags))
        if target.linker_flags:
            paths = [str(linked), str(folder), str(lasting_cache()), *",".join(link_flags).split(",")]
            run_zig([*_linker_command(said, paths), *target.linker_flags], folder, folder, purpose)
        output.unlink(missing_ok=True)  # a process may have the old file mapped
        shutil.copy(linked, output)


def _linker_command(said: str, paths: Sequence[str]) -> list[str]:
    """Zig rejects linker flags that it does not know, so the only way to give LLD one is to repeat zig's command.

    Zig prints that command without quotes. Only `paths` can hold spaces.
    """
    command = said[said.rindex("ld.lld ") :].partition("\n")[0]
    whole = "|".join(map(re.escape, sorted(filter(None, paths), key=len, reverse=True)))
    return re.findall(rf"(?:{whole}|\S)+", command)
