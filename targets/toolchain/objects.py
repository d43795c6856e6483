"""Compiles sources into object files, with the flags that every build shares."""

import os
import platform
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from offramp.errors import OfframpError
from offramp.targets.cpu.headers import INCLUDE_FOLDERS
from offramp.targets.toolchain.reuse import fetch, keep, place_for
from offramp.targets.toolchain.zig import lasting_cache, run_zig

_PACKAGE = Path(__file__).resolve().parents[2]

# What results depend on, whichever compiler is used. Kernels ask for a fused multiply-add where they want one.
LANGUAGE_FLAGS = ("-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing")
_CODE_FLAGS = (
    "-O2",
    "-g0",
    "-fvisibility=hidden",
    "-fno-sanitize=undefined",
    "-fno-stack-protector",
    "-fomit-frame-pointer",
    "-ffunction-sections",
    "-fdata-sections",
)


@dataclass(frozen=True)
class Source:
    """A C or assembly file. `baseline` code runs on any CPU of the target's architecture."""

    path: Path
    flags: tuple[str, ...] = ()
    baseline: bool = False
    generated: bool = False  # it includes only the kernels' headers, so its text decides its object


def write_sources(texts: Mapping[str, str], folder: Path) -> list[Source]:
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")
    return [Source(folder / name, generated=True) for name in texts]


def compile_objects(sources: Sequence[Source], flags_for: Callable[[Source], Sequence[str]], folder: Path) -> list[str]:
    """Returns the paths of the objects, which it writes in `folder`."""
    if platform.system() != "Linux":
        raise OfframpError(
            f"building native code needs Linux, and this is {platform.system() or 'another system'}; use a Linux "
            "container or WSL. `offramp check` and `offramp export` work here."
        )
    objects = [folder / f"{index}.o" for index in range(len(sources))]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(_compile, sources, map(flags_for, sources), objects))
    return list(map(str, objects))


def _compile(source: Source, machine_flags: Sequence[str], output: Path) -> None:
    path = source.path.resolve()
    includes = [f"-I{folder}" for folder in INCLUDE_FOLDERS]
    arguments = [*machine_flags, *LANGUAGE_FLAGS, *_CODE_FLAGS, *includes, *source.flags]
    place = place_for(path, arguments) if source.generated else None
    if place and (code := fetch(place)):
        output.write_bytes(code)
        return
    # Only our own files are worth keeping. Zig's cache is never trimmed, and it does not see what `.incbin` reads.
    ours = path.is_relative_to(_PACKAGE) and any((folder / "__init__.py").exists() for folder in path.parents[:3])
    cache = lasting_cache() if ours else output.parent
    run_zig(["cc", *arguments, "-c", str(path), "-o", str(output)], path.parent, cache, f"compile {path.name}")
    if place:
        keep(place, output.read_bytes())
